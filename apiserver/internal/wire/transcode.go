package wire

import (
	"encoding/base64"
	"encoding/json"
	"reflect"
	"strconv"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
)

// Transcoder turns the protobuf messages of one Go type into JSON, with no object in between.
// That is cheap enough that the cache need keep no JSON.
//
// Invariant: for a message that the type's generated code wrote, the result equals what
// encoding/json writes for the decoded object, byte for byte.
type Transcoder struct {
	root func() value
}

// NewTranscoder returns the transcoder for a struct type. It studies the type on first use.
func NewTranscoder(t reflect.Type) *Transcoder {
	return &Transcoder{root: sync.OnceValue(func() value {
		plansMu.Lock()
		defer plansMu.Unlock()
		return valueOf(t)
	})}
}

// transcoding is the state of one call.
type transcoding struct {
	out []byte
	// starts is a stack, with a frame for each open message: for each field number, one more than
	// the offset of its first occurrence, or 0.
	starts []int
	err    error
}

var transcodings = sync.Pool{New: func() any { return new(transcoding) }}

// Append appends message as a JSON object. The members in typeMeta, if any, come first.
func (t *Transcoder) Append(dst []byte, typeMeta string, message []byte) ([]byte, error) {
	c := transcodings.Get().(*transcoding)
	c.out = append(append(dst, '{'), typeMeta...)
	if root := t.root(); root.shape == shapeStruct {
		c.members(root.fields, message)
	} else if whole := c.opaque(root.goType, message); len(whole) > 2 {
		c.comma()
		c.out = append(c.out, whole[1:len(whole)-1]...)
	}
	out, err := append(c.out, '}'), c.err
	c.out, c.err = nil, nil
	transcodings.Put(c)
	return out, err
}

// field is one occurrence of a field: a number or bytes.
type field struct {
	number int
	varint uint64
	bytes  []byte
}

// next reads the field at the start of message, and returns its size, which is 0 if it is malformed.
func (c *transcoding) next(message []byte) (field, int) {
	if len(message) >= 2 && message[0] < 0x80 && message[1] < 0x80 { // by far the most common
		f, size := field{number: int(message[0] >> 3)}, int(message[1])
		switch kind := protowire.Type(message[0] & 7); {
		case kind == protowire.VarintType:
			f.varint = uint64(size)
			return f, 2
		case kind == protowire.BytesType && 2+size <= len(message):
			f.bytes = message[2 : 2+size]
			return f, 2 + size
		}
	}
	number, kind, tagSize := protowire.ConsumeTag(message)
	f, size := field{number: int(number)}, -1
	switch {
	case tagSize < 0:
	case kind == protowire.VarintType:
		f.varint, size = protowire.ConsumeVarint(message[tagSize:])
	case kind == protowire.BytesType:
		f.bytes, size = protowire.ConsumeBytes(message[tagSize:])
	}
	if size < 0 {
		c.err = errMalformed
		return field{}, 0
	}
	return f, tagSize + size
}

// pair returns the first two fields of a small message, by number.
func (c *transcoding) pair(message []byte) (first, second field) {
	for len(message) > 0 && c.err == nil {
		f, size := c.next(message)
		message = message[size:]
		switch f.number {
		case 1:
			first = f
		case 2:
			second = f
		}
	}
	return first, second
}

func (c *transcoding) comma() {
	if last := c.out[len(c.out)-1]; last != '{' && last != '[' {
		c.out = append(c.out, ',')
	}
}

func (c *transcoding) members(p *plan, message []byte) {
	frame := len(c.starts)
	c.starts = append(c.starts, make([]int, p.slots)...)
	for at := 0; at < len(message) && c.err == nil; {
		f, size := c.next(message[at:])
		if f.number < p.slots && c.starts[frame+f.number] == 0 {
			c.starts[frame+f.number] = at + 1
		}
		at += size
	}
	for i := range p.members {
		m := &p.members[i]
		start := c.starts[frame+m.number]
		switch {
		case c.err != nil:
		case start > 0:
			c.member(m, message[start-1:])
		case !m.repeated && !m.mapped && !m.pointer:
			c.single(m, field{})
		case !m.omitEmpty:
			c.comma()
			c.out = append(append(c.out, m.key...), "null"...)
		}
	}
	c.starts = c.starts[:frame]
}

