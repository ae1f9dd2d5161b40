package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"

	"kermo.dev/proxy/internal/nft"
)

// policyChain returns the name of the chain that accepts what p allows in one direction.
func (c *compiler) policyChain(d direction, p *networkingv1.NetworkPolicy) string {
	name := shortName(d.name+"-policy", p.Namespace+"/"+p.Name)
	if !c.first(name) {
		return name
	}
	var rules []string
	allow := func(peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		for _, f := range families {
			for _, peer := range c.peerMatches(f, d, p.Namespace, peers) {
				for _, port := range c.portMatches(f, ports) {
					rules = append(rules, fmt.Sprintf(`%s %s accept comment "%.128s"`, peer, port, comment(p)))
				}
			}
		}
	}
	if d.kind == networkingv1.PolicyTypeIngress {
		for _, rule := range p.Spec.Ingress {
			allow(rule.From, rule.Ports)
		}
	} else {
		for _, rule := range p.Spec.Egress {
			allow(rule.To, rule.Ports)
		}
	}
	c.chain(name, "", rules...)
	return name
}

// comment lets an operator who lists the rules see where each comes from.
func comment(p *networkingv1.NetworkPolicy) string {
	return url.PathEscape(p.Namespace) + "/" + url.PathEscape(p.Name)
}

// peerMatches returns alternatives. An empty list of peers allows everyone.
func (c *compiler) peerMatches(f family, d direction, namespace string, peers []networkingv1.NetworkPolicyPeer) (matches []string) {
	if len(peers) == 0 {
		return []string{"meta nfproto " + strings.TrimSuffix(f.addrType, "_addr")}
	}
	field := f.ip + " " + d.peer
	for _, peer := range peers {
		if peer.IPBlock != nil {
			if match, ok := blockMatch(f, field, peer.IPBlock); ok {
				matches = append(matches, match)
			}
		} else if peer.PodSelector != nil || peer.NamespaceSelector != nil {
			matches = append(matches, field+" @"+c.peerSet(f, namespace, peer))
		}
	}
	return matches
}

func blockMatch(f family, field string, block *networkingv1.IPBlock) (match string, ok bool) {
	for i, text := range append([]string{block.CIDR}, block.Except...) {
		_, network, err := netutils.ParseCIDRSloppy(text)
		if err != nil {
			return "", false
		}
		prefix, err := netip.ParsePrefix(network.String())
		switch {
		case err != nil || familyOf(prefix.Addr()) != f:
			return "", false
		case i == 0:
			match = field + " " + prefix.String()
		default:
			match += " " + field + " != " + prefix.String()
		}
	}
	return match, true
}

// peerSet returns the name of the set of the selected pods' addresses. Equal selections share a set, and a pod
// that comes or goes changes only elements.
func (c *compiler) peerSet(f family, namespace string, peer networkingv1.NetworkPolicyPeer) string {
	pods := labels.Everything()
	if peer.PodSelector != nil {
		pods = selector(peer.PodSelector)
	}
	if peer.NamespaceSelector != nil {
		namespace = ""
	}
	name := shortName("peers-"+f.ip, namespace+"/"+peer.String())
	if !c.first(name) {
		return name
	}
	c.Sets = append(c.Sets, nft.Set{Name: name, Spec: "type " + f.addrType})
	take := func(members []member) {
		for _, m := range members {
			if familyOf(m.addr) == f && pods.Matches(labels.Set(m.Labels)) {
				c.Elements = append(c.Elements, nft.Element{Set: name, Key: m.addr.String()})
			}
		}
	}
	if peer.NamespaceSelector == nil {
		take(c.members[namespace])
		return name
	}
	namespaces := selector(peer.NamespaceSelector)
	for candidate, set := range c.namespaces {
		if namespaces.Matches(set) {
			take(c.members[candidate])
		}
	}
	return name
}

var transports = map[corev1.Protocol]string{corev1.ProtocolTCP: "tcp", corev1.ProtocolUDP: "udp", corev1.ProtocolSCTP: "sctp"}

// portMatches returns alternatives. An empty list of ports allows every protocol.
func (c *compiler) portMatches(f family, ports []networkingv1.NetworkPolicyPort) (matches []string) {
	if len(ports) == 0 {
		return []string{""}
	}
	for _, port := range ports {
		protocol := ptr.Deref(port.Protocol, corev1.ProtocolTCP)
		transport, known := transports[protocol]
		switch {
		case !known:
		case port.Port == nil:
			matches = append(matches, "meta l4proto "+transport)
		case port.Port.Type == intstr.String:
			matches = append(matches, fmt.Sprintf("%s daddr . %s dport @%s", f.ip, transport, c.namedPortSet(f, protocol, port.Port.StrVal)))
		case ptr.Deref(port.EndPort, 0) > port.Port.IntVal:
			matches = append(matches, fmt.Sprintf("%s dport %d-%d", transport, port.Port.IntVal, *port.EndPort))
		default:
			matches = append(matches, fmt.Sprintf("%s dport %d", transport, port.Port.IntVal))
		}
	}
	return matches
}

// namedPortSet returns the name of the set of the addresses and numbers at which pods have a port of that name.
func (c *compiler) namedPortSet(f family, protocol corev1.Protocol, portName string) string {
	name := shortName("ports-"+f.ip, string(protocol)+"/"+portName)
	if !c.first(name) {
		return name
	}
	c.Sets = append(c.Sets, nft.Set{Name: name, Spec: "type " + f.addrType + " . inet_service"})
	for _, members := range c.members {
		for _, m := range members {
			for _, port := range NamedPorts(m.Pod) {
				if familyOf(m.addr) == f && port.Name == portName && cmp.Or(port.Protocol, corev1.ProtocolTCP) == protocol {
					c.Elements = append(c.Elements, nft.Element{Set: name, Key: fmt.Sprintf("%s . %d", m.addr, port.ContainerPort)})
				}
			}
		}
	}
	return name
}

// NamedPorts returns the ports that a policy can refer to by name: those of containers and of sidecars.
func NamedPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for i := range pod.Spec.Containers {
		ports = append(ports, pod.Spec.Containers[i].Ports...)
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			ports = append(ports, c.Ports...)
		}
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.Name == "" })
}
