//go:build peer

package extensions

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

func both(t *testing.T) (ours, theirs api) {
	return connect(t, start(t, harness.Kermo).Config()), connect(t, start(t, harness.Upstream).Config())
}

// without removes the members with the given names, at every depth.
func without(value any, names ...string) any {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			// A property may be called "description", too.
			if _, isObject := member.(map[string]any); slices.Contains(names, name) && !isObject {
				delete(value, name)
			}
			without(member, names...)
		}
	case []any:
		for _, item := range value {
			without(item, names...)
		}
	}
	return value
}

// varying is what two servers may choose differently for the same object.
var varying = []string{"uid", "resourceVersion", "creationTimestamp", "time", "lastTransitionTime", "lastPhaseTransitionTime"}

func compare(t *testing.T, what string, ours, theirs any) {
	t.Helper()
	if diff := cmp.Diff(theirs, ours); diff != "" {
		t.Errorf("%s (-upstream +Kermo):\n%.2000s", what, diff)
	}
}

const richWidgets = `versions: [{name: v1, served: true, storage: true, selectableFields: [{jsonPath: .spec.color}],
	additionalPrinterColumns: [{name: Color, type: string, jsonPath: .spec.color}],
	subresources: {status: {}, scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas}},
	schema: {openAPIV3Schema: {type: object, properties: {status: {type: object, x-kubernetes-preserve-unknown-fields: true},
		spec: {type: object, required: [color], x-kubernetes-validations: [{rule: self.replicas < 5, message: few}], properties: {
			color: {type: string, enum: [red, blue]}, replicas: {type: integer, default: 1}, note: {type: string, nullable: true, maxLength: 9},
			port: {x-kubernetes-int-or-string: true}, tags: {type: array, items: {type: string}, x-kubernetes-list-type: set},
			inner: {type: object, x-kubernetes-embedded-resource: true, properties: {data: {type: string}}}}}}}}}]`

func TestOpenAPIAndDiscoveryMatchUpstreams(t *testing.T) {
	ours, theirs := both(t)
	for _, a := range []api{ours, theirs} {
		a.define("example.com", richWidgets)
		a.await(func() answer { return a.get("/openapi/v3") }, 200, "example.com")
		a.await(func() answer { return a.get("/openapi/v2") }, 200, "example.com")
		a.await(func() answer { return a.get(apiServices) }, 200, "example.com")
	}
	for _, path := range []string{"/apis", "/apis/example.com/v1", "/apis/admissionregistration.k8s.io/v1", "/apis/apiextensions.k8s.io/v1", "/apis/apiregistration.k8s.io/v1"} {
		sorted := func(a api) any {
			got := a.get(path).is(200)
			resources, _ := got.at("resources").([]any)
			for _, r := range resources {
				slices.SortFunc(r.(map[string]any)["verbs"].([]any), func(x, y any) int { return strings.Compare(x.(string), y.(string)) })
			}
			slices.SortFunc(resources, func(x, y any) int {
				return strings.Compare(x.(map[string]any)["name"].(string), y.(map[string]any)["name"].(string))
			})
			return got.body
		}
		compare(t, path, sorted(ours), sorted(theirs))
	}
	compare(t, "APIServices", without(ours.get(apiServices).at("items"), varying...), without(theirs.get(apiServices).at("items"), varying...))

	documents := map[string]string{"/openapi/v2": "definitions"}
	for name := range theirs.get("/openapi/v3").at("paths").(map[string]any) {
		if strings.HasPrefix(name, "api") && strings.Contains(name, "/v") {
			documents["/openapi/v3/"+name] = "components.schemas"
		}
	}
	reported, count := map[string]bool{}, 0
	for path, section := range documents {
		a, b := ours.get(path).is(200), theirs.get(path).is(200)
		compare(t, path, operations(a), operations(b))
		for name, want := range b.at(section).(map[string]any) {
			got := a.at(section).(map[string]any)[name]
			ignored := []string{"description", "x-kubernetes-unions"}
			if strings.HasPrefix(name, "io.k8s.apimachinery.") || path != "/openapi/v2" {
				ignored = append(ignored, "x-kubernetes-group-version-kind") // upstream lists kinds that the document does not serve
			}
			if strings.HasSuffix(name, "RuleWithOperations") || strings.HasSuffix(name, ".MutatingWebhook") {
				ignored = append(ignored, "enum") // upstream enforces that of scope and reinvocationPolicy, but omits it
			}
			// Only the operations that Kermo leaves out use the definitions of discovery and /version.
			if key := section + " " + name; !reported[key] && (got != nil || !strings.HasPrefix(name, "io.k8s.apimachinery.")) {
				reported[key] = true
				count++
				compare(t, key, unwrap(without(got, ignored...)), unwrap(without(want, ignored...)))
			}
		}
	}
	t.Logf("compared %d definitions in %d documents", count, len(documents))
}

