package managed

import (
	"errors"
	"fmt"
	"reflect"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"sigs.k8s.io/structured-merge-diff/v6/fieldpath"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"kermo.dev/apiserver/internal/apischema"
)

func (t *Tracker) newStock() (*managedfields.FieldManager, error) {
	c := t.config
	types := c.Types
	if types == nil {
		types = &builtinTypes{own: c.GVK, ownType: reflect.TypeOf(t.empty())}
	}
	filters := map[fieldpath.APIVersion]fieldpath.Filter{fieldpath.APIVersion(t.apiVersion): stockFilter(c)}
	scheme := oneKindScheme{c}
	return managedfields.NewDefaultCRDFieldManager(types, scheme, scheme, scheme, c.GVK, c.GVK.GroupVersion(), c.Subresource, filters)
}

type filterChain []fieldpath.Filter

func (chain filterChain) Filter(set *fieldpath.Set) *fieldpath.Set {
	for _, filter := range chain {
		set = filter.Filter(set)
	}
	return set
}

func stockFilter(c Config) (chain filterChain) {
	for _, path := range c.Ignored {
		chain = append(chain, fieldpath.NewExcludeSetFilter(fieldpath.NewSet(fieldPath(path))))
	}
	var only []*fieldpath.SetMatcher
	for _, path := range c.Only {
		parts := make([]any, len(path))
		for i, name := range path {
			if parts[i] = name; name == anyItem {
				parts[i] = fieldpath.MatchAnyPathElement()
			}
		}
		only = append(only, fieldpath.MakePrefixMatcherOrDie(parts...))
	}
	if only != nil {
		chain = append(chain, fieldpath.NewIncludeMatcherFilter(only...))
	}
	return chain
}

func fieldPath(names []string) (path fieldpath.Path) {
	for _, name := range names {
		path = append(path, fieldpath.PathElement{FieldName: &name})
	}
	return path
}

// oneKindScheme is the little of a runtime.Scheme that the field manager uses.
type oneKindScheme struct{ config Config }

func (s oneKindScheme) New(schema.GroupVersionKind) (runtime.Object, error) {
	obj := s.config.New()
	obj.GetObjectKind().SetGroupVersionKind(s.config.GVK)
	return obj, nil
}

func (s oneKindScheme) Default(obj runtime.Object) {
	if s.config.Default != nil {
		s.config.Default(obj)
	}
}

func (s oneKindScheme) ConvertToVersion(in runtime.Object, target runtime.GroupVersioner) (runtime.Object, error) {
	from := in.GetObjectKind().GroupVersionKind()
	to, ok := target.(schema.GroupVersion)
	if ok && from == s.config.GVK {
		var err error
		if in, err = s.native(in); err != nil {
			return nil, err
		}
	}
	if ok && from.GroupVersion() == to {
		return in, nil
	}
	if !ok || s.config.Convert == nil {
		return nil, runtime.NewNotRegisteredGVKErrForTarget("kermo", from, target)
	}
	out, err := s.config.Convert(in, to)
	if err != nil {
		return nil, err
	}
	out.GetObjectKind().SetGroupVersionKind(to.WithKind(from.Kind))
	return out, nil
}

// native turns the outcome of a merge, which is unstructured, into the kind's Go type.
func (s oneKindScheme) native(in runtime.Object) (runtime.Object, error) {
	merged, ok := in.(*unstructured.Unstructured)
	if !ok || s.config.Types != nil {
		return in, nil
	}
	// Through JSON, since the reflective converter cuts numbers that overflow.
	data, err := json.Marshal(merged.Object)
	if err != nil {
		return nil, err
	}
	out := s.config.New()
	if err := json.Unmarshal(data, out); err != nil {
		return nil, apierrors.NewBadRequest(fmt.Sprintf("the applied object is not a %s: %v", s.config.GVK.Kind, err))
	}
	return out, nil
}

func (oneKindScheme) Convert(_, _, _ any) error {
	return errors.ErrUnsupported
}

func (oneKindScheme) ConvertFieldLabel(schema.GroupVersionKind, string, string) (string, string, error) {
	return "", "", errors.ErrUnsupported
}

// builtinTypes builds the schema of a built-in kind when it first meets one.
type builtinTypes struct {
	own     schema.GroupVersionKind
	ownType reflect.Type
}

// converters maps a Go type to its schema, shared by all of a kind's endpoints.
var converters sync.Map

func (b *builtinTypes) ObjectToTyped(obj runtime.Object, opts ...typed.ValidationOptions) (*typed.TypedValue, error) {
	kind, goType := obj.GetObjectKind().GroupVersionKind(), reflect.TypeOf(obj)
	if _, ok := obj.(runtime.Unstructured); ok {
		if kind != b.own {
			return nil, runtime.NewNotRegisteredErrForKind("kermo", kind)
		}
		goType = b.ownType
	}
	converter, ok := converters.Load(goType)
	if !ok {
		definitions := apischema.NewDefinitions(apischema.Bare)
		definitions.MarkKind(definitions.Add(goType), kind)
		built, err := managedfields.NewTypeConverter(definitions.Schemas, false)
		if err != nil {
			return nil, fmt.Errorf("building the schema of %s: %w", kind, err)
		}
		converter, _ = converters.LoadOrStore(goType, built)
	}
	return converter.(managedfields.TypeConverter).ObjectToTyped(obj, opts...)
}

func (*builtinTypes) TypedToObject(value *typed.TypedValue) (runtime.Object, error) {
	return managedfields.NewDeducedTypeConverter().TypedToObject(value)
}
