package parity

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

const namespace = "parity"

// kind is a resource with its valid objects.
type kind struct {
	APIVersion, Kind string
	Cluster          bool   // it has no namespace
	Plural, Key      string // by default guessed from Kind; Key is the prefix in etcd
	// Parts maps the subresources that write the object itself to the path that each is for.
	Parts map[string]string
	Seeds []object
}

func loadKinds(t testing.TB) (kinds []*kind) {
	t.Helper()
	files, err := filepath.Glob("testdata/seeds/*.yaml")
	harness.Must(t, err)
	for _, file := range files {
		text, err := os.ReadFile(file)
		harness.Must(t, err)
		var group []*kind
		harness.Must(t, yaml.Unmarshal(text, &group))
		kinds = append(kinds, group...)
	}
	for _, k := range kinds {
		guess, _ := meta.UnsafeGuessKindToResource(k.gvk())
		k.Plural = cmp.Or(k.Plural, guess.Resource)
		for i, seed := range k.Seeds {
			seed["apiVersion"], seed["kind"] = k.APIVersion, k.Kind
			if nameOf(seed) == "" { // the two versions of a kind share their names
				k.Seeds[i] = with(seed, path{"metadata", "name"}, fmt.Sprintf("%s-%s-%d", strings.ToLower(k.Kind), k.gvk().Version, i))
			}
		}
	}
	return kinds
}

func nameOf(obj object) string {
	name, _ := at(obj, path{"metadata", "name"}).(string)
	return name
}

func (k *kind) gvk() schema.GroupVersionKind {
	return schema.FromAPIVersionAndKind(k.APIVersion, k.Kind)
}

func (k *kind) String() string {
	return strings.TrimSuffix(k.Plural+"."+k.gvk().Version+"."+k.gvk().Group, ".")
}

func (k *kind) root() string {
	if k.gvk().Group == "" {
		return "/api/v1"
	}
	return "/apis/" + k.APIVersion
}

func (k *kind) collection() string {
	if k.Cluster {
		return k.root() + "/" + k.Plural
	}
	return k.root() + "/namespaces/" + namespace + "/" + k.Plural
}

func (k *kind) goType(t testing.TB) reflect.Type {
	t.Helper()
	obj, err := scheme.Scheme.New(k.gvk())
	harness.Must(t, err)
	return reflect.TypeOf(obj).Elem()
}

var apiModule = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "k8s.io/api").Output()
})

// fixture reads the object with every field of 1.34 filled in that comes with k8s.io/api, as "json" or "pb".
func (k *kind) fixture(t testing.TB, format string) []byte {
	t.Helper()
	dir, err := apiModule()
	harness.Must(t, err)
	name := strings.Join([]string{cmp.Or(k.gvk().Group, "core"), k.gvk().Version, k.Kind, format}, ".")
	data, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "testdata", "v1.34.0", name))
	harness.Must(t, err)
	return data
}

func (k *kind) filled(t testing.TB) (obj object) {
	t.Helper()
	harness.Must(t, json.Unmarshal(k.fixture(t, "json"), &obj))
	return obj
}

// plant stores a seed with its status, and returns what the server made of it.
func (k *kind) plant(t testing.TB, a api, seed object) object {
	t.Helper()
	stored := a.must(t, "POST", k.collection(), asCreated(seed))
	for _, part := range [...]string{"approval", "status"} {
		if _, served := k.Parts[part]; served && seed["status"] != nil {
			stored = a.must(t, "PUT", k.collection()+"/"+nameOf(seed)+"/"+part, with(k.steady(stored), path{"status"}, seed["status"]))
		}
	}
	return stored
}

// steady leaves out the resourceVersion where the server itself may be about to write a status.
func (k *kind) steady(obj object) object {
	if k.Kind == "FlowSchema" {
		return with(obj, path{"metadata", "resourceVersion"}, nil)
	}
	return obj
}

// asCreated leaves out what only a subresource can add.
func asCreated(seed object) object {
	if late := (path{"spec", "ephemeralContainers"}); at(seed, late) != nil {
		return with(seed, late, nil)
	}
	return seed
}
