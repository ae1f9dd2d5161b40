//go:build slow

package api

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func TestSilentConnectionsAndHalfSentHeadsAreDropped(t *testing.T) {
	t.Parallel()
	c := startCapped(t)
	admin, err := rest.TLSConfigFor(c.Config())
	harness.Must(t, err)
	address := strings.TrimPrefix(c.URL, "https://")
	stalled := map[net.Conn]string{}
	for range 50 {
		silent, err := net.Dial("tcp", address)
		harness.Must(t, err)
		stalled[silent] = "no handshake"
		for name, stall := range map[string]struct{ protocol, sent string }{
			"no request":  {"http/1.1", ""},
			"half a head": {"http/1.1", "GET /livez HTTP/1.1\r\nHost: api\r\nPadding: " + strings.Repeat("x", 100<<10)},
			"no preface":  {"h2", ""},
		} {
			conn, err := tls.Dial("tcp", address, &tls.Config{RootCAs: admin.RootCAs, NextProtos: []string{stall.protocol}})
			harness.Must(t, err)
			_, err = io.WriteString(conn, stall.sent)
			harness.Must(t, err)
			stalled[conn] = name
		}
	}
	deadline := time.Now().Add(time.Minute) // the limit is 30 seconds
	harness.Must(t, send(t, c.APIServer, "GET", defaultMaps, "").is(200, ""))
	for conn, name := range stalled {
		harness.Must(t, conn.SetReadDeadline(deadline))
		if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("a connection with %s is still open", name)
		}
		_ = conn.Close() // the server has
	}
	logPeak(t, c)
}

func TestTheLargestRealObjectsAreAccepted(t *testing.T) {
	t.Parallel()
	c := startWithin(t, 320, "--request-timeout=3m")
	tenants(t, c)
	defineBags(t, c)
	configMap := func(name, data string) string {
		return `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"` + name + `"},"data":{` + data + `}}`
	}
	dashboard := series(17000, `{\"id\":#,\"type\":\"graph\",\"gridPos\":{\"h\":8,\"w\":12}}`)
	for path, object := range map[string]string{
		defaultMaps + "/text": configMap("text", `"k":"`+strings.Repeat("x", 1<<20-1)+`"`),
		defaultMaps + "/json": configMap("json", `"k":"`+dashboard+`"`),
		defaultMaps + "/keys": configMap("keys", series(20000, `"key-#":"value-#"`)),
		definitions + "/wides.example.com": definition("wides", "Wide", `{"type":"object","properties":{`+
			series(1500, `"part#":{"type":"object","properties":{`+series(20, `"someFieldName#":{"type":"string"}`)+"}}")+"}}"),
		bags + "/large": bag("large", `{"resources":[`+series(9000, `{"group":"apps","version":"v1","kind":"Deployment","namespace":"default","name":"app-#","health":{"status":"Healthy"}}`)+`]}`),
		"/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/full": `{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","metadata":{"name":"full"},"addressType":"IPv6","endpoints":[` +
			series(1000, `{"addresses":["fd00::1#"],"conditions":{"ready":true,"serving":true,"terminating":false},"nodeName":"node-#","zone":"a","hints":{"forZones":[{"name":"a"}]},"targetRef":{"kind":"Pod","namespace":"default","name":"pod-#","uid":"#"}}`) + `]}`,
	} {
		text, err := yaml.JSONToYAML([]byte(object))
		harness.Must(t, err)
		for _, r := range []struct {
			method, path, mediaType, body string
			code                          int
		}{
			{"POST", filepath.Dir(path) + "?dryRun=All", asJSON, object, 201},
			{"PATCH", path + "?fieldManager=m", asApply, string(text), 201},
			{"PATCH", path + "?fieldManager=m", asApply, object, 200},
			{"PATCH", path, asJSONPatch, `[{"op":"add","path":"/metadata/labels","value":{"a":"b"}}]`, 200},
		} {
			if err := send(t, c.APIServer, r.method, r.path, r.body, "Content-Type: "+r.mediaType, "Impersonate-User: modest").is(r.code, ""); err != nil {
				t.Errorf("%s %s as %s, %d bytes: %v", r.method, path, r.mediaType, len(r.body), err)
			}
		}
		if strings.HasPrefix(path, definitions) { // its status is written once more
			harness.Eventually(t, "the definition is established", answers(t, c, "GET", path, "", 200, "InitialNamesAccepted"))
		}
		// What a client reads, with its managed fields, it can write back.
		for _, mediaType := range []string{asJSON, asProtobuf} {
			read := send(t, c.APIServer, "GET", path, "", "Accept: "+mediaType+","+asJSON)
			if err := send(t, c.APIServer, "PUT", path, string(read.body), "Content-Type: "+read.header.Get("Content-Type"), "Impersonate-User: modest").is(200, ""); err != nil {
				t.Errorf("PUT %s as %s: %v", path, mediaType, err)
			}
		}
	}
	logPeak(t, c)
}

