package announce

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"kermo.dev/proxy/internal/nodeinfo"
)

// condition is how the cloud controller manager asks for a Service's addresses to be announced. It is in the status,
// like the addresses, so the Service's author cannot make nodes answer for an address of their choice.
const condition = "kermo.dev/AnnouncedByNodes"

// A wish is an address that this node may hold.
type wish struct {
	service string
	// check, if valid, says whether the node has endpoints. Without any it must not hold the address.
	check netip.AddrPort
}

// wishes returns the addresses that the node of that name stands for.
func wishes(name string, nodes []*corev1.Node, services []*corev1.Service) map[netip.Addr]wish {
	excluded := func(node *corev1.Node) bool {
		_, labelled := node.Labels[corev1.LabelNodeExcludeBalancers]
		return labelled
	}
	self := slices.IndexFunc(nodes, func(node *corev1.Node) bool { return node.Name == name })
	// Control-plane nodes carry that label from the start, and a cluster may have no others.
	if self < 0 || excluded(nodes[self]) && slices.ContainsFunc(nodes, func(node *corev1.Node) bool { return !excluded(node) }) {
		return nil
	}
	found, own := map[netip.Addr]wish{}, nodeinfo.Addresses(nodes[self])
	for _, svc := range services {
		if !meta.IsStatusConditionTrue(svc.Status.Conditions, condition) || len(own) == 0 {
			continue
		}
		w := wish{service: svc.Namespace + "/" + svc.Name}
		if port := svc.Spec.HealthCheckNodePort; port != 0 {
			w.check = netip.AddrPortFrom(own[0], uint16(port))
		}
		for _, ingress := range svc.Status.LoadBalancer.Ingress {
			if addr, err := netip.ParseAddr(ingress.IP); err == nil {
				found[addr] = w
			}
		}
	}
	return found
}
