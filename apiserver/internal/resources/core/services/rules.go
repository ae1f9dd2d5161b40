package services

import (
	"cmp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	netutils "k8s.io/utils/net"

	"kermo.dev/apiserver/internal/resources/check"
)

func checkService(top check.Field, svc *corev1.Service) {
	const hints, mode = corev1.DeprecatedAnnotationTopologyAwareHints, corev1.AnnotationTopologyMode
	if old, ok := svc.Annotations[hints]; ok && cmp.Or(svc.Annotations[mode], old) != old {
		top.At("metadata.annotations").Key(mode).Invalid(svc.Annotations[mode], "must agree with "+hints)
	}
	f, spec := top.At("spec"), &svc.Spec
	check.NeedOneOf(f.At("type"), spec.Type, "ClusterIP", "ExternalName", "LoadBalancer", "NodePort")
	if hasClusterIP(spec) {
		checkClusterIPs(f, spec)
	} else {
		const why = "an ExternalName Service has no address"
		f.At("clusterIPs").ForbidIf(len(spec.ClusterIPs) > 0, why)
		f.At("ipFamilies").ForbidIf(len(spec.IPFamilies) > 0, why)
		f.At("ipFamilyPolicy").ForbidIf(spec.IPFamilyPolicy != nil, why)
		f.At("externalName").NeedIs(strings.TrimSuffix(spec.ExternalName, "."), check.Subdomain)
	}
	if isHeadless(spec) && canHaveNodePorts(spec) {
		f.At("clusterIPs").Index(0).Invalidf(spec.ClusterIP, "a %s Service cannot be headless", spec.Type)
	}
	checkPorts(f.At("ports"), spec)
	f.At("selector").Labels(spec.Selector)
	if check.NeedOneOf(f.At("sessionAffinity"), spec.SessionAffinity, "ClientIP", "None") && spec.SessionAffinityConfig != nil {
		check.MaybeBetween(f.At("sessionAffinityConfig.clientIP.timeoutSeconds"), spec.SessionAffinityConfig.ClientIP.TimeoutSeconds, 1, 86400)
	}
	for f, ip := range check.Each(f.At("externalIPs"), spec.ExternalIPs) {
		f.ReachableIP(*ip)
	}
	checkBalancer(f, svc)
	checkTraffic(f, spec)
}

func checkPorts(f check.Field, spec *corev1.ServiceSpec) {
	f.NeedIf(len(spec.Ports) == 0 && hasClusterIP(spec) && !isHeadless(spec))
	var names check.Seen[string]
	var ports, nodePorts check.Seen[corev1.ServicePort]
	for f, port := range check.Each(f, spec.Ports) {
		if port.Name == "" {
			f.At("name").NeedIf(len(spec.Ports) > 1)
		} else {
			f.At("name").Is(port.Name, check.Label)
			names.Unique(f.At("name"), port.Name)
		}
		f.At("port").Port(port.Port)
		f.At("protocol").Protocol(port.Protocol)
		f.At("targetPort").PortOrName(port.TargetPort)
		f.At("appProtocol").NilOr(port.AppProtocol, check.QualifiedName)
		if ports.Again(corev1.ServicePort{Port: port.Port, Protocol: port.Protocol}) {
			f.Duplicate(port.Port)
		}
		if port.NodePort != 0 {
			f.At("nodePort").ForbidIf(spec.Type == corev1.ServiceTypeClusterIP, "a ClusterIP Service has no node ports")
			if nodePorts.Again(corev1.ServicePort{NodePort: port.NodePort, Protocol: port.Protocol}) {
				f.At("nodePort").Duplicate(port.NodePort)
			}
		}
	}
}

