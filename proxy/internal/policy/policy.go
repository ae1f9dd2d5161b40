// Package policy compiles NetworkPolicies into nftables rules for the pods of one node.
//
// Invariants:
//  1. While the cluster has any policy, an address of this node's pod ranges that belongs to no known pod is
//     closed in both directions. A pod is therefore never open before its policies apply.
//  2. A connection is judged once, on its first packet, after Services have translated it.
//  3. Packets between a pod and its own node are always allowed.
//  4. What cannot be understood matches nothing: a selector or range that does not parse opens no door.
package policy

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"kermo.dev/proxy/internal/nft"
)

// Cluster is the input of Compile.
type Cluster struct {
	NodeName   string
	PodRanges  []netip.Prefix // of that node
	Policies   []*networkingv1.NetworkPolicy
	Pods       []*corev1.Pod
	Namespaces []*corev1.Namespace
}

// A family is an address family as nft spells it.
type family struct{ ip, addrType string }

var families = []family{{"ip", "ipv4_addr"}, {"ip6", "ipv6_addr"}}

func familyOf(addr netip.Addr) family {
	if addr.Is6() {
		return families[1]
	}
	return families[0]
}

// A direction says which of a packet's addresses is the guarded pod's, and which the peer's.
type direction struct {
	name      string
	kind      networkingv1.PolicyType
	own, peer string
}

var directions = []direction{
	{"egress", networkingv1.PolicyTypeEgress, "saddr", "daddr"},
	{"ingress", networkingv1.PolicyTypeIngress, "daddr", "saddr"},
}

// A member is one address of a pod.
type member struct {
	addr netip.Addr
	*corev1.Pod
}

type compiler struct {
	nft.Part
	members    map[string][]member // by namespace
	namespaces map[string]labels.Set
	made       map[string]bool // the sets and chains in Part
}

// Compile returns the content of a table of the family inet. Without policies it is empty.
func Compile(cluster Cluster) nft.Part {
	if len(cluster.Policies) == 0 {
		return nft.Part{}
	}
	c := &compiler{members: membersOf(cluster.Pods), namespaces: map[string]labels.Set{}, made: map[string]bool{}}
	for _, namespace := range cluster.Namespaces {
		c.namespaces[namespace.Name] = namespace.Labels
	}
	policies := map[string][]*networkingv1.NetworkPolicy{}
	for _, p := range cluster.Policies {
		policies[p.Namespace] = append(policies[p.Namespace], p)
	}
	// A pod that may use raw sockets could otherwise send under another's address, and with its rights.
	c.chain("forged", "type filter hook prerouting priority -300", `iifname "veth*" fib saddr . iif oif missing drop`)
	for _, d := range directions {
		c.hook(d, cluster.PodRanges)
		for namespace, members := range c.members {
			for _, m := range members {
				if m.Spec.NodeName == cluster.NodeName {
					c.guard(d, m, policies[namespace])
				}
			}
		}
	}
	return c.Part
}

// membersOf gives each address to one pod. Pods that have ended still show an address that is free again, and
// for a moment so may a deleted one: the younger pod owns it.
func membersOf(pods []*corev1.Pod) map[string][]member {
	owners := map[netip.Addr]*corev1.Pod{}
	for _, pod := range pods {
		if pod.Spec.HostNetwork || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
			continue
		}
		for _, ip := range pod.Status.PodIPs {
			addr, err := netip.ParseAddr(ip.IP)
			if other := owners[addr]; err == nil && (other == nil || younger(pod, other)) {
				owners[addr] = pod
			}
		}
	}
	members := map[string][]member{}
	for addr, pod := range owners {
		members[pod.Namespace] = append(members[pod.Namespace], member{addr, pod})
	}
	return members
}

func younger(a, b *corev1.Pod) bool {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID)) > 0
}

// hook adds the base chains of a direction. Each has its own, because accepting ends only the chain that accepts.
func (c *compiler) hook(d direction, podRanges []netip.Prefix) {
	var rules []string
	for _, f := range families {
		name := d.name + "-" + f.ip
		c.Sets = append(c.Sets, nft.Set{Name: name, Spec: "type " + f.addrType + " : verdict", Map: true})
		rules = append(rules, fmt.Sprintf("%s %s vmap @%s", f.ip, d.own, name))
	}
	for _, prefix := range podRanges {
		// A plain drop would close every pod while the table is being replaced: see package nft.
		rules = append(rules, fmt.Sprintf("%s %s %s meta nfproto vmap { ipv4 : drop, ipv6 : drop }", familyOf(prefix.Addr()).ip, d.own, prefix))
	}
	c.chain(d.name, "type filter hook forward priority -10", slices.Concat([]string{"ct state established,related accept"}, rules)...)
	// IPVS does not forward: it takes a packet in, and sends it out as the host would, but from the client's address.
	c.chain(d.name+"-ipvs", "type filter hook output priority -10",
		slices.Concat([]string{"ct state established,related,untracked accept", "fib saddr type local accept"}, rules)...)
}

// guard decides what happens to one local address in one direction.
func (c *compiler) guard(d direction, m member, policies []*networkingv1.NetworkPolicy) {
	var jumps []string
	for _, p := range policies {
		if restricts(p, d) && selector(&p.Spec.PodSelector).Matches(labels.Set(m.Labels)) {
			jumps = append(jumps, "jump "+c.policyChain(d, p))
		}
	}
	f, verdict := familyOf(m.addr), "accept"
	if len(jumps) > 0 {
		slices.Sort(jumps)
		name := shortName(d.name+"-pod", m.addr.String())
		itself := fmt.Sprintf("%s %s %s accept", f.ip, d.peer, m.addr) // through a Service
		c.chain(name, "", append(jumps, itself, "drop")...)
		verdict = "goto " + name
	}
	c.Elements = append(c.Elements, nft.Element{Set: d.name + "-" + f.ip, Key: m.addr.String(), Value: verdict})
}

func restricts(p *networkingv1.NetworkPolicy, d direction) bool {
	if len(p.Spec.PolicyTypes) == 0 {
		return d.kind == networkingv1.PolicyTypeIngress || len(p.Spec.Egress) > 0
	}
	return slices.Contains(p.Spec.PolicyTypes, d.kind)
}

func (c *compiler) chain(name, hook string, rules ...string) {
	c.Chains = append(c.Chains, nft.Chain{Name: name, Hook: hook, Rules: rules})
}

// first reports whether name is asked for the first time.
func (c *compiler) first(name string) bool {
	made := c.made[name]
	c.made[name] = true
	return !made
}

func selector(s *metav1.LabelSelector) labels.Selector {
	if parsed, err := metav1.LabelSelectorAsSelector(s); err == nil {
		return parsed
	}
	return labels.Nothing()
}

// shortName keeps what users wrote out of the rules. The hash is a strong one, since two selectors with one name
// would share their pods.
func shortName(kind, identity string) string {
	sum := sha256.Sum256([]byte(identity))
	return fmt.Sprintf("%s-%x", kind, sum[:16])
}
