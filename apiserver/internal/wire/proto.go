// Package wire works on encoded API objects without decoding them: it wraps and unwraps the
// protobuf envelope, replaces a resourceVersion, frames lists and events, and turns protobuf into
// JSON in one pass.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/runtime"
)

// Message is a type with generated protobuf code.
type Message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

// Field numbers that all API objects, lists and their metadata share.
const (
	metadataField        protowire.Number = 1
	itemsField           protowire.Number = 2
	resourceVersionField protowire.Number = 6
)

const magic = "k8s\x00"

var errMalformed = errors.New("malformed protobuf")

// IsEnvelope reports whether data begins as the protobuf envelope does.
func IsEnvelope(data []byte) bool { return bytes.HasPrefix(data, []byte(magic)) }

// Unwrap returns the type and the message inside an envelope. The message is a part of data.
func Unwrap(data []byte) (runtime.TypeMeta, []byte, error) {
	var meta runtime.TypeMeta
	if !IsEnvelope(data) {
		return meta, nil, errors.New(`protobuf data must begin with "k8s\x00"`)
	}
	// A client may repeat a field. As in generated code, the types merge and the last message counts.
	var message []byte
	for data = data[len(magic):]; len(data) > 0; {
		number, value, size := nextField(data)
		if size < 0 {
			return meta, nil, errMalformed
		}
		switch number {
		case 1:
			if err := meta.Unmarshal(value); err != nil {
				return meta, nil, err
			}
		case 2:
			message = value
		}
		data = data[size:]
	}
	return meta, message, nil
}

// Envelope is the constant beginning of the envelope of one kind.
type Envelope []byte

// EnvelopeEnd follows the message: an empty content encoding and content type, as upstream writes them.
const EnvelopeEnd = "\x1a\x00\x22\x00"

// NewEnvelope returns the envelope for a kind.
func NewEnvelope(apiVersion, kind string) Envelope {
	header := appendField(appendField(nil, 1, []byte(apiVersion)), 2, []byte(kind))
	return appendField([]byte(magic), 1, header)
}

// Size is the length of a message of that length once it is wrapped.
func (e Envelope) Size(message int) int { return len(e) + fieldSize(message) + len(EnvelopeEnd) }

// Begin appends what precedes a message of the given length.
func (e Envelope) Begin(dst []byte, message int) []byte {
	return appendHeader(append(dst, e...), 2, message)
}

// Wrap appends message in its envelope.
func (e Envelope) Wrap(dst, message []byte) []byte {
	return append(append(e.Begin(dst, len(message)), message...), EnvelopeEnd...)
}

// AppendEvent appends one frame of a protobuf watch stream.
func (e Envelope) AppendEvent(dst []byte, eventType string, message []byte) []byte {
	wrapped := e.Size(len(message))
	dst = binary.BigEndian.AppendUint32(dst, uint32(fieldSize(len(eventType))+fieldSize(fieldSize(wrapped))))
	dst = append(appendHeader(dst, 1, len(eventType)), eventType...)
	dst = appendHeader(appendHeader(dst, 2, fieldSize(wrapped)), 1, wrapped)
	return e.Wrap(dst, message)
}

// PartSize is the room that its metadata or an item of the given length takes in a list.
func PartSize(length int) int { return fieldSize(length) }

// AppendListMeta appends the first part of a list message.
func AppendListMeta(dst, meta []byte) []byte { return appendField(dst, metadataField, meta) }

// AppendItem appends one item of a list message.
func AppendItem(dst, message []byte) []byte { return appendField(dst, itemsField, message) }

// MetadataOnly cuts an object's message down to that of its PartialObjectMetadata.
func MetadataOnly(message []byte) ([]byte, error) {
	meta, err := find(message, metadataField)
	return message[meta.start:meta.end], err
}

// WithRevision returns a copy of an object's message with another resourceVersion.
func WithRevision(message []byte, revision int64) ([]byte, error) {
	meta, err := find(message, metadataField)
	if err != nil {
		return nil, err
	}
	old, err := find(meta.value, resourceVersionField)
	if err != nil {
		return nil, err
	}
	var digits [20]byte
	version := strconv.AppendInt(digits[:0], revision, 10)
	size := len(meta.value) - (old.end - old.start) + fieldSize(len(version))

	out := make([]byte, 0, len(message)-(meta.end-meta.start)+fieldSize(size))
	out = appendHeader(append(out, message[:meta.start]...), metadataField, size)
	out = appendField(append(out, meta.value[:old.start]...), resourceVersionField, version)
	return append(append(out, meta.value[old.end:]...), message[meta.end:]...), nil
}

// span is where a field stands in a message. An absent field is an empty span at its end.
type span struct {
	start, end int
	value      []byte
}

func find(message []byte, number protowire.Number) (span, error) {
	for at := 0; at < len(message); {
		found, value, size := nextField(message[at:])
		if size < 0 {
			return span{}, errMalformed
		}
		if found == number {
			return span{start: at, end: at + size, value: value}, nil
		}
		at += size
	}
	return span{start: len(message), end: len(message)}, nil
}

// nextField reads the first field of message. Its number is 0 unless it holds bytes, and its size negative if it is malformed.
func nextField(message []byte) (number protowire.Number, value []byte, size int) {
	number, kind, tagSize := protowire.ConsumeTag(message)
	if tagSize < 0 {
		return 0, nil, tagSize
	}
	if kind == protowire.BytesType {
		value, size = protowire.ConsumeBytes(message[tagSize:])
	} else {
		number, size = 0, protowire.ConsumeFieldValue(number, kind, message[tagSize:])
	}
	if size < 0 {
		return 0, nil, size
	}
	return number, value, tagSize + size
}

// fieldSize holds for field numbers below 16, whose tag is one byte.
func fieldSize(length int) int { return 1 + protowire.SizeBytes(length) }

func appendHeader(dst []byte, number protowire.Number, length int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, number, protowire.BytesType), uint64(length))
}

func appendField(dst []byte, number protowire.Number, value []byte) []byte {
	return append(appendHeader(dst, number, len(value)), value...)
}
