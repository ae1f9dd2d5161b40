package parity

import (
	"cmp"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"kermo.dev/test/internal/harness"
)

func etcdOf(t testing.TB, c *harness.Cluster) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{c.Etcd.URL}, TLS: c.EtcdTLS(t)})
	harness.Must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func fromProtobuf(t testing.TB, data []byte) (obj object) {
	t.Helper()
	typed, _, err := scheme.Codecs.UniversalDeserializer().Decode(data, nil, nil)
	harness.Must(t, err)
	harness.Must(t, json.Unmarshal(encode(typed), &obj))
	return obj
}

// normalized are the fields that the server derives from others, so that the fixtures' values cannot stay.
var normalized = []string{
	".serviceAccount", "status.podIPs", "spec.podCIDRs", "stringData", "secrets[0].",
}

func requireAll(t testing.TB, what string, want, got object) {
	t.Helper()
	wanted, have := flatten(want, "", map[string]string{}), flatten(got, "", map[string]string{})
	for _, field := range slices.Sorted(maps.Keys(wanted)) {
		if have[field] != wanted[field] && !slices.ContainsFunc(normalized, func(part string) bool { return strings.Contains(field, part) }) {
			t.Errorf("%s has %s=%s, want %s", what, field, have[field], wanted[field])
		}
	}
}

// The fixtures break most rules, so they cannot be created. They are put into etcd, and then written back
// through the API, which forgives an update the faults that were there before. Upstream does not.
func TestEveryFieldSurvivesEtcdJSONAndProtobuf(t *testing.T) {
	c := harness.Start(t, withoutAdmission+",NamespaceLifecycle")
	a, etcd := connect(t, c.APIServer), etcdOf(t, c)
	for _, k := range loadKinds(t) {
		if k.APIVersion == "events.k8s.io/v1" || k.APIVersion == "autoscaling/v1" {
			continue // these are stored as another version
		}
		t.Run(k.String(), func(t *testing.T) {
			filled := k.filled(t)
			typed, _, err := scheme.Codecs.UniversalDeserializer().Decode(k.fixture(t, "pb"), nil, nil)
			harness.Must(t, err)
			if svc, ok := typed.(*corev1.Service); ok { // no other type keeps its status
				svc.Spec.Type, filled = corev1.ServiceTypeLoadBalancer, with(filled, path{"spec", "type"}, "LoadBalancer")
			}
			metadata := object{"name": "filled", "uid": "a", "creationTimestamp": "2020-01-01T00:00:00Z"}
			key, target := "/registry/"+cmp.Or(k.Key, k.Plural)+"/filled", k.collection()+"/filled"
			if !k.Cluster {
				key, metadata["namespace"] = strings.Replace(key, "/filled", "/"+namespace+"/filled", 1), namespace
			}
			_, err = etcd.Put(t.Context(), key, string(asStored(t, typed, metadata)))
			harness.Must(t, err)
			filled["metadata"] = metadata

			read := a.must(t, "GET", target, nil)
			requireAll(t, "the JSON answer", filled, read)
			requireAll(t, "the protobuf answer", filled, fromProtobuf(t, a.sendAccepting(t, protobuf, "GET", target, nil).raw))
			if table := a.sendAccepting(t, asTable, "GET", target, nil); table.code != 200 {
				t.Errorf("its table: %d: %s", table.code, table.raw)
			}

			filled = with(filled, path{"metadata", "labels"}, object{"written": "back"})
			a.must(t, "PUT", target, with(k.steady(read), path{"metadata", "labels"}, object{"written": "back"}))
			stored, err := etcd.Get(t.Context(), key)
			harness.Must(t, err)
			requireAll(t, "etcd", filled, fromProtobuf(t, stored.Kvs[0].Value))
		})
	}
}

// asStored encodes an object as etcd holds it, with other metadata.
func asStored(t testing.TB, obj runtime.Object, metadata object) []byte {
	t.Helper()
	reflect.ValueOf(obj).Elem().FieldByName("ObjectMeta").SetZero()
	harness.Must(t, json.Unmarshal(encode(object{"metadata": metadata}), obj))
	info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), protobuf)
	data, err := runtime.Encode(info.Serializer, obj)
	harness.Must(t, err)
	return data
}
