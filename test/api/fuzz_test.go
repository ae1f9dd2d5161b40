package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

const fuzzedSpec = `{"containers":[{"name":"c","image":"i","ports":[{"containerPort":80}],"resources":{"limits":{"cpu":"1"}},"livenessProbe":{"tcpSocket":{"port":80}}}]}`

var fuzzedObjects = []struct{ collection, body string }{
	{"/api/v1/namespaces/default/pods", `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a"},"spec":` + fuzzedSpec + `}`},
	{"/api/v1/namespaces/default/services", `{"apiVersion":"v1","kind":"Service","metadata":{"name":"a"},"spec":{"type":"NodePort","ports":[{"port":80}]}}`},
	{"/apis/batch/v1/namespaces/default/cronjobs", `{"apiVersion":"batch/v1","kind":"CronJob","metadata":{"name":"a"},"spec":{"schedule":"*/5 1-3 * * MON",` +
		`"jobTemplate":{"spec":{"completions":9,"completionMode":"Indexed","successPolicy":{"rules":[{"succeededIndexes":"1,3-5"}]},` +
		`"template":{"spec":{"restartPolicy":"Never",` + fuzzedSpec[1:] + `}}}}}`},
	{"/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", `{"apiVersion":"networking.k8s.io/v1","kind":"NetworkPolicy","metadata":{"name":"a"},` +
		`"spec":{"ingress":[{"ports":[{"port":80,"endPort":90}],"from":[{"ipBlock":{"cidr":"10.0.0.0/8","except":["10.1.0.0/16"]}}]}]}}`},
	{"/apis/apiextensions.k8s.io/v1/customresourcedefinitions", `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"notes.example.com"},` +
		`"spec":{"group":"example.com","scope":"Cluster","names":{"plural":"notes","kind":"Note"},"versions":[{"name":"v1","served":true,"storage":true,` +
		`"subresources":{"status":{},"scale":{"specReplicasPath":".spec.n","statusReplicasPath":".status.n"}},"selectableFields":[{"jsonPath":".spec.n"}],` +
		`"schema":{"openAPIV3Schema":{"type":"object","properties":{"spec":{"type":"object","x-kubernetes-validations":[{"rule":"self.n < 9"}],` +
		`"properties":{"n":{"type":"integer","default":1},"tags":{"type":"array","x-kubernetes-list-type":"set","items":{"type":"string","pattern":"^a"}}}}}}}}]}}`},
	{"/apis/example.com/v1/notes", `{"apiVersion":"example.com/v1","kind":"Note","metadata":{"name":"a"},"spec":{"n":2,"tags":["a"]}}`},
}

var fuzzedVerbs = []struct{ method, name, mediaType, seed string }{
	{"POST", "", "application/json", ""}, {"POST", "", "application/yaml", ""}, {"PUT", "/a", "application/json", ""},
	{"POST", "", "application/vnd.kubernetes.protobuf", "k8s\x00\x12\x05\x0a\x03\x0a\x01b"},
	{"PATCH", "/a", "application/apply-patch+yaml", ""}, {"PATCH", "/a", "application/strategic-merge-patch+json", ""},
	{"PATCH", "/a/status", "application/merge-patch+json", `{"status":{"conditions":[{"type":"Ready"}]}}`},
	{"PATCH", "/a", "application/json-patch+json", `[{"op":"copy","from":"/metadata/name","path":"/metadata/generateName"}]`},
	{"DELETE", "/a", "application/json", `{"dryRun":["All"],"gracePeriodSeconds":1}`}, {"GET", "", "", "-"},
}

var fuzzedServer = harness.Shared(func(t testing.TB) *harness.Cluster {
	cluster := harness.Start(t, "--disable-admission-plugins=ServiceAccount")
	for _, object := range fuzzedObjects {
		harness.Eventually(t, "the object is stored", func() error { // a custom one must wait for its definition
			if got := send(t, cluster.APIServer, "POST", object.collection, object.body, "Content-Type: application/json"); got.code != http.StatusCreated {
				return fmt.Errorf("got %d %s", got.code, got.body)
			}
			return nil
		})
	}
	return cluster
})

// The whole way of a request: it is served or refused with a Status, and nothing panics.
func FuzzRequests(f *testing.F) {
	for o, object := range fuzzedObjects {
		for v, verb := range fuzzedVerbs {
			body := verb.seed
			if body == "" {
				body = object.body
			}
			f.Add(uint8(o), uint8(v), "fieldManager=m&force=true&fieldValidation=Strict", body)
			f.Add(uint8(o), uint8(v), "labelSelector=a+in+(b),!c&fieldSelector=metadata.name!%3Db&limit=1&continue=", body)
		}
	}
	f.Fuzz(func(t *testing.T, o, v uint8, rawQuery, body string) {
		cluster, object, verb := fuzzedServer(t), fuzzedObjects[int(o)%len(fuzzedObjects)], fuzzedVerbs[int(v)%len(fuzzedVerbs)]
		query, _ := url.ParseQuery(rawQuery) // what parses is sent
		// These would change what the next input meets, or have the server wait as it was asked to.
		query.Set("dryRun", "All")
		query.Del("watch")
		query.Del("timeout")
		path := object.collection + verb.name
		if strings.HasSuffix(object.collection, "definitions") && verb.method != "DELETE" {
			path = object.collection + strings.Replace(verb.name, "/a", "/notes.example.com", 1)
		}
		got := send(t, cluster.APIServer, verb.method, path+"?"+query.Encode(), body, "Content-Type: "+verb.mediaType)
		if verb.method == "DELETE" { // only its body can make it a dry run, and later inputs need the object
			send(t, cluster.APIServer, "POST", object.collection, object.body, "Content-Type: application/json")
		}
		var status metav1.Status
		if got.code >= 400 && (json.Unmarshal(got.body, &status) != nil || status.Message == "") ||
			got.code == http.StatusInternalServerError && strings.Contains(status.Message, "a fault in the apiserver") {
			t.Errorf("got %d %.500s", got.code, got.body)
		}
	})
}
