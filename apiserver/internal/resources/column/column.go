// Package column builds the columns of `kubectl get`. Scripts cut these tables up, so headings and cells are
// spelled as upstream spells them.
package column

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"kermo.dev/apiserver/internal/rest"
)

// What stands in a cell that has no value.
const (
	None    = "<none>"
	Unset   = "<unset>"
	Unknown = "<unknown>"
)

// Text is a column of strings.
func Text[P any](name, description string, cell func(P) string) rest.Column[P] {
	return rest.Column[P]{Name: name, Description: description, Value: func(obj P, _ time.Time) any { return cell(obj) }}
}

// Timed is a column of strings that depend on the present time.
func Timed[P any](name, description string, cell func(P, time.Time) string) rest.Column[P] {
	return rest.Column[P]{Name: name, Description: description, Value: func(obj P, now time.Time) any { return cell(obj, now) }}
}

// Number is a column of integers.
func Number[P any, N int | int32 | int64](name, description string, cell func(P) N) rest.Column[P] {
	return rest.Column[P]{Name: name, Type: "integer", Description: description, Value: func(obj P, _ time.Time) any { return int64(cell(obj)) }}
}

// Flag is a column of booleans.
func Flag[P any](name, description string, cell func(P) bool) rest.Column[P] {
	return rest.Column[P]{Name: name, Type: "boolean", Description: description, Value: func(obj P, _ time.Time) any { return cell(obj) }}
}

// Wide shows a column only with -o wide.
func Wide[P any](c rest.Column[P]) rest.Column[P] {
	c.Wide = true
	return c
}

// Untyped declares a column as one of strings whatever its cells are, as upstream does with some.
func Untyped[P any](c rest.Column[P]) rest.Column[P] {
	c.Type = "string"
	return c
}

// Name is the object's name.
func Name[P metav1.Object]() rest.Column[P] {
	return AsName(Text("Name", "The object's name.", P.GetName))
}

// AsName marks a column whose cells kubectl may prefix with the kind.
func AsName[P any](c rest.Column[P]) rest.Column[P] {
	c.Format = "name"
	return c
}

// Age is the time since the object was created.
func Age[P metav1.Object]() rest.Column[P] {
	return Timed("Age", "The time since the object was created.", func(obj P, now time.Time) string {
		return Since(obj.GetCreationTimestamp().Time, now)
	})
}

// Table is the usual layout: the name, the plain columns, the age, and the wide columns.
func Table[P metav1.Object](columns ...rest.Column[P]) []rest.Column[P] {
	plain := len(columns)
	for plain > 0 && columns[plain-1].Wide {
		plain--
	}
	table := append([]rest.Column[P]{Name[P]()}, columns[:plain]...)
	return append(append(table, Age[P]()), columns[plain:]...)
}

// Containers lists the containers of a workload's template.
func Containers[P any](spec func(P) *corev1.PodSpec) rest.Column[P] {
	return Text("Containers", "The names of the template's containers.", func(obj P) string {
		return Join(spec(obj).Containers, func(c corev1.Container) string { return c.Name })
	})
}

// Images lists the images of a workload's template.
func Images[P any](spec func(P) *corev1.PodSpec) rest.Column[P] {
	return Text("Images", "The images of the template's containers.", func(obj P) string {
		return Join(spec(obj).Containers, func(c corev1.Container) string { return c.Image })
	})
}

// Selector shows which pods a workload owns.
func Selector[P any](selector func(P) *metav1.LabelSelector) rest.Column[P] {
	return Text("Selector", "The labels of the pods that belong to it.", func(obj P) string { return metav1.FormatLabelSelector(selector(obj)) })
}

// Since is the time from then to now in a few characters.
func Since(then, now time.Time) string {
	if then.IsZero() {
		return Unknown
	}
	return duration.HumanDuration(now.Sub(then))
}

// OrNone fills an empty cell.
func OrNone(cell string) string { return cmp.Or(cell, None) }

// Map returns the text of each item.
func Map[T any](items []T, text func(T) string) []string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = text(item)
	}
	return texts
}

// Join lists the text of each item with commas between.
func Join[T any](items []T, text func(T) string) string { return strings.Join(Map(items, text), ",") }

// FirstThree lists the start of a long list and counts the rest.
func FirstThree(items []string) string {
	if len(items) <= 3 {
		return strings.Join(items, ",")
	}
	return fmt.Sprintf("%s + %d more...", strings.Join(items[:3], ","), len(items)-3)
}

// Addresses returns the sorted addresses of a load balancer, each by its IP or else its host name.
func Addresses[T any](points []T, address func(T) (ip, hostname string)) []string {
	all := Map(points, func(point T) string { return cmp.Or(address(point)) })
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(s string) bool { return s == "" })
}

// Converted shows another version of a kind in the same columns.
func Converted[P, Q any](columns []rest.Column[Q], convert func(P) Q) []rest.Column[P] {
	converted := make([]rest.Column[P], len(columns))
	for i, c := range columns {
		converted[i] = rest.Column[P]{
			Name: c.Name, Type: c.Type, Format: c.Format, Description: c.Description, Wide: c.Wide,
			Value: func(obj P, now time.Time) any { return c.Value(convert(obj), now) },
		}
	}
	return converted
}
