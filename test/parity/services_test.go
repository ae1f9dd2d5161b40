package parity

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

var (
	get    metav1.GetOptions
	create metav1.CreateOptions
	update metav1.UpdateOptions
)

// The smallest ranges leave 13 addresses beside the kubernetes Service's, and as many node ports.
const room = 13

var smallRanges = []string{"--service-cluster-ip-range=10.96.0.0/28", "--service-node-port-range=30000-30012"}

func nodePortService(name string) *corev1.Service {
	return &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort, Ports: []corev1.ServicePort{{Port: 80}}},
	}
}

// fillRanges creates Services through all clients at once until nothing is free, and checks that none shares.
func fillRanges(t *testing.T, clients ...*kubernetes.Clientset) {
	t.Helper()
	var racing sync.WaitGroup
	for i := range room {
		racing.Go(func() {
			if _, err := clients[i%len(clients)].CoreV1().Services("default").Create(t.Context(), nodePortService(fmt.Sprint("s", i)), create); err != nil {
				t.Errorf("Service %d of %d: %v", i+1, room, err)
			}
		})
	}
	racing.Wait()
	list, err := clients[0].CoreV1().Services("default").List(t.Context(), metav1.ListOptions{FieldSelector: "spec.type=NodePort"})
	harness.Must(t, err)
	ips, ports := map[string]bool{}, map[int32]bool{}
	for _, svc := range list.Items {
		ips[svc.Spec.ClusterIP], ports[svc.Spec.Ports[0].NodePort] = true, true
	}
	if len(ips) != room || len(ports) != room {
		t.Fatalf("%d Services have %d addresses and %d node ports", len(list.Items), len(ips), len(ports))
	}
	for _, client := range clients {
		if _, err := client.CoreV1().Services("default").Create(t.Context(), nodePortService("extra"), create); !apierrors.IsInternalError(err) {
			t.Fatalf("with the ranges full, another Service gets %v", err)
		}
	}
}

func waitForAPIServers(t *testing.T, client *kubernetes.Clientset, want ...string) {
	t.Helper()
	harness.Eventually(t, "the kubernetes Service lists the live apiservers", func() error {
		slice, err := client.DiscoveryV1().EndpointSlices("default").Get(t.Context(), "kubernetes", get)
		if err == nil && !slices.EqualFunc(slice.Endpoints, want, func(e discoveryv1.Endpoint, ip string) bool { return e.Addresses[0] == ip }) {
			err = fmt.Errorf("it has %v, want %v", slice.Endpoints, want)
		}
		return err
	})
}

func TestTwoAPIServersShareTheRanges(t *testing.T) {
	t.Parallel()
	c := harness.Start(t, smallRanges...)
	second := c.StartAPIServer(t, harness.Default, smallRanges...)
	waitForAPIServers(t, c.Client(t), "192.0.2.1", "192.0.2.2")
	fillRanges(t, c.Client(t), second.Client(t))

	// A deletion frees both values, and a create that is refused or a dry run keeps neither.
	services := second.Client(t).CoreV1().Services("default")
	harness.Must(t, c.Client(t).CoreV1().Services("default").Delete(t.Context(), "s0", metav1.DeleteOptions{}))
	faulty := nodePortService("faulty")
	faulty.Spec.SessionAffinity = "Sticky"
	if _, err := services.Create(t.Context(), faulty, create); !apierrors.IsInvalid(err) {
		t.Fatalf("a faulty Service gets %v", err)
	}
	if _, err := services.Create(t.Context(), nodePortService("s1"), create); !apierrors.IsAlreadyExists(err) {
		t.Fatalf("a second Service of one name gets %v", err)
	}
	_, err := services.Create(t.Context(), nodePortService("dry"), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	harness.Must(t, err)
	last, err := services.Create(t.Context(), nodePortService("last"), create)
	harness.Must(t, err)

	// A change of type frees them too, for whoever names them.
	heir := nodePortService("heir")
	heir.Spec.ClusterIP, heir.Spec.Ports[0].NodePort = last.Spec.ClusterIP, last.Spec.Ports[0].NodePort
	if _, err := services.Create(t.Context(), heir, create); !apierrors.IsInvalid(err) {
		t.Fatalf("a Service that names another's address gets %v", err)
	}
	last.Spec.Type, last.Spec.ExternalName = corev1.ServiceTypeExternalName, "a.example"
	_, err = services.Update(t.Context(), last, update)
	harness.Must(t, err)
	_, err = services.Create(t.Context(), heir, create)
	harness.Must(t, err)

	second.Stop(t)
	waitForAPIServers(t, c.Client(t), "192.0.2.1")
}

func TestAServiceGainsAndLosesASecondFamily(t *testing.T) {
	t.Parallel()
	client := harness.Start(t, "--service-cluster-ip-range=10.96.0.0/24,fd00::/112").Client(t)
	svc, err := client.CoreV1().Services("default").Create(t.Context(), nodePortService("web"), create)
	harness.Must(t, err)
	first := svc.Spec.ClusterIP
	become := func(policy corev1.IPFamilyPolicy, addresses int) {
		t.Helper()
		svc.Spec.IPFamilyPolicy = &policy
		svc, err = client.CoreV1().Services("default").Update(t.Context(), svc, update)
		harness.Must(t, err)
		records, err := client.NetworkingV1().IPAddresses().List(t.Context(), metav1.ListOptions{})
		harness.Must(t, err)
		if ips := svc.Spec.ClusterIPs; len(ips) != addresses || ips[0] != first || len(records.Items) != addresses+1 {
			t.Fatalf("as %s it has %v, and %d addresses are on record; want %d, starting with %s", policy, ips, len(records.Items), addresses, first)
		}
	}
	become(corev1.IPFamilyPolicyRequireDualStack, 2)
	become(corev1.IPFamilyPolicySingleStack, 1)
}

// plantLeak records an address for a Service that does not exist, with a time from long ago.
func plantLeak(t *testing.T, c *harness.Cluster, ip string) {
	t.Helper()
	_, err := etcdOf(t, c).Put(t.Context(), "/registry/ipaddresses/"+ip, string(asStored(t, &networkingv1.IPAddress{
		TypeMeta: metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
		Spec:     networkingv1.IPAddressSpec{ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: "default", Name: "gone"}},
	}, object{"name": ip, "uid": "a", "creationTimestamp": "2020-01-01T00:00:00Z", "labels": object{networkingv1.LabelManagedBy: "ipallocator.k8s.io"}})))
	harness.Must(t, err)
}

