package api

import (
	"fmt"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

func TestEventsCanLiveInAnEtcdOfTheirOwn(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	other := *c // the same authorities
	other.Dir = t.TempDir()
	other.StartEtcd(t, harness.NoFsync, "--cert-file="+c.PKI("etcd/server.crt"), "--key-file="+c.PKI("etcd/server.key"), "--trusted-ca-file="+c.PKI("etcd/ca.crt"))
	c.StartEtcd(t, harness.NoFsync)
	c.StartAPIServer(t, harness.Default, "--etcd-servers-overrides=/events#"+other.Etcd.URL)
	client := harness.Clientset(t, c.Config())

	// The two groups are views of one resource.
	before, err := client.EventsV1().Events("default").List(t.Context(), metav1.ListOptions{})
	harness.Must(t, err)
	changes, err := client.EventsV1().Events("default").Watch(t.Context(), metav1.ListOptions{ResourceVersion: before.ResourceVersion, TimeoutSeconds: new(int64(90))})
	harness.Must(t, err)
	defer changes.Stop()
	name := metav1.ObjectMeta{Name: "apart"}
	_, err = client.CoreV1().Events("default").Create(t.Context(), &corev1.Event{ObjectMeta: name, InvolvedObject: corev1.ObjectReference{Namespace: "default"}}, metav1.CreateOptions{})
	harness.Must(t, err)
	_, err = client.CoreV1().ConfigMaps("default").Create(t.Context(), &corev1.ConfigMap{ObjectMeta: name}, metav1.CreateOptions{})
	harness.Must(t, err)
	change := <-changes.ResultChan()
	if event, ok := change.Object.(*eventsv1.Event); !ok || event.Name != name.Name {
		t.Errorf("the watch gave %v", change)
	}

	var counts []int64
	for _, etcd := range []*clientv3.Client{etcdClient(t, c), etcdClient(t, &other)} {
		for _, resource := range []string{"configmaps", "events"} {
			found, err := etcd.Get(t.Context(), "/registry/"+resource+"/default/apart")
			harness.Must(t, err)
			counts = append(counts, found.Count)
		}
	}
	if got := fmt.Sprint(counts); got != "[1 0 0 1]" {
		t.Errorf("the main etcd and the other have %s of ConfigMap and Event, want [1 0 0 1]", got)
	}

	other.Etcd.Kill()
	harness.Must(t, client.CoreV1().ConfigMaps("default").Delete(t.Context(), name.Name, metav1.DeleteOptions{}))
}
