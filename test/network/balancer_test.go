package network

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// The pool is on the subnet of outside, n1 and n2.
const addressPool = "addressPool: [10.0.1.200-10.0.1.201, 'fd00:1::200/126']\n"

func (w *world) startCloud(t *testing.T, config string) *harness.Process {
	cloud := harness.NewProcess(t, harness.Bin(t, "kermo-cloud-controller-manager"), "--kubeconfig="+w.kubeconfig, "--secure-port=0",
		"--leader-elect=false", "--cloud-config="+harness.WriteFile(t, filepath.Join(t.TempDir(), "cloud.yaml"), config))
	cloud.Launch(t)
	return cloud
}

func loadBalancer(spec *corev1.ServiceSpec) { spec.Type = corev1.ServiceTypeLoadBalancer }

// given waits for a LoadBalancer's addresses.
func (s *service) given(t *testing.T) (addrs [2]netip.Addr) {
	t.Helper()
	harness.Eventually(t, s.Name+" has its addresses", func() (err error) {
		now, err := s.w.api.CoreV1().Services("default").Get(t.Context(), s.Name, metav1.GetOptions{})
		if err != nil || len(now.Status.LoadBalancer.Ingress) != 2 {
			return errors.Join(err, fmt.Errorf("its status is %+v", now.Status))
		}
		s.Service = now
		return nil
	})
	for family, ingress := range s.Status.LoadBalancer.Ingress {
		addrs[family] = netip.MustParseAddr(ingress.IP)
	}
	return addrs
}

func (w *world) holders(t *testing.T, addr netip.Addr) []*node {
	return slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool {
		return !strings.Contains(n.run(t, "ip", "-o", "addr", "show", "dev", "eth0"), " "+addr.String()+"/")
	})
}

// heldBy waits until just one node, one of the given, has the address, and outside sends to that one.
func (w *world) heldBy(t *testing.T, addr netip.Addr, wanted ...*node) (holder *node) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("the right node answers for %s", addr), func() error {
		if _, err := w.outside.ask("tcp", at(addr, 80), likely/4); err != nil {
			return err
		}
		holders := w.holders(t, addr)
		if len(holders) != 1 || !slices.Contains(wanted, holders[0]) {
			return fmt.Errorf("%d nodes hold it, or the wrong one", len(holders))
		}
		holder = holders[0]
		mac := strings.Fields(holder.run(t, "ip", "-brief", "link", "show", "dev", "eth0"))[2]
		if entry := w.outside.run(t, "ip", "neigh", "show", addr.String()); !strings.Contains(entry, mac) {
			return fmt.Errorf("%s has %s, but outside knows %s", holder.name, mac, entry)
		}
		return nil
	})
	return holder
}

func (w *world) awaitEvent(t *testing.T, name, want string) {
	t.Helper()
	harness.Eventually(t, "an Event says "+want, func() error {
		events, err := w.api.CoreV1().Events("").List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + name})
		if err == nil && !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return strings.Contains(e.Message, want) }) {
			err = fmt.Errorf("there are %v", events.Items)
		}
		return err
	})
}

func TestALoadBalancerGetsAnAddressThatOneNodeAnswersFor(t *testing.T) {
	balancerAnswers(t, inMode(t, "nftables"))
}

