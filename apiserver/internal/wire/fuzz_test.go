package wire

import (
	"bytes"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
)

// An envelope that the generated code opens too must hold the same type and message.
func FuzzUnwrap(f *testing.F) {
	f.Add(NewEnvelope("v1", "Pod").Wrap(nil, []byte("\x0a\x00"))[len(magic):])
	f.Add([]byte("\x92\x00\x02ab"))                                       // a tag that is longer than it need be
	f.Add([]byte("\x0a\x03\x0a\x01v\x12\x01a\x0a\x03\x12\x01K\x12\x01b")) // each field twice
	f.Fuzz(func(t *testing.T, data []byte) {
		meta, message, err := Unwrap(append([]byte(magic), data...))
		var want runtime.Unknown
		if err != nil || want.Unmarshal(data) != nil {
			return
		}
		if meta != want.TypeMeta || !bytes.Equal(message, want.Raw) {
			t.Errorf("got %+v %q, want %+v %q", meta, message, want.TypeMeta, want.Raw)
		}
	})
}
