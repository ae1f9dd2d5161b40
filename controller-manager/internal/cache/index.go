package cache

import "kermo.dev/controller-manager/internal/api"

// index finds objects by terms that a function draws from them.
type index struct {
	terms   func(api.Object) []string
	objects map[string]map[api.Object]struct{}
}

func (i *index) move(before, after api.Object) {
	if before != nil {
		for _, term := range i.terms(before) {
			if delete(i.objects[term], before); len(i.objects[term]) == 0 {
				delete(i.objects, term)
			}
		}
	}
	if after != nil {
		for _, term := range i.terms(after) {
			if i.objects[term] == nil {
				i.objects[term] = map[api.Object]struct{}{}
			}
			i.objects[term][after] = struct{}{}
		}
	}
}

func (s *Store) addIndex(name string, terms func(api.Object) []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.indexes[name] = &index{terms, map[string]map[api.Object]struct{}{}}
}

func lookup[T api.Object](s *Store, name, term string) []T {
	s.mu.RLock()
	matches := s.indexes[name].objects[term]
	found := make([]T, 0, len(matches))
	for obj := range matches {
		found = append(found, obj.(T))
	}
	s.mu.RUnlock()
	return sorted(found)
}

// Index finds the objects that have a term.
type Index[T api.Object] struct {
	store *Store
	name  string
}

// Get returns the objects that have the term.
func (i Index[T]) Get(term string) []T { return lookup[T](i.store, i.name, term) }

// Count returns the number of objects that have the term.
func (i Index[T]) Count(term string) int {
	i.store.mu.RLock()
	defer i.store.mu.RUnlock()
	return len(i.store.indexes[i.name].objects[term])
}
