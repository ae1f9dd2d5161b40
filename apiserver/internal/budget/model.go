package budget

import (
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
)

// maxDepth is the JSON decoder's limit. Generated protobuf code has none.
const maxDepth = 10000

// Model is what the cost of a body depends on in the Go type that it is decoded into.
type Model struct {
	top message
	// widest is the size of the largest item of any list in the type, and widestValue that of any map.
	widest, widestValue int64
}

// message holds the fields by their protobuf number.
type message map[protowire.Number]member

type member struct {
	message  message // nil for a scalar
	itemSize int64   // zero unless it is a list
	packed   bool    // a list of numbers, of which one field can hold many
	json     bool    // bytes that will be parsed
}

var models sync.Map

// ModelOf returns the model of a struct type.
func ModelOf(t reflect.Type) *Model {
	if known, ok := models.Load(t); ok {
		return known.(*Model)
	}
	m := new(Model)
	m.top = m.messageOf(t, map[reflect.Type]message{})
	models.Store(t, m)
	return m
}

func (m *Model) messageOf(t reflect.Type, seen map[reflect.Type]message) message {
	if known, ok := seen[t]; ok {
		return known
	}
	fields := message{}
	seen[t] = fields
	if t.Name() == "FieldsV1" {
		fields[1] = member{json: true}
		return fields
	}
	for field := range t.Fields() {
		_, tag, _ := strings.Cut(field.Tag.Get("protobuf"), ",")
		tag, _, _ = strings.Cut(tag, ",")
		if number, err := strconv.ParseInt(tag, 10, 32); err == nil {
			each := m.memberOf(field.Type, seen)
			each.json = field.Name == "Raw"
			fields[protowire.Number(number)] = each
		}
	}
	return fields
}

func (m *Model) memberOf(t reflect.Type, seen map[reflect.Type]message) member {
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return m.memberOf(t.Elem(), seen)
	case kind == reflect.Struct:
		return member{message: m.messageOf(t, seen)}
	case kind == reflect.Map:
		value := m.memberOf(t.Elem(), seen)
		size := int64(t.Elem().Size())
		m.widestValue = max(m.widestValue, size)
		return member{message: message{2: value}, itemSize: size * perItemSize / perObjectItemSize} // no entry gets defaults
	case kind != reflect.Slice || t.Elem().Kind() == reflect.Uint8:
		return member{}
	}
	list := m.memberOf(t.Elem(), seen)
	list.itemSize, list.packed = int64(t.Elem().Size()), list.message == nil && t.Elem().Kind() != reflect.String && t.Elem().Kind() != reflect.Slice
	m.widest = max(m.widest, list.itemSize)
	if reflect.PointerTo(t).Implements(reflect.TypeFor[interface{ Unmarshal([]byte) error }]()) {
		return member{message: message{1: list}} // a list that is a message of its own
	}
	return list
}

var errMalformed = errors.New("malformed protobuf")

// Protobuf is the cost of a message of the model's kind. What it cannot read must not be decoded, since generated
// code is more lenient, and could find items that were not counted.
func (m *Model) Protobuf(data []byte) (int64, error) {
	cost, err := m.top.cost(data, 1)
	return cost + int64(len(data))*perByte, err
}

func (m message) cost(data []byte, depth int) (cost int64, err error) {
	if depth > maxDepth {
		return 0, fmt.Errorf("protobuf exceeds the greatest depth of %d", maxDepth)
	}
	for len(data) > 0 {
		number, kind, tagSize := protowire.ConsumeTag(data)
		if tagSize < 0 {
			return 0, errMalformed
		}
		var value []byte
		var size int
		if kind == protowire.BytesType {
			value, size = protowire.ConsumeBytes(data[tagSize:])
		} else {
			size = protowire.ConsumeFieldValue(number, kind, data[tagSize:])
		}
		if size < 0 {
			return 0, errMalformed
		}
		data = data[tagSize+size:]

		field := m[number]
		switch {
		case field.json:
			cost += UntypedJSON(value)
		case field.message != nil:
			inner, err := field.message.cost(value, depth+1)
			if err != nil {
				return 0, err
			}
			if cost += inner; inner > 0 || field.itemSize > 0 {
				cost += perValue + perObjectItemSize*field.itemSize
			}
		case field.packed:
			cost += perValue * int64(max(len(value), 1))
		case field.itemSize > 0:
			cost += perValue + perItemSize*field.itemSize
		case len(value) > 0:
			cost += perValue / 2
		}
	}
	return cost, nil
}
