package parity

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

func TestAServiceFromBeforeDualStackIsCompletedOnRead(t *testing.T) {
	c := shared(t)
	a, etcd := connect(t, c.APIServer), etcdOf(t, c)
	for name, test := range map[string]struct {
		spec corev1.ServiceSpec
		want string
	}{
		"old-plain":    {corev1.ServiceSpec{ClusterIP: "10.96.0.99"}, "[10.96.0.99] [IPv4] SingleStack"},
		"old-headless": {corev1.ServiceSpec{ClusterIP: "None", Selector: map[string]string{"a": "b"}}, "[None] [IPv4] SingleStack"},
		"old-unbound":  {corev1.ServiceSpec{ClusterIP: "None"}, "[None] [IPv4 IPv6] RequireDualStack"},
		"old-name":     {corev1.ServiceSpec{Type: "ExternalName", ExternalName: "a.example"}, "<nil> <nil> <nil>"},
	} {
		test.spec.Ports = []corev1.ServicePort{{Port: 80}}
		svc := &corev1.Service{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Service"}, Spec: test.spec}
		stored := asStored(t, svc, object{"name": name, "namespace": "default", "uid": name, "creationTimestamp": "2020-01-01T00:00:00Z"})
		if name == "old-headless" {
			stored = encode(svc)
		}
		_, err := etcd.Put(t.Context(), "/registry/services/specs/default/"+name, string(stored))
		harness.Must(t, err)
		target := "/api/v1/namespaces/default/services/" + name
		read := a.must(t, "GET", target, nil)
		for how, obj := range map[string]object{"read": read, "written back": a.must(t, "PUT", target, with(read, path{"metadata", "labels"}, object{"a": "b"}))} {
			spec := obj["spec"].(object)
			if got := fmt.Sprintf("%v %v %v", spec["clusterIPs"], spec["ipFamilies"], spec["ipFamilyPolicy"]); got != test.want {
				t.Errorf("%s, %s: %s, want %s", name, how, got, test.want)
			}
		}
	}
}

// refusedVersions are those whose encoding differs from today's, by the names of their fixtures.
var refusedVersions = []string{
	"autoscaling.v2beta1.HorizontalPodAutoscaler", "discovery.k8s.io.v1beta1.EndpointSlice",
	"extensions.v1beta1.Ingress", "networking.k8s.io.v1beta1.Ingress", "node.k8s.io.v1alpha1.RuntimeClass",
	"rbac.authorization.k8s.io.v1alpha1.Role", "rbac.authorization.k8s.io.v1alpha1.RoleBinding",
	"rbac.authorization.k8s.io.v1alpha1.ClusterRole", "rbac.authorization.k8s.io.v1alpha1.ClusterRoleBinding",
	"resource.k8s.io.v1beta1.ResourceClaim", "resource.k8s.io.v1beta1.ResourceClaimTemplate", "resource.k8s.io.v1beta1.ResourceSlice",
}

// Fields that the API has dropped, or renamed with no change to their encoding.
var retired = []string{"spec.rollbackTo", "spec.templateGeneration", "assuredConcurrencyShares"}

// olderFixtures returns the names of the fixtures of a kind in its other versions, without an ending.
func (k *kind) olderFixtures(t testing.TB) (names []string) {
	dir, err := apiModule()
	harness.Must(t, err)
	for _, group := range []string{k.gvk().Group, "extensions"} {
		files, err := filepath.Glob(filepath.Join(strings.TrimSpace(string(dir)), "testdata", "v1.34.0", group+".v*."+k.Kind+".pb"))
		harness.Must(t, err)
		for _, file := range files {
			if !strings.HasSuffix(file, "."+k.gvk().Version+"."+k.Kind+".pb") {
				names = append(names, strings.TrimSuffix(file, ".pb"))
			}
		}
	}
	return names
}

func TestAnObjectOfAnOlderVersionIsReadWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	a, etcd := connect(t, c.StartAPIServer(t, harness.Kermo)), etcdOf(t, c)
	var refused []string
	for _, k := range loadKinds(t) {
		if k.APIVersion == "events.k8s.io/v1" || k.APIVersion == "autoscaling/v1" {
			continue // these are stored as another version
		}
		key := "/registry/" + cmp.Or(k.Key, k.Plural) + "/" + namespace + "/old"
		if k.Cluster {
			key = strings.Replace(key, "/"+namespace, "", 1)
		}
		for _, fixture := range k.olderFixtures(t) {
			for _, format := range []string{".pb", ".json"} {
				data, err := os.ReadFile(fixture + format)
				harness.Must(t, err)
				_, err = etcd.Put(t.Context(), key, string(data))
				harness.Must(t, err)
				var want object
				text, err := os.ReadFile(fixture + ".json")
				harness.Must(t, cmp.Or(err, json.Unmarshal(text, &want)))
				target := k.collection() + "/old"
				if want["apiVersion"] == "autoscaling/v1" {
					target = strings.Replace(target, "/v2/", "/v1/", 1)
				}
				switch r, name := a.send(t, "GET", target, nil), filepath.Base(fixture); {
				case r.code == 200:
					have, wanted := flatten(r.body, "", map[string]string{}), flatten(want, "", map[string]string{})
					for _, field := range slices.Sorted(maps.Keys(wanted)) {
						excused := slices.ContainsFunc(slices.Concat(normalized, retired), func(part string) bool { return strings.Contains(field, part) })
						if have[field] != wanted[field] && !excused && field != "apiVersion" && field != "metadata.resourceVersion" {
							t.Errorf("%s%s reads with %s=%s, want %s", name, format, field, have[field], wanted[field])
						}
					}
				case strings.Contains(string(r.raw), key) && strings.Contains(string(r.raw), fmt.Sprint("stored as ", want["apiVersion"])):
					refused = append(refused, name+format)
				default:
					t.Errorf("%s%s: %d: %s", name, format, r.code, r.raw)
				}
			}
		}
	}
	var want []string
	for _, name := range refusedVersions {
		want = append(want, name+".json", name+".pb")
	}
	if slices.Sort(refused); !slices.Equal(refused, slices.Sorted(slices.Values(want))) {
		t.Errorf("refused are %v, want %v", refused, want)
	}
}
