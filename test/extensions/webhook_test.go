package extensions

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

const (
	mutating     = registration + "mutatingwebhookconfigurations"
	validating   = registration + "validatingwebhookconfigurations"
	onConfigMaps = `rules: [{operations: ["*"], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]`
)

// admit allows each request, unless decide changes the answer.
func admit(decide func(*admissionv1.AdmissionRequest, *admissionv1.AdmissionResponse)) http.HandlerFunc {
	return review(func(r *admissionv1.AdmissionReview) {
		r.Response = &admissionv1.AdmissionResponse{UID: r.Request.UID, Allowed: true}
		if decide(r.Request, r.Response); r.Response.Patch != nil {
			r.Response.PatchType = new(admissionv1.PatchTypeJSONPatch)
		}
	})
}

func patchWith(patch string) http.HandlerFunc {
	return admit(func(_ *admissionv1.AdmissionRequest, r *admissionv1.AdmissionResponse) { r.Patch = []byte(patch) })
}

// hook serves a webhook, and returns its entry for a configuration.
func hook(t *testing.T, name string, handler http.Handler, settings string) string {
	server, caBundle := serve(t, handler, &tls.Config{})
	return fmt.Sprintf(`{name: %s.example.com, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {url: "%s", caBundle: %s}, %s}`,
		name, server.URL, caBundle, settings)
}

func within(namespace string) string {
	return `namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ` + namespace + `}}`
}

func (a api) configure(resource, name string, hooks ...string) {
	a.t.Helper()
	a.post(resource, `{metadata: {name: `+name+`}, webhooks: [`+strings.Join(hooks, ",")+`]}`).is(201)
}

func TestAValidatingWebhookSeesWhatItsRulesPick(t *testing.T) {
	a := connect(t, cluster(t).Config())
	path, elsewhere := a.namespace("picked", ""), a.namespace("passed-over", "")
	var last atomic.Pointer[admissionv1.AdmissionRequest]
	server, caBundle := serve(t, admit(func(request *admissionv1.AdmissionRequest, r *admissionv1.AdmissionResponse) {
		last.Store(request)
		r.Warnings = []string{"looked at " + request.Name}
		if strings.HasPrefix(request.Name, "bad") {
			r.Allowed, r.Result = false, &metav1.Status{Code: 403, Message: "not today"}
		}
	}), &tls.Config{}, "guard.picked.svc")
	a.expose("picked", "guard", server)
	a.configure(validating, "picked", `{name: guard.example.com, admissionReviewVersions: [v1], sideEffects: None,
		clientConfig: {service: {namespace: picked, name: guard, path: /check}, caBundle: `+caBundle+`}, `+onConfigMaps+`, `+within("picked")+`,
		objectSelector: {matchExpressions: [{key: skip, operator: DoesNotExist}]},
		matchConditions: [{name: named, expression: "request.name != 'bad-but-exempt' && authorizer.path('/x').check('get').allowed()"}]}`)

	a.await(func() answer { return a.post(path+"?dryRun=All", `{metadata: {name: bad}}`) }, 403,
		`admission webhook "guard.example.com" denied the request: not today`)
	if r := last.Load(); !*r.DryRun || r.UserInfo.Username != "kubernetes-super-admin" || r.Kind.Kind != "ConfigMap" {
		t.Errorf("the review was %+v", r)
	}
	a.post(elsewhere, `{metadata: {name: bad}}`).is(201)
	a.post(path, `{metadata: {name: bad, labels: {skip: "1"}}}`).is(201)
	a.post(path, `{metadata: {name: bad-but-exempt}}`).is(201)
	a.post(path, `{metadata: {name: good}, data: {a: b}}`).is(201, "looked at good")
	a.delete(path + "/good").is(200)
	r := last.Load()
	if r.Operation != admissionv1.Delete || r.Object.Raw != nil {
		t.Errorf("the review of a delete was %+v", r)
	}
	contains(t, string(r.OldObject.Raw)+string(r.Options.Raw), `"kind":"ConfigMap"`, `"a":"b"`, `"kind":"DeleteOptions"`)
}

