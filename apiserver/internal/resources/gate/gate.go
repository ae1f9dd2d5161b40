// Package gate drops the fields that Kubernetes 1.34 has behind a feature gate that is off by default.
//
// Upstream drops them in silence; Kermo warns. Like upstream it keeps a gate's fields in an object that already
// has some, as one does that was written while the gate was on.
package gate

import "kermo.dev/apiserver/internal/rest"

// Gate is one feature of objects of type T.
type Gate[T any] struct {
	Name string
	// Fields names the feature's fields for the warning.
	Fields string
	// Sweep hands each of those fields to Value, List or Map. It must not write to the object by itself, unless
	// Found has said so.
	Sweep func(*Sweep, *T)
}

// Sweep is one pass over an object, which either looks for a gate's fields or clears them.
type Sweep struct{ clearing, found bool }

// Found notes a field that is set, and reports whether to clear it.
func (s *Sweep) Found(set bool) bool {
	s.found = s.found || set
	return set && s.clearing
}

// Value sweeps a plain or optional field.
func Value[V comparable](s *Sweep, field *V) {
	var zero V
	if s.Found(*field != zero) {
		*field = zero
	}
}

// List sweeps a list.
func List[V any](s *Sweep, field *[]V) {
	if s.Found(len(*field) > 0) {
		*field = nil
	}
}

// Map sweeps a map.
func Map[K comparable, V any](s *Sweep, field *map[K]V) {
	if s.Found(len(*field) > 0) {
		*field = nil
	}
}

// Off is a set of gates that are off.
type Off[T any] []Gate[T]

// Drop clears the gates' fields in obj. old is nil on a create. It fits a declaration's Prepare.
func (gates Off[T]) Drop(c *rest.Call, obj, old *T) {
	s := new(Sweep)
	uses := func(g Gate[T], obj *T) bool {
		*s = Sweep{}
		g.Sweep(s, obj)
		return s.found
	}
	for _, g := range gates {
		if uses(g, obj) && (old == nil || !uses(g, old)) {
			s.clearing = true
			g.Sweep(s, obj)
			c.Warn(g.Fields + ": ignored, because the feature gate " + g.Name + " is off")
		}
	}
}

// Within applies gates of a part P, such as a pod's spec, to the objects that have one. part may return nil.
func Within[T, P any](gates Off[P], part func(*T) *P) Off[T] {
	whole := make(Off[T], len(gates))
	for i, g := range gates {
		whole[i] = Gate[T]{g.Name, g.Fields, func(s *Sweep, obj *T) {
			if p := part(obj); p != nil {
				g.Sweep(s, p)
			}
		}}
	}
	return whole
}
