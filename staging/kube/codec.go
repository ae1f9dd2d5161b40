package kube

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
)

const (
	protobufType = runtime.ContentTypeProtobuf
	jsonType     = runtime.ContentTypeJSON
	maxMessage   = 64 << 20 // far above any one object
)

// magic precedes the runtime.Unknown in which every protobuf object travels.
var magic = []byte("k8s\x00")

// message is what the generated API types implement.
type message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
	Reset()
	SwaggerDoc() map[string]string
}

// groups maps the folders of k8s.io/api to their groups, where that is not FOLDER.k8s.io.
var groups = map[string]string{
	"core": "", "apps": "apps", "batch": "batch", "policy": "policy", "autoscaling": "autoscaling",
	"rbac": "rbac.authorization.k8s.io", "flowcontrol": "flowcontrol.apiserver.k8s.io",
}

// kindOf derives a built-in type's kind from its name and its package, .../GROUP/VERSION.
func kindOf(t reflect.Type) schema.GroupVersionKind {
	folders := strings.Split("/"+t.PkgPath(), "/")
	folder, version := folders[len(folders)-2], folders[len(folders)-1]
	group, irregular := groups[folder]
	if !irregular {
		group = folder + ".k8s.io"
	}
	return schema.GroupVersionKind{Group: group, Version: version, Kind: t.Name()}
}

// encode returns a built-in object as protobuf, and any other as JSON.
func encode(obj any) (body []byte, contentType string, err error) {
	m, ok := obj.(message)
	if !ok {
		body, err = json.Marshal(obj)
		return body, jsonType, err
	}
	raw, err := m.Marshal()
	if err != nil {
		return nil, "", err
	}
	envelope := runtime.Unknown{Raw: raw}
	envelope.APIVersion, envelope.Kind = kindOf(reflect.TypeOf(obj).Elem()).ToAPIVersionAndKind()
	body = make([]byte, len(magic)+envelope.Size())
	_, err = envelope.MarshalToSizedBuffer(body[copy(body, magic):])
	return body, protobufType, err
}

// decode reads an object in either encoding. The result keeps no reference to data.
func decode(data []byte, into any) error {
	envelope, isProtobuf := bytes.CutPrefix(data, magic)
	if !isProtobuf {
		return json.Unmarshal(data, into)
	}
	raw, err := field(envelope, 2)
	if err != nil {
		return err
	}
	return unmarshal(raw, into)
}

func unmarshal(raw []byte, into any) error {
	m, ok := into.(interface{ Unmarshal([]byte) error })
	if !ok {
		return fmt.Errorf("the server sent protobuf, which %T cannot read", into)
	}
	return m.Unmarshal(raw)
}

// field returns one field, without copying, of a message whose fields are all length-delimited.
func field(data []byte, want protowire.Number) ([]byte, error) {
	for len(data) > 0 {
		number, _, n := protowire.ConsumeTag(data)
		if n < 0 {
			return nil, protowire.ParseError(n)
		}
		value, m := protowire.ConsumeBytes(data[n:])
		if m < 0 {
			return nil, protowire.ParseError(m)
		}
		if number == want {
			return value, nil
		}
		data = data[n+m:]
	}
	return nil, nil
}

// nextField reads the head of a length-delimited field from a stream.
func nextField(r *bufio.Reader) (number protowire.Number, size uint64, err error) {
	tag, err := binary.ReadUvarint(r)
	if err != nil {
		return 0, 0, err
	}
	number, _ = protowire.DecodeTag(tag)
	size, err = binary.ReadUvarint(r)
	return number, size, unexpectedEOF(err)
}

// readMessage reads size bytes, reusing buf.
func readMessage(r io.Reader, buf []byte, size uint64) ([]byte, error) {
	if size > maxMessage {
		return nil, fmt.Errorf("the server announced an object of %d bytes", size)
	}
	buf = slices.Grow(buf[:0], int(size))[:size]
	_, err := io.ReadFull(r, buf)
	return buf, unexpectedEOF(err)
}

func unexpectedEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
