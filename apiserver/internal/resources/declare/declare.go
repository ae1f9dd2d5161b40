// Package declare has the pieces from which the built-in kinds put their declarations together.
package declare

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/rest"
)

// Namespaced names a resource whose objects live in namespaces.
func Namespaced(version schema.GroupVersion, plural string, shortNames ...string) rest.Names {
	return rest.Names{GroupVersion: version, Plural: plural, ShortNames: shortNames, Namespaced: true}
}

// ClusterWide names a resource whose objects have no namespace.
func ClusterWide(version schema.GroupVersion, plural string, shortNames ...string) rest.Names {
	return rest.Names{GroupVersion: version, Plural: plural, ShortNames: shortNames}
}

// InAll makes `kubectl get all` show a resource.
func InAll(names rest.Names) rest.Names {
	names.Categories = []string{"all"}
	return names
}

// AnyName allows every name that can stand in a URL.
func AnyName(name string, prefix bool) []string {
	if prefix {
		return content.IsPathSegmentPrefix(name)
	}
	return content.IsPathSegmentName(name)
}

// Rules are the checks of a kind or of one of its subresources. Each may be nil.
type Rules[T any] struct {
	// Always holds for every version of an object. An update is forgiven the faults that were there before.
	Always   func(f check.Field, obj *T)
	OnCreate func(f check.Field, obj *T)
	OnUpdate func(f check.Field, obj, old *T)
	// Warnings looks at a valid object. Where a kind counts generations, it looks once at each.
	Warnings func(f check.Field, obj *T)
	// AnyFinalizer spares the kind the rule that a third party's finalizer needs a domain.
	AnyFinalizer bool
}

// Validate is the rules as a hook of a declaration.
func (r Rules[T]) Validate(c *rest.Call, obj, old *T) field.ErrorList {
	found := check.Run(func(f check.Field) {
		valid := f.Passes(func() { r.apply(f, obj, old) })
		if valid && r.Warnings != nil && (old == nil || generation(obj) == 0 || generation(obj) != generation(old)) {
			r.Warnings(f, obj)
		}
	})
	for _, text := range found.Warnings {
		c.Warn(text)
	}
	return found.Errors
}

func (r Rules[T]) apply(f check.Field, obj, old *T) {
	if !r.AnyFinalizer {
		finalizers(f, obj, old)
	}
	if old == nil {
		if r.Always != nil {
			r.Always(f, obj)
		}
		if r.OnCreate != nil {
			r.OnCreate(f, obj)
		}
		return
	}
	if r.Always != nil {
		check.Ratchet(f, obj, old, r.Always)
	}
	if r.OnUpdate != nil {
		r.OnUpdate(f, obj, old)
	}
}

func finalizers[T any](f check.Field, obj, old *T) {
	for i, name := range any(obj).(metav1.Object).GetFinalizers() {
		if !strings.Contains(name, "/") && (old == nil || !slices.Contains(any(old).(metav1.Object).GetFinalizers(), name)) {
			check.Finalizer(f.At("metadata.finalizers").Index(i), name)
		}
	}
}

func generation[T any](obj *T) int64 { return any(obj).(metav1.Object).GetGeneration() }

// Always is the hook for a kind that has the same rules on create and on update.
func Always[T any](rules func(check.Field, *T)) func(*rest.Call, *T, *T) field.ErrorList {
	return Rules[T]{Always: rules}.Validate
}

// KeepMetadata is the Prepare of a subresource through which labels, annotations, owners and finalizers
// cannot be changed.
func KeepMetadata[P metav1.Object](_ *rest.Call, obj, old P) {
	metav1.ResetObjectMetaForStatus(obj, old)
}
