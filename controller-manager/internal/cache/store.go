// Package cache holds what the controllers see: one store a resource, shared by all of them.
//
// A store has no goroutine and no clock. Whoever feeds it (a watch, or the simulation) calls Replace and
// Apply, from one goroutine. Cached objects are shared and must never be changed. Every list is sorted
// by namespace and name, so that plans are repeatable.
package cache

import (
	"cmp"
	"slices"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
)

// Handler hears of a change. Before is nil for a new object, and after for one that is gone.
// Both have the same UID: an object replaced under its name is reported as two changes.
type Handler func(before, after api.Object)

// Store is the cache of one resource.
type Store struct {
	Resource *api.Resource

	mu       sync.RWMutex
	objects  map[string]map[string]api.Object // by namespace, then name
	indexes  map[string]*index
	handlers []Handler
	revision uint64
	synced   chan struct{}

	waitersMu sync.Mutex
	waiters   []func() bool
}

const ownerIndex = "owner"

func newStore(resource *api.Resource) *Store {
	s := &Store{Resource: resource, objects: map[string]map[string]api.Object{}, indexes: map[string]*index{}, synced: make(chan struct{})}
	s.addIndex(ownerIndex, func(obj api.Object) (uids []string) {
		for _, owner := range obj.GetOwnerReferences() {
			uids = append(uids, string(owner.UID))
		}
		return uids
	})
	return s
}

// Revision reads a resourceVersion as the number that it is. Anything else gives 0.
func Revision(resourceVersion string) uint64 {
	n, _ := strconv.ParseUint(resourceVersion, 10, 64)
	return n
}

// Apply takes one watch event, and keeps obj.
func (s *Store) Apply(obj api.Object, deleted bool) {
	Trim(obj)
	after := obj
	if deleted {
		after = nil
	} else if _, isPod := obj.(*corev1.Pod); isPod {
		Share(obj, s.relative(obj))
	}
	s.mu.Lock()
	before := s.put(obj.GetNamespace(), obj.GetName(), after)
	s.revision = Revision(obj.GetResourceVersion())
	s.mu.Unlock()
	s.notify(before, after)
	s.wake()
}

// Replace takes a whole list, whose objects have been through Trim.
func (s *Store) Replace(objects []api.Object, resourceVersion string) {
	var changes [][2]api.Object
	listed := make(map[api.Ref]bool, len(objects))
	s.mu.Lock()
	for _, obj := range objects {
		listed[s.Resource.Ref(obj)] = true
		before := s.put(obj.GetNamespace(), obj.GetName(), obj)
		if before == nil || before.GetResourceVersion() != obj.GetResourceVersion() {
			changes = append(changes, [2]api.Object{before, obj})
		}
	}
	for namespace, names := range s.objects {
		for name := range names {
			if !listed[api.Ref{Resource: s.Resource, Namespace: namespace, Name: name}] {
				changes = append(changes, [2]api.Object{s.put(namespace, name, nil), nil})
			}
		}
	}
	s.revision = Revision(resourceVersion)
	s.mu.Unlock()
	if !s.IsSynced() {
		close(s.synced)
	}
	for _, change := range changes {
		s.notify(change[0], change[1])
	}
	s.wake()
}

// put stores obj, or removes the name if obj is nil, and returns what was there.
func (s *Store) put(namespace, name string, obj api.Object) api.Object {
	names := s.objects[namespace]
	before := names[name]
	switch {
	case obj == nil:
		if delete(names, name); len(names) == 0 {
			delete(s.objects, namespace)
		}
	case names == nil:
		s.objects[namespace] = map[string]api.Object{name: obj}
	default:
		names[name] = obj
	}
	for _, index := range s.indexes {
		index.move(before, obj)
	}
	return before
}

func (s *Store) notify(before, after api.Object) {
	s.mu.RLock()
	handlers := s.handlers
	s.mu.RUnlock()
	for _, handle := range handlers {
		switch {
		case before != nil && after != nil && before.GetUID() != after.GetUID():
			handle(before, nil)
			handle(nil, after)
		case before != nil || after != nil:
			handle(before, after)
		}
	}
}

// OnChange adds a handler. It must be added before the store is fed, and must not block.
func (s *Store) OnChange(handle Handler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handlers = append(s.handlers, handle)
}

// Until calls done now and after every change, until it returns true.
func (s *Store) Until(done func() bool) {
	s.waitersMu.Lock()
	defer s.waitersMu.Unlock()
	if !done() {
		s.waiters = append(s.waiters, done)
	}
}

func (s *Store) wake() {
	s.waitersMu.Lock()
	defer s.waitersMu.Unlock()
	s.waiters = slices.DeleteFunc(s.waiters, func(done func() bool) bool { return done() })
}

// Synced is closed once the store has had its first list.
func (s *Store) Synced() <-chan struct{} { return s.synced }

// IsSynced reports whether the store has had its first list.
func (s *Store) IsSynced() bool {
	select {
	case <-s.synced:
		return true
	default:
		return false
	}
}

// Reached reports whether the store shows every change up to a revision.
func (s *Store) Reached(revision uint64) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.revision >= revision
}

// Get returns an object, or nil.
func (s *Store) Get(namespace, name string) api.Object {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.objects[namespace][name]
}

// Count returns the number of objects in a namespace.
func (s *Store) Count(namespace string) int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.objects[namespace])
}

// Dependents returns the objects that name uid as one of their owners.
func (s *Store) Dependents(uid types.UID) []api.Object {
	return lookup[api.Object](s, ownerIndex, string(uid))
}

func sorted[T api.Object](objects []T) []T {
	slices.SortFunc(objects, func(a, b T) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return objects
}
