package cache

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/controller-manager/internal/api"
)

// Set holds the stores of one process. Typed stores are asked for while controllers are set up. If a
// controller follows every type, Serve then adds a store of metadata for each other resource.
type Set struct {
	mu     sync.RWMutex
	stores map[schema.GroupResource]*Store
	kinds  map[schema.GroupKind]*api.Resource
	// answered has an entry for each API group of the last discovery: whether it has ever answered.
	answered  map[string]bool
	followers []func(*Store)
	onServe   []func()
}

// NewSet returns a set without stores.
func NewSet() *Set { return &Set{stores: map[schema.GroupResource]*Store{}} }

// For returns the store of the built-in type T, and makes it if need be.
func For[T api.Object](set *Set) Of[T] {
	resource := api.ResourceFor[T]()
	store := set.Store(resource.GroupResource())
	if store == nil {
		store = newStore(resource)
		set.add(store)
	}
	return Of[T]{store}
}

func (s *Set) add(store *Store) {
	for _, follow := range s.followers {
		follow(store)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stores[store.Resource.GroupResource()] = store
}

// Store returns the store of a resource, or nil.
func (s *Set) Store(resource schema.GroupResource) *Store {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.stores[resource]
}

// Stores returns every store.
func (s *Set) Stores() []*Store {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.SortedFunc(maps.Values(s.stores), func(a, b *Store) int {
		return cmp.Or(cmp.Compare(a.Resource.Group, b.Resource.Group), cmp.Compare(a.Resource.Plural, b.Resource.Plural))
	})
}

// Follow calls setUp for every store, present and future, before it is fed.
func (s *Set) Follow(setUp func(*Store)) {
	s.followers = append(s.followers, setUp)
	for _, store := range s.Stores() {
		setUp(store)
	}
}

// OnServe calls changed whenever Serve has added or removed a store.
func (s *Set) OnServe(changed func()) { s.onServe = append(s.onServe, changed) }

// Discovered reports whether Serve has been called.
func (s *Set) Discovered() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.kinds != nil
}

// Undiscovered returns the API groups that are announced but have never answered, so that their types are unknown.
func (s *Set) Undiscovered() []string {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.answered)), func(group string) bool { return s.answered[group] })
}

// Resolve returns the resource that holds a kind, or nil if none is known.
func (s *Set) Resolve(kind schema.GroupKind) *api.Resource {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.kinds[kind]
}

// Serve brings the set in line with discovery, and returns the stores to start and to stop feeding.
// What is known of a group that did not answer is kept. A store that goes reports no deletions:
// that a type is not served now says nothing about its objects.
func (s *Set) Serve(catalog api.Catalog) (added, removed []*Store) {
	kinds := map[schema.GroupKind]*api.Resource{}
	wanted := map[schema.GroupResource]*api.Resource{}
	answered := map[string]bool{}
	for _, served := range catalog.Resources {
		answered[served.Group] = true
		kinds[served.GroupKind()] = served.Resource
		if len(s.followers) > 0 && worthFollowing(served) {
			wanted[served.GroupResource()] = served.Resource
		}
	}
	for _, store := range s.Stores() {
		name := store.Resource.GroupResource()
		_, failed := catalog.Failed[name.Group]
		if now := wanted[name]; store.Resource.Typed() || failed || now != nil && now.Version == store.Resource.Version {
			delete(wanted, name)
			if kind := store.Resource.GroupKind(); failed || kinds[kind] != nil {
				kinds[kind] = store.Resource
			}
			continue
		}
		removed = append(removed, store)
		s.mu.Lock()
		delete(s.stores, name)
		s.mu.Unlock()
	}
	for _, resource := range wanted {
		store := newStore(resource)
		s.add(store)
		added = append(added, store)
	}
	s.mu.Lock()
	first := s.kinds == nil
	for group := range catalog.Failed {
		answered[group] = s.answered[group]
	}
	s.kinds, s.answered = kinds, answered
	s.mu.Unlock()
	if first || len(added)+len(removed) > 0 {
		for _, changed := range s.onServe {
			changed()
		}
	}
	return added, removed
}

// worthFollowing leaves out what cannot be watched or deleted, and Events, which expire by themselves.
func worthFollowing(served api.Served) bool {
	isEvents := served.Plural == "events" && (served.Group == "" || served.Group == "events.k8s.io")
	return !isEvents && slices.Contains(served.Verbs, "list") && slices.Contains(served.Verbs, "watch") && slices.Contains(served.Verbs, "delete")
}
