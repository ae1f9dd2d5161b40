package parity

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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

func TestLostRecordsAreRebuiltAndLeakedAddressesFreed(t *testing.T) {
	t.Parallel()
	c := harness.Start(t)
	client, etcd := c.Client(t), etcdOf(t, c)
	svc, err := client.CoreV1().Services("default").Create(t.Context(), nodePortService("web"), create)
	harness.Must(t, err)
	c.Kill()
	for _, key := range []string{"/registry/ranges/servicenodeports", "/registry/ipaddresses/" + svc.Spec.ClusterIP} {
		deleted, err := etcd.Delete(t.Context(), key)
		if harness.Must(t, err); deleted.Deleted != 1 {
			t.Fatalf("etcd has no %s", key)
		}
	}
	const leaked = "10.96.0.77"
	_, err = etcd.Put(t.Context(), "/registry/ipaddresses/"+leaked, string(asStored(t, &networkingv1.IPAddress{
		TypeMeta: metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
		Spec:     networkingv1.IPAddressSpec{ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: "default", Name: "gone"}},
	}, object{"name": leaked, "uid": "a", "creationTimestamp": "2020-01-01T00:00:00Z", "labels": object{networkingv1.LabelManagedBy: "ipallocator.k8s.io"}})))
	harness.Must(t, err)
	c.Start(t)

	sameIP, samePort, heir := nodePortService("a"), nodePortService("b"), nodePortService("c")
	sameIP.Spec.ClusterIP, samePort.Spec.Ports[0].NodePort, heir.Spec.ClusterIP = svc.Spec.ClusterIP, svc.Spec.Ports[0].NodePort, leaked
	for _, thief := range []*corev1.Service{sameIP, samePort} {
		if _, err := client.CoreV1().Services("default").Create(t.Context(), thief, create); !apierrors.IsInvalid(err) {
			t.Errorf("a Service that names a value in use gets %v: %v", err, thief.Spec)
		}
	}
	_, err = client.CoreV1().Services("default").Create(t.Context(), heir, create)
	harness.Must(t, err)
}
