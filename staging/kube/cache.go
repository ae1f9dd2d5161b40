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
	version string
}

type change[T any] struct{ old, cur *T }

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
			key := keyOf(change.old)
			if delete(c.objects[key.Namespace], key.Name); len(c.objects[key.Namespace]) == 0 {
				delete(c.objects, key.Namespace)
			}
		}
		if change.cur != nil {
			key := keyOf(change.cur)
			if c.objects[key.Namespace] == nil {
				c.objects[key.Namespace] = map[string]*T{}
			}
			c.objects[key.Namespace][key.Name] = change.cur
		}
	}
	c.version = version
}

func keyOf[T any](obj *T) types.NamespacedName {
	m := metaOf(obj)
	return types.NamespacedName{Namespace: m.GetNamespace(), Name: m.GetName()}
}
