package network

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// This file is the reference for NetworkPolicy: the API's rules, asked one connection at a time.

// A party is a pod, or without a node the host outside.
type party struct {
	*host
	node                 *node
	namespace, team, app string
	web                  int32 // the number of its TCP port of that name
}

type connection struct {
	from, to party
	family   int
	protocol string
	port     int32
}

func connections(parties []party) iter.Seq[connection] {
	return func(yield func(connection) bool) {
		for _, from := range parties {
			for _, to := range parties {
				for i := range 8 {
					if from != to && !yield(connection{from, to, i & 1, []string{"tcp", "udp"}[i>>1&1], serverPort + int32(i>>2)}) {
						return
					}
				}
			}
		}
	}
}

func allowed(policies map[string][]networkingv1.NetworkPolicySpec, c connection) bool {
	return lets(policies, c, networkingv1.PolicyTypeEgress, c.from, c.to) && lets(policies, c, networkingv1.PolicyTypeIngress, c.to, c.from)
}

func lets(policies map[string][]networkingv1.NetworkPolicySpec, c connection, kind networkingv1.PolicyType, own, other party) bool {
	isolated := false
	for _, p := range policies[own.namespace] {
		if !slices.Contains(p.PolicyTypes, kind) || !selects(&p.PodSelector, own.app) {
			continue
		}
		isolated = true
		rules := p.Egress
		if kind == networkingv1.PolicyTypeIngress {
			rules = nil
			for _, rule := range p.Ingress {
				rules = append(rules, networkingv1.NetworkPolicyEgressRule{To: rule.From, Ports: rule.Ports})
			}
		}
		for _, rule := range rules {
			peer := slices.ContainsFunc(rule.To, func(peer networkingv1.NetworkPolicyPeer) bool { return isPeer(peer, own, other, c.family) })
			port := slices.ContainsFunc(rule.Ports, c.uses)
			if (peer || len(rule.To) == 0) && (port || len(rule.Ports) == 0) {
				return true
			}
		}
	}
	return !isolated
}

// selects knows the selectors of randomSelector, which are about a single label.
func selects(s *metav1.LabelSelector, value string) bool {
	for _, want := range s.MatchLabels {
		return value == want
	}
	return len(s.MatchExpressions) == 0 || !slices.Contains(s.MatchExpressions[0].Values, value)
}

func isPeer(peer networkingv1.NetworkPolicyPeer, own, other party, family int) bool {
	within := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(other.addrs[family]) }
	switch {
	case peer.IPBlock != nil:
		return within(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, within)
	case other.node == nil, peer.PodSelector != nil && !selects(peer.PodSelector, other.app):
		return false
	case peer.NamespaceSelector == nil:
		return other.namespace == own.namespace
	}
	return selects(peer.NamespaceSelector, other.team)
}

func (c connection) uses(port networkingv1.NetworkPolicyPort) bool {
	switch {
	case !strings.EqualFold(string(*port.Protocol), c.protocol):
		return false
	case port.Port == nil:
		return true
	case port.Port.Type == intstr.String:
		return c.protocol == "tcp" && c.port == c.to.web
	}
	return port.Port.IntVal <= c.port && c.port <= ptr.Deref(port.EndPort, port.Port.IntVal)
}
