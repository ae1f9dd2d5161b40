package rest

import (
	"fmt"
	"reflect"
	"strings"

	"kermo.dev/apiserver/internal/apischema"
)

// touched is the part of a struct that a merge patch can read or change. A field that maps to nil
// is touched as a whole; a nil touched is the whole struct.
type touched map[*apischema.Field]touched

func touchedFields(goType reflect.Type, patch map[string]any) touched {
	shape, fields := apischema.ShapeOf(goType), touched{}
	for key, value := range patch {
		if strings.HasPrefix(key, "$") {
			// $setElementOrder/NAME and $deleteFromPrimitiveList/NAME concern one list;
			// $patch and $retainKeys, the struct.
			_, name, found := strings.Cut(key, "/")
			if !found {
				return nil
			}
			key, value = name, nil
		}
		field := shape.Field(key)
		if field == nil {
			continue // decoding the result reports it
		}
		below, isObject := value.(map[string]any)
		if _, seen := fields[field]; !seen && isObject && field.Shape.Class == apischema.Struct && goType.FieldByIndex(field.Index).Type.Kind() == reflect.Struct {
			fields[field] = touchedFields(field.Shape.Go, below)
		} else {
			fields[field] = nil
		}
	}
	return fields
}

// copy sets the touched fields of obj to those of from. The two then share memory.
func (t touched) copy(obj, from Object) {
	t.copyValue(reflect.ValueOf(obj).Elem(), reflect.ValueOf(from).Elem())
}

func (t touched) copyValue(to, from reflect.Value) {
	if t == nil {
		to.Set(from)
	}
	for field, below := range t {
		below.copyValue(field.In(to), field.In(from))
	}
}

// dropNewer clears and reports the fields that are newer than the API level.
func dropNewer(obj Object) (unknown []error) {
	for _, path := range apischema.DropNewer(obj) {
		unknown = append(unknown, fmt.Errorf("unknown field %q", path))
	}
	return unknown
}
