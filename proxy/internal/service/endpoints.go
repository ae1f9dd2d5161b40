package service

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// An endpoint is ready, or else terminating but still serving. The others are of no use and left out.
type endpoint struct {
	Target
	ready, local bool
	hints        discoveryv1.EndpointHints
}

// endpointsOf returns the sorted, distinct endpoints behind one port in one family.
func endpointsOf(port corev1.ServicePort, ipv6 bool, endpointSlices []*discoveryv1.EndpointSlice, node Node) []endpoint {
	var found []endpoint
	for _, slice := range endpointSlices {
		number := targetPort(slice, port)
		if number == 0 || slice.AddressType == discoveryv1.AddressTypeFQDN {
			continue
		}
		found = slices.Grow(found, len(slice.Endpoints))
		for _, e := range slice.Endpoints {
			ready := ptr.Deref(e.Conditions.Ready, true)
			draining := ptr.Deref(e.Conditions.Serving, true) && ptr.Deref(e.Conditions.Terminating, false)
			if len(e.Addresses) == 0 || !ready && !draining {
				continue
			}
			addr, ok := parseAddr(e.Addresses[0])
			if !ok || addr.Is6() != ipv6 {
				continue
			}
			local := ptr.Deref(e.NodeName, "") == node.Name
			found = append(found, endpoint{
				Target: Target{netip.AddrPortFrom(addr, number), local || e.NodeName == nil},
				ready:  ready, local: local, hints: ptr.Deref(e.Hints, discoveryv1.EndpointHints{}),
			})
		}
	}
	// An endpoint that moves between slices is in two for a moment. The more useful copy counts.
	slices.SortStableFunc(found, func(a, b endpoint) int {
		return cmp.Or(a.Compare(b.AddrPort), trueFirst(a.ready, b.ready), trueFirst(a.local, b.local))
	})
	return slices.CompactFunc(found, func(a, b endpoint) bool { return a.AddrPort == b.AddrPort })
}

func targetPort(slice *discoveryv1.EndpointSlice, port corev1.ServicePort) uint16 {
	for _, p := range slice.Ports {
		if ptr.Deref(p.Name, "") == port.Name && ptr.Deref(p.Protocol, corev1.ProtocolTCP) == protocolOf(port) {
			return uint16(ptr.Deref(p.Port, 0))
		}
	}
	return 0
}

func protocolOf(port corev1.ServicePort) corev1.Protocol {
	return cmp.Or(port.Protocol, corev1.ProtocolTCP)
}

// clusterTargets serves the Cluster traffic policy: the nearest ready endpoints, or else the draining ones.
func clusterTargets(endpoints []endpoint, node Node) []Target {
	near := nearness(endpoints, node)
	if ready := targets(endpoints, func(e endpoint) bool { return e.ready && near(e) }); ready != nil {
		return ready
	}
	return targets(endpoints, func(endpoint) bool { return true })
}

// localTargets serves the Local traffic policy.
func localTargets(endpoints []endpoint) []Target {
	if ready := targets(endpoints, func(e endpoint) bool { return e.local && e.ready }); ready != nil {
		return ready
	}
	return targets(endpoints, func(e endpoint) bool { return e.local })
}

// nearness picks the finest kind of hint that can be trusted: every ready endpoint has one, and one names us.
// Half-written hints would send all of a zone's traffic to a few endpoints.
func nearness(endpoints []endpoint, node Node) func(endpoint) bool {
	kinds := []struct{ hinted, forUs func(endpoint) bool }{{
		func(e endpoint) bool { return len(e.hints.ForNodes) > 0 },
		func(e endpoint) bool { return slices.Contains(e.hints.ForNodes, discoveryv1.ForNode{Name: node.Name}) },
	}, {
		func(e endpoint) bool { return len(e.hints.ForZones) > 0 },
		func(e endpoint) bool { return slices.Contains(e.hints.ForZones, discoveryv1.ForZone{Name: node.Zone}) },
	}}
	for _, kind := range kinds {
		unhinted := slices.ContainsFunc(endpoints, func(e endpoint) bool { return e.ready && !kind.hinted(e) })
		if !unhinted && slices.ContainsFunc(endpoints, func(e endpoint) bool { return e.ready && kind.forUs(e) }) {
			return kind.forUs
		}
	}
	return func(endpoint) bool { return true }
}

func targets(endpoints []endpoint, keep func(endpoint) bool) (kept []Target) {
	for _, e := range endpoints {
		if keep(e) {
			kept = append(kept, e.Target)
		}
	}
	return kept
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// parseAddr also reads the spellings that the API still lets through: leading zeros, and IPv4 inside IPv6.
func parseAddr(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		addr, _ = netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	}
	addr = addr.Unmap().WithZone("")
	return addr, addr.IsValid() && !addr.IsUnspecified()
}
