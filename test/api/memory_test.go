package api

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	admissionv1 "k8s.io/api/admission/v1"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

const (
	asJSON      = "application/json"
	asYAML      = "application/yaml"
	asProtobuf  = "application/vnd.kubernetes.protobuf"
	asApply     = "application/apply-patch+yaml"
	asMerge     = "application/merge-patch+json"
	asJSONPatch = "application/json-patch+json"

	defaultPods = "/api/v1/namespaces/default/pods"
	definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	bags        = "/apis/example.com/v1/namespaces/default/bags"
	noAccounts  = "--disable-admission-plugins=ServiceAccount"
)

// series joins n items with commas. A # in the item stands for its number.
func series(n int, item string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = strings.ReplaceAll(item, "#", fmt.Sprint(i))
	}
	return strings.Join(items, ",")
}

func emptyContainers(n int) string {
	return `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a"},"spec":{"containers":[` + series(n, "{}") + `]}}`
}

func protoField(number protowire.Number, value string) string {
	return string(protowire.AppendString(protowire.AppendTag(nil, number, protowire.BytesType), value))
}

func emptyContainersInProtobuf(n int) string {
	pod := protoField(1, protoField(1, "a")) + protoField(2, strings.Repeat(protoField(2, ""), n))
	return "k8s\x00" + protoField(1, protoField(1, "v1")+protoField(2, "Pod")) + protoField(2, pod)
}

func bag(name, spec string) string {
	return `{"apiVersion":"example.com/v1","kind":"Bag","metadata":{"name":"` + name + `"},"spec":` + spec + `}`
}

func definition(plural, kind, schema string) string {
	return `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"` + plural + `.example.com"},"spec":{"group":"example.com",
		"scope":"Namespaced","names":{"plural":"` + plural + `","kind":"` + kind + `"},"versions":[{"name":"v1","served":true,"storage":true,"schema":{"openAPIV3Schema":` + schema + `}}]}}`
}

// defineBags serves a custom resource that holds anything, and makes the bag "target".
func defineBags(t *testing.T, c *harness.Cluster) {
	harness.Must(t, answers(t, c, "POST", definitions, definition("bags", "Bag", `{"type":"object","x-kubernetes-preserve-unknown-fields":true}`), 201, "")())
	harness.Eventually(t, "bags are served", answers(t, c, "POST", bags, bag("target", "{}"), 201, ""))
}

// tenants may do anything, but unlike the administrator they count against the limits.
func tenants(t *testing.T, c *harness.Cluster) {
	harness.Must(t, answers(t, c, "POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", `{"metadata":{"name":"tenants"},
		"roleRef":{"kind":"ClusterRole","name":"cluster-admin"},"subjects":[{"kind":"User","name":"greedy"},{"kind":"User","name":"modest"}]}`, 201, "")())
	harness.Eventually(t, "the tenants are let in", func() error {
		return send(t, c.APIServer, "GET", defaultMaps, "", "Impersonate-User: modest").is(200, "")
	})
}

func (r reply) is(code int, mentions string) error {
	if r.code != code || !strings.Contains(string(r.body), mentions) {
		return fmt.Errorf("got %d %.300s, want %d that mentions %q", r.code, r.body, code, mentions)
	}
	return nil
}

func logPeak(t *testing.T, c *harness.Cluster) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.PID()))
	harness.Must(t, err)
	t.Logf("%s", regexp.MustCompile(`VmHWM.*`).Find(status))
}

// audited returns the flags that record every body in the default namespace, and the log's path.
func audited(t *testing.T) (flags []string, log string) {
	dir := t.TempDir()
	policy, log := filepath.Join(dir, "policy.yaml"), filepath.Join(dir, "audit.log")
	harness.Must(t, os.WriteFile(policy, []byte(`{apiVersion: audit.k8s.io/v1, kind: Policy, omitManagedFields: true, omitStages: [RequestReceived],
  rules: [{level: RequestResponse, namespaces: [default]}]}`), 0o600))
	return []string{"--audit-policy-file=" + policy, "--audit-log-path=" + log}, log
}

