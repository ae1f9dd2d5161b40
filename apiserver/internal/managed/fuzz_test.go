package managed

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"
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

// The keys that are written here must decode to what they were made from, and sort as fieldpath sorts them.
func FuzzKeys(f *testing.F) {
	f.Add("web", "web-1")
	f.Add("a\"b\\", "a<\n\u2028")
	f.Add("a", "a!")
	f.Fuzz(func(t *testing.T, a, b string) {
		if !utf8.ValidString(a) || !utf8.ValidString(b) {
			return
		}
		asItem := func(text string) string {
			key, _ := itemKey(nil, nil, reflect.ValueOf(text))
			return key
		}
		for _, keyOf := range []func(string) string{fieldKey, asItem} {
			element, ok := decodeKey(keyOf(a))
			if !ok || element.FieldName != nil && *element.FieldName != a || element.Value != nil && (*element.Value).AsString() != a {
				t.Errorf("%s decodes to %v, %t", keyOf(a), element, ok)
			}
			if got := compareKeys(keyOf(a), keyOf(b)); got != strings.Compare(a, b) {
				t.Errorf("%s and %s compare as %d", keyOf(a), keyOf(b), got)
			}
		}
	})
}
