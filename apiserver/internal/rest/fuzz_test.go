package rest

import (
	"encoding/json"
	"testing"
)

func FuzzYAMLBody(f *testing.F) {
	f.Add([]byte("a: &a [x, {1: 2}]\nb: [*a, *a]\nb: {<<: {c: .5}}\n"))
	f.Fuzz(func(t *testing.T, body []byte) {
		// Escaping can make six bytes of one.
		if converted, _, err := yamlToJSON(body); err == nil && (!json.Valid(converted) || len(converted) > 6*MaxBodyBytes) {
			t.Errorf("it became %d bytes: %.200s", len(converted), converted)
		}
	})
}
