package services

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
)

// carryOver makes an update mean what its writer meant. What the server once chose stays, although the update
// leaves it out; and what the update merely repeats goes, if the Service's new type has no place for it.
func carryOver(spec, was *corev1.ServiceSpec) {
	if hasClusterIP(spec) && hasClusterIP(was) {
		check.Default(&spec.ClusterIP, was.ClusterIP)
	}
	if len(spec.ClusterIPs) == 0 && (spec.ClusterIP == was.ClusterIP || hasClusterIP(spec)) {
		spec.ClusterIPs = slices.Clone(was.ClusterIPs)
	}
	if spec.ClusterIP != was.ClusterIP && slices.Equal(spec.ClusterIPs, was.ClusterIPs) {
		spec.ClusterIPs = nil // the writer knows only the older field, so the list follows it
	}
	if getsNodePorts(spec) && getsNodePorts(was) {
		asked := nodePortsOf(spec)
		for i := range spec.Ports {
			for _, old := range was.Ports {
				if old.Name == spec.Ports[i].Name && !slices.Contains(asked, old.NodePort) {
					check.Default(&spec.Ports[i].NodePort, old.NodePort)
				}
			}
		}
	}
	if hasHealthCheck(spec) && hasHealthCheck(was) {
		check.Default(&spec.HealthCheckNodePort, was.HealthCheckNodePort)
	}
	dropLeftovers(spec, was)
}

func dropLeftovers(spec, was *corev1.ServiceSpec) {
	lost := func(has func(*corev1.ServiceSpec) bool) bool { return has(was) && !has(spec) }
	if lost(hasClusterIP) {
		if spec.ClusterIP == was.ClusterIP {
			dropIfSame(&spec.ClusterIPs, was.ClusterIPs)
			if spec.ClusterIPs == nil {
				spec.ClusterIP = ""
			}
		}
		dropIfSame(&spec.IPFamilies, was.IPFamilies)
		dropIfSame(&spec.IPFamilyPolicy, was.IPFamilyPolicy)
	}
	if lost(canHaveNodePorts) && len(without(nodePortsOf(spec), nodePortsOf(was))) == 0 {
		for i := range spec.Ports {
			spec.Ports[i].NodePort = 0
		}
	}
	if lost(hasHealthCheck) {
		dropIfSame(&spec.HealthCheckNodePort, was.HealthCheckNodePort)
	}
	if lost(isBalanced) {
		dropIfSame(&spec.AllocateLoadBalancerNodePorts, was.AllocateLoadBalancerNodePorts)
		dropIfSame(&spec.LoadBalancerClass, was.LoadBalancerClass)
	}
	if lost(reachedFromOutside) {
		dropIfSame(&spec.ExternalTrafficPolicy, was.ExternalTrafficPolicy)
	}
}

func dropIfSame[T any](field *T, old T) {
	if check.Equal(*field, old) {
		var zero T
		*field = zero
	}
}

// chooseFamilies settles ipFamilyPolicy and ipFamilies, given the cluster's families with its primary first.
// was is empty for a new Service.
func chooseFamilies(f check.Field, spec, was *corev1.ServiceSpec, cluster []corev1.IPFamily) {
	// Without an address and a selector, a Service is only a name for endpoints, which may be of any family.
	unbound := isHeadless(spec) && len(spec.Selector) == 0
	policy := corev1.IPFamilyPolicySingleStack
	if unbound {
		policy, cluster = corev1.IPFamilyPolicyRequireDualStack, []corev1.IPFamily{cluster[0], other(cluster[0])}
	}
	check.DefaultPtr(&spec.IPFamilyPolicy, ptr.Deref(was.IPFamilyPolicy, policy))
	policy = *spec.IPFamilyPolicy
	sameIPs, sameFamilies := slices.Equal(spec.ClusterIPs, was.ClusterIPs), slices.Equal(spec.IPFamilies, was.IPFamilies)
	if sameIPs && sameFamilies && spec.ClusterIP == was.ClusterIP && len(spec.IPFamilies) > 0 && spec.Type == was.Type && ptr.Equal(spec.IPFamilyPolicy, was.IPFamilyPolicy) && !isHeadless(spec) {
		return // also when the cluster has gained or lost a family since
	}
	if !f.Passes(func() { checkClusterIPs(f, spec) }) {
		return
	}

	at := f.At("ipFamilyPolicy")
	if policy == corev1.IPFamilyPolicySingleStack {
		if sameIPs && len(spec.ClusterIPs) > 1 {
			spec.ClusterIPs = spec.ClusterIPs[:1]
		}
		if sameFamilies && len(spec.IPFamilies) > 1 {
			spec.IPFamilies = spec.IPFamilies[:1]
		}
		if len(spec.ClusterIPs) > 1 || len(spec.IPFamilies) > 1 {
			at.Invalid(policy, "two families need PreferDualStack or RequireDualStack")
		}
	} else if len(spec.ClusterIPs) == 1 && len(was.ClusterIPs) > 1 || len(spec.IPFamilies) == 1 && len(was.IPFamilies) > 1 {
		at.Invalid(policy, "must be SingleStack to give up the second family")
	}
	if policy == corev1.IPFamilyPolicyRequireDualStack && len(cluster) < 2 {
		at.Invalid(policy, "the cluster has Service addresses of one family only")
	}
	for f, family := range check.Each(f.At("ipFamilies"), spec.IPFamilies) {
		if !slices.Contains(cluster, *family) {
			f.Invalid(*family, "the cluster has no Service addresses of this family")
		}
	}
	for i, ip := range spec.ClusterIPs {
		if i >= len(spec.IPFamilies) && !isHeadless(spec) {
			if spec.IPFamilies = append(spec.IPFamilies, familyOf(ip)); !slices.Contains(cluster, familyOf(ip)) {
				f.At("clusterIPs").Index(i).Invalid(ip, "the cluster has no Service addresses of this family")
			}
		}
	}
	if len(spec.IPFamilies) == 0 {
		spec.IPFamilies = []corev1.IPFamily{cluster[0]}
	}
	if len(spec.IPFamilies) == 1 && len(cluster) == 2 && policy != corev1.IPFamilyPolicySingleStack {
		spec.IPFamilies = append(spec.IPFamilies, other(spec.IPFamilies[0]))
	}
}
