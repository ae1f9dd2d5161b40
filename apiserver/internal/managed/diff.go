package managed

import (
	"reflect"
	"slices"

	"kermo.dev/apiserver/internal/apischema"
)

// differ compares two typed objects as their JSON would compare. Throughout, an
// invalid reflect.Value is an absent member, which differs from a null one.
type differ struct {
	// ambiguous is set on meeting a changed list whose items cannot be told apart.
	ambiguous bool
}

// compare returns what happened to one value, and the changes below it.
func (d *differ) compare(shape *apischema.Shape, atomic bool, keys []string, a, b reflect.Value) (mark, []change) {
	var m mark
	switch {
	case !a.IsValid() && !b.IsValid():
		return untouched, nil
	case !a.IsValid():
		m = set
	case !b.IsValid():
		m = removed
	case equal(shape, a, b):
		return untouched, nil
	case atomic:
		m = set
	}
	if atomic {
		return m, nil
	}
	var below []change
	switch x, y := reflect.Indirect(a), reflect.Indirect(b); shape.Class {
	case apischema.Struct:
		below = d.members(shape, x, y)
	case apischema.List:
		below = d.items(shape.Elem, keys, x, y)
	default:
		below = d.entries(shape.Elem, x, y)
	}
	if m == untouched && below == nil && isNull(a) != isNull(b) {
		m = set
	}
	return m, below
}

func (d *differ) members(shape *apischema.Shape, a, b reflect.Value) (changes []change) {
	for i := range shape.Fields {
		f := &shape.Fields[i]
		if m, below := d.compare(f.Shape, f.Atomic, f.Keys, member(f, a), member(f, b)); m != untouched || below != nil {
			changes = append(changes, change{fieldKey(f.Name), m, below})
		}
	}
	return changes
}

// element is an item of a list or an entry of a map.
type element struct {
	key   string
	value reflect.Value
}

func (d *differ) entries(elem *apischema.Shape, a, b reflect.Value) []change {
	list := func(m reflect.Value) (elements []element) {
		if m.IsValid() {
			elements = make([]element, 0, m.Len())
			for key, value := range m.Seq2() {
				elements = append(elements, element{fieldKey(key.String()), value})
			}
		}
		return elements
	}
	return d.elements(elem, list(a), list(b))
}

func (d *differ) items(elem *apischema.Shape, keys []string, a, b reflect.Value) []change {
	list := func(l reflect.Value) (elements []element) {
		if l.IsValid() {
			elements = make([]element, 0, l.Len())
			for i := range l.Len() {
				key, ok := itemKey(elem, keys, l.Index(i))
				if !ok {
					d.ambiguous = true
					return nil
				}
				elements = append(elements, element{key, l.Index(i)})
			}
		}
		return elements
	}
	return d.elements(elem, list(a), list(b))
}

// elements pairs the elements of two containers by key.
func (d *differ) elements(shape *apischema.Shape, a, b []element) (changes []change) {
	for _, side := range [][]element{a, b} {
		slices.SortFunc(side, func(x, y element) int { return compareKeys(x.key, y.key) })
		for i := 1; i < len(side); i++ {
			d.ambiguous = d.ambiguous || side[i-1].key == side[i].key
		}
	}
	atomic := shape.Atomic()
	for len(a) > 0 || len(b) > 0 {
		var x, y element
		switch {
		case len(b) == 0 || len(a) > 0 && compareKeys(a[0].key, b[0].key) < 0:
			x, a = a[0], a[1:]
			y.key = x.key
		case len(a) == 0 || a[0].key != b[0].key:
			y, b = b[0], b[1:]
		default:
			x, a, y, b = a[0], a[1:], b[0], b[1:]
		}
		if m, below := d.compare(shape, atomic, nil, x.value, y.value); m != untouched || below != nil {
			changes = append(changes, change{y.key, m, below})
		}
	}
	return changes
}
