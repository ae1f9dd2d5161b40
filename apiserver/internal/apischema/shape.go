package apischema

import (
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// Class says how a Go type appears in JSON.
type Class uint8

// The classes of a Shape.
const (
	Scalar Class = iota // a string, number or boolean
	Bytes               // a base64 string
	Opaque              // a type with its own JSON encoding, such as a quantity
	Struct
	List
	Map
)

// Shape describes one Go type, with pointers removed. Shapes are shared and
// never change once built.
type Shape struct {
	Go     reflect.Type
	Class  Class
	Fields []Field // of a Struct, sorted by name, with inlined structs flattened
	Elem   *Shape  // of a List or Map

	facts facts
	newer []Field // fields beyond the served API level; they are not in Fields
	// leadsToNewer is set when a value of this shape can hold a newer field.
	leadsToNewer bool
}

// Field describes one JSON member of a struct.
type Field struct {
	Name      string
	Index     []int
	Shape     *Shape
	OmitEmpty bool
	OmitZero  bool
	// Atomic is set when one manager owns the whole value.
	Atomic bool
	// Keys names the members that identify an item of a list that is not
	// atomic. It is empty for a set of scalars.
	Keys []string

	owner   reflect.Type // the struct that declares it
	pointer bool
	facts   facts
}

// In returns the field's value in the struct v.
func (f *Field) In(v reflect.Value) reflect.Value {
	for _, i := range f.Index {
		v = v.Field(i)
	}
	return v
}

// Default returns the value that the schema gives an absent field, or nil.
func (f *Field) Default() any {
	if text, ok := f.facts.lookup("default"); ok {
		var value any
		if json.Unmarshal([]byte(text), &value) == nil {
			return value
		}
	}
	if f.pointer || f.OmitEmpty && f.Shape.Class != Struct {
		return nil
	}
	return f.Shape.zero()
}

func (s *Shape) zero() any {
	switch {
	case s.Class == Struct:
		return map[string]any{}
	case s.Class != Scalar:
		return nil
	case s.Go.Kind() == reflect.String:
		return ""
	case s.Go.Kind() == reflect.Bool:
		return false
	}
	return 0
}

// Field returns the member with the given JSON name, or nil.
func (s *Shape) Field(name string) *Field {
	i, ok := slices.BinarySearchFunc(s.Fields, name, func(f Field, name string) int { return strings.Compare(f.Name, name) })
	if !ok {
		return nil
	}
	return &s.Fields[i]
}

// Atomic reports whether one manager owns a whole value of this shape where no
// field says otherwise: as an item of a list or a value of a map.
func (s *Shape) Atomic() bool {
	return s.Class != Struct && s.Class != Map || s.facts.value("map") == "atomic"
}

var (
	shapes   sync.Map // reflect.Type to *Shape; holds only finished shapes
	building sync.Mutex
)

// ShapeOf describes the type t, or the type that it points to.
func ShapeOf(t reflect.Type) *Shape {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if s, ok := shapes.Load(t); ok {
		return s.(*Shape)
	}
	building.Lock()
	defer building.Unlock()
	fresh := shapeBuilder{}
	s := fresh.shape(t)
	fresh.markNewer()
	for t, s := range fresh {
		shapes.Store(t, s)
	}
	return s
}

// shapeBuilder holds shapes under construction, since types can be recursive.
type shapeBuilder map[reflect.Type]*Shape

func (b shapeBuilder) shape(t reflect.Type) *Shape {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if s, ok := shapes.Load(t); ok {
		return s.(*Shape)
	}
	if s, ok := b[t]; ok {
		return s
	}
	s := &Shape{Go: t, facts: typeFacts(t)}
	b[t] = s
	switch kind := t.Kind(); {
	case kind == reflect.Struct && reflect.PointerTo(t).Implements(reflect.TypeFor[json.Marshaler]()):
		s.Class = Opaque
	case kind == reflect.Struct:
		s.Class = Struct
		b.addFields(s, t, nil)
		slices.SortFunc(s.Fields, func(x, y Field) int { return strings.Compare(x.Name, y.Name) })
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		s.Class = Bytes
	case kind == reflect.Slice:
		s.Class = List
		s.Elem = b.shape(t.Elem())
	case kind == reflect.Map:
		s.Class = Map
		s.Elem = b.shape(t.Elem())
	}
	return s
}

func (b shapeBuilder) addFields(s *Shape, t reflect.Type, index []int) {
	for i := range t.NumField() {
		declared := t.Field(i)
		name, options, _ := strings.Cut(declared.Tag.Get("json"), ",")
		path := append(slices.Clone(index), i)
		if declared.Anonymous && name == "" {
			b.addFields(s, declared.Type, path)
			continue
		}
		if name == "" || name == "-" {
			continue
		}
		f := Field{
			Name: name, Index: path, Shape: b.shape(declared.Type),
			OmitEmpty: strings.Contains(options, "omitempty"), OmitZero: strings.Contains(options, "omitzero"),
			owner: t, pointer: declared.Type.Kind() == reflect.Pointer, facts: fieldFacts(t, name),
		}
		if f.facts.has("newer") {
			s.newer = append(s.newer, f)
			continue
		}
		f.Atomic, f.Keys = f.ownership()
		s.Fields = append(s.Fields, f)
	}
}

// ownership applies server-side apply's rules: a list or map marker decides,
// then the patch strategy; other lists are atomic, other maps are not.
func (f *Field) ownership() (atomic bool, keys []string) {
	if f.Shape.Class != List {
		if mapType, ok := f.facts.lookup("map"); ok {
			return mapType == "atomic", nil
		}
		return f.Shape.Atomic(), nil
	}
	if listType, ok := f.facts.lookup("list"); ok {
		if listType == "map" {
			keys = slices.Sorted(slices.Values(f.facts.list("keys")))
		}
		return listType == "atomic", keys
	}
	if strings.HasPrefix(f.facts.value("patchStrategy"), "merge") {
		return false, f.facts.list("patchMergeKey")
	}
	return true, nil
}

func (b shapeBuilder) markNewer() {
	for changed := true; changed; {
		changed = false
		for _, s := range b {
			leads := len(s.newer) > 0 || s.Elem != nil && s.Elem.leadsToNewer ||
				slices.ContainsFunc(s.Fields, func(f Field) bool { return f.Shape.leadsToNewer })
			if leads && !s.leadsToNewer {
				s.leadsToNewer, changed = true, true
			}
		}
	}
}
