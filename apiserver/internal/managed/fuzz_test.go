package managed

import (
	"encoding/json"
	"testing"
)

// A client can store any JSON as a set of fields. The editor must make JSON of it, or decline.
func FuzzEditSet(f *testing.F) {
	f.Add(`{"f:spec":{".":{},"f:ports":{"k:{\"port\":80}":{"f:name":{}}}},"f:status":{"v:1":{},"i:0":{}}}`, true)
	f.Add(`{"f:spec": {"f:ports":{}}}`, false)
	changes := []change{{key: "f:spec", below: []change{{key: "f:ports", below: []change{{key: `k:{\"port\":80}`, mark: set}}}}}, {key: "f:status", mark: removed}}
	f.Fuzz(func(t *testing.T, encoded string, gaining bool) {
		if edited, ok := editSet(encoded, changes, gaining); ok && json.Valid([]byte(encoded)) && !json.Valid([]byte(edited)) {
			t.Errorf("it became %s", edited)
		}
	})
}
