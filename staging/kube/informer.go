package kube

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

// InformerOptions narrow what an Informer holds. For one namespace, pass it client.In(namespace).
type InformerOptions[T any] struct {
	LabelSelector, FieldSelector string
	// Transform edits each object in place before it is stored, to drop what nobody reads. It must
	// keep the name, namespace, UID and resourceVersion.
	Transform func(*T)
}

// An Informer keeps a Cache equal to a resource, by a list and then a watch. Its lists are
// consistent reads, so the cache never steps back in time, whichever apiserver answers.
type Informer[T any] struct {
	Cache[T]
	client  Client[T]
	options InformerOptions[T]
	synced  chan struct{}

	delivery sync.Mutex // held from a change of the cache until all handlers have seen it
	handlers []func(old, cur *T)
}

// NewInformer returns an informer that does nothing until Run.
func NewInformer[T any](client Client[T], options InformerOptions[T]) *Informer[T] {
	return &Informer[T]{client: client, options: options, synced: make(chan struct{})}
}

// OnChange adds a handler. old is nil for a new object, and cur is nil for one that is gone, whose
// last state is old. An object replaced by another of its name goes, and then the other comes.
//
// Handlers run one at a time, in order, after the cache has changed. They may read caches, must not
// block and must not change the objects. A handler added late is first told of all that exists.
func (i *Informer[T]) OnChange(handler func(old, cur *T)) {
	i.delivery.Lock()
	defer i.delivery.Unlock()
	i.handlers = append(i.handlers, handler)
	for _, obj := range i.List() {
		handler(nil, obj)
	}
}

// Synced is closed once the first list is in the cache and the handlers have seen it.
func (i *Informer[T]) Synced() <-chan struct{} { return i.synced }

// HasSynced reports whether Synced is closed.
func (i *Informer[T]) HasSynced() bool {
	select {
	case <-i.synced:
		return true
	default:
		return false
	}
}

// A Source is an Informer of any type.
type Source interface {
	Run(context.Context)
	Synced() <-chan struct{}
}

// WaitForSync waits until all the informers have synced, or ctx ends.
func WaitForSync(ctx context.Context, sources ...Source) error {
	for _, source := range sources {
		select {
		case <-source.Synced():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Run follows the resource until ctx ends. It logs failures and tries again.
func (i *Informer[T]) Run(ctx context.Context) { i.client.Follow(ctx, i.selection(), i.list, i.handle) }

func (i *Informer[T]) selection() metav1.ListOptions {
	return metav1.ListOptions{LabelSelector: i.options.LabelSelector, FieldSelector: i.options.FieldSelector}
}

func (i *Informer[T]) transform(obj *T) {
	if i.options.Transform != nil {
		i.options.Transform(obj)
	}
}

func (i *Informer[T]) list(ctx context.Context) (version string, err error) {
	var changes []change[T]
	listed := map[types.NamespacedName]bool{}
	list, err := i.client.Each(ctx, i.selection(), func(obj *T) {
		key := keyOf(obj)
		listed[key] = true
		old := i.Get(key.Namespace, key.Name)
		if old != nil && metaOf(old).GetResourceVersion() == metaOf(obj).GetResourceVersion() && metaOf(old).GetUID() == metaOf(obj).GetUID() {
			return
		}
		i.transform(obj)
		changes = appendChange(changes, old, obj)
	})
	if err != nil {
		return "", err
	}
	for _, old := range i.List() {
		if !listed[keyOf(old)] {
			changes = append(changes, change[T]{old: old})
		}
	}
	i.deliver(changes, list.ResourceVersion)
	if !i.HasSynced() {
		close(i.synced)
	}
	return list.ResourceVersion, nil
}

func (i *Informer[T]) handle(kind watch.EventType, obj *T) {
	key := keyOf(obj)
	changes := make([]change[T], 0, 2)
	switch old := i.Get(key.Namespace, key.Name); {
	case kind == watch.Added, kind == watch.Modified:
		i.transform(obj)
		changes = appendChange(changes, old, obj)
	case kind == watch.Deleted && old != nil:
		i.transform(obj)
		changes = append(changes, change[T]{old: obj})
	}
	i.deliver(changes, metaOf(obj).GetResourceVersion())
}

func appendChange[T any](changes []change[T], old, cur *T) []change[T] {
	if old != nil && metaOf(old).GetUID() != metaOf(cur).GetUID() {
		return append(changes, change[T]{old: old}, change[T]{cur: cur})
	}
	return append(changes, change[T]{old, cur})
}

func (i *Informer[T]) deliver(changes []change[T], version string) {
	i.delivery.Lock()
	defer i.delivery.Unlock()
	i.apply(changes, version)
	for _, c := range changes {
		for _, handler := range i.handlers {
			handler(c.old, c.cur)
		}
	}
}
