package apischema

import (
	"reflect"
	"strconv"

	"k8s.io/apimachinery/pkg/runtime"
)

// DropNewer clears the fields of a typed object that the served API level does
// not have, and returns their JSON paths, such as "spec.containers[0].name".
// It writes to obj only where there is such a field.
func DropNewer(obj runtime.Object) []string {
	if _, ok := obj.(runtime.Unstructured); ok {
		return nil
	}
	v := reflect.ValueOf(obj)
	paths := dropNewer(ShapeOf(v.Type()), v)
	for i := range paths {
		paths[i] = paths[i][1:] // the leading dot
	}
	return paths
}

// dropNewer builds paths on its way back, so that a clean object allocates nothing.
func dropNewer(s *Shape, v reflect.Value) (paths []string) {
	if v = reflect.Indirect(v); !s.leadsToNewer || !v.IsValid() {
		return nil
	}
	switch s.Class {
	case Struct:
		for i := range s.newer {
			if value := s.newer[i].In(v); !value.IsZero() {
				value.SetZero()
				paths = append(paths, "."+s.newer[i].Name)
			}
		}
		for i := range s.Fields {
			if f := &s.Fields[i]; f.Shape.leadsToNewer {
				for _, below := range dropNewer(f.Shape, f.In(v)) {
					paths = append(paths, "."+f.Name+below)
				}
			}
		}
	case List:
		for i := range v.Len() {
			for _, below := range dropNewer(s.Elem, v.Index(i)) {
				paths = append(paths, "["+strconv.Itoa(i)+"]"+below)
			}
		}
	case Map:
		return dropNewerInMap(s.Elem, v)
	default:
	}
	return paths
}

// dropNewerInMap works on copies, since a map's values cannot be changed in place.
func dropNewerInMap(elem *Shape, v reflect.Value) (paths []string) {
	for entry := v.MapRange(); entry.Next(); {
		value := reflect.New(v.Type().Elem()).Elem()
		value.SetIterValue(entry)
		for _, below := range dropNewer(elem, value) {
			v.SetMapIndex(entry.Key(), value)
			paths = append(paths, "."+entry.Key().String()+below)
		}
	}
	return paths
}
