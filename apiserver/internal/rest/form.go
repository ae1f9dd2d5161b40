package rest

import (
	"encoding/json"
	"fmt"
	"reflect"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kjson "sigs.k8s.io/json"

	"kermo.dev/apiserver/internal/apischema"
	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/wire"
)

// form is how the objects of one kind are encoded and shown.
//
// Between the store and the answer an object travels as a "message": its protobuf encoding with no
// envelope, or, for a type that has none, its complete JSON.
type form struct {
	kind     schema.GroupVersionKind
	listKind string
	goType   reflect.Type
	protobuf bool

	envelope   wire.Envelope
	transcoder *wire.Transcoder
	typeMeta   string // kind and apiVersion as JSON members
	// jsonHead starts the message of a custom object that needs no conversion to this version.
	jsonHead []byte

	prune         func(Object) ([]string, error)
	defaults      func(Object)
	columns       []Column[Object]
	rowConditions func(Object) []metav1.TableRowCondition
}

func newForm(kind schema.GroupVersionKind, goType reflect.Type) *form {
	apiVersion := kind.GroupVersion().String()
	return &form{
		kind: kind, listKind: kind.Kind + "List", goType: goType, columns: defaultColumns,
		protobuf:   reflect.PointerTo(goType).Implements(reflect.TypeFor[wire.Message]()),
		envelope:   wire.NewEnvelope(apiVersion, kind.Kind),
		transcoder: wire.NewTranscoder(goType),
		typeMeta:   typeMeta(apiVersion, kind.Kind),
	}
}

func typeMeta(apiVersion, kind string) string {
	return fmt.Sprintf(`"kind":%q,"apiVersion":%q`, kind, apiVersion)
}

var statusForm = newForm(schema.GroupVersionKind{Version: "v1", Kind: "Status"}, reflect.TypeFor[metav1.Status]())

func (f *form) endpoint(subresource string, verbs []string, serve func(*exchange) error) *Endpoint {
	return &Endpoint{
		Subresource: subresource, Kind: f.kind, Verbs: verbs, form: f, serve: serve,
		New: func() runtime.Object { return f.new() },
	}
}

// new returns an empty object. Only an unstructured one says what kind it is.
func (f *form) new() Object {
	obj := reflect.New(f.goType).Interface().(Object)
	if !f.protobuf {
		obj.GetObjectKind().SetGroupVersionKind(f.kind)
	}
	return obj
}

func (f *form) model() *budget.Model { return budget.ModelOf(f.goType) }

func (f *form) setDefaults(obj runtime.Object) {
	if f.defaults != nil {
		f.defaults(obj.(Object))
	}
}

// normalize prunes and defaults a decoded object, and returns the paths of what it pruned.
func (f *form) normalize(obj Object) (unknown []string, err error) {
	if f.protobuf {
		obj.GetObjectKind().SetGroupVersionKind(schema.GroupVersionKind{})
	}
	switch {
	case f.prune != nil:
		if unknown, err = f.prune(obj); err != nil {
			return nil, err
		}
	case f.protobuf:
		unknown = apischema.DropNewer(obj)
	}
	f.setDefaults(obj)
	return unknown, nil
}

func (f *form) marshal(obj runtime.Object) ([]byte, error) {
	if f.protobuf {
		return obj.(wire.Message).Marshal()
	}
	return json.Marshal(obj.(*unstructured.Unstructured).Object)
}

func (f *form) unmarshal(message []byte) (Object, error) {
	if f.protobuf {
		obj := f.new()
		return obj, obj.(wire.Message).Unmarshal(message)
	}
	obj := new(unstructured.Unstructured)
	return obj, kjson.UnmarshalCaseSensitivePreserveInts(message, &obj.Object)
}

// fromJSON also returns the unknown and repeated fields that it met.
func (f *form) fromJSON(data []byte) (Object, []error, error) {
	if f.protobuf {
		obj := f.new()
		strict, err := kjson.UnmarshalStrict(data, obj)
		return obj, strict, err
	}
	obj := new(unstructured.Unstructured)
	strict, err := kjson.UnmarshalStrict(data, &obj.Object)
	return obj, strict, err
}

// fromEnvelope returns the object with the kind that the envelope names.
func (f *form) fromEnvelope(data []byte) (Object, error) {
	meta, message, err := wire.Unwrap(data)
	if err != nil {
		return nil, err
	}
	obj, err := f.unmarshal(message)
	obj.GetObjectKind().SetGroupVersionKind(schema.FromAPIVersionAndKind(meta.APIVersion, meta.Kind))
	return obj, err
}

// appendJSON appends a message as JSON. The items of a built-in list go without their kind.
func (f *form) appendJSON(dst, message []byte, asItem bool) ([]byte, error) {
	switch {
	case !f.protobuf:
		return append(dst, message...), nil
	case asItem:
		return f.transcoder.Append(dst, "", message)
	}
	return f.transcoder.Append(dst, f.typeMeta, message)
}

// metadata returns the protobuf message of an object's PartialObjectMetadata.
func (f *form) metadata(message []byte) ([]byte, error) {
	if f.protobuf {
		return wire.MetadataOnly(message)
	}
	var partial metav1.PartialObjectMetadata
	if err := kjson.UnmarshalCaseSensitivePreserveInts(message, &partial); err != nil {
		return nil, err
	}
	return partial.Marshal()
}
