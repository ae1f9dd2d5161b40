package rest

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/store"
	"kermo.dev/apiserver/internal/watchcache"
)

// Config is what all resources share.
type Config struct {
	Store *store.Store
	// Overrides are the resources that live in an etcd of their own.
	Overrides map[schema.GroupResource]*store.Store
	// Encryption returns a resource's transformer. It and its result may be nil.
	Encryption func(schema.GroupResource) store.Transformer
	// Enabled reports whether a built-in resource is served over HTTP. If nil, all are.
	Enabled func(schema.GroupVersionResource) bool
	// HistoryBytes bounds the recent changes that are kept for watchers.
	HistoryBytes int64
	// Bodies bounds the memory of request bodies. If nil, nothing does.
	Bodies *budget.Budget
	Log    *zap.Logger
}

// Registry is the set of served resources. Readers never wait for a change to it.
type Registry struct {
	config  Config
	ctx     context.Context
	budget  *watchcache.Budget
	mirrors sync.Map // reflect.Type to a func() *Mirror[T]

	mu      sync.Mutex // held by writers
	current atomic.Pointer[catalog]
}

type catalog struct {
	all, served []*Kind
	byResource  map[schema.GroupVersionResource]*Kind // of served
	generation  uint64
}

// NewRegistry returns an empty registry. The caches of its resources run until ctx ends.
func NewRegistry(ctx context.Context, config Config) *Registry {
	r := &Registry{config: config, ctx: ctx, budget: watchcache.NewBudget(config.HistoryBytes)}
	r.current.Store(new(catalog))
	return r
}

// Claim begins the claim of a request on the memory for bodies.
func (r *Registry) Claim(u user.Info) budget.Claim { return r.config.Bodies.Claim(u) }

// Add serves resources, all at once, each in place of any that has its name and version.
// Discovery lists groups in the order in which they were first added.
func (r *Registry) Add(declared ...Declared) {
	r.change(func(kinds []*Kind) []*Kind {
		for _, d := range declared {
			k := d.kind()
			k.registry = r
			switch {
			case k.StoredAs != nil:
				k.collection = kinds[mustFind(kinds, k.StoredAs.Resource)].collection
			case k.endpoints[0].tracker != nil:
				k.collection = r.startCollection(k)
			}
			if i := find(kinds, k.GVR()); i >= 0 {
				kinds[i] = k
			} else {
				kinds = append(kinds, k)
			}
		}
		return kinds
	})
}

// Remove stops serving resources. Their objects stay in etcd.
func (r *Registry) Remove(resources ...schema.GroupVersionResource) {
	r.change(func(kinds []*Kind) []*Kind {
		return slices.DeleteFunc(kinds, func(k *Kind) bool { return slices.Contains(resources, k.GVR()) })
	})
}

// AddSubresource gives a resource one more subresource. It is for start-up, before any request.
func (r *Registry) AddSubresource(resource schema.GroupVersionResource, sub Subresource) {
	r.change(func(kinds []*Kind) []*Kind {
		k := kinds[mustFind(kinds, resource)]
		k.add(sub.endpoint(k))
		return kinds
	})
}

func find(kinds []*Kind, resource schema.GroupVersionResource) int {
	return slices.IndexFunc(kinds, func(k *Kind) bool { return k.GVR() == resource })
}

func mustFind(kinds []*Kind, resource schema.GroupVersionResource) int {
	i := find(kinds, resource)
	if i < 0 {
		panic(fmt.Sprintf("%s has not been added", resource))
	}
	return i
}

// change publishes a new catalog, and stops the caches that it no longer uses.
func (r *Registry) change(edit func([]*Kind) []*Kind) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.current.Load()
	next := &catalog{all: edit(slices.Clone(before.all)), byResource: map[schema.GroupVersionResource]*Kind{}, generation: before.generation + 1}
	used := map[*collection]bool{nil: true}
	for _, k := range next.all {
		used[k.collection] = true
		if !k.Hidden && (r.config.Enabled == nil || !k.form.protobuf || r.config.Enabled(k.GVR())) {
			next.served = append(next.served, k)
			next.byResource[k.GVR()] = k
		}
	}
	r.current.Store(next)
	for _, k := range before.all {
		if !used[k.collection] {
			k.collection.stop()
		}
	}
}

// Kinds returns what is served. The caller must not change the slice.
func (r *Registry) Kinds() []*Kind { return r.current.Load().served }

// Lookup returns a served resource, or nil.
func (r *Registry) Lookup(resource schema.GroupVersionResource) *Kind {
	return r.current.Load().byResource[resource]
}

// Find is Lookup for the server's own use: it also finds what is not served over HTTP.
func (r *Registry) Find(resource schema.GroupVersionResource) *Kind {
	all := r.current.Load().all
	if i := find(all, resource); i >= 0 {
		return all[i]
	}
	return nil
}

// Generation rises with every change to the registry.
func (r *Registry) Generation() uint64 { return r.current.Load().generation }

// Store returns the main etcd, for the few keys that belong to no resource.
func (r *Registry) Store() *store.Store { return r.config.Store }

func (r *Registry) kindOf(goType reflect.Type) *Kind {
	for _, k := range r.current.Load().all {
		if k.form.goType == goType && k.Stored() {
			return k
		}
	}
	panic(fmt.Sprintf("no stored resource of type %s has been added", goType))
}

// Loaded waits until every cache has had its first try at loading. One that fails, say on an object
// that cannot be decrypted, does not keep the other resources from being served.
func (r *Registry) Loaded(ctx context.Context) error {
	for _, k := range r.current.Load().all {
		if k.Stored() {
			if err := k.collection.Tried(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}
