package rest

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
)

// Mirror is a decoded copy of a small resource that the request path consults, such as roles.
// Its objects are shared, and must not be changed.
type Mirror[T any] struct {
	client Client[*T]

	mu      sync.RWMutex
	objects map[string]map[string]*T // by namespace and name
	sorted  map[string][]*T          // by namespace, made on demand
}

// MirrorOf returns the one mirror of the resource whose Go type is T.
func MirrorOf[T any](r *Registry) *Mirror[T] {
	start, _ := r.mirrors.LoadOrStore(reflect.TypeFor[T](), sync.OnceValue(func() *Mirror[T] {
		m := &Mirror[T]{client: ClientFor[T](r), objects: map[string]map[string]*T{}, sorted: map[string][]*T{}}
		m.client.Observe(m.set)
		return m
	}))
	return start.(func() *Mirror[T])()
}

func (m *Mirror[T]) set(namespace, name string, obj *T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.sorted, namespace)
	delete(m.sorted, "")
	if obj == nil {
		if delete(m.objects[namespace], name); len(m.objects[namespace]) == 0 {
			delete(m.objects, namespace)
		}
		return
	}
	if m.objects[namespace] == nil {
		m.objects[namespace] = map[string]*T{}
	}
	m.objects[namespace][name] = obj
}

// Get returns an object, or nil.
func (m *Mirror[T]) Get(namespace, name string) *T {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.objects[namespace][name]
}

// List returns the objects of a namespace, or of all for "", by namespace and name.
// The slice is shared too.
func (m *Mirror[T]) List(namespace string) []*T {
	m.mu.RLock()
	list, made := m.sorted[namespace]
	empty := len(m.objects) == 0 || namespace != "" && m.objects[namespace] == nil
	m.mu.RUnlock()
	if made || empty {
		return list
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	namespaces := []string{namespace}
	if namespace == "" {
		namespaces = slices.Sorted(maps.Keys(m.objects))
	}
	for _, each := range namespaces {
		for _, name := range slices.Sorted(maps.Keys(m.objects[each])) {
			list = append(list, m.objects[each][name])
		}
	}
	m.sorted[namespace] = slices.Clip(list)
	return m.sorted[namespace]
}

// Source returns the client of the mirrored resource.
func (m *Mirror[T]) Source() Client[*T] { return m.client }

// Loaded waits until the mirror holds some state of the resource.
func (m *Mirror[T]) Loaded(ctx context.Context) error { return m.client.Loaded(ctx) }

// CatchUp waits until it has seen every write that was acknowledged before the call.
func (m *Mirror[T]) CatchUp(ctx context.Context) error { return m.client.CatchUp(ctx) }
