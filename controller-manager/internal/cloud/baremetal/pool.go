package baremetal

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/cloud"
)

// A span includes both its ends.
type span struct{ first, last netip.Addr }

type pool []span

// parseSpan reads FIRST-LAST, a CIDR range, or one address.
func parseSpan(text string) (s span, err error) {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		if prefix != prefix.Masked() {
			return s, fmt.Errorf("%s does not start at its range's first address: write %s, or FIRST-LAST", text, prefix.Masked())
		}
		last := prefix.Addr().AsSlice()
		for bit := prefix.Bits(); bit < 8*len(last); bit++ {
			last[bit/8] |= 0x80 >> (bit % 8)
		}
		s.first = prefix.Addr()
		s.last, _ = netip.AddrFromSlice(last)
		// These may be a subnet's own address and its broadcast address.
		if prefix.Addr().Is4() && prefix.Bits() < 31 && last[3] == 255 {
			s.last = s.last.Prev()
		}
		if first := s.first.AsSlice(); s.first != s.last && first[len(first)-1] == 0 {
			s.first = s.first.Next()
		}
	} else {
		first, last, two := strings.Cut(text, "-")
		if !two {
			last = first
		}
		s.first, _ = netip.ParseAddr(strings.TrimSpace(first))
		s.last, _ = netip.ParseAddr(strings.TrimSpace(last))
	}
	if !s.first.IsGlobalUnicast() || !s.last.IsGlobalUnicast() || s.first.Is4In6() || s.first.Is4() != s.last.Is4() ||
		s.first.Zone()+s.last.Zone() != "" || s.last.Less(s.first) {
		return s, fmt.Errorf("%q is not a range of unicast addresses such as 192.0.2.200-192.0.2.250 or 192.0.2.192/27", text)
	}
	return s, nil
}

func (p pool) contains(addr netip.Addr) bool {
	return slices.ContainsFunc(p, func(s span) bool { return !addr.Less(s.first) && !s.last.Less(addr) })
}

func familyOf(addr netip.Addr) corev1.IPFamily {
	if addr.Is6() {
		return corev1.IPv6Protocol
	}
	return corev1.IPv4Protocol
}

// An allotment is one pass over all Services.
type allotment struct {
	pool
	// users has every address that is spoken for. One that a Service gives up stays so until its status shows that,
	// or a failed write would leave two Services with it.
	users map[netip.Addr]string
}

func nameOf(svc *corev1.Service) string { return "Service " + svc.Namespace + "/" + svc.Name }

func (a allotment) reserve(text, user string) {
	if addr, err := netip.ParseAddr(text); err == nil && a.users[addr] == "" {
		a.users[addr] = user
	}
}

// Balance implements cloud.Provider. A Service keeps its address, even if the pool no longer has it.
func (p *Provider) Balance(_ context.Context, services []*corev1.Service, nodes []*corev1.Node) ([]cloud.Balancer, error) {
	a := allotment{p.pool, map[netip.Addr]string{}}
	for _, node := range nodes {
		for _, address := range node.Status.Addresses {
			a.reserve(address.Address, "node "+node.Name)
		}
	}
	for _, svc := range services {
		for _, ingress := range svc.Status.LoadBalancer.Ingress {
			a.reserve(ingress.IP, nameOf(svc))
		}
	}
	for _, svc := range services {
		a.reserve(svc.Spec.LoadBalancerIP, nameOf(svc))
	}
	balancers := make([]cloud.Balancer, len(services))
	for i, svc := range services {
		balancers[i] = a.balance(svc)
	}
	return balancers, nil
}

func (a allotment) balance(svc *corev1.Service) (b cloud.Balancer) {
	held, ours := map[corev1.IPFamily]netip.Addr{}, meta.IsStatusConditionTrue(svc.Status.Conditions, cloud.AnnouncedByNodes)
	for _, ingress := range svc.Status.LoadBalancer.Ingress {
		addr, _ := netip.ParseAddr(ingress.IP)
		if !ours && !a.contains(addr) { // another controller serves it
			return cloud.Balancer{Ingress: svc.Status.LoadBalancer.Ingress}
		}
		if a.users[addr] == nameOf(svc) {
			held[familyOf(addr)] = addr
		}
	}
	asked, err := netip.ParseAddr(svc.Spec.LoadBalancerIP)
	switch family := familyOf(asked); {
	case svc.Spec.LoadBalancerIP == "" || asked == held[family] && err == nil:
	case err != nil || !slices.Contains(svc.Spec.IPFamilies, family):
		b.Problem = fmt.Errorf("spec.loadBalancerIP %q is not an address of the Service's families", svc.Spec.LoadBalancerIP)
	case !a.contains(asked):
		b.Problem = fmt.Errorf("spec.loadBalancerIP %s is not in the addressPool", asked)
	case a.users[asked] != nameOf(svc):
		b.Problem = fmt.Errorf("spec.loadBalancerIP %s belongs to %s", asked, a.users[asked])
	default:
		held[family] = asked
	}
	refused := b.Problem != nil // then no other address will do
	for i, family := range svc.Spec.IPFamilies {
		addr := held[family]
		if !addr.IsValid() && !refused {
			optional := i > 0 && ptr.Deref(svc.Spec.IPFamilyPolicy, "") != corev1.IPFamilyPolicyRequireDualStack
			if addr = a.free(family, nameOf(svc)); !addr.IsValid() && !optional {
				b.Problem = errors.Join(b.Problem, fmt.Errorf("the addressPool has no free %s address", family))
			}
		}
		if addr.IsValid() {
			b.Ingress = append(b.Ingress, corev1.LoadBalancerIngress{IP: addr.String(), IPMode: new(corev1.LoadBalancerIPModeVIP)})
		}
	}
	b.ByNodes = len(b.Ingress) > 0
	return b
}

// free gives out the pool's first unused address of a family, if there is one.
func (a allotment) free(family corev1.IPFamily, user string) netip.Addr {
	for _, s := range a.pool {
		for addr := s.first; familyOf(s.first) == family && !s.last.Less(addr); addr = addr.Next() {
			if a.users[addr] == "" {
				a.users[addr] = user
				return addr
			}
		}
	}
	return netip.Addr{}
}
