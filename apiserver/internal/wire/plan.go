package wire

import (
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// shape is how one protobuf value is written as JSON.
type shape uint8

const (
	shapeString shape = iota
	shapeInt32
	shapeInt64
	shapeBool
	shapeBytes
	shapeStruct
	shapeTime
	shapeQuantity
	shapeFieldsV1
	shapeIntOrString
	shapeOpaque // decoded and encoded by the type's own code
)

type value struct {
	shape  shape
	fields *plan        // for shapeStruct
	goType reflect.Type // for shapeOpaque
	header string       // members that the JSON of a shapeStruct starts with, and protobuf has no place for
}

type member struct {
	value
	number int
	key    string // `"name":`; empty for a struct whose members stand in its parent

	repeated, mapped, pointer bool
	omitEmpty, omitZero       bool
}

// plan lists the members of a struct in the order in which encoding/json writes them.
type plan struct {
	members []member
	places  []int8 // for each field number, the index of its member, or -1
	// Sets of members, by index: those that are written even when absent, and those left out when empty.
	always, optional uint64
}

func (p *plan) add(m member) {
	for len(p.places) <= m.number {
		p.places = append(p.places, -1)
	}
	p.places[m.number] = int8(len(p.members))
	plain := !m.repeated && !m.mapped && !m.pointer
	switch bit := uint64(1) << len(p.members); {
	case plain && (m.omitZero || m.omitEmpty && m.shape <= shapeBytes):
		p.optional |= bit
	case plain || !m.omitEmpty:
		p.always |= bit
	}
	p.members = append(p.members, m)
}

var (
	plansMu sync.Mutex
	plans   = map[reflect.Type]*plan{}
)

// valueOf must be called with plansMu held.
func valueOf(t reflect.Type) value {
	switch t {
	case reflect.TypeFor[metav1.Time]():
		return value{shape: shapeTime}
	case reflect.TypeFor[resource.Quantity]():
		return value{shape: shapeQuantity}
	case reflect.TypeFor[metav1.FieldsV1]():
		return value{shape: shapeFieldsV1}
	case reflect.TypeFor[intstr.IntOrString]():
		return value{shape: shapeIntOrString}
	}
	pointer := reflect.PointerTo(t)
	isMessage := pointer.Implements(reflect.TypeFor[Message]())
	if isMessage && (t.Kind() != reflect.Struct || pointer.Implements(reflect.TypeFor[json.Marshaler]())) {
		return value{shape: shapeOpaque, goType: t}
	}
	switch t.Kind() {
	case reflect.String:
		return value{shape: shapeString}
	case reflect.Int32:
		return value{shape: shapeInt32}
	case reflect.Int64:
		return value{shape: shapeInt64}
	case reflect.Bool:
		return value{shape: shapeBool}
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return value{shape: shapeBytes}
		}
	case reflect.Struct:
		if fields := planOf(t); fields != nil {
			return value{shape: shapeStruct, fields: fields}
		}
	}
	return value{shape: shapeOpaque, goType: t}
}

// planOf returns nil for a struct that only its own code can encode.
func planOf(t reflect.Type) *plan {
	if known, ok := plans[t]; ok {
		return known
	}
	plans[t] = nil // a type that contains itself is opaque there
	p := new(plan)
	for field := range t.Fields() {
		if field.Type == reflect.TypeFor[metav1.TypeMeta]() {
			continue // not in the message
		}
		if field.Type.Name() == "CSINodeStatus" {
			continue // newer than the API level, and would show as {} although it is always empty
		}
		m, ok := memberOf(field)
		if !ok || len(p.members) == 64 {
			return nil
		}
		p.add(m)
	}
	plans[t] = p
	return p
}

func memberOf(field reflect.StructField) (member, bool) {
	proto := strings.Split(field.Tag.Get("protobuf"), ",")
	options := strings.Split(field.Tag.Get("json"), ",")
	if len(proto) < 2 || options[0] == "-" {
		return member{}, false
	}
	number, err := strconv.Atoi(proto[1])
	if err != nil {
		return member{}, false
	}
	m := member{number: number, omitEmpty: slices.Contains(options[1:], "omitempty"), omitZero: slices.Contains(options[1:], "omitzero")}
	t := field.Type
	switch {
	case t.Kind() == reflect.Pointer:
		m.pointer, t = true, t.Elem()
	case t.Kind() == reflect.Map:
		m.mapped, t = true, t.Elem()
	case t.Kind() == reflect.Slice && t.Elem().Kind() != reflect.Uint8:
		if reflect.PointerTo(t).Implements(reflect.TypeFor[Message]()) {
			return member{}, false // a list that is a message of its own
		}
		m.repeated, t = true, t.Elem()
	}
	m.value = valueOf(t)
	if field.Name == "VolumeClaimTemplates" { // upstream adds these, and GitOps tools compare them
		m.header = `"kind":"PersistentVolumeClaim","apiVersion":"v1"`
	}
	switch {
	case m.shape == shapeOpaque && !reflect.PointerTo(t).Implements(reflect.TypeFor[Message]()):
		return member{}, false
	case m.omitZero && m.shape != shapeTime:
		return member{}, false
	case options[0] != "":
		m.key = strconv.Quote(options[0]) + ":"
	case !field.Anonymous:
		m.key = strconv.Quote(field.Name) + ":"
	case m.shape != shapeStruct || m.pointer:
		return member{}, false
	}
	return m, true
}
