package extensions

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/yaml"

	"kermo.dev/test/internal/harness"
)

// corpusFile is one line of the corpus's expected.tsv, with the file's objects.
type corpusFile struct {
	name    string
	ground  string // of its refusal; empty if it is accepted
	objects []*unstructured.Unstructured
}

// grounds are in the order in which the first that applies names a refusal.
var grounds = []string{"invalid", "schema", "forbidden", "unserved"}

// forEachProject runs a subtest for each folder of a corpus of real manifests,
// which lies outside the repository: in KERMO_CORPUS.
func forEachProject(t *testing.T, test func(*testing.T, []corpusFile)) {
	dir := os.Getenv("KERMO_CORPUS")
	if dir == "" {
		t.Skip("KERMO_CORPUS names no corpus")
	}
	expected, err := os.ReadFile(filepath.Join(dir, "expected.tsv"))
	harness.Must(t, err)
	projects := map[string][]corpusFile{}
	for line := range strings.Lines(string(expected)) {
		columns := append(strings.Split(strings.TrimSpace(line), "\t"), "")
		project, _, _ := strings.Cut(columns[0], "/")
		projects[project] = append(projects[project], corpusFile{columns[0], columns[2], readManifest(t, filepath.Join(dir, columns[0]))})
	}
	for project, files := range projects {
		t.Run(project, func(t *testing.T) { test(t, files) })
	}
}

func readManifest(t *testing.T, path string) (objects []*unstructured.Unstructured) {
	data, err := os.ReadFile(path)
	harness.Must(t, err)
	for decoder := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(data), 4096); ; {
		var document runtime.RawExtension
		if err = decoder.Decode(&document); errors.Is(err, io.EOF) {
			return objects
		}
		harness.Must(t, err)
		obj := &unstructured.Unstructured{}
		if len(document.Raw) > 0 {
			harness.Must(t, json.Unmarshal(document.Raw, &obj.Object))
		}
		if obj.IsList() {
			harness.Must(t, obj.EachListItem(func(item runtime.Object) error {
				objects = append(objects, item.(*unstructured.Unstructured))
				return nil
			}))
		} else if obj.Object != nil {
			objects = append(objects, obj)
		}
	}
}

// applyProject applies the files as `kubectl apply --server-side` would, checks
// each outcome, and returns the paths of the accepted objects.
func applyProject(a api, files []corpusFile) (paths []string) {
	namespaces := []string{"default"}
	for _, file := range files {
		for _, obj := range file.objects {
			if namespace := obj.GetNamespace(); namespace != "" && !slices.Contains(namespaces, namespace) {
				namespaces = append(namespaces, namespace)
			}
		}
	}
	for _, namespace := range namespaces {
		a.post("/api/v1/namespaces", `{metadata: {name: "`+namespace+`"}}`)
		a.post("/api/v1/namespaces/"+namespace+"/serviceaccounts", `{metadata: {name: default}}`)
	}
	for _, file := range files {
		var found, refusals []string
		for _, obj := range file.objects {
			path, got := a.applyObject(obj)
			if ground := groundOf(got); ground != "" {
				found, refusals = append(found, ground), append(refusals, got.text("message"))
				continue
			}
			paths = append(paths, path)
			if obj.GetKind() == "CustomResourceDefinition" {
				a.await(func() answer { return a.get(path) }, 200, `"InitialNamesAccepted"`)
			}
		}
		slices.SortFunc(found, func(x, y string) int { return slices.Index(grounds, x) - slices.Index(grounds, y) })
		if got := append(found, "")[0]; got != file.ground {
			a.t.Errorf("%s: refused as %q, want %q: %v", file.name, got, file.ground, refusals)
		}
	}
	return paths
}

func (a api) applyObject(obj *unstructured.Unstructured) (string, answer) {
	path := "/apis/" + obj.GetAPIVersion()
	if !strings.Contains(obj.GetAPIVersion(), "/") {
		path = "/api/" + obj.GetAPIVersion()
	}
	resources, _ := a.get(path).at("resources").([]any)
	for _, resource := range resources {
		if r := (answer{body: resource.(map[string]any)}); r.text("kind") == obj.GetKind() && !strings.Contains(r.text("name"), "/") {
			if r.at("namespaced") == true {
				path += "/namespaces/" + cmp.Or(obj.GetNamespace(), "default")
			}
			path += "/" + r.text("name") + "/" + obj.GetName()
			return path, a.apply(path, "kubectl&fieldValidation=Strict", encode(a.t, obj.Object))
		}
	}
	return "", answer{}
}

func groundOf(got answer) string {
	switch {
	case got.code == 0:
		return "unserved"
	case got.code/100 == 2:
		return ""
	case got.code == http.StatusUnprocessableEntity:
		return "invalid"
	case got.code == http.StatusForbidden:
		return "forbidden"
	case strings.Contains(got.text("message"), "failed to create typed patch object"):
		return "schema"
	}
	return http.StatusText(got.code)
}

func TestRealManifestsGetUpstreamsVerdicts(t *testing.T) {
	forEachProject(t, func(t *testing.T, files []corpusFile) {
		accepted := applyProject(connect(t, start(t, harness.Default).Config()), files)
		t.Logf("%d files, %d objects accepted", len(files), len(accepted))
	})
}