func balancerAnswers(t *testing.T, w *world) {
	w.startCloud(t, addressPool)
	s := w.service(t, loadBalancer, ready(w.d)...)
	addrs := s.given(t)
	local := w.service(t, func(spec *corev1.ServiceSpec) {
		spec.Type, spec.ExternalTrafficPolicy = corev1.ServiceTypeLoadBalancer, corev1.ServiceExternalTrafficPolicyLocal
	}, ready(w.c)...)
	localAddrs := local.given(t)
	for family, addr := range addrs {
		holder := w.heldBy(t, addr, w.nodes[0], w.nodes[1])
		w.outside.reaches(t, "udp", at(addr, 80), w.d)
		w.outside.isRefused(t, "tcp", at(addr, 10256)) // the node listens there, on all its addresses
		holder.reaches(t, "tcp", at(addr, 80), w.d)
		w.a.reaches(t, "tcp", at(addr, 80), w.d)

		w.heldBy(t, localAddrs[family], w.c.node)
		seenAs(t, w.outside.reaches(t, "tcp", at(localAddrs[family], 80), w.c)["c"], w.outside.addrs[family])
	}
	local.setBackends(t, ready(w.a)...)
	for _, addr := range localAddrs {
		w.heldBy(t, addr, w.a.node)
	}

	waiting := w.service(t, loadBalancer, ready(w.b)...)
	w.awaitEvent(t, waiting.Name, "no free IPv4 address")
	s.Spec.Type = corev1.ServiceTypeNodePort
	_, err := w.api.CoreV1().Services("default").Update(t.Context(), s.Service, metav1.UpdateOptions{})
	harness.Must(t, err)
	if got := waiting.given(t)[0]; got != addrs[0] {
		t.Errorf("the waiting Service got %s, want %s", got, addrs[0])
	}
	w.outside.reaches(t, "tcp", at(addrs[0], 80), w.b)
	waiting.delete(t)
	harness.Eventually(t, "no node holds the addresses", func() error {
		if n := len(w.holders(t, addrs[0])) + len(w.holders(t, addrs[1])); n > 0 {
			return fmt.Errorf("%d are held", n)
		}
		return nil
	})
}

func TestTheCloudCompletesRoutesAndRetiresNodes(t *testing.T) {
	w := theWorld(t)
	nodes := w.api.CoreV1().Nodes()
	for name, address := range map[string]string{"fresh": "10.0.2.50", "asleep": "10.0.2.51", "scrapped": "10.0.2.52", "mistaken": "10.0.2.53"} {
		_, err := nodes.Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"alpha.kubernetes.io/provided-node-ip": address}},
			Spec:       corev1.NodeSpec{Taints: []corev1.Taint{{Key: "node.cloudprovider.kubernetes.io/uninitialized", Value: "true", Effect: "NoSchedule"}}},
		}, metav1.CreateOptions{})
		harness.Must(t, err)
		t.Cleanup(func() { _ = nodes.Delete(context.Background(), name, metav1.DeleteOptions{}) }) // it may be gone
	}
	t.Cleanup(func() { route(t, "route flush proto 108") })
	t.Cleanup(func() { output(t, exec.Command("ip", "-6", "route", "flush", "proto", "108"), "") })
	route(t, "route add 10.244.99.0/24 via 10.0.1.99 proto 108") // of a node that went while nobody watched
	w.startCloud(t, `routeOnThisHost: true
machines:
  fresh: {zone: rack1, region: kyiv, type: big, externalIPs: [198.18.0.50]}
  asleep: {state: stopped}
  scrapped: {state: retired}
  mistaken: {internalIPs: [10.0.2.99]}
`)
	for name, want := range map[string][]string{
		"fresh":    {"baremetal://fresh", "zone:rack1", "region:kyiv", "instance-type:big", "[{InternalIP 10.0.2.50} {ExternalIP 198.18.0.50}]", "!uninitialized"},
		"asleep":   {"cloudprovider.kubernetes.io/shutdown"},
		"scrapped": {"not found"},
		"n3":       {"RouteCreated", "!baremetal"},
	} {
		harness.Eventually(t, fmt.Sprint(name, " shows ", want), func() error {
			n, err := nodes.Get(t.Context(), name, metav1.GetOptions{})
			state := fmt.Sprint(err, n.Labels, n.Spec.ProviderID, n.Spec.Taints, n.Status.Addresses, n.Status.Conditions)
			for _, part := range want {
				if text, negated := strings.CutPrefix(part, "!"); strings.Contains(state, text) == negated {
					return errors.New(state)
				}
			}
			return nil
		})
	}
	w.awaitEvent(t, "mistaken", "10.0.2.53 is none of the machine's addresses")
	for family := range 2 { // through the router, which is the suite's own namespace
		seenAs(t, w.outside.reaches(t, "tcp", at(w.d.addrs[family], serverPort), w.d)["d"], w.outside.addrs[family])
	}
	if routes := output(t, exec.Command("ip", "route"), ""); strings.Contains(routes, "10.244.99.0") {
		t.Errorf("the stale route is still among:\n%s", routes)
	}
}
