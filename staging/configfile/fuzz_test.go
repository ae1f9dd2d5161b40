package configfile

import (
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// A file gives valid JSON, or an error that names it.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		"kind: Pod\nmetadata: &m {name: a, labels: {<<: *m}}\n---\nspec: {containers: [{ports: [{containerPort: 0x50}]}]}\n",
		"a: &a {b: [1, 2.5, yes, ~, !!binary aGk=]}\nc: {<<: *a}\n", `{"kind": "Pod", "spec": {"priority": "high"}} {}`, "\xff\xfea\x00:\x00 \x001\x00",
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		documents, err := Parse("the-file", data)
		for _, document := range documents {
			if !json.Valid(document.JSON) {
				t.Fatalf("it became %s", document.JSON)
			}
			if _, failure := document.Decode(&corev1.Pod{}); failure != nil {
				err = failure
			}
		}
		if err != nil && !strings.HasPrefix(err.Error(), "the-file") {
			t.Errorf("the error does not name the file: %v", err)
		}
	})
}
