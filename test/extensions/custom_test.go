package extensions

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

const openSchema = `schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}`

// widgets is a definition of Widgets in a group, with the rest of its spec.
func widgets(group, spec string) string {
	return fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: widgets.%s},
		spec: {group: %[1]s, scope: Namespaced, names: {plural: widgets, kind: Widget}, %s}}`, group, spec)
}

func oneVersion(rest string) string {
	return `versions: [{name: v1, served: true, storage: true, ` + rest + `}]`
}

func specSchema(properties string) string {
	return `schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, ` + properties + `}}}}`
}

// define creates a definition of Widgets, and returns the path of those in the default namespace.
func (a api) define(group, spec string) string {
	a.t.Helper()
	a.post(crds, widgets(group, spec)).is(201)
	a.await(func() answer { return a.get(crds + "/widgets." + group) }, 200, `"InitialNamesAccepted"`)
	path := "/apis/" + group + "/v1/namespaces/default/widgets"
	a.await(func() answer { return a.get(path) }, 200)
	return path
}

func widget(groupVersion, name, rest string) string {
	return fmt.Sprintf(`{apiVersion: %s, kind: Widget, metadata: {name: %s}, %s}`, groupVersion, name, rest)
}

func TestCustomObjectsArePrunedDefaultedAndValidated(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const gv = "schema.example.com/v1"
	path := a.define("schema.example.com", oneVersion(specSchema(`properties: {
		size: {type: integer, default: 3, maximum: 10}, min: {type: integer},
		color: {type: string, x-kubernetes-validations: [{rule: self == oldSelf, message: color is immutable}]},
		tags: {type: array, items: {type: string}, x-kubernetes-list-type: set},
		free: {type: object, x-kubernetes-preserve-unknown-fields: true},
		template: {type: object, x-kubernetes-embedded-resource: true, x-kubernetes-preserve-unknown-fields: true}},
		x-kubernetes-validations: [{rule: "!has(self.min) || self.min <= self.size", fieldPath: .min, message: min is above size}]`)))

	a.post(path, widget(gv, "a", `spec: {color: red, junk: 1, min: null, free: {any: 1}}`)).
		is(201, `unknown field \"spec.junk\"`).has("spec", `{color: red, size: 3, free: {any: 1}}`).has("metadata.generation", "1")
	a.post(path+"?fieldValidation=Strict", widget(gv, "b", `spec: {junk: 1}`)).is(400, `unknown field "spec.junk"`)
	for spec, field := range map[string]string{
		`{size: 11}`: "spec.size", `{size: many}`: "spec.size", `{min: 4}`: "spec.min", `{tags: [x, x]}`: "spec.tags[1]",
		`{template: {apiVersion: v1}}`: "spec.template.kind",
	} {
		a.post(path, widget(gv, "b", "spec: "+spec)).is(422, `"field":"`+field+`"`)
	}
	a.post(path, `{apiVersion: `+gv+`, kind: Widget, metadata: {name: b, labels: 7}}`).is(400)
	a.get(path + "/b").is(404)

	a.patch(path+"/a", `{spec: {color: blue}}`).is(422, "color is immutable")
	a.patch(path+"/a", `{metadata: {labels: {a: b}}}`).is(200).has("metadata.generation", "1")
	changed := a.patch(path+"/a", `{spec: {size: 9}}`).is(200).has("metadata.generation", "2")
	a.patch(path+"/a", `{spec: {size: 9}}`).is(200).has("metadata", encode(t, changed.at("metadata")))
	a.send(http.MethodPatch, path+"/a", `{}`, "Content-Type", "application/strategic-merge-patch+json").is(415)

	// A tighter schema and a new default reach the objects that exist, and an old fault stops no other change.
	a.patch(crds+"/widgets.schema.example.com", `{spec: {`+oneVersion(specSchema(
		`properties: {size: {type: integer, maximum: 5}, min: {type: integer}, mode: {type: string, default: auto}}`))+`}}`).is(200)
	a.await(func() answer { return a.get(path + "/a") }, 200, "auto").has("spec", `{size: 9, mode: auto}`)
	a.patch(path+"/a", `{spec: {min: 1}}`).is(200)
	a.patch(path+"/a", `{spec: {size: 8}}`).is(422, "spec.size")
}

