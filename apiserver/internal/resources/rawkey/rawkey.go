// Package rawkey encodes the two records that apiservers keep in etcd for each other and serve to no client:
// the node port bitmap and their leases. They have the protobuf envelope of ordinary objects.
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