// This holds the weights of the estimate to what decoding really takes.
func TestTheCostliestBodiesThatAreLetInFitUnderTheCap(t *testing.T) {
	items := func(before, item, after string) func(int) string {
		return func(n int) string { return before + series(n, item) + after }
	}
	inBag := func(open, item, end string) func(int) string {
		return func(n int) string { return bag("target", open+series(n, item)+end) }
	}
	const target, apply = bags + "/target", "?fieldManager=m"
	const configMap = `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a"},"data":{`
	for name, r := range map[string]struct {
		method, path, mediaType string
		body                    func(n int) string
	}{
		"containers":             {"POST", defaultPods, asJSON, emptyContainers},
		"containers in protobuf": {"POST", defaultPods, asProtobuf, emptyContainersInProtobuf},
		"containers applied":     {"PATCH", defaultPods + "/a" + apply, asApply, items(`{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a"},"spec":{"containers":[`, `{"name":"c#"}`, `]}}`)},
		"owners":                 {"POST", defaultMaps, asJSON, items(`{"metadata":{"name":"a","ownerReferences":[`, `{"uid":"#"}`, `]}}`)},
		"bad labels":             {"POST", defaultMaps, asJSON, items(`{"metadata":{"name":"a","labels":{`, `"!#":"!"`, `}}}`)},
		"keys applied":           {"PATCH", defaultMaps + "/a" + apply, asApply, items(configMap, `"a-key-that-is-long-enough-#":"and a value"`, `}}`)},
		"YAML list":              {"POST", defaultMaps, asYAML, items("x: [", "1", "]")},
		"YAML repeated keys":     {"POST", defaultMaps, asYAML, items("x: {", "a", "}")},
		"YAML pairs":             {"POST", defaultMaps, asYAML, items("x: [", "a: 1", "]")},
		"custom numbers":         {"PATCH", target + apply, asApply, inBag(`{"a":[`, "1", "]}")},
		"custom objects":         {"PATCH", target + apply, asApply, inBag("{", `"#":{`+series(200, `"#":{"a":1}`)+"}", "}")},
		"custom keys":            {"PATCH", target, asMerge, inBag("{", `"#":{`+series(500, `"#":1`)+"}", "}")},
		"custom nesting":         {"PATCH", target + apply, asApply, inBag("{", `"#":`+strings.Repeat(`{"a":`, 300)+"1"+strings.Repeat("}", 300), "}")},
		"schema": {"POST", definitions, asJSON, func(n int) string {
			return definition("wides", "Wide", `{"type":"object","properties":{`+series(n, `"a#":{"type":"object","properties":{`+series(200, `"a#":{}`)+"}}")+`}}`)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startWithin(t, 320, noAccounts, "--request-timeout=3m")
			defineBags(t, c)
			n := 1
			for len(r.body(2*n)) < 3<<20 {
				n *= 2
			}
			for ; n > 0; n = n * 9 / 10 {
				body, start := r.body(n), time.Now()
				if got := send(t, c.APIServer, r.method, r.path, body, "Content-Type: "+r.mediaType); got.is(413, "too many items") != nil {
					if t.Logf("%d items in %d bytes got %d after %v", n, len(body), got.code, time.Since(start)); got.code >= 500 {
						t.Errorf("%.300s", got.body)
					}
					break
				}
			}
			if logPeak(t, c); n == 0 {
				t.Error("not even one item is let in")
			}
		})
	}
}

// It cannot stream a range.
func TestARestartLoadsManyPagesFromTheOldestEtcd(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	etcd := c.StartEtcd(t, harness.NoFsync)
	etcd.Kill()
	harness.Must(t, os.RemoveAll(filepath.Join(c.Dir, "etcd")))
	etcd.Path = harness.Bin(t, "test/etcd-oldest")
	etcd.SetFlags(harness.Without("--watch-progress-notify-interval"))
	etcd.Start(t)
	c.StartAPIServer(t, harness.Kermo)
	loadsManyPages(t, c)
}
