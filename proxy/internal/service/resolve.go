package service

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// Resolve returns what this node must do for a Service. The health check's port is zero if it has none.
func Resolve(svc *corev1.Service, endpointSlices []*discoveryv1.EndpointSlice, node Node) ([]*Frontend, HealthCheck) {
	if svc.Spec.Type == corev1.ServiceTypeExternalName {
		return nil, HealthCheck{}
	}
	clusterIPs := svc.Spec.ClusterIPs
	if len(clusterIPs) == 0 {
		clusterIPs = []string{svc.Spec.ClusterIP}
	}
	var frontends []*Frontend
	var check HealthCheck
	for _, text := range clusterIPs {
		clusterIP, ok := parseAddr(text)
		if !ok { // headless
			continue
		}
		readyHere := map[netip.Addr]bool{}
		for _, port := range svc.Spec.Ports {
			endpoints := endpointsOf(port, clusterIP.Is6(), endpointSlices, node)
			frontends = append(frontends, resolvePort(svc, port, clusterIP, endpoints, node)...)
			for _, e := range endpoints {
				if e.local && e.ready {
					readyHere[e.Addr()] = true
				}
			}
		}
		// A dual-stack pod has an address in each family, and counts once.
		check = HealthCheck{uint16(svc.Spec.HealthCheckNodePort), max(check.LocalEndpoints, len(readyHere))}
	}
	return frontends, check
}

func resolvePort(svc *corev1.Service, port corev1.ServicePort, clusterIP netip.Addr, endpoints []endpoint, node Node) []*Frontend {
	common := Frontend{
		Key:      Key{clusterIP, protocolOf(port), uint16(port.Port)},
		Service:  types.NamespacedName{Namespace: svc.Namespace, Name: svc.Name},
		PortName: port.Name,
		Targets:  clusterTargets(endpoints, node),
		Affinity: affinity(svc),
	}
	if common.Protocol == corev1.ProtocolUDP {
		for _, e := range endpoints {
			common.Serving = append(common.Serving, e.AddrPort)
		}
	}
	keepLocal := func(f *Frontend) {
		f.Targets = localTargets(endpoints)
		f.Drop = len(f.Targets) == 0 && len(endpoints) > 0
	}

	internal := common
	internal.Masquerade = UnlessFromPod
	if node.MasqueradeAll {
		internal.Masquerade = Always
	}
	if ptr.Deref(svc.Spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal {
		keepLocal(&internal)
	}

	external := common
	external.Masquerade = Always
	if svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		// The policy is for clients behind a load balancer, which avoids nodes without endpoints. Clients
		// in the cluster never meet that load balancer, so they get all endpoints.
		external.Masquerade, external.Inside = Never, common.Targets
		keepLocal(&external)
	}

	frontends := []*Frontend{&internal}
	expose := func(kind Kind, addr netip.Addr, port int32) *Frontend {
		f := external
		f.Kind, f.Addr, f.Port = kind, addr, uint16(port)
		frontends = append(frontends, &f)
		return &f
	}
	if port.NodePort != 0 && clusterIP.Is4() {
		expose(NodePort, netip.IPv4Unspecified(), port.NodePort)
	} else if port.NodePort != 0 {
		expose(NodePort, netip.IPv6Unspecified(), port.NodePort)
	}
	for _, ingress := range svc.Status.LoadBalancer.Ingress {
		addr, ok := parseAddr(ingress.IP)
		// A load balancer in Proxy mode rewrites packets itself, so they must reach it.
		proxied := ptr.Deref(ingress.IPMode, "") == corev1.LoadBalancerIPModeProxy
		if ok && addr.Is6() == clusterIP.Is6() && !proxied {
			f := expose(LoadBalancer, addr, port.Port)
			f.Restricted, f.Sources = len(svc.Spec.LoadBalancerSourceRanges) > 0, sources(svc, addr, node)
		}
	}
	for _, text := range svc.Spec.ExternalIPs {
		if addr, ok := parseAddr(text); ok && addr.Is6() == clusterIP.Is6() {
			expose(ExternalIP, addr, port.Port)
		}
	}
	return frontends
}

func affinity(svc *corev1.Service) int32 {
	if svc.Spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	if config := svc.Spec.SessionAffinityConfig; config != nil && config.ClientIP != nil && config.ClientIP.TimeoutSeconds != nil {
		return *config.ClientIP.TimeoutSeconds
	}
	return corev1.DefaultClientIPServiceAffinitySeconds
}

// sources returns the ranges that may reach a load balancer's address.
func sources(svc *corev1.Service, balancer netip.Addr, node Node) (ranges []netip.Prefix) {
	nodeAllowed := false
	for _, text := range svc.Spec.LoadBalancerSourceRanges {
		_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
		if err != nil {
			continue
		}
		if prefix, err := netip.ParsePrefix(network.String()); err == nil && prefix.Addr().Is6() == balancer.Is6() {
			ranges = append(ranges, prefix)
			nodeAllowed = nodeAllowed || slices.ContainsFunc(node.Addresses, prefix.Contains)
		}
	}
	if nodeAllowed { // a node that carries the balancer's address sends from that address
		ranges = append(ranges, netip.PrefixFrom(balancer, balancer.BitLen()))
	}
	return ranges
}
