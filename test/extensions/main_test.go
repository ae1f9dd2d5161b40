// Package extensions tests OpenAPI, custom resources, admission webhooks and
// policies, and aggregation, through the built apiserver. With KERMO_PEER=apiserver
// the same tests run against upstream, apart from those that name Kermo.
package extensions

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// cluster is shared: each test keeps to a group and a namespace of its own.
var cluster = harness.Shared(func(t testing.TB) *harness.Cluster { return harness.Start(t, "--enable-aggregator-routing=true") })

// start returns a cluster for a test that would disturb others, or that is about Kermo alone.
func start(t *testing.T, impl harness.Impl, flags ...string) *harness.Cluster {
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	c.StartAPIServer(t, impl, flags...)
	return c
}

const (
	crds         = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	registration = "/apis/admissionregistration.k8s.io/v1/"
	apiServices  = "/apis/apiregistration.k8s.io/v1/apiservices"
)

// api sends requests whose bodies are written in YAML.
type api struct {
	t      *testing.T
	host   string
	client *http.Client
}

func connect(t *testing.T, config *rest.Config) api {
	client, err := rest.HTTPClientFor(config)
	harness.Must(t, err)
	return api{t, strings.TrimSuffix(config.Host, "/"), client}
}

type answer struct {
	t        *testing.T
	asked    string
	code     int
	raw      []byte
	body     map[string]any
	warnings string
}

// send takes headers as pairs of name and value.
func (a api) send(method, path, body string, headers ...string) answer {
	a.t.Helper()
	var content io.Reader
	if body != "" {
		if !strings.HasPrefix(body, `{"`) {
			encoded, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(body, "\t", " ")))
			harness.Must(a.t, err)
			body = string(encoded)
		}
		content = strings.NewReader(body)
	}
	request, err := http.NewRequestWithContext(a.t.Context(), method, a.host+path, content)
	harness.Must(a.t, err)
	request.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := a.client.Do(request)
	harness.Must(a.t, err)
	defer func() { _ = response.Body.Close() }()
	got := answer{t: a.t, asked: method + " " + path, code: response.StatusCode, warnings: strings.Join(response.Header.Values("Warning"), "\n")}
	got.raw, err = io.ReadAll(response.Body)
	harness.Must(a.t, err)
	_ = json.Unmarshal(got.raw, &got.body) // not every answer is JSON
	return got
}

func (a api) get(path string) answer        { a.t.Helper(); return a.send(http.MethodGet, path, "") }
func (a api) post(path, body string) answer { a.t.Helper(); return a.send(http.MethodPost, path, body) }
func (a api) delete(path string) answer     { a.t.Helper(); return a.send(http.MethodDelete, path, "") }

func (a api) patch(path, body string) answer {
	a.t.Helper()
	return a.send(http.MethodPatch, path, body, "Content-Type", "application/merge-patch+json")
}

func (a api) apply(path, manager, body string) answer {
	a.t.Helper()
	return a.send(http.MethodPatch, path+"?fieldManager="+manager, body, "Content-Type", "application/apply-patch+yaml")
}

// await repeats a request until its answer has the code and holds the texts.
func (a api) await(ask func() answer, code int, texts ...string) (got answer) {
	a.t.Helper()
	harness.Eventually(a.t, "the answer is the expected one", func() error {
		got = ask()
		return got.check(code, texts...)
	})
	return got
}

// namespace makes one, and returns the path of its ConfigMaps.
func (a api) namespace(name, labels string) string {
	a.t.Helper()
	a.post("/api/v1/namespaces", `{metadata: {name: `+name+`, labels: {`+labels+`}}}`).is(201)
	return "/api/v1/namespaces/" + name + "/configmaps"
}

func (r answer) check(code int, texts ...string) error {
	if r.code != code {
		return fmt.Errorf("%s: got %d, want %d: %.1500s", r.asked, r.code, code, r.raw)
	}
	for _, text := range texts {
		if !strings.Contains(string(r.raw)+r.text("message")+r.warnings, text) {
			return fmt.Errorf("%s: no %q in %.1500s %s", r.asked, text, r.raw, r.warnings)
		}
	}
	return nil
}

// is ends the test unless the answer has the code and holds the texts.
func (r answer) is(code int, texts ...string) answer {
	r.t.Helper()
	harness.Must(r.t, r.check(code, texts...))
	return r
}

func (r answer) at(path string) any {
	value, _, _ := unstructured.NestedFieldNoCopy(r.body, strings.Split(path, ".")...)
	return value
}

func (r answer) text(path string) string {
	text, _ := r.at(path).(string)
	return text
}

// has checks the whole value at a path.
func (r answer) has(path, want string) answer {
	r.t.Helper()
	wanted, err := yaml.YAMLToJSON([]byte(want))
	harness.Must(r.t, err)
	if got := encode(r.t, r.at(path)); got != string(wanted) {
		r.t.Errorf("%s: %s is %s, want %s", r.asked, path, got, wanted)
	}
	return r
}

// names lists the items of a list.
func (r answer) names() (names []string) {
	items, _ := r.at("items").([]any)
	for _, item := range items {
		names = append(names, answer{body: item.(map[string]any)}.text("metadata.name"))
	}
	return names
}

func encode(t testing.TB, value any) string {
	data, err := json.Marshal(value)
	harness.Must(t, err)
	return string(data)
}

func contains(t *testing.T, output string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(output, text) {
			t.Errorf("no %q in:\n%s", text, output)
		}
	}
}

// serve starts a TLS server on an address that may be an endpoint, and returns
// it with its caBundle.
func serve(t *testing.T, handler http.Handler, config *tls.Config, hosts ...string) (*httptest.Server, string) {
	ca := harness.NewCA(t, "extension")
	server := httptest.NewUnstartedServer(handler)
	harness.Must(t, server.Listener.Close())
	server.Listener = listen(t)
	server.TLS, server.Config.ErrorLog = config, log.New(io.Discard, "", 0)
	config.Certificates = []tls.Certificate{ca.Server(t, hosts...).TLS(t)}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server, base64.StdEncoding.EncodeToString(ca.Cert)
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", fmt.Sprintf("%s:%d", harness.HostIP, harness.Port()))
	harness.Must(t, err)
	return listener
}

// expose makes a Service whose port 443 leads to the server.
func (a api) expose(namespace, name string, server *httptest.Server) {
	a.t.Helper()
	a.post("/api/v1/namespaces/"+namespace+"/services", `{metadata: {name: `+name+`}, spec: {ports: [{name: https, port: 443}]}}`).is(201)
	a.post("/apis/discovery.k8s.io/v1/namespaces/"+namespace+"/endpointslices", fmt.Sprintf(
		`{metadata: {name: %s, labels: {kubernetes.io/service-name: %[1]s}}, addressType: IPv4, ports: [{name: https, port: %d}], endpoints: [{addresses: [%s]}]}`,
		name, server.Listener.Addr().(*net.TCPAddr).Port, harness.HostIP)).is(201)
}

// review answers JSON reviews with a function.
func review[R any](respond func(*R)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var review R
		if err := json.Unmarshal(body, &review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		respond(&review)
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(&review)
	}
}
