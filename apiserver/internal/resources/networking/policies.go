package networking

import (
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	netutils "k8s.io/utils/net"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type policy = networkingv1.NetworkPolicy

// NetworkPolicies declares network policies.
var NetworkPolicies = rest.Resource[policy]{
	Names:       declare.Namespaced(v1, "networkpolicies", "netpol"),
	Default:     defaultPolicy,
	SpecChanged: func(p, old *policy) bool { return !check.Equal(&p.Spec, &old.Spec) },
	Validate:    declare.Rules[policy]{Always: checkPolicy, Warnings: warnPolicy}.Validate,
	Columns: column.Table(column.Text("Pod-Selector", "The pods that it applies to.", func(p *policy) string {
		return metav1.FormatLabelSelector(&p.Spec.PodSelector)
	})),
}

func defaultPolicy(p *policy) {
	if len(p.Spec.PolicyTypes) == 0 {
		p.Spec.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress}
		if len(p.Spec.Egress) > 0 {
			p.Spec.PolicyTypes = append(p.Spec.PolicyTypes, networkingv1.PolicyTypeEgress)
		}
	}
	defaultPorts := func(ports []networkingv1.NetworkPolicyPort) {
		for i := range ports {
			check.DefaultPtr(&ports[i].Protocol, corev1.ProtocolTCP)
		}
	}
	for _, rule := range p.Spec.Ingress {
		defaultPorts(rule.Ports)
	}
	for _, rule := range p.Spec.Egress {
		defaultPorts(rule.Ports)
	}
}

func eachPeer(f check.Field, p *policy, visit func(check.Field, *networkingv1.NetworkPolicyPeer)) {
	for f, rule := range check.Each(f.At("spec.ingress"), p.Spec.Ingress) {
		for f, peer := range check.Each(f.At("from"), rule.From) {
			visit(f, peer)
		}
	}
	for f, rule := range check.Each(f.At("spec.egress"), p.Spec.Egress) {
		for f, peer := range check.Each(f.At("to"), rule.To) {
			visit(f, peer)
		}
	}
}

func checkPolicy(f check.Field, p *policy) {
	eachPeer(f, p, checkPeer)
	f = f.At("spec")
	f.At("podSelector").Selector(&p.Spec.PodSelector)
	for f, rule := range check.Each(f.At("ingress"), p.Spec.Ingress) {
		checkPolicyPorts(f.At("ports"), rule.Ports)
	}
	for f, rule := range check.Each(f.At("egress"), p.Spec.Egress) {
		checkPolicyPorts(f.At("ports"), rule.Ports)
	}
	if len(p.Spec.PolicyTypes) > 2 {
		f.At("policyTypes").Invalid(p.Spec.PolicyTypes, "can have at most two entries")
		return
	}
	for f, kind := range check.Each(f.At("policyTypes"), p.Spec.PolicyTypes) {
		check.OneOf(f, *kind, networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress)
	}
}

func checkPolicyPorts(f check.Field, ports []networkingv1.NetworkPolicyPort) {
	for f, p := range check.Each(f, ports) {
		check.MaybeOneOf(f.At("protocol"), p.Protocol, "TCP", "UDP", "SCTP")
		if p.Port != nil {
			f.At("port").PortOrName(*p.Port)
		}
		switch {
		case p.EndPort == nil:
		case p.Port == nil || p.Port.Type != intstr.Int:
			f.At("endPort").Invalid(*p.EndPort, "needs a port that is given by number")
		default:
			check.Between(f.At("endPort"), *p.EndPort, max(p.Port.IntVal, 1), 65535)
		}
	}
}

func checkPeer(f check.Field, peer *networkingv1.NetworkPolicyPeer) {
	f.At("podSelector").Selector(peer.PodSelector)
	f.At("namespaceSelector").Selector(peer.NamespaceSelector)
	selects := peer.PodSelector != nil || peer.NamespaceSelector != nil
	if peer.IPBlock == nil {
		f.NeedIf(!selects)
		return
	}
	f.ForbidIf(selects, "an ipBlock cannot be combined with a selector")
	f, block := f.At("ipBlock"), peer.IPBlock
	if !f.At("cidr").Need(block.CIDR) || !f.At("cidr").CIDR(block.CIDR) {
		return
	}
	_, whole, _ := netutils.ParseCIDRSloppy(block.CIDR)
	wholeBits, _ := whole.Mask.Size()
	for f, text := range check.Each(f.At("except"), block.Except) {
		if f.CIDR(*text) {
			_, part, _ := netutils.ParseCIDRSloppy(*text)
			if bits, _ := part.Mask.Size(); !whole.Contains(part.IP) || bits <= wholeBits {
				f.Invalid(*text, "must be a smaller range within cidr")
			}
		}
	}
}

func warnPolicy(f check.Field, p *policy) {
	eachPeer(f, p, func(f check.Field, peer *networkingv1.NetworkPolicyPeer) {
		if peer.IPBlock != nil {
			f.At("ipBlock.cidr").WarnCIDR(peer.IPBlock.CIDR)
			for f, cidr := range check.Each(f.At("ipBlock.except"), peer.IPBlock.Except) {
				f.WarnCIDR(*cidr)
			}
		}
	})
}
