package network

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/test/internal/harness"
)

var policyRounds = flag.Int("policy-rounds", 6, "how many sets of random NetworkPolicies to try")

func (w *world) namespace(t *testing.T, labels map[string]string) string {
	name := fmt.Sprint("ns", serial.Add(1))
	_, err := w.api.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}, metav1.CreateOptions{})
	harness.Must(t, err)
	_, err = w.api.CoreV1().ServiceAccounts(name).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{})
	harness.Must(t, err)
	t.Cleanup(func() {
		w.setPolicies(t, name)
		// The tests that follow have pods that the API does not know, which any policy keeps closed.
		for _, n := range w.nodes {
			harness.Eventually(t, "the pods of "+n.name+" are open", func() error {
				left, err := w.api.NetworkingV1().NetworkPolicies("").List(context.Background(), metav1.ListOptions{})
				if err == nil && len(left.Items) == 0 && strings.Contains(n.run(t, "nft", "list", "table", "inet", "kermo-policy"), "chain") {
					err = errors.New("the table still has chains")
				}
				return err
			})
		}
	})
	return name
}

// announce tells the API of a pod, as its kubelet would. Its port "web" has the given number.
func (w *world) announce(t *testing.T, p *pod, namespace string, labels map[string]string, web int32) {
	pods := w.api.CoreV1().Pods(namespace)
	object, err := pods.Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: p.name, Labels: labels},
		Spec: corev1.PodSpec{NodeName: p.node.name, Containers: []corev1.Container{{Name: "c", Image: "none",
			Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: web}}}}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	t.Cleanup(func() { harness.Must(t, pods.Delete(context.Background(), p.name, *metav1.NewDeleteOptions(0))) })
	object.Status.PodIP, object.Status.PodIPs = p.addrs[0].String(), []corev1.PodIP{{IP: p.addrs[0].String()}, {IP: p.addrs[1].String()}}
	_, err = pods.UpdateStatus(t.Context(), object, metav1.UpdateOptions{})
	harness.Must(t, err)
}

func (w *world) setPolicies(t *testing.T, namespace string, specs ...networkingv1.NetworkPolicySpec) {
	client := w.api.NetworkingV1().NetworkPolicies(namespace)
	old, err := client.List(context.Background(), metav1.ListOptions{})
	harness.Must(t, err)
	for _, spec := range specs {
		_, err := client.Create(t.Context(), &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{GenerateName: "p-"}, Spec: spec}, metav1.CreateOptions{})
		harness.Must(t, err)
	}
	for _, p := range old.Items {
		harness.Must(t, client.Delete(context.Background(), p.Name, metav1.DeleteOptions{}))
	}
}

func TestANewPodIsClosedUntilItsPoliciesApply(t *testing.T) {
	w := inMode(t, "nftables")
	namespace := w.namespace(t, nil)
	w.announce(t, w.a, namespace, map[string]string{"role": "friend"}, serverPort)
	w.announce(t, w.c, namespace, nil, serverPort)
	w.setPolicies(t, namespace, networkingv1.NetworkPolicySpec{
		PodSelector: *selecting("role", "guarded"),
		Ingress:     []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: selecting("role", "friend")}}}},
	})
	w.a.isDropped(t, "tcp", at(w.b.addrs[0], serverPort)) // the API does not know b, so n1 has the policy now

	p := w.a.node.attach(t, "newcomer")
	neverAnswered := func(from *host, to string) {
		t.Helper()
		if a, err := from.ask("udp", to, silence); err == nil {
			t.Errorf("%s reached %s", from.name, a.server)
		}
	}
	neverAnswered(w.c.host, at(p.addrs[0], serverPort))
	neverAnswered(p.host, at(w.c.addrs[1], serverPort))
	p.node.reaches(t, "tcp", at(p.addrs[0], serverPort), p) // the kubelet's probes

	w.announce(t, p, namespace, map[string]string{"role": "guarded"}, serverPort)
	s := w.service(t, nil, ready(p)...)
	w.settle(t)
	for family := range 2 {
		w.a.reaches(t, "tcp", s.clusterIP(family), p)
		p.reaches(t, "tcp", s.clusterIP(family), p)
		p.reaches(t, "tcp", at(w.c.addrs[family], serverPort), w.c)
		neverAnswered(w.c.host, s.clusterIP(family))
	}
}

