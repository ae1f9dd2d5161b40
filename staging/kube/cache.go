package kube

import (
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// A Cache is the reading side of an Informer. Its objects are shared: copy one before changing it.
// Lists come in no particular order.
type Cache[T any] struct {
	mu      sync.RWMutex
	objects map[string]map[string]*T // by namespace, then name
	indexes map[string]*index[T]
	version string
}

type change[T any] struct{ old, cur *T }

type index[T any] struct {
	keys    func(*T) []string
	objects map[string]map[*T]struct{}
}

// Get returns an object, or nil. The namespace of a cluster-scoped object is empty.
func (c *Cache[T]) Get(namespace, name string) *T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.objects[namespace][name]
}

// List returns all objects.
func (c *Cache[T]) List() []*T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	var all []*T
	for _, named := range c.objects {
		all = slices.AppendSeq(slices.Grow(all, len(named)), maps.Values(named))
	}
	return all
}

// InNamespace returns the objects of one namespace.
func (c *Cache[T]) InNamespace(namespace string) []*T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.objects[namespace]))
}

// AddIndex files every object, present and future, under the keys that the function returns for it.
func (c *Cache[T]) AddIndex(name string, keys func(*T) []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	x := &index[T]{keys: keys, objects: map[string]map[*T]struct{}{}}
	for _, named := range c.objects {
		for _, obj := range named {
			x.add(obj)
		}
	}
	if c.indexes == nil {
		c.indexes = map[string]*index[T]{}
	}
	c.indexes[name] = x
}

// ByIndex returns the objects filed under a key. The index must have been added.
func (c *Cache[T]) ByIndex(name, key string) []*T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Keys(c.indexes[name].objects[key]))
}

// ResourceVersion is the revision up to which the cache holds every change.
func (c *Cache[T]) ResourceVersion() string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.version
}

// apply makes the changes visible all at once.
func (c *Cache[T]) apply(changes []change[T], version string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.objects == nil {
		c.objects = map[string]map[string]*T{}
	}
	for _, change := range changes {
		if change.old != nil {
			c.remove(keyOf(change.old))
		}
		if change.cur != nil {
			key := keyOf(change.cur)
			put(c.objects, key.Namespace, key.Name, change.cur)
			for _, x := range c.indexes {
				x.add(change.cur)
			}
		}
	}
	c.version = version
}

func (c *Cache[T]) remove(key types.NamespacedName) {
	stored := c.objects[key.Namespace][key.Name]
	drop(c.objects, key.Namespace, key.Name)
	for _, x := range c.indexes {
		for _, k := range x.keys(stored) {
			drop(x.objects, k, stored)
		}
	}
}

func (x *index[T]) add(obj *T) {
	for _, key := range x.keys(obj) {
		put(x.objects, key, obj, struct{}{})
	}
}

func put[K comparable, V any](m map[string]map[K]V, outer string, inner K, value V) {
	if m[outer] == nil {
		m[outer] = map[K]V{}
	}
	m[outer][inner] = value
}

func drop[K comparable, V any](m map[string]map[K]V, outer string, inner K) {
	delete(m[outer], inner)
	if len(m[outer]) == 0 {
		delete(m, outer)
	}
}

func keyOf[T any](obj *T) types.NamespacedName {
	m := metaOf(obj)
	return types.NamespacedName{Namespace: m.GetNamespace(), Name: m.GetName()}
}
