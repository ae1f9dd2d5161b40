package pods

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

func containerStatuses(s *corev1.PodStatus, visit func(list string, statuses []corev1.ContainerStatus)) {
	visit("containerStatuses", s.ContainerStatuses)
	visit("initContainerStatuses", s.InitContainerStatuses)
	visit("ephemeralContainerStatuses", s.EphemeralContainerStatuses)
}

var statusGates = gate.Off[corev1.Pod]{
	{Name: "ResourceHealthStatus", Fields: "allocatedResourcesStatus", Sweep: func(s *gate.Sweep, pod *corev1.Pod) {
		containerStatuses(&pod.Status, func(_ string, statuses []corev1.ContainerStatus) {
			for i := range statuses {
				gate.List(s, &statuses[i].AllocatedResourcesStatus)
			}
		})
	}},
	{Name: "DRAExtendedResource", Fields: "status.extendedResourceClaimStatus", Sweep: func(s *gate.Sweep, pod *corev1.Pod) {
		gate.Value(s, &pod.Status.ExtendedResourceClaimStatus)
	}},
}

func prepareStatus(c *rest.Call, pod, old *corev1.Pod) {
	statusGates.Drop(c, pod, old)
	pod.OwnerReferences = old.OwnerReferences
	// A client that is older than these fields must not wipe them.
	check.Default(&pod.Status.QOSClass, old.Status.QOSClass)
	check.Default(&pod.Status.ObservedGeneration, old.Status.ObservedGeneration)
	for i := range pod.Status.Conditions {
		if now := &pod.Status.Conditions[i]; now.ObservedGeneration == 0 {
			if was := condition(old, now.Type); was != nil {
				now.ObservedGeneration = was.ObservedGeneration
			}
		}
	}
}

func checkStatus(top check.Field, pod *corev1.Pod) {
	podrules.Annotations(top.At("metadata.annotations"), pod.Annotations, &pod.Spec)
	f, s := top.At("status"), &pod.Status
	for f, c := range check.Each(f.At("conditions"), s.Conditions) {
		switch c.Type {
		case corev1.PodScheduled, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodReadyToStartContainers:
		default:
			f.At("Type").Is(string(c.Type), check.QualifiedName)
		}
		check.NonNegative(f.At("observedGeneration"), c.ObservedGeneration)
	}
	f.At("nominatedNodeName").EmptyOr(s.NominatedNodeName, check.Subdomain)
	check.NonNegative(f.At("observedGeneration"), s.ObservedGeneration)
	addresses(f.At("podIPs"), s.PodIPs, func(ip corev1.PodIP) string { return ip.IP })
	addresses(f.At("hostIPs"), s.HostIPs, func(ip corev1.HostIP) string { return ip.IP })
	if len(s.HostIPs) > 0 && s.HostIPs[0].IP != s.HostIP {
		f.At("hostIPs").Index(0).At("ip").Invalid(s.HostIPs[0].IP, "must equal hostIP")
	}

	var claims check.Seen[string]
	for f, claim := range check.Each(f.At("resourceClaimStatuses"), s.ResourceClaimStatuses) {
		if !slices.ContainsFunc(pod.Spec.ResourceClaims, func(c corev1.PodResourceClaim) bool { return c.Name == claim.Name }) {
			f.At("name").Invalid(claim.Name, "is not in spec.resourceClaims")
		}
		claims.Unique(f.At("name"), claim.Name)
		f.At("name").NilOr(claim.ResourceClaimName, check.Subdomain)
	}
	containerStatuses(s, func(list string, statuses []corev1.ContainerStatus) {
		for i := range statuses {
			if user := statuses[i].User; user != nil && user.Linux != nil {
				linuxUser(f.At(list).Index(i).At("user.linux"), user.Linux, pod.Spec.OS)
			}
		}
	})
}

func addresses[T any](f check.Field, list []T, text func(T) string) {
	ips := make([]string, 0, 2)
	valid := true
	for i, item := range list {
		ips = append(ips, text(item))
		valid = f.Index(i).IP(ips[i]) && valid
	}
	if valid {
		f.OnePerFamily(ips)
	}
}

func linuxUser(f check.Field, user *corev1.LinuxContainerUser, os *corev1.PodOS) {
	if os != nil && os.Name == corev1.Windows {
		f.Forbidden("a Windows pod has no Linux user")
		return
	}
	check.Between(f.At("uid"), user.UID, 0, math.MaxInt32)
	check.Between(f.At("gid"), user.GID, 0, math.MaxInt32)
	for f, group := range check.Each(f.At("supplementalGroups"), user.SupplementalGroups) {
		check.Between(f, *group, 0, math.MaxInt32)
	}
}

func checkStatusUpdate(f check.Field, pod, old *corev1.Pod) {
	fixedAnnotations(f, pod, old)
	f = f.At("status")
	s, was := &pod.Status, &old.Status
	if s.QOSClass != was.QOSClass {
		check.Immutable(f.At("qosClass"), s.QOSClass, was.QOSClass)
	}
	policy := pod.Spec.RestartPolicy
	staysEnded(f.At("containerStatuses"), s.ContainerStatuses, was.ContainerStatuses, func(string) corev1.RestartPolicy { return policy })
	staysEnded(f.At("initContainerStatuses"), s.InitContainerStatuses, was.InitContainerStatuses, func(name string) corev1.RestartPolicy {
		if isSidecar(pod, name) {
			return corev1.RestartPolicyAlways
		}
		return policy
	})
	staysEnded(f.At("ephemeralContainerStatuses"), s.EphemeralContainerStatuses, was.EphemeralContainerStatuses,
		func(string) corev1.RestartPolicy { return corev1.RestartPolicyNever })
}

// staysEnded refuses to revive a container that its restart policy leaves dead.
func staysEnded(f check.Field, statuses, old []corev1.ContainerStatus, policyOf func(container string) corev1.RestartPolicy) {
	for i := range old {
		was := &old[i]
		if was.State.Terminated == nil {
			continue
		}
		policy := policyOf(was.Name)
		if policy == corev1.RestartPolicyAlways || policy == corev1.RestartPolicyOnFailure && was.State.Terminated.ExitCode != 0 {
			continue
		}
		for _, now := range statuses {
			f.Index(i).At("state").ForbidIf(now.Name == was.Name && now.State.Terminated == nil, "the container has ended, and its restart policy does not start it again")
		}
	}
}
