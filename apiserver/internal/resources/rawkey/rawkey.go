// Package rawkey puts the protobuf envelope of ordinary objects around what takes a way of its own into etcd:
// the node port bitmap, the apiservers' leases, and Services.
package rawkey

import (
	"bytes"
	"errors"

	"k8s.io/apimachinery/pkg/runtime"
)

const magic = "k8s\x00"

// Message is a type of the core group.
type Message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

// Encode wraps a message of the given kind.
func Encode(kind string, m Message) ([]byte, error) {
	raw, err := m.Marshal()
	if err != nil {
		return nil, err
	}
	envelope, err := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: kind}, Raw: raw}).Marshal()
	return append([]byte(magic), envelope...), err
}

// Decode unwraps data into m.
func Decode(data []byte, m Message) error {
	data, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok {
		return errors.New("the value is not in Kubernetes' protobuf envelope")
	}
	var envelope runtime.Unknown
	if err := envelope.Unmarshal(data); err != nil {
		return err
	}
	return m.Unmarshal(envelope.Raw)
}
