package match

import (
	"context"
	"maps"
	"slices"
	"sync"

	"kermo.dev/apiserver/internal/rest"
)

// Compiled follows the objects of a cluster-scoped kind, and keeps what a
// function made of each.
type Compiled[V any] struct {
	loaded func(context.Context) error

	mu     sync.Mutex
	byName map[string]V
	sorted []V // nil after a change
}

// Compile starts to follow the kind T. The function runs in the cache's feed,
// so it must put off any real work.
func Compile[T, V any](registry *rest.Registry, compile func(*T) V) *Compiled[V] {
	client := rest.ClientFor[T](registry)
	c := &Compiled[V]{loaded: client.Loaded, byName: map[string]V{}}
	client.Observe(func(_, name string, obj *T) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.sorted = nil
		if obj == nil {
			delete(c.byName, name)
		} else {
			c.byName[name] = compile(obj)
		}
	})
	return c
}

// All returns the values in the order of their objects' names. It waits for the
// first load, so that no write slips past a check while the server starts.
func (c *Compiled[V]) All(ctx context.Context) ([]V, error) {
	if err := c.loaded(ctx); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.sorted == nil && len(c.byName) > 0 {
		for _, name := range slices.Sorted(maps.Keys(c.byName)) {
			c.sorted = append(c.sorted, c.byName[name])
		}
	}
	return c.sorted, nil
}
