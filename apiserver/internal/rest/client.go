package rest

import (
	"context"
	"reflect"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"kermo.dev/apiserver/internal/watchcache"
)

// Client is the server's own access to one resource. It passes neither authorization nor
// admission. Every object that it returns belongs to the caller.
type Client[P any] struct {
	kind *Kind
}

// WriteOptions are the choices in a Client's write.
type WriteOptions struct {
	// Subresource names Status or one of the Parts, whose rules then apply.
	Subresource string
	// Manager is the field manager. If it is empty, managed fields are left alone.
	Manager string
	DryRun  bool
	// Unchecked skips the resource's hooks, and lets one write change both spec and status.
	Unchecked bool
}

// ClientFor returns the client of the resource whose Go type is T. It must have been added.
func ClientFor[T any](r *Registry) Client[*T] {
	return Client[*T]{kind: r.kindOf(reflect.TypeFor[T]())}
}

// Client returns the untyped client of a stored kind.
func (k *Kind) Client() Client[Object] { return Client[Object]{kind: k} }

func (c Client[P]) decode(ctx context.Context, name string, entry *watchcache.Entry, err error) (none P, _ error) {
	if err != nil {
		return none, err
	}
	if entry == nil {
		return none, apierrors.NewNotFound(c.kind.resource(), name)
	}
	obj, err := c.kind.object(ctx, entry)
	if err != nil {
		return none, err
	}
	return typed[P](obj), nil
}

// Get reads an object consistently.
func (c Client[P]) Get(ctx context.Context, namespace, name string) (P, error) {
	entry, _, err := c.kind.collection.Get(ctx, watchcache.Key(namespace, name))
	return c.decode(ctx, name, entry, err)
}

// Cached reads an object from the cache, which may lag.
func (c Client[P]) Cached(ctx context.Context, namespace, name string) (P, error) {
	entry, cached := c.kind.collection.Peek(watchcache.Key(namespace, name))
	if !cached {
		return c.Get(ctx, namespace, name)
	}
	return c.decode(ctx, name, entry, nil)
}

// List reads consistently. An empty namespace is all of them, and the selector may be nil.
func (c Client[P]) List(ctx context.Context, namespace string, selector labels.Selector) ([]P, error) {
	query := watchcache.Query{Filter: watchcache.Filter{Namespace: namespace}}
	if selector != nil {
		var selects bool
		if query.Labels, selects = selector.Requirements(); !selects {
			return nil, nil
		}
	}
	list, err := c.kind.collection.List(ctx, query)
	if err != nil {
		return nil, err
	}
	objects := make([]P, len(list.Entries))
	for i, entry := range list.Entries {
		if objects[i], err = c.decode(ctx, "", entry, nil); err != nil {
			return nil, err
		}
	}
	return objects, nil
}

func (c Client[P]) write(ctx context.Context, namespace, name string, o WriteOptions) *write {
	return &write{
		Call: Call{Context: ctx, Registry: c.kind.registry, Namespace: namespace, Name: name, Subresource: o.Subresource, DryRun: o.DryRun},
		kind: c.kind, endpoint: c.kind.endpoint(o.Subresource), manager: o.Manager, unchecked: o.Unchecked,
	}
}

// track gives the write's manager the fields in which obj differs from live.
func (w *write) track(live, obj Object, manager string) Object {
	if manager == "" {
		return obj
	}
	return w.endpoint.tracker().Update(live, obj, manager).(Object)
}

// Create stores a copy of obj.
func (c Client[P]) Create(ctx context.Context, obj P, o WriteOptions) (P, error) {
	given := untyped(obj)
	w := c.write(ctx, given.GetNamespace(), given.GetName(), o)
	done, err := w.create(func() (Object, error) {
		copied := given.DeepCopyObject().(Object)
		if _, err := c.kind.form.normalize(copied); err != nil {
			return nil, err
		}
		return w.track(nil, copied, o.Manager), nil
	})
	return c.decode(ctx, w.Name, done.entry, err)
}

// Update applies change to the stored object. It may call it several times, and returns its error.
func (c Client[P]) Update(ctx context.Context, namespace, name string, o WriteOptions, change func(P) error) (P, error) {
	w := c.write(ctx, namespace, name, o)
	done, err := w.update(edit{replaces: true, apply: func(live Object) (Object, error) {
		obj := live.DeepCopyObject().(Object)
		if err := change(typed[P](obj)); err != nil {
			return nil, err
		}
		// The cache will keep the object, and change may have put the caller's memory in it.
		return w.track(live, obj.DeepCopyObject().(Object), o.Manager), nil
	}})
	return c.decode(ctx, name, done.entry, err)
}

// Delete deletes as the API's verb does: a grace period or a finalizer holds the object.
func (c Client[P]) Delete(ctx context.Context, namespace, name string, options metav1.DeleteOptions) error {
	_, err := c.write(ctx, namespace, name, WriteOptions{DryRun: slices.Contains(options.DryRun, metav1.DryRunAll)}).delete(&options)
	return err
}

// Observe calls observer for every object that exists, and then for every change, with nil for a
// deletion. It runs inside the cache's feed, so it must not block. It may keep obj, but not change
// it. The kind must be a cached one, in its stored version.
func (c Client[P]) Observe(observer func(namespace, name string, obj P)) {
	c.kind.collection.Observe(func(key string, obj Object) {
		namespace, name := watchcache.SplitKey(key)
		observer(namespace, name, typed[P](obj))
	})
}

// Loaded waits until the cache and its observers hold some state of the resource. It fails while that is Unreadable.
func (c Client[P]) Loaded(ctx context.Context) error { return c.kind.collection.Loaded(ctx) }

// Unreadable returns an error while the cache is stuck on an object that it cannot read. Observers then
// hear of no change, and what they hold must decide nothing.
func (c Client[P]) Unreadable() error { return c.kind.collection.Unreadable() }

// Await waits, however long it takes, until Loaded succeeds. It reports false if ctx ends first.
func (c Client[P]) Await(ctx context.Context) bool {
	for ctx.Err() == nil && c.Loaded(ctx) != nil {
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	return ctx.Err() == nil
}

// CatchUp waits until they have seen every write that was acknowledged before the call.
func (c Client[P]) CatchUp(ctx context.Context) error { return c.kind.collection.CatchUp(ctx) }