// unwrap undoes the allOf around a definition's references, which is there only to make room for a description.
func unwrap(definition any) any {
	members, _ := definition.(map[string]any)
	properties, _ := members["properties"].(map[string]any)
	for name, property := range properties {
		if wrapped, _ := property.(map[string]any)["allOf"].([]any); len(wrapped) == 1 && len(property.(map[string]any)) == 1 {
			properties[name] = wrapped[0]
		}
	}
	return definition
}

// operations describes those on resources, apart from the deprecated /watch/ paths.
func operations(document answer) map[string]string {
	found := map[string]string{}
	for path, item := range document.at("paths").(map[string]any) {
		for method, value := range item.(map[string]any) {
			if op, _ := value.(map[string]any); op["x-kubernetes-action"] != nil && !strings.Contains(path, "/watch/") {
				found[method+" "+path] = fmt.Sprint(op["operationId"], op["tags"], op["x-kubernetes-action"], op["x-kubernetes-group-version-kind"])
			}
		}
	}
	return found
}

// variants yields a value with one place changed at a time.
func variants(value any, path string, yield func(string, any)) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			absent := maps.Clone(value)
			delete(absent, name)
			yield(path+"."+name+" absent", absent)
			variants(member, path+"."+name, func(change string, member any) {
				changed := maps.Clone(value)
				changed[name] = member
				yield(change, changed)
			})
		}
	case []any:
		yield(path+" repeated", append(slices.Clone(value), value[0]))
		if _, ok := value[0].(string); ok {
			yield(path+" with a wildcard", append([]any{"*"}, value...))
		}
		variants(value[0], path+"[0]", func(change string, item any) { yield(change, append([]any{item}, value[1:]...)) })
	case string:
		for _, text := range []string{"", "No good/!", strings.Repeat("x", 300)} {
			yield(fmt.Sprintf("%s %.9q", path, text), text)
		}
	case int64:
		for _, number := range []int64{0, -1, 100000} {
			yield(fmt.Sprint(path, " ", number), number)
		}
	case bool:
		yield(path+" flipped", !value)
	}
}

// surviving turns a dropped stream, which is how upstream panics, into a 599.
type surviving struct{ http.RoundTripper }

func (s surviving) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := s.RoundTripper.RoundTrip(r)
	if err != nil && strings.Contains(err.Error(), "INTERNAL_ERROR") {
		return &http.Response{StatusCode: 599, Body: http.NoBody}, nil
	}
	return response, err
}

// refusedDifferently names the cases that docs/compatibility.md lists, in which both servers refuse but not alike.
var refusedDifferently = regexp.MustCompile(`/widgets \.(kind|metadata|metadata\.name) |\.clientConfig\.service\.name(space)? (absent|"")`)

// agree compares two verdicts. Where upstream panics, Kermo must refuse the object.
func agree(t *testing.T, what string, ours, theirs answer, ignored ...string) {
	t.Helper()
	if theirs.code == 599 {
		ours.is(422)
	} else if refusedDifferently.MatchString(what) && theirs.code/100 == 4 {
		compare(t, what, ours.code/100, 4)
	} else {
		compare(t, what, without(verdict(ours), ignored...), without(verdict(theirs), ignored...))
	}
}

// verdict is the part of an answer that must agree.
func verdict(got answer) any {
	if got.code/100 == 2 {
		return without(got.body, varying...)
	}
	found := []string{fmt.Sprint(got.code)}
	causes, _ := got.at("details.causes").([]any)
	for _, cause := range causes {
		found = append(found, fmt.Sprint(cause.(map[string]any)["field"], " ", cause.(map[string]any)["reason"]))
	}
	slices.Sort(found)
	return slices.Compact(found)
}