func TestCustomSubresourcesColumnsAndSelectors(t *testing.T) {
	c := cluster(t)
	a := connect(t, c.Config())
	const gv, resource = "parts.example.com/v1", "widgets.parts.example.com"
	path := a.define("parts.example.com", oneVersion(`
		schema: {openAPIV3Schema: {type: object, properties: {
			spec: {type: object, properties: {replicas: {type: integer}, color: {type: string, description: The paint.},
				ports: {type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [name],
					items: {type: object, required: [name], properties: {name: {type: string}, port: {type: integer}}}}}},
			status: {type: object, properties: {replicas: {type: integer, minimum: 0}, selector: {type: string}}}}}},
		subresources: {status: {}, scale: {specReplicasPath: .spec.replicas, statusReplicasPath: .status.replicas, labelSelectorPath: .status.selector}},
		selectableFields: [{jsonPath: .spec.color}],
		additionalPrinterColumns: [{name: Color, type: string, jsonPath: .spec.color}, {name: Wanted, type: integer, jsonPath: .spec.replicas}]`))

	a.post(path, widget(gv, "a", `spec: {replicas: 1, color: red}, status: {replicas: 9}`)).is(201).has("status", "null")
	a.patch(path+"/a/status", `{metadata: {labels: {a: b}}, spec: {color: blue}, status: {replicas: 1, selector: app=a}}`).is(200).
		has("spec.color", "red").has("metadata.labels", "null").has("metadata.generation", "1")
	a.patch(path+"/a/status", `{status: {replicas: -1}}`).is(422, "status.replicas")
	a.patch(path+"/a", `{status: {replicas: 7}}`).is(200).has("status.replicas", "1")
	a.await(func() answer { return a.get("/openapi/v3/apis/" + gv) }, 200, "The paint.")
	c.Kubectl(t, "scale", resource+"/a", "--replicas=4")
	a.get(path+"/a/scale").is(200).has("spec", `{replicas: 4}`).has("status", `{replicas: 1, selector: app=a}`)
	a.get(path+"/a").is(200, `"subresource":"scale"`).has("metadata.generation", "2")

	a.apply(path+"/b", "one", widget(gv, "b", `spec: {color: blue, ports: [{name: http, port: 80}]}`)).is(201)
	a.apply(path+"/b", "two", widget(gv, "b", `spec: {ports: [{name: dns, port: 53}]}`)).is(200, "http", "dns")
	a.apply(path+"/b", "two", widget(gv, "b", `spec: {color: green}`)).is(409, ".spec.color")
	a.apply(path+"/b", "one", widget(gv, "b", `spec: {color: blue}`)).is(200).has("spec.ports", `[{name: dns, port: 53}]`)

	if got := a.get(path + "?fieldSelector=spec.color%3Dblue").is(200).names(); !slices.Equal(got, []string{"b"}) {
		t.Errorf("the blue widgets are %v", got)
	}
	a.get(path + "?fieldSelector=spec.replicas%3D1").is(400)
	contains(t, strings.Join(strings.Fields(c.Kubectl(t, "get", resource)), " "), "NAME COLOR WANTED a red 4 b blue")
	contains(t, c.Kubectl(t, "explain", "widgets.spec.color", "--api-version="+gv), "The paint.")
}

func TestFaultyDefinitionsAreRefusedWithThePath(t *testing.T) {
	a := connect(t, cluster(t).Config())
	for properties, path := range map[string]string{
		`properties: {a: {}}`:                             "properties[a].type",
		`properties: {a: {type: string, default: 1}}`:     "properties[a].default",
		`x-kubernetes-validations: [{rule: self.no > 1}]`: "x-kubernetes-validations[0].rule",
		`properties: {l: {type: array, items: {type: string}, x-kubernetes-validations: [{rule: "self.all(a, self.all(b, a == b))"}]}}`: "properties[l].x-kubernetes-validations[0].rule",
		// The libraries have this function, and the served level does not allow it yet.
		`x-kubernetes-validations: [{rule: "[1].includes(1)"}]`: "x-kubernetes-validations[0].rule",
	} {
		a.post(crds, widgets("bad.example.com", oneVersion(specSchema(properties)))).is(422, path)
	}
	if harness.Default.Resolve("apiserver") == harness.Kermo { // upstream drops the connection
		a.post(crds, widgets("bad.example.com", oneVersion(`schema: {}, selectableFields: [{jsonPath: .a}]`))).is(422, "spec.versions[0].schema")
	}
	a.post(crds, widgets("bad.k8s.io", oneVersion(openSchema))).is(422, "api-approved.kubernetes.io")
}

