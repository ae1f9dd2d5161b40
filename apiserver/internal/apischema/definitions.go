package apischema

import (
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

// Dialect selects the flavour of the schemas that Definitions builds.
type Dialect uint8

// The dialects.
const (
	Bare Dialect = iota // OpenAPI v3 without descriptions, for server-side apply
	V3
	V2
)

// Definitions collects the OpenAPI schemas of Go types and of all that they refer to.
type Definitions struct {
	Dialect Dialect
	Schemas map[string]*spec.Schema
}

// NewDefinitions returns an empty collection.
func NewDefinitions(dialect Dialect) *Definitions {
	return &Definitions{Dialect: dialect, Schemas: map[string]*spec.Schema{}}
}

// DefinitionName gives a type's OpenAPI name, such as io.k8s.api.core.v1.Pod.
func DefinitionName(t reflect.Type) string {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	host, rest, _ := strings.Cut(t.PkgPath(), "/")
	parts := strings.Split(host, ".")
	slices.Reverse(parts)
	return strings.Join(parts, ".") + "." + strings.ReplaceAll(rest, "/", ".") + "." + t.Name()
}

// Add defines the struct type t and returns its name.
func (d *Definitions) Add(t reflect.Type) string {
	shape := ShapeOf(t)
	name := DefinitionName(shape.Go)
	if d.Schemas[name] != nil {
		return name
	}
	s := &spec.Schema{}
	d.Schemas[name] = s
	s.Description = d.describe(shape.Go, "")
	if shape.Class == Opaque {
		d.defineOpaque(s, shape.Go)
	} else {
		d.defineStruct(s, shape)
	}
	return name
}

// MarkKind records that the named definition is the schema of a kind.
func (d *Definitions) MarkKind(name string, kind schema.GroupVersionKind) {
	const extension = "x-kubernetes-group-version-kind"
	s := d.Schemas[name]
	kinds, _ := s.Extensions[extension].([]any)
	entry := map[string]any{"group": kind.Group, "version": kind.Version, "kind": kind.Kind}
	if !slices.ContainsFunc(kinds, func(known any) bool { return reflect.DeepEqual(known, entry) }) {
		s.AddExtension(extension, append(kinds, entry))
	}
}

// Ref returns the reference to the named definition.
func (d *Definitions) Ref(name string) string {
	if d.Dialect == V2 {
		return "#/definitions/" + name
	}
	return "#/components/schemas/" + name
}

// Link makes s refer to the named definition. OpenAPI v3 allows nothing beside
// a reference, so there one that has company is wrapped.
func (d *Definitions) Link(s *spec.Schema, name string) {
	if d.Dialect == V2 || reflect.ValueOf(*s).IsZero() {
		s.Ref = spec.MustCreateRef(d.Ref(name))
	} else {
		s.AllOf = []spec.Schema{*spec.RefSchema(d.Ref(name))}
	}
}

func (d *Definitions) describe(t reflect.Type, field string) string {
	if d.Dialect == Bare {
		return ""
	}
	if documented, ok := reflect.New(t).Interface().(interface{ SwaggerDoc() map[string]string }); ok {
		return documented.SwaggerDoc()[field]
	}
	return ""
}

func (d *Definitions) defineOpaque(s *spec.Schema, t reflect.Type) {
	value := reflect.New(t).Interface()
	s.Type = []string{"object"}
	if typed, ok := value.(interface {
		OpenAPISchemaType() []string
		OpenAPISchemaFormat() string
	}); ok {
		s.Type, s.Format = typed.OpenAPISchemaType(), typed.OpenAPISchemaFormat()
	}
	if union, ok := value.(interface{ OpenAPIV3OneOfTypes() []string }); ok && d.Dialect != V2 {
		s.Type = nil
		for _, name := range union.OpenAPIV3OneOfTypes() {
			s.OneOf = append(s.OneOf, spec.Schema{SchemaProps: spec.SchemaProps{Type: []string{name}}})
		}
	}
}

func (d *Definitions) defineStruct(s *spec.Schema, shape *Shape) {
	s.Type = []string{"object"}
	addExtensions(s, shape.facts)
	// Strict clients take the order of required fields as the order of arguments.
	declared := slices.SortedFunc(slices.Values(shape.Fields), func(a, b Field) int { return slices.Compare(a.Index, b.Index) })
	for _, f := range declared {
		var property spec.Schema
		property.Description = d.describe(f.owner, f.Name)
		addExtensions(&property, f.facts)
		d.fill(&property, f.Shape, f.Default())
		s.SetProperty(f.Name, property)
		if f.facts.has("required") {
			s.Required = append(s.Required, f.Name)
		}
	}
}

func (d *Definitions) fill(s *spec.Schema, shape *Shape, defaultValue any) {
	if d.Dialect != V2 {
		s.Default = defaultValue
	}
	switch shape.Class {
	case Struct, Opaque:
		d.Link(s, d.Add(shape.Go))
	case Bytes:
		s.Typed("string", "byte")
	case List:
		s.Type = []string{"array"}
		s.Items = &spec.SchemaOrArray{Schema: d.element(shape)}
	case Map:
		s.Type = []string{"object"}
		s.AdditionalProperties = &spec.SchemaOrBool{Allows: true, Schema: d.element(shape)}
	case Scalar:
		s.Typed(ScalarType(shape.Go.Kind()))
		for _, value := range shape.facts.list("enum") {
			s.Enum = append(s.Enum, value)
		}
	}
}

func (d *Definitions) element(container *Shape) *spec.Schema {
	s := &spec.Schema{}
	d.fill(s, container.Elem, container.Elem.zero())
	return s
}

// ScalarType gives the OpenAPI type and format of a Go kind.
func ScalarType(kind reflect.Kind) (name, format string) {
	switch kind {
	case reflect.String:
		return "string", ""
	case reflect.Bool:
		return "boolean", ""
	case reflect.Float64:
		return "number", "double"
	case reflect.Int64:
		return "integer", "int64"
	default:
		return "integer", "int32"
	}
}

var extensionNames = map[string]string{
	"list":          "x-kubernetes-list-type",
	"map":           "x-kubernetes-map-type",
	"patchStrategy": "x-kubernetes-patch-strategy",
	"patchMergeKey": "x-kubernetes-patch-merge-key",
}

func addExtensions(s *spec.Schema, f facts) {
	for fact, extension := range extensionNames {
		if value, ok := f.lookup(fact); ok {
			s.AddExtension(extension, value)
		}
	}
	var keys []any
	for _, key := range f.list("keys") {
		keys = append(keys, key)
	}
	if keys != nil {
		s.AddExtension("x-kubernetes-list-map-keys", keys)
	}
}

// AddTypeMeta gives the schema of an object its apiVersion and kind.
func (d *Definitions) AddTypeMeta(s *spec.Schema) {
	for _, name := range []string{"apiVersion", "kind"} {
		s.SetProperty(name, *spec.StringProperty().WithDescription(d.describe(reflect.TypeFor[metav1.TypeMeta](), name)))
	}
}