func TestAnInjectedContainerGetsDefaultsAndASecondRound(t *testing.T) {
	a := connect(t, cluster(t).Config())
	a.namespace("inject", "")
	a.post("/api/v1/namespaces/inject/serviceaccounts", `{metadata: {name: default}}`).is(201)
	settings := `rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}], ` + within("inject")
	count := func(label string) http.HandlerFunc {
		return admit(func(request *admissionv1.AdmissionRequest, r *admissionv1.AdmissionResponse) {
			r.Patch = fmt.Appendf(nil, `[{"op":"add","path":"/metadata/labels/%s","value":"%d"}]`, label, strings.Count(string(request.Object.Raw), `"image":`))
		})
	}
	a.configure(mutating, "inject",
		hook(t, "again", count("again"), settings+", reinvocationPolicy: IfNeeded"), hook(t, "once", count("once"), settings),
		hook(t, "sidecar", patchWith(`[{"op":"add","path":"/spec/containers/-","value":{"name":"sidecar","image":"sidecar:1"}}]`), settings))
	pod := a.await(func() answer {
		return a.post("/api/v1/namespaces/inject/pods?dryRun=All", `{metadata: {name: p, labels: {a: b}}, spec: {containers: [{name: c, image: "c:1"}]}}`)
	}, 201, "sidecar").has("metadata.labels", `{a: b, again: "2", once: "1"}`)
	contains(t, encode(t, pod.at("spec.containers").([]any)[1]), `"imagePullPolicy":"IfNotPresent"`, "kube-api-access")
}

func TestAWebhookGetsTheVersionThatItAskedFor(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const group = "equivalent.example.com"
	v1, _ := a.defineConverted(group, &converterState{})
	rule := `rules: [{operations: [CREATE], apiGroups: [` + group + `], apiVersions: [v2], resources: [widgets]}]`
	a.configure(mutating, "equivalent",
		hook(t, "paint", patchWith(`[{"op":"replace","path":"/spec/color","value":"gold"},{"op":"add","path":"/junk","value":1}]`), rule),
		hook(t, "exact", patchWith(`[{"op":"replace","path":"/spec/color","value":"lead"}]`), rule+", matchPolicy: Exact"))
	a.await(func() answer { return a.post(v1, widget(group+"/v1", `"", generateName: w`, "spec: {colour: red}")) }, 201, "gold").
		has("spec", "{colour: gold}").has("junk", "null")
}

func TestKermoHoldsAFaultyWebhookToItsFailurePolicy(t *testing.T) {
	a := connect(t, start(t, harness.Kermo).Config())
	for name, handler := range map[string]http.HandlerFunc{
		"status":      func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) },
		"garbage":     func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "<html>") },
		"no-response": review(func(*admissionv1.AdmissionReview) {}),
		"other-uid":   admit(func(_ *admissionv1.AdmissionRequest, r *admissionv1.AdmissionResponse) { r.UID = "other" }),
		"no-patch":    patchWith(`{"a":1}`),
		"no-target":   patchWith(`[{"op":"remove","path":"/data/a"},{"op":"remove","path":"/missing"}]`),
		"null-patch":  patchWith(`[{"op":"replace","path":"","value":null}]`),
		"wrong-type":  patchWith(`[{"op":"replace","path":"/data","value":7}]`),
		"other-kind":  patchWith(`[{"op":"replace","path":"/kind","value":"Secret"}]`),
	} {
		path := a.namespace(name, "")
		a.configure(mutating, name, hook(t, name, handler, onConfigMaps+", "+within(name)))
		create := func() answer { return a.post(path+"?dryRun=All", `{metadata: {name: c}, data: {a: b}}`) }
		a.await(create, 500, `failed calling webhook "`+name+`.example.com"`)
		a.send(http.MethodPatch, mutating+"/"+name, `[{op: replace, path: /webhooks/0/failurePolicy, value: Ignore}]`, "Content-Type", "application/json-patch+json").is(200)
		a.await(create, 201).has("data", "{a: b}").has("kind", "ConfigMap")
		a.get("/metrics").is(200, `apiserver_admission_webhook_fail_open_count{name="`+name+`.example.com",type="admit"}`,
			`error_type="calling_webhook_error",name="`+name+`.example.com"`)
	}
}

func TestKermoKeepsLeasesAndTheOperatorSafeFromADeadCatchAll(t *testing.T) {
	a := connect(t, start(t, harness.Kermo).Config())
	const everything = `rules: [{operations: ["*"], apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"]}]`
	const leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
	silent := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	})
	a.configure(validating, "dead", hook(t, "dead", silent, everything+", timeoutSeconds: 1"),
		hook(t, "alive", admit(func(request *admissionv1.AdmissionRequest, r *admissionv1.AdmissionResponse) {
			r.Allowed = request.Name != "refused"
		}), everything))
	a.await(func() answer {
		return a.post("/api/v1/namespaces/default/configmaps?dryRun=All", `{metadata: {name: c}}`)
	}, 500, "dead.example.com", "deadline")
	a.configure(mutating, "slow", hook(t, "slow", silent, everything+", timeoutSeconds: 30, failurePolicy: Ignore"))

	a.post(leases+"?timeout=20s", `{metadata: {name: leader}}`).is(201)
	a.post(leases+"?timeout=20s", `{metadata: {name: refused}}`).is(400, "alive.example.com")
	a.delete(mutating + "/slow").is(200)
	a.delete(validating + "/dead").is(200)
}
