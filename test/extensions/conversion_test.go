package extensions

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	crdv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"kermo.dev/test/internal/harness"
)

type converterState struct {
	broken  atomic.Bool
	reviews atomic.Int32
}

// defineConverted defines Widgets whose spec.colour in v1 is spec.color in v2.
// While broken is set, the webhook renames the objects.
func (a api) defineConverted(group string, state *converterState) (v1, v2 string) {
	server, caBundle := serve(a.t, review(func(r *crdv1.ConversionReview) {
		state.reviews.Add(1)
		r.Response = &crdv1.ConversionResponse{UID: r.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
		for _, raw := range r.Request.Objects {
			var obj unstructured.Unstructured
			if err := obj.UnmarshalJSON(raw.Raw); err != nil {
				a.t.Error(err)
			}
			from, to := "color", "colour"
			if strings.HasSuffix(r.Request.DesiredAPIVersion, "v2") {
				from, to = to, from
			}
			if value, found, _ := unstructured.NestedString(obj.Object, "spec", from); found {
				obj.Object["spec"] = map[string]any{to: value}
			}
			obj.SetAPIVersion(r.Request.DesiredAPIVersion)
			obj.SetFinalizers([]string{"example.com/ignored"})
			if state.broken.Load() {
				obj.SetName("another")
			}
			r.Response.ConvertedObjects = append(r.Response.ConvertedObjects, runtime.RawExtension{Object: &obj})
		}
	}), &tls.Config{})
	v1 = a.define(group, `versions: [
		{name: v1, served: true, storage: true, `+specSchema(`properties: {colour: {type: string}}`)+`},
		{name: v2, served: true, storage: false, selectableFields: [{jsonPath: .spec.color}], `+specSchema(`properties: {color: {type: string}}`)+`}],
		conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: "`+server.URL+`", caBundle: `+caBundle+`}}}`)
	return v1, strings.Replace(v1, "/v1/", "/v2/", 1)
}

func TestAWebhookConvertsBetweenVersions(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const group = "convert.example.com"
	var state converterState
	v1, v2 := a.defineConverted(group, &state)
	a.apply(v2+"/a", "one", widget(group+"/v2", "a", "spec: {color: red}")).is(201).has("spec", "{color: red}").has("metadata.finalizers", "null")
	a.post(v1, widget(group+"/v1", "b", "spec: {colour: blue}")).is(201)
	a.get(v1+"/a").is(200).has("spec", "{colour: red}")
	a.apply(v1+"/a", "two", widget(group+"/v1", "a", "spec: {colour: green}")).is(409, ".spec.color")
	if got := a.get(v2 + "?fieldSelector=spec.color%3Dblue").is(200).names(); !slices.Equal(got, []string{"b"}) {
		t.Errorf("the blue widgets are %v", got)
	}
	a.get(v2+"?watch=1&timeoutSeconds=1").is(200, `"color":"red"`, `"color":"blue"`)

	state.broken.Store(true)
	a.post(v2, widget(group+"/v2", "c", "spec: {color: red}")).is(500, "conversion webhook for")
	state.broken.Store(false)
	a.get(v1 + "/c").is(404)
}

func TestAListIsConvertedInAFewReviews(t *testing.T) {
	a := connect(t, cluster(t).Config())
	const group, count = "batches.example.com", 30
	var state converterState
	v1, v2 := a.defineConverted(group, &state)
	for i := range count {
		a.post(v1, widget(group+"/v1", fmt.Sprintf("w%02d, annotations: {pad: %s}", i, strings.Repeat("x", 50_000)), fmt.Sprintf("spec: {colour: c%02d}", i))).is(201)
	}
	a.get(v1).is(200) // the cache has them
	state.reviews.Store(0)
	items, _ := a.get(v2).is(200).at("items").([]any)
	if reviews := state.reviews.Load(); len(items) != count || reviews > 2 {
		t.Errorf("%d objects took %d reviews", len(items), reviews)
	}
	for i, item := range items {
		answer{t: t, body: item.(map[string]any)}.has("metadata.name", fmt.Sprintf("w%02d", i)).has("spec", fmt.Sprintf("{color: c%02d}", i))
	}
}

func TestKermoDeletesADefinitionWhoseWebhookIsBroken(t *testing.T) {
	a := connect(t, start(t, harness.Kermo).Config())
	const group = "broken.example.com"
	var state converterState
	v1, v2 := a.defineConverted(group, &state)
	a.post(v2, widget(group+"/v2", "a", "spec: {color: red}")).is(201)
	a.get(v1).is(200) // the cache has it
	state.broken.Store(true)
	a.get(v2).is(500, "widgets."+group)
	a.get(v1).is(200, `"colour":"red"`)
	a.delete(crds + "/widgets." + group).is(200)
	a.await(func() answer { return a.get(crds + "/widgets." + group) }, 404)
}