// checkClusterIPs checks the four fields that together say which addresses a Service gets.
func checkClusterIPs(f check.Field, spec *corev1.ServiceSpec) {
	ips := f.At("clusterIPs")
	switch {
	case spec.ClusterIP == "" && len(spec.ClusterIPs) > 0:
		ips.Invalid(spec.ClusterIPs, "needs clusterIP to be set too")
	case spec.ClusterIP != "" && ips.NeedIf(len(spec.ClusterIPs) == 0) && spec.ClusterIPs[0] != spec.ClusterIP:
		ips.Invalid(spec.ClusterIPs, "must start with clusterIP")
	}
	var families check.Seen[corev1.IPFamily]
	for f, family := range check.Each(f.At("ipFamilies"), spec.IPFamilies) {
		check.OneOf(f, *family, corev1.IPv4Protocol, corev1.IPv6Protocol)
		families.Unique(f, *family)
	}
	check.MaybeOneOf(f.At("ipFamilyPolicy"), spec.IPFamilyPolicy, "PreferDualStack", "RequireDualStack", "SingleStack")

	wellFormed := f.Passes(func() {
		for i, ip := range spec.ClusterIPs {
			if i > 0 || ip != corev1.ClusterIPNone {
				ips.Index(i).IP(ip)
			} else if len(spec.ClusterIPs) > 1 {
				ips.Invalid(spec.ClusterIPs, "None must stand alone")
			}
		}
	})
	if wellFormed || len(spec.ClusterIPs) > 2 {
		ips.OnePerFamily(spec.ClusterIPs)
	}
	for i, ip := range spec.ClusterIPs {
		if wellFormed && !isHeadless(spec) && i < len(spec.IPFamilies) && spec.IPFamilies[i] == other(familyOf(ip)) {
			ips.Index(i).Invalidf(ip, "ipFamilies asks for an %s address here", spec.IPFamilies[i])
		}
	}
}

func familyOf(ip string) corev1.IPFamily {
	if netutils.IsIPv6String(ip) {
		return corev1.IPv6Protocol
	}
	return corev1.IPv4Protocol
}

func other(family corev1.IPFamily) corev1.IPFamily {
	if family == corev1.IPv4Protocol {
		return corev1.IPv6Protocol
	}
	return corev1.IPv4Protocol
}

func checkBalancer(f check.Field, svc *corev1.Service) {
	const why = "needs a Service of type LoadBalancer"
	spec := &svc.Spec
	if ranges := f.At("LoadBalancerSourceRanges"); len(spec.LoadBalancerSourceRanges) > 0 {
		ranges.ForbidIf(!isBalanced(spec), why)
		for f, cidr := range check.Each(ranges, spec.LoadBalancerSourceRanges) {
			f.CIDR(strings.TrimSpace(*cidr))
		}
	} else if list, ok := svc.Annotations[corev1.AnnotationLoadBalancerSourceRangesKey]; ok {
		f := f.Top().At("metadata.annotations").Key(corev1.AnnotationLoadBalancerSourceRangesKey)
		f.ForbidIf(!isBalanced(spec), why)
		for cidr := range strings.SplitSeq(list, ",") {
			if strings.TrimSpace(list) != "" {
				f.CIDR(strings.TrimSpace(cidr))
			}
		}
	}
	f.At("allocateLoadBalancerNodePorts").ForbidIf(spec.AllocateLoadBalancerNodePorts != nil && !isBalanced(spec), why)
	if isBalanced(spec) {
		f.At("loadBalancerClass").NilOr(spec.LoadBalancerClass, check.QualifiedName)
	} else {
		f.At("loadBalancerClass").ForbidIf(spec.LoadBalancerClass != nil, why)
	}
}

func checkTraffic(f check.Field, spec *corev1.ServiceSpec) {
	if reachedFromOutside(spec) {
		check.NeedOneOf(f.At("externalTrafficPolicy"), spec.ExternalTrafficPolicy, "Cluster", "Local")
	} else if spec.ExternalTrafficPolicy != "" {
		f.At("externalTrafficPolicy").Invalid(spec.ExternalTrafficPolicy, "needs node ports, a load balancer or externalIPs")
	}
	if spec.HealthCheckNodePort != 0 && !hasHealthCheck(spec) {
		f.At("healthCheckNodePort").Invalid(spec.HealthCheckNodePort, "needs type LoadBalancer and externalTrafficPolicy Local")
	} else if spec.HealthCheckNodePort != 0 {
		f.At("healthCheckNodePort").Port(spec.HealthCheckNodePort)
	}
	check.MaybeOneOf(f.At("internalTrafficPolicy"), spec.InternalTrafficPolicy, "Cluster", "Local")
	check.MaybeOneOf(f.At("trafficDistribution"), spec.TrafficDistribution, "PreferClose", "PreferSameZone", "PreferSameNode")
}

