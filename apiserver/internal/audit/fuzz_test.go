package audit

import (
	"encoding/json"
	"strings"
	"testing"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/wire"
)

// A body is recorded whether or not the request was served. It becomes JSON of a bounded size, or is left out.
func FuzzBodies(f *testing.F) {
	f.Add([]byte(`{"items":[{"metadata":{"managedFields":[]}}],"metadata":1}`), "application/json", true)
	f.Add([]byte("apiVersion: v1\nkind: Secret\n"), "application/yaml", false)
	f.Add([]byte("a: &a "+strings.Repeat("x", 8000)+"\nb: ["+strings.Repeat("*a,", 4000)+"]"), "application/yaml", false)
	f.Add(wire.NewEnvelope("v1", "PartialObjectMetadataList").Wrap(nil, wire.AppendItem(wire.AppendListMeta(nil, nil), []byte("\x0a\x00"))), "", false)
	auditor := &Auditor{registry: rest.NewRegistry(f.Context(), rest.Config{})}
	f.Fuzz(func(t *testing.T, body []byte, contentType string, omitManagedFields bool) {
		rec := &record{Auditor: auditor, info: &request.Info{}}
		rec.OmitManagedFields = omitManagedFields
		got := rec.asJSON(&capturedBody{data: body}, contentType)
		if got == nil {
			return
		}
		var kind struct{ APIVersion, Kind string }
		_ = json.Unmarshal(got.Raw, &kind) // it need not be an object
		// Escaping can make six bytes of one.
		if !json.Valid(got.Raw) || len(got.Raw) > 6*rest.MaxBodyBytes || kind.APIVersion == "v1" && kind.Kind == "Secret" {
			t.Errorf("%d bytes are recorded: %.200s", len(got.Raw), got.Raw)
		}
	})
}