func selecting(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

func TestRandomPoliciesMatchTheReference(t *testing.T) {
	w, random := theWorld(t), rand.New(rand.NewPCG(3, 4))
	var namespaces []string
	parties := []party{{host: w.outside}}
	w.outside.serve(t, serverPort+1)
	for _, team := range []string{"red", "blue"} {
		namespace := w.namespace(t, map[string]string{"team": team})
		namespaces = append(namespaces, namespace)
		for i, n := range w.nodes {
			p := n.attach(t, fmt.Sprint(team, i))
			p.serve(t, serverPort+1)
			member := party{p.host, n, namespace, team, pick(random, "x", "y"), pick[int32](random, serverPort, serverPort+1)}
			w.announce(t, p, namespace, map[string]string{"app": member.app}, member.web)
			parties = append(parties, member)
		}
	}
	for i, n := range w.nodes[:2] {
		for family, prefix := range podRanges(i + 1) {
			w.outside.ip(t, fmt.Sprintf("route add %s via %s", prefix, n.addrs[family]))
			t.Cleanup(func() { w.outside.ip(t, "route del "+prefix) })
		}
	}
	verdicts := map[bool]int{}
	for round := range *policyRounds {
		policies := map[string][]networkingv1.NetworkPolicySpec{}
		for _, namespace := range namespaces {
			for range random.IntN(4) {
				policies[namespace] = append(policies[namespace], randomPolicy(random))
			}
			w.setPolicies(t, namespace, policies[namespace]...)
		}
		want := map[connection]bool{}
		for c := range connections(parties) {
			if c.from.node != nil || c.to.node != w.nodes[2] { // the router has no routes to pods
				want[c] = allowed(policies, c)
				verdicts[want[c]]++
			}
		}
		harness.Eventually(t, fmt.Sprintf("round %d matches the reference", round), func() error {
			if wrong := mismatches(want); len(wrong) > 0 {
				return fmt.Errorf("%d of %d are wrong, such as %s\npolicies: %+v", len(wrong), len(want), wrong[0], policies)
			}
			return nil
		})
	}
	if min(verdicts[true], verdicts[false]) < max(verdicts[true], verdicts[false])/10 {
		t.Errorf("the policies are lopsided: %v", verdicts)
	}
	for _, n := range w.nodes {
		if strings.Contains(n.netd.Log(), "writing nftables table") {
			t.Errorf("netd failed to write rules:\n%s", n.netd.Log())
		}
	}
}

func mismatches(want map[connection]bool) (wrong []string) {
	var mu sync.Mutex
	var probes sync.WaitGroup
	for c, open := range want {
		probes.Go(func() {
			limit := 2 * silence
			if open {
				limit = likely
			}
			if _, err := c.from.ask(c.protocol, at(c.to.addrs[c.family], uint16(c.port)), limit); (err == nil) != open {
				mu.Lock()
				defer mu.Unlock()
				wrong = append(wrong, fmt.Sprintf("%s to %s %d/%s: open=%t, want %t", c.from.name, c.to.addrs[c.family], c.port, c.protocol, !open, open))
			}
		})
	}
	probes.Wait()
	slices.Sort(wrong)
	return wrong
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func several[T any](random *rand.Rand, one func(*rand.Rand) T) (items []T) {
	for range random.IntN(3) {
		items = append(items, one(random))
	}
	return items
}

func randomPolicy(random *rand.Rand) networkingv1.NetworkPolicySpec {
	return networkingv1.NetworkPolicySpec{
		PodSelector: *randomSelector(random, "app", "x", "y"),
		PolicyTypes: pick(random, []networkingv1.PolicyType{"Ingress"}, []networkingv1.PolicyType{"Egress"}, []networkingv1.PolicyType{"Ingress", "Egress"}),
		Ingress: several(random, func(random *rand.Rand) networkingv1.NetworkPolicyIngressRule {
			return networkingv1.NetworkPolicyIngressRule{From: several(random, randomPeer), Ports: several(random, randomPort)}
		}),
		Egress: several(random, func(random *rand.Rand) networkingv1.NetworkPolicyEgressRule {
			return networkingv1.NetworkPolicyEgressRule{To: several(random, randomPeer), Ports: several(random, randomPort)}
		}),
	}
}

func randomSelector(random *rand.Rand, key string, values ...string) *metav1.LabelSelector {
	return pick(random, &metav1.LabelSelector{}, selecting(key, pick(random, values...)), &metav1.LabelSelector{
		MatchExpressions: []metav1.LabelSelectorRequirement{{Key: key, Operator: metav1.LabelSelectorOpNotIn, Values: []string{pick(random, values...)}}}})
}

func randomPeer(random *rand.Rand) networkingv1.NetworkPolicyPeer {
	pods, namespaces := randomSelector(random, "app", "x", "y"), randomSelector(random, "team", "red", "blue")
	block := pick(random,
		networkingv1.IPBlock{CIDR: "0.0.0.0/0", Except: []string{"10.244.1.0/24", "10.244.3.0/24"}},
		networkingv1.IPBlock{CIDR: "10.0.1.0/24"},
		networkingv1.IPBlock{CIDR: "fd00::/16", Except: []string{"fd00:244:0:2::/64"}})
	return pick(random, networkingv1.NetworkPolicyPeer{PodSelector: pods}, networkingv1.NetworkPolicyPeer{NamespaceSelector: namespaces},
		networkingv1.NetworkPolicyPeer{PodSelector: pods, NamespaceSelector: namespaces}, networkingv1.NetworkPolicyPeer{IPBlock: &block})
}

func randomPort(random *rand.Rand) networkingv1.NetworkPolicyPort {
	port := pick(random, networkingv1.NetworkPolicyPort{},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromString("web"))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(pick[int32](random, serverPort, serverPort+1)))},
		networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt32(8000)), EndPort: new(pick[int32](random, serverPort, serverPort+1))})
	port.Protocol = new(pick(random, corev1.ProtocolTCP, corev1.ProtocolTCP, corev1.ProtocolUDP))
	return port
}
