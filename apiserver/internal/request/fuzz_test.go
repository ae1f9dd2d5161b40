package request

import (
	"net/http"
	"net/url"
	"strings"
	"testing"
)

// What is authorized is one object of one resource: no part of it may hide a further path.
func FuzzParse(f *testing.F) {
	f.Add("GET", "/apis/apps/v1/watch/namespaces/a/deployments", "fieldSelector=metadata.name%3Db", "application/json;as=Table;q=0.5,*/*")
	f.Add("POST", "/api/v1/namespaces/a/pods/b/proxy/c/", "watch=0", "")
	f.Fuzz(func(t *testing.T, method, path, query, accept string) {
		r := &http.Request{Method: method, URL: &url.URL{Path: path, RawQuery: query}, Header: http.Header{"Accept": {accept}}}
		info := Parse(r)
		if parts := info.Group + info.Version + info.Namespace + info.Resource + info.Name + info.Subresource; strings.Contains(parts, "/") {
			t.Errorf("it is taken for %+v", info)
		}
		if len(Accepted(r)) == 0 {
			t.Error("it accepts nothing")
		}
	})
}
