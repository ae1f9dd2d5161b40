package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

func TestRequestsPastALimitAreRefusedAndStoreNothing(t *testing.T) {
	t.Parallel()
	cluster := startCapped(t)
	maps := cluster.Client(t).CoreV1().ConfigMaps(newNamespace(t, cluster.Client(t), "limits"))
	before := put(t, maps, "target")
	const path, yaml, jsonPatch = "/api/v1/namespaces/limits/configmaps", "application/yaml", "application/json-patch+json"
	doubling := `[{"op":"add","path":"/x","value":{"a":"` + strings.Repeat("x", 1000) + `"}}`
	for i := range 40 {
		doubling += fmt.Sprintf(`,{"op":"copy","from":"/x","path":"/x/%d"}`, i)
	}
	laughs := "a0: &a0 [x, x]\n"
	for i := range 40 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	for _, c := range []struct {
		name, method, path, mediaType, body string
		code                                int
		names                               string
	}{
		{"body", "POST", path, "application/json", strings.Repeat(" ", 3<<20+1), 413, "3145728 bytes"},
		{"object", "PATCH", path + "/target", jsonPatch, `[{"op":"add","path":"/metadata/generateName","value":"x"},{"op":"add","path":"/metadata/ownerReferences","value":[{"apiVersion":"v1","kind":"K","uid":"u","name":"` + strings.Repeat("n", 1600<<10) + `"}]}]`, 413, "larger than etcd accepts"},
		{"JSON nesting", "POST", path, "application/json", `{"x":` + strings.Repeat("[", 20000), 400, "depth"},
		{"YAML nesting", "POST", path, yaml, "x: " + strings.Repeat("[", 20000), 400, "depth"},
		{"many aliases", "POST", path, yaml, laughs, 413, "aliases"},
		{"long aliases", "POST", path, yaml, "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a,", 1000) + "]", 413, "aliases"},
		{"patch operations", "PATCH", path + "/target", jsonPatch, "[" + strings.Repeat(`{"op":"test","path":"/kind","value":"ConfigMap"},`, 10000) + `{"op":"test","path":"/kind","value":"ConfigMap"}]`, 413, "10000"},
		{"patch copies", "PATCH", path + "/target", jsonPatch, doubling + "]", 422, "limit"},
		{"merge key", "PATCH", path + "/target", "application/strategic-merge-patch+json", `{"metadata":{"$setElementOrder/ownerReferences":[{"uid":{}}],"ownerReferences":[{"uid":{}}]}}`, 400, "patch"},
		{"selector", "GET", path + "?labelSelector=" + strings.Repeat("a,", 33000) + "a", "", "", 400, "65536 bytes"},
	} {
		got := send(t, cluster.APIServer, c.method, c.path, c.body, "Content-Type: "+c.mediaType)
		if got.code != c.code || !strings.Contains(string(got.body), c.names) {
			t.Errorf("%s: got %d %.300s, want %d that mentions %q", c.name, got.code, got.body, c.code, c.names)
		}
	}
	list, err := maps.List(t.Context(), metav1.ListOptions{})
	harness.Must(t, err)
	if len(list.Items) != 1 || list.Items[0].ResourceVersion != before.ResourceVersion {
		t.Errorf("something was stored: %d objects", len(list.Items))
	}
}

func TestOnlyLongAnswersAreCompressed(t *testing.T) {
	cluster := shared(t)
	maps := cluster.Client(t).CoreV1().ConfigMaps(newNamespace(t, cluster.Client(t), "gzip"))
	for size, want := range map[int]string{10: "", 300 << 10: "gzip"} {
		name, value := put(t, maps, fmt.Sprint("m", size)).Name, strings.Repeat("x", size)
		echoed, err := setKey(t.Context(), maps, name, "k", value) // the client asks for gzip and undoes it
		if harness.Must(t, err); echoed.Data["k"] != value {
			t.Errorf("%d bytes came back as %d", size, len(echoed.Data["k"]))
		}
		got := send(t, cluster.APIServer, "GET", "/api/v1/namespaces/gzip/configmaps/"+name, "", "Accept-Encoding: gzip")
		if encoding := got.header.Get("Content-Encoding"); got.code != http.StatusOK || encoding != want {
			t.Errorf("%d bytes: got %d with encoding %q, want %q", size, got.code, encoding, want)
		}
	}
}

func TestARefusalNamesAtMost200Faults(t *testing.T) {
	cluster := shared(t)
	body := `{"metadata":{"name":"faulty","finalizers":["!"` + strings.Repeat(`,"!"`, 999) + `]}}`
	got := send(t, cluster.APIServer, "POST", defaultMaps, body, "Content-Type: application/json")
	var status metav1.Status
	harness.Must(t, json.Unmarshal(got.body, &status))
	if got.code != http.StatusUnprocessableEntity || status.Details == nil || len(status.Details.Causes) != 200 {
		t.Errorf("got %d %.300s, want 422 with 200 causes", got.code, got.body)
	}
}
