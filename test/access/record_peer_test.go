//go:build peer

package access

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/test/internal/harness"
)

var record = flag.Bool("record", false, "rewrite the files that hold upstream's answers")

// compareWithRecord checks that a file holds what upstream answered just now.
func compareWithRecord(t *testing.T, path, answer string) {
	t.Helper()
	if *record {
		harness.Must(t, os.WriteFile(path, []byte(answer), 0o644))
	}
	recorded, err := os.ReadFile(path)
	harness.Must(t, err)
	if diff := cmp.Diff(string(recorded), answer); diff != "" {
		t.Errorf("%s is not what upstream says; run with -record to rewrite it:\n%s", path, diff)
	}
}

func TestRecordedDefaultsAreUpstreams(t *testing.T) {
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	client := c.StartAPIServer(t, harness.Upstream).Dynamic(t)
	for group, resources := range map[string][]string{
		"rbac.authorization.k8s.io":    {"clusterroles", "clusterrolebindings", "roles", "rolebindings"},
		"flowcontrol.apiserver.k8s.io": {"prioritylevelconfigurations", "flowschemas"},
	} {
		for _, resource := range resources {
			gvr := schema.GroupVersionResource{Group: group, Version: "v1", Resource: resource}
			list, err := client.Resource(gvr).List(t.Context(), metav1.ListOptions{})
			harness.Must(t, err)
			var lines strings.Builder
			for _, item := range list.Items {
				for _, field := range []string{"uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"} {
					unstructured.RemoveNestedField(item.Object, "metadata", field)
				}
				delete(item.Object, "status")
				line, err := item.MarshalJSON()
				harness.Must(t, err)
				lines.Write(line)
			}
			compareWithRecord(t, filepath.Join(harness.Root(t), "apiserver/internal/access/defaults", resource+".jsonl"), lines.String())
		}
	}
}

func formatWalk(answers map[string]string) string {
	lines := []string{"# Whom the apiserver of Kubernetes 1.34.3 lets in (+): anonymous, no role, viewer of ours, admin of theirs, node w1."}
	for _, route := range slices.Sorted(maps.Keys(answers)) {
		lines = append(lines, fmt.Sprint(answers[route], " ", route))
	}
	return strings.Join(lines, "\n") + "\n"
}

func TestRecordedWalkIsUpstreams(t *testing.T) {
	c := start(t, harness.Upstream)
	compareWithRecord(t, recordedWalk, formatWalk(walk(t, callers(t, c), c.URL, routes(t, c))))
}
