package managed

import (
	"bytes"
	"encoding/json"
	"maps"
	"reflect"

	"k8s.io/apimachinery/pkg/api/resource"

	"kermo.dev/apiserver/internal/apischema"
)

// member returns a field of the struct v, or the invalid Value if JSON omits it.
func member(f *apischema.Field, v reflect.Value) reflect.Value {
	if !v.IsValid() {
		return v
	}
	v = f.In(v)
	if f.OmitEmpty && isEmpty(v) || f.OmitZero && v.IsZero() {
		return reflect.Value{}
	}
	return v
}

func isEmpty(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Struct:
		return false
	case reflect.Slice, reflect.Map:
		return v.Len() == 0
	default:
		return v.IsZero()
	}
}

func isNull(v reflect.Value) bool {
	kind := v.Kind()
	return (kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Map) && v.IsNil()
}

// equal reports whether two values have the same JSON.
func equal(shape *apischema.Shape, a, b reflect.Value) bool {
	if !a.IsValid() || !b.IsValid() {
		return a.IsValid() == b.IsValid()
	}
	if shape.Class == apischema.Opaque {
		return equalOpaque(a, b)
	}
	if isNull(a) || isNull(b) {
		return isNull(a) == isNull(b)
	}
	a, b = reflect.Indirect(a), reflect.Indirect(b)
	switch shape.Class {
	case apischema.Struct:
		for i := range shape.Fields {
			if f := &shape.Fields[i]; !equal(f.Shape, member(f, a), member(f, b)) {
				return false
			}
		}
		return true
	case apischema.List:
		return a.Len() == b.Len() && equalItems(shape.Elem, a, b)
	case apischema.Map:
		return a.Len() == b.Len() && equalEntries(shape.Elem, a, b)
	case apischema.Bytes:
		return bytes.Equal(a.Bytes(), b.Bytes())
	default:
		return a.Equal(b)
	}
}

func equalItems(elem *apischema.Shape, a, b reflect.Value) bool {
	if a.UnsafePointer() == b.UnsafePointer() {
		return true
	}
	for i := range a.Len() {
		if !equal(elem, a.Index(i), b.Index(i)) {
			return false
		}
	}
	return true
}

func equalEntries(elem *apischema.Shape, a, b reflect.Value) bool {
	if x, ok := reflect.TypeAssert[map[string]string](a); ok {
		return maps.Equal(x, b.Interface().(map[string]string))
	}
	for key, value := range a.Seq2() {
		if !equal(elem, value, b.MapIndex(key)) {
			return false
		}
	}
	return true
}

// equalOpaque compares values with an encoding of their own, where different
// Go values can mean the same: times within one second, quantities, raw JSON.
func equalOpaque(a, b reflect.Value) bool {
	if x, ok := reflect.TypeAssert[resource.Quantity](a); ok {
		y, _ := reflect.TypeAssert[resource.Quantity](b)
		return x.String() == y.String()
	}
	if reflect.DeepEqual(a.Interface(), b.Interface()) {
		return true
	}
	x, errX := json.Marshal(a.Interface())
	y, errY := json.Marshal(b.Interface())
	if errX != nil || errY != nil {
		return false
	}
	const ambiguous = `{\` // only the order of keys and escapes let two compact texts mean the same
	if !bytes.ContainsAny(x, ambiguous) && !bytes.ContainsAny(y, ambiguous) {
		return bytes.Equal(x, y)
	}
	return reflect.DeepEqual(parsed(x), parsed(y))
}

// parsed returns an error as the value, so that it compares unequal to any JSON.
func parsed(data []byte) (decoded any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&decoded); err != nil {
		return err
	}
	return decoded
}