// member writes the field at the start of rest. Generated code keeps a field's occurrences together.
func (c *transcoding) member(m *member, rest []byte) {
	if !m.repeated && !m.mapped {
		f, _ := c.next(rest)
		c.single(m, f)
		return
	}
	brackets := "[]"
	if m.mapped {
		brackets = "{}"
	}
	c.comma()
	c.out = append(append(c.out, m.key...), brackets[0])
	for len(rest) > 0 {
		f, size := c.next(rest)
		if f.number != m.number {
			break
		}
		rest = rest[size:]
		c.comma()
		if m.mapped {
			var key field
			key, f = c.pair(f.bytes)
			f.number = 2 // an absent value decodes as an empty one
			c.out = append(appendString(c.out, key.bytes), ':')
		}
		c.value(&m.value, f)
	}
	c.out = append(c.out, brackets[1])
}

func (c *transcoding) single(m *member, f field) {
	if m.key == "" {
		c.members(m.fields, f.bytes)
		return
	}
	empty := f.varint == 0 && len(f.bytes) == 0
	if empty && !m.pointer && (m.omitZero || m.omitEmpty && m.shape <= shapeBytes) {
		return
	}
	c.comma()
	c.out = append(c.out, m.key...)
	c.value(&m.value, f)
}

func (c *transcoding) value(v *value, f field) {
	switch v.shape {
	case shapeString:
		c.out = appendString(c.out, f.bytes)
	case shapeInt32:
		c.out = strconv.AppendInt(c.out, int64(int32(f.varint)), 10)
	case shapeInt64:
		c.out = strconv.AppendInt(c.out, int64(f.varint), 10)
	case shapeBool:
		c.out = strconv.AppendBool(c.out, f.varint != 0)
	case shapeBytes:
		if f.number == 0 {
			c.out = append(c.out, "null"...)
			return
		}
		c.out = append(base64.StdEncoding.AppendEncode(append(c.out, '"'), f.bytes), '"')
	case shapeStruct:
		c.out = append(append(c.out, '{'), v.header...)
		c.members(v.fields, f.bytes)
		c.out = append(c.out, '}')
	case shapeTime:
		if len(f.bytes) == 0 {
			c.out = append(c.out, "null"...)
			return
		}
		seconds, _ := c.pair(f.bytes)
		c.out = append(time.Unix(int64(seconds.varint), 0).UTC().AppendFormat(append(c.out, '"'), time.RFC3339), '"')
	case shapeQuantity:
		text, _ := c.pair(f.bytes)
		c.out = appendString(c.out, text.bytes)
	case shapeFieldsV1: // JSON already: the field manager wrote or has parsed it
		raw, _ := c.pair(f.bytes)
		if len(raw.bytes) == 0 {
			raw.bytes = []byte("null")
		}
		c.out = append(c.out, raw.bytes...)
	case shapeOpaque:
		c.out = append(c.out, c.opaque(v.goType, f.bytes)...)
	}
}

func (c *transcoding) opaque(t reflect.Type, message []byte) []byte {
	decoded := reflect.New(t).Interface().(Message)
	if err := decoded.Unmarshal(message); err != nil {
		c.err = err
		return nil
	}
	encoded, err := json.Marshal(decoded)
	if err != nil {
		c.err = err
	}
	return encoded
}

// plain holds the bytes that encoding/json copies into a string as they are.
var plain = func() (table [256]bool) {
	for b := ' '; b < utf8.RuneSelf; b++ {
		table[b] = b != '"' && b != '\\' && b != '<' && b != '>' && b != '&'
	}
	return table
}()

func appendString(dst, text []byte) []byte {
	for _, b := range text {
		if !plain[b] {
			quoted, _ := json.Marshal(string(text)) // a string always encodes
			return append(dst, quoted...)
		}
	}
	return append(append(append(dst, '"'), text...), '"')
}