func TestChangedObjectsGetUpstreamsVerdicts(t *testing.T) {
	ours, theirs := both(t)
	theirs.client.Transport = surviving{theirs.client.Transport}
	ours.define("example.com", richWidgets)
	const rule = `operations: [CREATE], apiGroups: [none.example.com], apiVersions: [v1], resources: [things, things/status], scope: Namespaced`
	const selection = `matchPolicy: Exact, namespaceSelector: {matchLabels: {a: b}}, objectSelector: {matchExpressions: [{key: a, operator: In, values: [b]}]}`
	const conditions = `matchConditions: [{name: c, expression: "true"}], failurePolicy: Ignore`
	const webhook = `name: a.example.com, admissionReviewVersions: [v1], sideEffects: None, timeoutSeconds: 5, rules: [{` + rule + `}], ` + selection + `, ` + conditions
	const criteria = `{resourceRules: [{resourceNames: [a], ` + rule + `}], excludeResourceRules: [{` + rule + `}], ` + selection + `}`
	count := 0
	for path, text := range map[string]string{
		mutating:   `{metadata: {name: a}, webhooks: [{` + webhook + `, reinvocationPolicy: IfNeeded, clientConfig: {service: {namespace: a, name: b, path: /c, port: 8443}}}]}`,
		validating: `{metadata: {name: a}, webhooks: [{` + webhook + `, clientConfig: {url: "https://192.0.2.1/a"}}]}`,
		policies: `{metadata: {name: a}, spec: {paramKind: {apiVersion: v1, kind: ConfigMap}, matchConstraints: ` + criteria + `, ` + conditions + `,
			variables: [{name: v, expression: "1"}], auditAnnotations: [{key: k, valueExpression: "'v'"}],
			validations: [{expression: "variables.v == 1", message: m, messageExpression: "'m'", reason: Invalid}]}}`,
		bindings: `{metadata: {name: a}, spec: {policyName: p, validationActions: [Deny, Audit], matchResources: ` + criteria + `,
			paramRef: {name: a, namespace: b, parameterNotFoundAction: Allow}}}`,
		apiServices: `{metadata: {name: v1.a.example.com}, spec: {group: a.example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1,
			insecureSkipTLSVerify: true, service: {namespace: a, name: b, port: 8443}}}`,
		crds: widgets("b.example.com", richWidgets),
		theirs.define("example.com", richWidgets): widget("example.com/v1", "a, labels: {a: b}",
			`spec: {color: red, replicas: 2, note: hi, port: 80, tags: [a], inner: {apiVersion: v1, kind: A, metadata: {name: a}, data: d}}`),
	} {
		data, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(text, "\t", " ")))
		harness.Must(t, err)
		var valid map[string]any
		harness.Must(t, json.Unmarshal(data, &valid))
		try := func(change string, obj any) {
			count++
			body := encode(t, obj)
			agree(t, "create "+path+" "+change, ours.post(path+"?dryRun=All", body), theirs.post(path+"?dryRun=All", body))
		}
		try("unchanged", valid)
		variants(valid, "", try)

		name := "/" + answer{body: valid}.text("metadata.name")
		versions := map[api]string{}
		for _, a := range []api{ours, theirs} {
			a.post(path, string(data)).is(201)
			settled := map[string]string{crds: "InitialNamesAccepted", apiServices: "ServiceNotFound"}[path]
			versions[a] = a.await(func() answer { return a.get(path + name) }, 200, settled).text("metadata.resourceVersion")
		}
		delete(valid, "metadata")
		variants(valid, "", func(change string, obj any) {
			count++
			update := func(a api) answer {
				body := runtime.DeepCopyJSONValue(obj).(map[string]any)
				body["metadata"] = map[string]any{"name": name[1:], "resourceVersion": versions[a]}
				return a.send(http.MethodPut, path+name+"?dryRun=All", encode(t, body))
			}
			agree(t, "update "+path+" "+change, update(ours), update(theirs), "message", "managedFields")
		})
	}
	t.Logf("compared %d requests", count)
}

var tokenVolume = regexp.MustCompile(`kube-api-access-\w{5}`)

func TestRealManifestsReadBackAsFromUpstream(t *testing.T) {
	forEachProject(t, func(t *testing.T, files []corpusFile) {
		ours, theirs := both(t)
		applyProject(ours, files)
		for _, path := range slices.Compact(slices.Sorted(slices.Values(applyProject(theirs, files)))) {
			read := func(a api) any {
				if strings.HasPrefix(path, apiServices) {
					a.await(func() answer { return a.get(path) }, 200, `"Available"`)
				}
				got := a.get(path).is(200)
				generated := strings.ReplaceAll(tokenVolume.ReplaceAllString(string(got.raw), "TOKEN"), got.text("metadata.uid"), "UID")
				got.body = nil
				harness.Must(t, json.Unmarshal([]byte(generated), &got.body))
				conditions, _ := got.at("status.conditions").([]any)
				without(conditions, "message")
				slices.SortFunc(conditions, func(x, y any) int {
					return strings.Compare(x.(map[string]any)["type"].(string), y.(map[string]any)["type"].(string))
				})
				// The entries are in the order of their times.
				owners, _ := without(got.at("metadata.managedFields"), "time").([]any)
				slices.SortFunc(owners, func(x, y any) int { return strings.Compare(encode(t, x), encode(t, y)) })
				return without(got.body, append(varying, "clusterIP", "clusterIPs", "nodePort", "healthCheckNodePort")...)
			}
			compare(t, path, read(ours), read(theirs))
		}
	})
}

func TestEitherServerTakesOverTheOthersExtensions(t *testing.T) {
	for _, order := range [][]harness.Impl{{harness.Kermo, harness.Upstream}, {harness.Upstream, harness.Kermo}} {
		c := start(t, order[0])
		first := connect(t, c.Config())
		path := first.define("example.com", richWidgets)
		first.post(path, widget("example.com/v1", "a", "spec: {color: red}")).is(201)
		first.post(policies, `{metadata: {name: a}, spec: {`+aboutConfigMaps+`, validations: [{expression: "true"}]}}`).is(201)
		first.await(func() answer { return first.get(apiServices + "/v1.example.com") }, 200)
		second := connect(t, c.StartAPIServer(t, order[1]).Config())
		for _, path := range []string{crds + "/widgets.example.com", path + "/a", policies + "/a", apiServices + "/v1.example.com"} {
			compare(t, fmt.Sprint(order, path), second.get(path).is(200).body, first.get(path).is(200).body)
		}
	}
}