func TestATakenNameIsHandedOverWhenItsDefinitionGoes(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const group = "names.example.com"
	path := a.define(group, oneVersion(openSchema))
	a.post(crds, strings.ReplaceAll(widgets(group, oneVersion(openSchema)), "widgets", "gadgets")).is(201)
	a.await(func() answer { return a.get(crds + "/gadgets." + group) }, 200, `"ListKindConflict"`, `"NotAccepted"`)
	a.get("/apis/" + group + "/v1/gadgets").is(404)

	a.post(path, widget(group+"/v1", "plain", "")).is(201)
	a.post(path, widget(group+"/v1", "held, finalizers: [example.com/hold]", "")).is(201)
	a.delete(crds+"/widgets."+group).is(200, "customresourcecleanup.apiextensions.k8s.io")
	a.await(func() answer { return a.get(path + "/plain") }, 404)
	a.await(func() answer { return a.get(path + "/held") }, 200, "deletionTimestamp")
	a.post(path, widget(group+"/v1", "late", "")).is(403)
	a.patch(path+"/held", `{metadata: {finalizers: null}}`).is(200)
	a.await(func() answer { return a.get(crds + "/widgets." + group) }, 404)
	a.await(func() answer { return a.get(path) }, 404)

	a.await(func() answer { return a.get("/apis/" + group + "/v1/gadgets") }, 200)
	a.await(func() answer { return a.get(apiServices + "/v1." + group) }, 200, `"Local"`)
	a.delete(crds + "/gadgets." + group).is(200)
	a.await(func() answer { return a.get(apiServices + "/v1." + group) }, 404)
}

func TestVersionsWithoutAWebhookShareTheirObjects(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const group = "versions.example.com"
	versions := func(storage string) string {
		return fmt.Sprintf(`versions: [{name: v1, served: true, storage: %t, deprecated: true, %s}, {name: v2, served: true, storage: %t, %[2]s}, {name: v3, served: false, storage: false, %[2]s}]`,
			storage == "v1", openSchema, storage == "v2")
	}
	v1 := a.define(group, versions("v1"))
	v2 := strings.Replace(v1, "/v1/", "/v2/", 1)
	a.post(v1, widget(group+"/v1", "a", "spec: {x: 1}")).is(201, "use "+group+"/v2 Widget")
	a.apply(v2+"/a", "other", widget(group+"/v2", "a", "spec: {x: 2}")).is(409, ".spec.x")
	a.get(strings.Replace(v1, "/v1/", "/v3/", 1)).is(404)
	a.await(func() answer { return a.get("/apis/" + group) }, 200, "v1", "v2").has("preferredVersion.version", "v2")

	a.patch(crds+"/widgets."+group, `{spec: {`+versions("v2")+`}}`).is(200).has("status.storedVersions", "[v1, v2]")
	// An empty write is how objects are migrated to a new storage version.
	before := a.get(v2+"/a").is(200).has("apiVersion", group+"/v2").text("metadata.resourceVersion")
	harness.Eventually(t, "an empty patch rewrites the object", func() error {
		if a.patch(v2+"/a", `{}`).is(200).text("metadata.resourceVersion") == before {
			return fmt.Errorf("it is still at %s", before)
		}
		return nil
	})
	a.get(v1+"/a").is(200).has("apiVersion", group+"/v1").has("spec", "{x: 1}")
}

func TestKermoNeverCallsAnEstablishedKindUnknown(t *testing.T) {
	c := start(t, harness.Kermo)
	other := c.StartAPIServer(t, harness.Kermo)
	a, b := connect(t, c.Config()), connect(t, other.Config())
	var path string
	for i := range 10 {
		group := fmt.Sprintf("g%d.example.com", i)
		path = "/apis/" + group + "/v1/namespaces/default/widgets"
		a.post(crds, widgets(group, oneVersion(openSchema))).is(201)
		for a.get(crds+"/widgets."+group).is(200).check(200, "InitialNamesAccepted") != nil {
			continue // with no pause, in which the other server could catch up by itself
		}
		b.post(path, widget(group+"/v1", "a", "")).is(201)
	}

	other.Kill()
	other.Launch(t)
	harness.Eventually(t, "the restarted server has the object", func() error {
		response, err := b.client.Get(b.host + path + "/a")
		if err != nil {
			return err
		}
		harness.Must(t, response.Body.Close())
		if response.StatusCode == http.StatusNotFound {
			t.Fatal("a starting server answered 404")
		}
		return answer{code: response.StatusCode}.check(200)
	})
}

func TestKermoLetsNoDefinitionReplaceABuiltInKind(t *testing.T) {
	a := connect(t, start(t, harness.Kermo).Config())
	const name, leases = "leases.coordination.k8s.io", "/apis/coordination.k8s.io/v1/namespaces/default/leases"
	a.post(leases, `{metadata: {name: kept}}`).is(201)
	a.post(crds, `{metadata: {name: `+name+`, annotations: {api-approved.kubernetes.io: unapproved}},
		spec: {group: coordination.k8s.io, scope: Namespaced, names: {plural: leases, kind: Other}, `+oneVersion(openSchema)+`}}`).is(201)
	a.await(func() answer { return a.get(crds + "/" + name) }, 200, "PluralConflict")
	a.delete(crds + "/" + name).is(200)
	a.await(func() answer { return a.get(crds + "/" + name) }, 404)
	a.get(leases+"/kept").is(200).has("kind", "Lease")
}