func requireTaken(t *testing.T, client *kubernetes.Clientset, what, ip string, port int32) {
	t.Helper()
	thief := nodePortService("thief")
	thief.Spec.ClusterIP, thief.Spec.Ports[0].NodePort = ip, port
	if _, err := client.CoreV1().Services("default").Create(t.Context(), thief, create); !apierrors.IsInvalid(err) || !strings.Contains(err.Error(), "already allocated") {
		t.Fatalf("a Service that names %s gets %v", what, err)
	}
}

func TestLostRecordsFreeNothing(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	client, etcd := c.StartAPIServer(t, harness.Kermo).Client(t), etcdOf(t, c)
	lose := func(key string) {
		t.Helper()
		deleted, err := etcd.Delete(t.Context(), "/registry/"+key)
		if harness.Must(t, err); deleted.Deleted != 1 {
			t.Fatalf("etcd has no %s", key)
		}
	}
	const port = 32000
	svc := nodePortService("web")
	svc.Spec.Ports[0].NodePort = port
	svc, err := client.CoreV1().Services("default").Create(t.Context(), svc, create)
	harness.Must(t, err)

	lose("ranges/servicenodeports")
	requireTaken(t, client, "a port of a lost bitmap", "", port)
	c.StartAPIServer(t, harness.Kermo, "--service-node-port-range=30000-30100")
	requireTaken(t, client, "a port beyond another apiserver's range", "", port)

	c.Kill()
	lose("ipaddresses/" + svc.Spec.ClusterIP)
	plantLeak(t, c, "10.96.0.77")
	c.Start(t)
	requireTaken(t, client, "an address whose record was lost", svc.Spec.ClusterIP, 0)
	requireTaken(t, client, "an address that an apiserver with a slow clock may be about to use", "10.96.0.77", 0)
}

func TestAHealthCheckHasANodePortOfItsOwn(t *testing.T) {
	services := shared(t).Client(t).CoreV1().Services("default")
	svc := nodePortService("checked")
	svc.Spec.Type, svc.Spec.Ports[0].Name = corev1.ServiceTypeLoadBalancer, "a"
	svc, err := services.Create(t.Context(), svc, create)
	harness.Must(t, err)

	svc.Spec.ExternalTrafficPolicy, svc.Spec.HealthCheckNodePort = corev1.ServiceExternalTrafficPolicyLocal, svc.Spec.Ports[0].NodePort
	if _, err := services.Update(t.Context(), svc, update); err == nil || !strings.Contains(err.Error(), "already allocated") {
		t.Fatalf("a health check on the Service's own node port gets %v", err)
	}
	svc.Spec.HealthCheckNodePort = 0
	svc, err = services.Update(t.Context(), svc, update)
	harness.Must(t, err)
	svc.Spec.Ports = append(svc.Spec.Ports, corev1.ServicePort{Name: "b", Port: 81, NodePort: svc.Spec.HealthCheckNodePort})
	if _, err := services.Update(t.Context(), svc, update); !apierrors.IsInvalid(err) || !strings.Contains(err.Error(), "spec.ports[1].nodePort") {
		t.Fatalf("a port on the health check's node port gets %v", err)
	}
}

func TestTheUpdateThatEndsADeletionReleasesOldAndNewPorts(t *testing.T) {
	t.Parallel()
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	services := c.StartAPIServer(t, harness.Kermo).Client(t).CoreV1().Services("default")
	svc := nodePortService("leaving")
	svc.Finalizers, svc.Spec.Ports[0].NodePort = []string{"example.com/hold"}, 30001
	_, err := services.Create(t.Context(), svc, create)
	harness.Must(t, err)
	harness.Must(t, services.Delete(t.Context(), svc.Name, metav1.DeleteOptions{}))
	last := `{"metadata": {"finalizers": null}, "spec": {"ports": [{"port": 80, "nodePort": 30002}]}}`
	_, err = services.Patch(t.Context(), svc.Name, types.MergePatchType, []byte(last), metav1.PatchOptions{})
	harness.Must(t, err)

	heir := nodePortService("heir")
	heir.Spec.Ports = []corev1.ServicePort{{Name: "old", Port: 1, NodePort: 30001}, {Name: "new", Port: 2, NodePort: 30002}}
	_, err = services.Create(t.Context(), heir, create)
	harness.Must(t, err)
}
