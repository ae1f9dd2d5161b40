package wire

import (
	"encoding/base64"
	"encoding/json"
	"math/bits"
	"reflect"
	"strconv"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/util/intstr"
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

// transcoding is the state of one call. Its methods write a comma after each member or item, and
// closing a bracket takes the last one back.
type transcoding struct {
	// found is a stack with a frame for each open message, and in that a place for each member.
	found []field
	top   int
	err   error
}

var transcodings = sync.Pool{New: func() any { return new(transcoding) }}

// Append appends message as a JSON object. The members in typeMeta, if any, come first.
func (t *Transcoder) Append(dst []byte, typeMeta string, message []byte) ([]byte, error) {
	c := transcodings.Get().(*transcoding)
	defer transcodings.Put(c)
	c.err, dst = nil, begin(dst, typeMeta)
	if root := t.root(); root.shape == shapeStruct {
		dst = c.members(dst, root.fields, message)
	} else if whole := c.opaque(root.goType, message); len(whole) > 2 {
		dst = append(dst, whole[1:len(whole)-1]...)
	}
	return end(dst, '}'), c.err
}

func begin(out []byte, members string) []byte {
	if out = append(out, '{'); members != "" {
		out = append(append(out, members...), ',')
	}
	return out
}

func end(out []byte, bracket byte) []byte {
	if last := len(out) - 1; out[last] == ',' {
		out[last] = bracket
		return out
	}
	return append(out, bracket)
}

// field is one occurrence of a field: a number, or the bytes of its message from start to end.
// In either case the next field begins at end. The zero field is an absent one.
type field struct {
	number     int
	start, end int
	varint     uint64
}

// next reads the field at an offset. A malformed one takes up the rest of the message, and has no number.
func (c *transcoding) next(message []byte, at int) field {
	if at+1 < len(message) && message[at]|message[at+1] < 0x80 { // by far the most common
		number, size := int(message[at]>>3), int(message[at+1])
		switch kind := protowire.Type(message[at] & 7); {
		case kind == protowire.VarintType:
			return field{number, at + 2, at + 2, uint64(size)}
		case kind == protowire.BytesType && at+2+size <= len(message):
			return field{number, at + 2, at + 2 + size, 0}
		}
	}
	number, kind, tagSize := protowire.ConsumeTag(message[at:])
	var varint uint64
	var content []byte
	size := -1
	switch at += tagSize; {
	case tagSize < 0:
	case kind == protowire.VarintType:
		varint, size = protowire.ConsumeVarint(message[at:])
	case kind == protowire.BytesType:
		content, size = protowire.ConsumeBytes(message[at:])
	}
	if size < 0 {
		c.err = errMalformed
		return field{start: len(message), end: len(message)}
	}
	return field{int(number), at + size - len(content), at + size, varint}
}

// small returns the first three fields of a message, by number.
func (c *transcoding) small(message []byte) (fields [4]field) {
	for f := (field{}); f.end < len(message); {
		if f = c.next(message, f.end); f.number < len(fields) {
			fields[f.number] = f
		}
	}
	return fields
}

func (f field) in(message []byte) []byte { return message[f.start:f.end] }

// members first finds the members, because JSON has them in another order than protobuf.
func (c *transcoding) members(out []byte, p *plan, message []byte) []byte {
	frame := c.top
	if c.top += len(p.members); c.top > len(c.found) {
		c.found = make([]field, 2*c.top) // the open frames keep the old one
	}
	found, present := c.found[frame:c.top], uint64(0)
	for f := (field{}); f.end < len(message); {
		if f = c.next(message, f.end); f.number >= len(p.places) || p.places[f.number] < 0 {
			continue
		}
		place := uint8(p.places[f.number]) & 63
		if bit := uint64(1) << place; present&bit == 0 && (p.optional&bit == 0 || f.varint != 0 || f.start != f.end) {
			found[place], present = f, present|bit
		}
	}
	for left := present | p.always; left != 0; left &= left - 1 {
		place := bits.TrailingZeros64(left)
		m, f := &p.members[place], field{}
		if present&(1<<place) != 0 {
			f = found[place]
		}
		switch out = append(out, m.key...); {
		case m.key == "":
			out = c.members(out, m.fields, f.in(message))
			continue
		case f.number == 0 && (m.repeated || m.mapped || m.pointer):
			out = append(out, "null"...)
		case m.repeated || m.mapped:
			out = c.items(out, m, message, f)
		case m.shape == shapeString:
			out = appendString(out, f.in(message))
		default:
			out = c.value(out, &m.value, message, f)
		}
		out = append(out, ',')
	}
	c.top = frame
	return out
}

// items writes a list or a map, given its first item. Generated code keeps a field's occurrences together.
func (c *transcoding) items(out []byte, m *member, message []byte, f field) []byte {
	brackets := "[]"
	if m.mapped {
		brackets = "{}"
	}
	for out = append(out, brackets[0]); f.number == m.number; f = c.next(message, f.end) {
		if m.mapped {
			entry := f.in(message)
			parts := c.small(entry)
			parts[2].number = 2 // an absent value decodes as an empty one
			out = c.value(append(appendString(out, parts[1].in(entry)), ':'), &m.value, entry, parts[2])
		} else {
			out = c.value(out, &m.value, message, f)
		}
		if out = append(out, ','); f.end == len(message) {
			break
		}
	}
	return end(out, brackets[1])
}

func (c *transcoding) value(out []byte, v *value, message []byte, f field) []byte {
	switch content := f.in(message); v.shape {
	case shapeString:
		return appendString(out, content)
	case shapeInt32:
		return strconv.AppendInt(out, int64(int32(f.varint)), 10)
	case shapeInt64:
		return strconv.AppendInt(out, int64(f.varint), 10)
	case shapeBool:
		return strconv.AppendBool(out, f.varint != 0)
	case shapeBytes:
		if f.number != 0 {
			return append(base64.StdEncoding.AppendEncode(append(out, '"'), content), '"')
		}
	case shapeStruct:
		return end(c.members(begin(out, v.header), v.fields, content), '}')
	case shapeTime:
		if len(content) > 0 {
			return append(time.Unix(int64(c.small(content)[1].varint), 0).UTC().AppendFormat(append(out, '"'), time.RFC3339), '"')
		}
	case shapeQuantity:
		return appendString(out, c.small(content)[1].in(content))
	case shapeFieldsV1: // JSON already: the field manager wrote or has parsed it
		if raw := c.small(content)[1].in(content); len(raw) > 0 {
			return append(out, raw...)
		}
	case shapeIntOrString:
		parts := c.small(content)
		if intstr.Type(parts[1].varint) == intstr.String {
			return appendString(out, parts[3].in(content))
		}
		return strconv.AppendInt(out, int64(int32(parts[2].varint)), 10)
	case shapeOpaque:
		return append(out, c.opaque(v.goType, content)...)
	}
	return append(out, "null"...)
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
