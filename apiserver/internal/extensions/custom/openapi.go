package custom

import (
	"reflect"
	"slices"
	"strings"

	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	openapiv2 "k8s.io/apiextensions-apiserver/pkg/controller/openapi/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/kube-openapi/pkg/validation/spec"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"kermo.dev/apiserver/internal/apischema"
)

// describe returns the version's OpenAPI schema, and defines what that refers
// to. It parses the schema anew, so that publishing it does not keep it loaded.
func (v *version) describe(d *apischema.Definitions) (*spec.Schema, error) {
	s, err := v.parseStructure()
	if err != nil {
		return nil, err
	}
	v2 := d.Dialect == apischema.V2
	// Clients of v2 refuse any field that a schema with properties does not list.
	if v2 && (s.XPreserveUnknownFields || v.keepsUnknown) || len(structural.ValidateStructural(nil, s)) > 0 {
		return new(spec.Schema).Typed("object", ""), nil
	}
	var described *spec.Schema
	switch d.Dialect {
	case apischema.V2:
		described = openapiv2.ToStructuralOpenAPIV2(s).ToKubeOpenAPI()
		walkSchema(described, func(s *spec.Schema) { s.Default = nil })
	case apischema.V3:
		described = s.Unfold().ToKubeOpenAPI()
	case apischema.Bare:
		described = s.StripValueValidations().ToKubeOpenAPI()
	}
	walkSchema(described, func(s *spec.Schema) {
		embedded, _ := s.Extensions.GetBool("x-kubernetes-embedded-resource")
		if open, _ := s.Extensions.GetBool("x-kubernetes-preserve-unknown-fields"); !embedded || v2 && open {
			return
		}
		addObjectFields(d, s)
		for _, name := range []string{"kind", "apiVersion"} {
			if !slices.Contains(s.Required, name) {
				s.Required = append(slices.Clip(s.Required), name)
			}
		}
	})
	addObjectFields(d, described)
	var selectable []map[string]string
	for _, f := range v.SelectableFields {
		selectable = append(selectable, map[string]string{"fieldPath": strings.TrimPrefix(f.JSONPath, ".")})
	}
	if selectable != nil {
		described.AddExtension("x-kubernetes-selectable-fields", selectable)
	}
	return described, nil
}

func addObjectFields(d *apischema.Definitions, s *spec.Schema) {
	metadata := new(spec.Schema).WithDescription("Standard object metadata.")
	d.Link(metadata, d.Add(reflect.TypeFor[metav1.ObjectMeta]()))
	d.AddTypeMeta(s.SetProperty("metadata", *metadata))
}

// walkSchema visits every schema below s, and then s.
func walkSchema(s *spec.Schema, visit func(*spec.Schema)) {
	for name, property := range s.Properties {
		walkSchema(&property, visit)
		s.Properties[name] = property
	}
	if s.Items != nil && s.Items.Schema != nil {
		walkSchema(s.Items.Schema, visit)
	}
	if s.AdditionalProperties != nil && s.AdditionalProperties.Schema != nil {
		walkSchema(s.AdditionalProperties.Schema, visit)
	}
	visit(s)
}

func (v *version) newTypes() (managedfields.TypeConverter, error) {
	d := apischema.NewDefinitions(apischema.Bare)
	described, err := v.describe(d)
	if err != nil {
		return nil, err
	}
	d.Schemas[v.kind.Kind] = described
	d.MarkKind(v.kind.Kind, v.kind)
	return managedfields.NewTypeConverter(d.Schemas, v.keepsUnknown)
}

// versions are all those of one definition. As a type converter for managed
// fields, they load only the schemas that they meet.
type versions []*version

func (all versions) find(name string) *version {
	if i := slices.IndexFunc(all, func(v *version) bool { return v.Name == name }); i >= 0 {
		return all[i]
	}
	return nil
}

func (all versions) ObjectToTyped(obj runtime.Object, options ...typed.ValidationOptions) (*typed.TypedValue, error) {
	kind := obj.GetObjectKind().GroupVersionKind()
	v := all.find(kind.Version)
	if v == nil {
		return nil, runtime.NewNotRegisteredErrForKind("kermo", kind)
	}
	types, err := v.types()
	if err != nil {
		return nil, err
	}
	return types.ObjectToTyped(obj, options...)
}

func (versions) TypedToObject(value *typed.TypedValue) (runtime.Object, error) {
	return managedfields.NewDeducedTypeConverter().TypedToObject(value)
}
