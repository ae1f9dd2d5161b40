package custom

import (
	"errors"
	"fmt"
	"sync"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/defaulting"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/objectmeta"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/managedfields"
)

type object = *unstructured.Unstructured

// version is one version of a definition. A parsed schema is many times larger
// than an encoded one, and most are never used, so it stays encoded until then.
type version struct {
	crdv1.CustomResourceDefinitionVersion // without its Schema
	kind                                  schema.GroupVersionKind
	// keepsUnknown is the switch of definitions made through v1beta1.
	keepsUnknown bool
	encoded      []byte

	structure func() (*structural.Structural, error)
	validator func() (*validator, error)
	types     func() (managedfields.TypeConverter, error)
}

func newVersion(d *crd, declared crdv1.CustomResourceDefinitionVersion, kind string) *version {
	v := &version{
		CustomResourceDefinitionVersion: declared, keepsUnknown: d.Spec.PreserveUnknownFields,
		kind: schema.GroupVersionKind{Group: d.Spec.Group, Version: declared.Name, Kind: kind},
	}
	var err error
	if v.Schema != nil && v.Schema.OpenAPIV3Schema != nil {
		v.encoded, err = v.Schema.OpenAPIV3Schema.Marshal()
	}
	v.Schema = nil
	v.structure = sync.OnceValues(func() (*structural.Structural, error) {
		s, parseErr := v.parseStructure()
		if err := errors.Join(err, parseErr); err != nil {
			return nil, fmt.Errorf("reading the schema of %s: %w", v.kind, err)
		}
		return s, nil
	})
	v.validator = sync.OnceValues(v.newValidator)
	v.types = sync.OnceValues(v.newTypes)
	return v
}

func (v *version) parseSchema() (*apiextensions.JSONSchemaProps, error) {
	if v.encoded == nil {
		return &apiextensions.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)}, nil
	}
	var external crdv1.JSONSchemaProps
	if err := external.Unmarshal(v.encoded); err != nil {
		return nil, err
	}
	var internal apiextensions.JSONSchemaProps
	err := crdv1.Convert_v1_JSONSchemaProps_To_apiextensions_JSONSchemaProps(&external, &internal, nil)
	return &internal, err
}

func (v *version) parseStructure() (*structural.Structural, error) {
	props, err := v.parseSchema()
	if err != nil {
		return nil, err
	}
	s, err := structural.NewStructural(props)
	if err != nil {
		return nil, err
	}
	return s, defaulting.PruneDefaults(s)
}

// coerce removes what the schema does not know, and returns the paths of that.
// Malformed metadata is an error unless lenient is set, which drops it.
func (v *version) coerce(obj object, lenient bool) ([]string, error) {
	s, err := v.structure()
	if err != nil {
		return nil, err
	}
	metadata, found, unknown, err := objectmeta.GetObjectMetaWithOptions(obj.Object,
		objectmeta.ObjectMetaOptions{DropMalformedFields: lenient, ReturnUnknownFieldPaths: !lenient})
	if err != nil {
		return nil, err
	}
	if found {
		if err := objectmeta.SetObjectMeta(obj.Object, metadata); err != nil {
			return nil, err
		}
	}
	if !v.keepsUnknown {
		unknown = append(unknown, pruning.PruneWithOptions(obj.Object, s, true, structural.UnknownFieldPathOptions{TrackUnknownFieldPaths: !lenient})...)
		defaulting.PruneNonNullableNullsWithoutDefaults(obj.Object, s)
	}
	invalid, embedded := objectmeta.CoerceWithOptions(nil, obj.Object, s, false,
		objectmeta.CoerceOptions{DropInvalidFields: lenient, ReturnUnknownFieldPaths: !lenient})
	if invalid != nil {
		return nil, invalid
	}
	return append(unknown, embedded...), nil
}

// setDefaults cannot fail: with a schema that does not load, pruning has refused the object.
func (v *version) setDefaults(obj object) {
	if s, err := v.structure(); err == nil {
		defaulting.Default(obj.Object, s)
	}
}

// normalize prunes and defaults an object that cannot be refused.
func (v *version) normalize(obj object) {
	if _, err := v.coerce(obj, true); err == nil {
		v.setDefaults(obj)
	}
}