func checkUpdate(f check.Field, svc, old *corev1.Service) {
	const why = "may not change once set" // kubectl and Helm recognise this wording
	f = f.At("spec")
	spec, was := &svc.Spec, &old.Spec
	if hasClusterIP(spec) && hasClusterIP(was) {
		// A second address can come and go, but no address can be replaced.
		for i := range min(len(spec.ClusterIPs), len(was.ClusterIPs)) {
			if spec.ClusterIPs[i] != was.ClusterIPs[i] {
				f.At("clusterIPs").Index(i).Invalid(spec.ClusterIPs, why)
			}
		}
		for i := range min(len(spec.IPFamilies), len(was.IPFamilies)) {
			if spec.IPFamilies[i] != was.IPFamilies[i] && !isHeadless(spec) && !isHeadless(was) {
				f.At("ipFamilies").Index(i).Invalid(spec.IPFamilies, why)
			}
		}
	}
	if isBalanced(spec) && isBalanced(was) && !check.Equal(spec.LoadBalancerClass, was.LoadBalancerClass) {
		f.At("loadBalancerClass").Invalid(spec.LoadBalancerClass, why)
	}
	f.At("healthCheckNodePort").ForbidIf(movesHealthCheck(spec, was), "field is immutable")
}

func movesHealthCheck(spec, was *corev1.ServiceSpec) bool {
	return hasHealthCheck(spec) && hasHealthCheck(was) && spec.HealthCheckNodePort != was.HealthCheckNodePort
}

func checkStatus(f check.Field, svc *corev1.Service) {
	f, points := f.At("status.loadBalancer.ingress"), svc.Status.LoadBalancer.Ingress
	if !isBalanced(&svc.Spec) {
		f.ForbidIf(len(points) > 0, "needs a Service of type LoadBalancer")
		return
	}
	for f, point := range check.Each(f, points) {
		f.BalancerAddress(point.IP, point.Hostname)
		if point.IP == "" {
			f.At("ipMode").ForbidIf(point.IPMode != nil, "needs an ip")
		} else {
			check.MaybeOneOf(f.At("ipMode"), point.IPMode, "Proxy", "VIP")
		}
	}
}

func warn(f check.Field, svc *corev1.Service) {
	if _, ok := svc.Annotations[corev1.DeprecatedAnnotationTopologyAwareHints]; ok {
		f.At("metadata.annotations").Key(corev1.DeprecatedAnnotationTopologyAwareHints).Warn("is deprecated; use %s", corev1.AnnotationTopologyMode)
	}
	f, spec := f.At("spec"), &svc.Spec
	idle := func(name string, set bool, why string) {
		if set {
			f.At(name).Warn("does nothing in %s", why)
		}
	}
	idle("loadBalancerIP", isHeadless(spec) && spec.LoadBalancerIP != "", "a headless Service")
	idle("sessionAffinity", isHeadless(spec) && spec.SessionAffinity != corev1.ServiceAffinityNone, "a headless Service")
	idle("externalIPs", (isHeadless(spec) || !hasClusterIP(spec)) && len(spec.ExternalIPs) > 0, "a Service without a cluster IP")
	idle("externalName", hasClusterIP(spec) && spec.ExternalName != "", "a Service of another type than ExternalName")
	for f, ip := range check.Each(f.At("externalIPs"), spec.ExternalIPs) {
		f.WarnIP(*ip)
	}
	for f, cidr := range check.Each(f.At("loadBalancerSourceRanges"), spec.LoadBalancerSourceRanges) {
		f.WarnCIDR(*cidr)
	}
}
