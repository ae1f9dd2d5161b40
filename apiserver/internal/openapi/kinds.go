package openapi

import (
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"
	"k8s.io/kube-openapi/pkg/validation/spec"

	"kermo.dev/apiserver/internal/apischema"
	"kermo.dev/apiserver/internal/rest"
)

// builder gathers the paths and definitions of one document.
type builder struct {
	*apischema.Definitions
	paths            object
	sharedParameters object // only in v2
}

func describe(dialect apischema.Dialect, kinds []*rest.Kind) *builder {
	b := &builder{Definitions: apischema.NewDefinitions(dialect), paths: object{}, sharedParameters: object{}}
	b.MarkKind(define[metav1.Status](b), schema.GroupVersionKind{Version: "v1", Kind: "Status"})
	for _, kind := range kinds {
		name, err := b.defineKind(kind)
		if err != nil {
			klog.ErrorS(err, "Leaving a kind out of OpenAPI", "kind", kind.GVK())
			continue
		}
		b.MarkKind(define[metav1.DeleteOptions](b), kind.GroupVersion.WithKind("DeleteOptions"))
		b.MarkKind(define[metav1.WatchEvent](b), kind.GroupVersion.WithKind("WatchEvent"))
		for _, e := range kind.Endpoints() {
			b.addEndpoint(kind, e, name)
		}
	}
	return b
}

func define[T any](b *builder) string { return b.Add(reflect.TypeFor[T]()) }

func (b *builder) defineKind(kind *rest.Kind) (string, error) {
	var name string
	if kind.Schema == nil {
		name = b.Add(reflect.TypeOf(kind.Endpoints()[0].New()))
	} else {
		s, err := kind.Schema(b.Definitions)
		if err != nil {
			return "", err
		}
		parts := strings.Split(kind.GroupVersion.Group, ".")
		slices.Reverse(parts)
		name = strings.Join(append(parts, kind.GroupVersion.Version, kind.Kind), ".")
		b.Schemas[name] = s
	}
	b.MarkKind(name, kind.GVK())
	return name, nil
}

// defineList describes the list of a kind, which needs no Go type of its own.
func (b *builder) defineList(kind *rest.Kind, item string) string {
	var element, metadata spec.Schema
	metadata.Description = "Standard list metadata."
	if b.Dialect != apischema.V2 && kind.Schema == nil {
		element.Default, metadata.Default = object{}, object{}
	}
	b.Link(&element, item)
	b.Link(&metadata, define[metav1.ListMeta](b))
	list := new(spec.Schema).Typed("object", "").WithDescription("A list of "+kind.Plural+".").WithRequired("items").
		SetProperty("items", *spec.ArrayProperty(&element).WithDescription("The " + kind.Plural + ".")).
		SetProperty("metadata", metadata)
	b.AddTypeMeta(list)
	const selectable = "x-kubernetes-selectable-fields"
	if fields, ok := b.Schemas[item].Extensions[selectable]; ok {
		list.AddExtension(selectable, fields)
	}
	name := strings.TrimSuffix(item, kind.Kind) + kind.ListKind
	b.Schemas[name] = list
	b.MarkKind(name, kind.GroupVersion.WithKind(kind.ListKind))
	return name
}