func TestBodiesOfTooManyItemsAreRefusedUndecoded(t *testing.T) {
	t.Parallel()
	flags, _ := audited(t) // which decodes refused bodies too
	c := startCapped(t, append(flags, noAccounts)...)
	defineBags(t, c)
	harness.Must(t, answers(t, c, "POST", defaultPods, `{"metadata":{"name":"a"},"spec":{"containers":[{"name":"c","image":"i"}]}}`, 201, "")())
	ones, pod := series(1500000, "1"), defaultPods+"/a"
	doubling := `[{"op":"add","path":"/x","value":[{}]}` + strings.Repeat(`,{"op":"copy","from":"/x","path":"/x/-"}`, 19) + "]"
	deep := `[{"op":"add","path":"/x","value":` + strings.Repeat(`{"a":`, 3000) + `"` + strings.Repeat("x", 1<<20) + `"` + strings.Repeat("}", 3000) +
		`},{"op":"remove","path":"/x` + strings.Repeat("/a", 3000) + `"}]`
	for name, r := range map[string]struct{ method, path, mediaType, body string }{
		"JSON":            {"POST", defaultPods, asJSON, emptyContainers(100000)},
		"protobuf":        {"POST", defaultPods, asProtobuf, emptyContainersInProtobuf(1500000)},
		"YAML":            {"POST", defaultMaps, asYAML, "x: [" + ones + "]"},
		"YAML aliases":    {"POST", defaultMaps, asYAML, "a: &a [" + series(100000, "1") + "]\nb: [" + series(10, "*a") + "]"},
		"custom resource": {"PUT", bags + "/target", asJSON, bag("target", "["+ones+"]")},
		"apply":           {"PATCH", pod + "?fieldManager=m", asApply, emptyContainers(100000)},
		"apply as YAML":   {"PATCH", pod + "?fieldManager=m", asApply, "x: [" + ones + "]"},
		"merge patch":     {"PATCH", pod, asMerge, emptyContainers(100000)},
		"strategic patch": {"PATCH", pod, "application/strategic-merge-patch+json", emptyContainers(100000)},
		"JSON patch":      {"PATCH", pod, asJSONPatch, `[{"op":"add","path":"/spec/containers","value":[` + series(100000, "{}") + `]}]`},
		"copies":          {"PATCH", bags + "/target", asJSONPatch, doubling},
		"deep path":       {"PATCH", bags + "/target", asJSONPatch, deep},
		"delete options":  {"DELETE", pod, asJSON, `{"dryRun":[` + series(1000000, `""`) + `]}`},
	} {
		if err := send(t, c.APIServer, r.method, r.path, r.body, "Content-Type: "+r.mediaType).is(413, "too many items"); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	harness.Must(t, send(t, c.APIServer, "POST", defaultPods, emptyContainersInProtobuf(1500000)).is(400, "")) // it claims to be JSON
	logPeak(t, c)
}

func TestBodiesThatStallTakeOnlyTheirUsersShare(t *testing.T) {
	t.Parallel()
	c := startCapped(t, "--request-timeout=5m")
	tenants(t, c)
	greedy, err := rest.TLSConfigFor(c.ConfigFor(t, "greedy"))
	harness.Must(t, err)
	const sent, rest = 2900000, 100000
	object := `{"metadata":{"generateName":"large-"}}`
	large := object + strings.Repeat(" ", sent+rest-len(object))
	var stalled []*tls.Conn
	for range 100 {
		conn, err := tls.Dial("tcp", strings.TrimPrefix(c.URL, "https://"), greedy)
		harness.Must(t, err)
		defer conn.Close()
		harness.Must(t, conn.SetDeadline(time.Now().Add(4*time.Minute)))
		_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: api\r\nContent-Length: %d\r\n\r\n%s", defaultMaps, len(large), large[:sent])
		harness.Must(t, err)
		stalled = append(stalled, conn)
	}
	harness.Must(t, send(t, c.APIServer, "POST", defaultMaps, large, "Impersonate-User: greedy").is(429, "--body-memory-mib"))
	harness.Must(t, send(t, c.APIServer, "POST", defaultMaps, object, "Impersonate-User: greedy").is(201, ""))
	harness.Must(t, send(t, c.APIServer, "POST", defaultMaps, large, "Impersonate-User: modest").is(201, ""))
	harness.Must(t, send(t, c.APIServer, "POST", defaultMaps, large).is(201, ""))

	outcomes := map[string]int{}
	for _, conn := range stalled {
		_, err := io.WriteString(conn, large[sent:])
		harness.Must(t, err)
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		harness.Must(t, err)
		outcomes[fmt.Sprint(response.StatusCode, response.Header["Retry-After"])]++
		harness.Must(t, response.Body.Close())
	}
	if served := outcomes["201 []"]; served == 0 || served > 5 || served+outcomes["429 [1]"] != len(stalled) {
		t.Errorf("once complete, the bodies got %v", outcomes)
	}
	harness.Must(t, send(t, c.APIServer, "POST", defaultMaps, large, "Impersonate-User: greedy").is(201, ""))
	logPeak(t, c)
}

func TestManyCostlyBodiesAtOnceTakeTurns(t *testing.T) {
	t.Parallel()
	c := startCapped(t, noAccounts)
	tenants(t, c)
	body := emptyContainers(8000)
	var clients sync.WaitGroup
	for i := range 24 {
		clients.Go(func() {
			got := send(t, c.APIServer, "POST", defaultPods, body, "Impersonate-User: "+[]string{"greedy", "modest"}[i%2])
			if err := got.is(422, "Required"); err != nil && got.is(429, "--body-memory-mib") != nil {
				t.Error(err)
			}
		})
	}
	clients.Wait()
	harness.Must(t, send(t, c.APIServer, "POST", defaultPods, body, "Impersonate-User: greedy").is(422, "Required"))
	logPeak(t, c)
}

func TestAWebhooksAnswerIsReadUpTo8MiB(t *testing.T) {
	t.Parallel()
	c := startCapped(t)
	hook := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			return
		}
		answer := `{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"allowed":true,"uid":"` + string(review.Request.UID) + `"}}`
		_, err := io.WriteString(w, answer+strings.Repeat(" ", 8<<20-len(answer)))
		for more := map[string]int{"over": 1, "endless": 1 << 30}[review.Request.Name]; more > 0 && err == nil; more -= 1 << 20 {
			_, err = io.WriteString(w, strings.Repeat(" ", min(more, 1<<20)))
		}
	}))
	defer hook.Close()
	authority := base64.StdEncoding.EncodeToString(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: hook.Certificate().Raw}))
	harness.Must(t, answers(t, c, "POST", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", `{"metadata":{"name":"long"},"webhooks":[{
		"name":"long.example.com","admissionReviewVersions":["v1"],"sideEffects":"None","timeoutSeconds":30,"clientConfig":{"url":"`+hook.URL+`","caBundle":"`+authority+`"},
		"rules":[{"operations":["CREATE"],"apiGroups":[""],"apiVersions":["v1"],"resources":["secrets"]}]}]}`, 201, "")())
	const secrets = "/api/v1/namespaces/default/secrets?dryRun=All"
	harness.Eventually(t, "one byte too many is refused", answers(t, c, "POST", secrets, `{"metadata":{"name":"over"}}`, 500, "longer than 8388608 bytes"))
	harness.Must(t, answers(t, c, "POST", secrets, `{"metadata":{"name":"endless"}}`, 500, "longer than 8388608 bytes")())
	harness.Must(t, answers(t, c, "POST", secrets, `{"metadata":{"name":"full"}}`, 201, "")())
	logPeak(t, c)
}

func TestAuditRecordsBodiesUpTo4MiB(t *testing.T) {
	t.Parallel()
	flags, log := audited(t)
	c := startCapped(t, flags...)
	tenants(t, c)
	value := strings.Repeat("x", 1000<<10)
	for range 30 {
		body := `{"metadata":{"generateName":"m"},"data":{"k":"` + value + `"}}`
		harness.Must(t, send(t, c.APIServer, "POST", defaultMaps+"?timeout=59s", body, "Impersonate-User: modest").is(201, ""))
	}
	for _, limit := range []string{"4", "5", "30"} {
		harness.Must(t, send(t, c.APIServer, "GET", defaultMaps+"?limit="+limit, "").is(200, value))
	}
	want := map[string]int{"timeout=59s": 2, "limit=4": 4, "limit=5": 0, "limit=30": 0} // how often each event holds the value
	harness.Eventually(t, "all is logged", func() error {
		text, err := os.ReadFile(log)
		harness.Must(t, err)
		found := 0
		for line := range strings.Lines(string(text)) {
			var event auditv1.Event
			if err := json.Unmarshal([]byte(line), &event); err != nil {
				return err
			}
			if copies, ours := want[strings.TrimPrefix(event.RequestURI, defaultMaps+"?")]; ours {
				if found++; len(line)/len(value) != copies || (event.Annotations["audit.k8s.io/truncated"] == "true") != (copies == 0) {
					t.Fatalf("%s has an event of %d bytes with %v", event.RequestURI, len(line), event.Annotations)
				}
			}
		}
		if found != 33 {
			return fmt.Errorf("%d events of 33", found)
		}
		return nil
	})
	logPeak(t, c)
}
