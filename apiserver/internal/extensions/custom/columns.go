package custom

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"time"

	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/util/jsonpath"

	"kermo.dev/apiserver/internal/rest"
)

func (v *version) columns() []rest.Column[object] {
	columns := []rest.Column[object]{{Name: "Name", Format: "name", Value: func(obj object, _ time.Time) any { return obj.GetName() }}}
	declared := v.AdditionalPrinterColumns
	if len(declared) == 0 {
		declared = []crdv1.CustomResourceColumnDefinition{{Name: "Age", Type: "date", JSONPath: ".metadata.creationTimestamp"}}
	}
	for _, c := range declared {
		columns = append(columns, rest.Column[object]{
			Name: c.Name, Type: c.Type, Format: c.Format, Wide: c.Priority > 0, Value: cellOf(c),
			Description: cmp.Or(c.Description, "The value at "+c.JSONPath),
		})
	}
	return columns
}

// cellOf returns a function that gives nil for a value that is missing or of another type.
func cellOf(column crdv1.CustomResourceColumnDefinition) func(object, time.Time) any {
	// A parsed path keeps state while it runs, so each reader takes its own.
	paths := sync.Pool{New: func() any {
		path := jsonpath.New(column.Name).AllowMissingKeys(true)
		if path.Parse("{"+column.JSONPath+"}") != nil {
			return nil
		}
		return path
	}}
	return func(obj object, now time.Time) any {
		path, ok := paths.Get().(*jsonpath.JSONPath)
		if !ok {
			return nil
		}
		defer paths.Put(path)
		results, err := path.FindResults(obj.Object)
		if err != nil || len(results) == 0 || len(results[0]) == 0 {
			return nil
		}
		value := results[0][0].Interface()
		if column.Type != "string" || value == nil {
			return typedCell(column.Type, value, now)
		}
		var text strings.Builder
		if path.PrintResults(&text, []reflect.Value{reflect.ValueOf(value)}) != nil {
			return nil
		}
		return text.String()
	}
}

func typedCell(columnType string, value any, now time.Time) any {
	switch value := value.(type) {
	case int64:
		if columnType == "integer" || columnType == "number" {
			return value
		}
	case float64:
		return map[string]any{"integer": int64(value), "number": value}[columnType]
	case bool:
		if columnType == "boolean" {
			return value
		}
	case string:
		if columnType == "date" {
			if then, err := time.Parse(time.RFC3339, value); err == nil {
				return duration.HumanDuration(now.Sub(then))
			}
			return "<invalid>"
		}
	}
	return nil
}

// selectable returns the fields that selectors can name.
func (v *version) selectable() map[string]func(object) string {
	fields := map[string]func(object) string{}
	for _, f := range v.SelectableFields {
		path := splitPath(f.JSONPath)
		fields[strings.Join(path, ".")] = func(obj object) string {
			if value, _, _ := unstructured.NestedFieldNoCopy(obj.Object, path...); value != nil {
				return fmt.Sprint(value)
			}
			return ""
		}
	}
	return fields
}

func (v *version) scale() *rest.Scale[object] {
	if v.Subresources == nil || v.Subresources.Scale == nil {
		return nil
	}
	paths := v.Subresources.Scale
	desiredPath := splitPath(paths.SpecReplicasPath)
	return &rest.Scale[object]{
		Path: desiredPath,
		Set: func(obj object, desired int32) error {
			return unstructured.SetNestedField(obj.Object, int64(desired), desiredPath...)
		},
		Get: func(obj object) (_, _ int32, selector string, err error) {
			desired, _, err := unstructured.NestedInt64(obj.Object, desiredPath...)
			if err != nil {
				return 0, 0, "", err
			}
			current, _, err := unstructured.NestedInt64(obj.Object, splitPath(paths.StatusReplicasPath)...)
			if err == nil && paths.LabelSelectorPath != nil {
				selector, _, err = unstructured.NestedString(obj.Object, splitPath(*paths.LabelSelectorPath)...)
			}
			return int32(desired), int32(current), selector, err
		},
	}
}
