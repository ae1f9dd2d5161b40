package podspec

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
)

// IsHugePages reports whether a resource is a size of huge pages.
func IsHugePages(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix)
}

// requestLimits makes each limit that has no request its own request.
func requestLimits(r *corev1.ResourceRequirements, wanted func(corev1.ResourceName) bool) {
	for name, limit := range r.Limits {
		if _, ok := r.Requests[name]; ok || !wanted(name) {
			continue
		}
		if r.Requests == nil {
			r.Requests = make(corev1.ResourceList, len(r.Limits))
		}
		r.Requests[name] = limit.DeepCopy()
	}
}

// defaultPodResources completes pod-level resources from the containers' totals.
func defaultPodResources(pod *corev1.Pod) {
	r := pod.Spec.Resources
	if r == nil || len(r.Limits)+len(r.Requests) == 0 {
		return
	}
	for name, total := range resourcehelper.AggregateContainerLimits(pod, resourcehelper.PodResourcesOptions{}) {
		_, limited := r.Limits[name]
		_, requested := r.Requests[name]
		if IsHugePages(name) && !limited && !requested {
			if r.Limits == nil {
				r.Limits = corev1.ResourceList{}
			}
			r.Limits[name] = total
		}
	}
	if len(r.Limits) == 0 {
		return
	}
	for name, total := range resourcehelper.AggregateContainerRequests(pod, resourcehelper.PodResourcesOptions{}) {
		if _, requested := r.Requests[name]; !requested && (name == corev1.ResourceCPU || name == corev1.ResourceMemory) {
			if r.Requests == nil {
				r.Requests = corev1.ResourceList{}
			}
			r.Requests[name] = total
		}
	}
	requestLimits(r, resourcehelper.IsSupportedPodLevelResource)
}

// QOSClass computes a defaulted pod's quality of service from its CPU and memory, whatever its status says.
func QOSClass(pod *corev1.Pod) corev1.PodQOSClass {
	some, guaranteed := false, true
	weigh := func(r *corev1.ResourceRequirements) {
		for _, name := range [...]corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			request, limit := r.Requests[name], r.Limits[name]
			some = some || request.Sign() > 0 || limit.Sign() > 0
			guaranteed = guaranteed && limit.Sign() > 0 && request.Cmp(limit) == 0
		}
	}
	if pod.Spec.Resources != nil {
		weigh(pod.Spec.Resources)
	} else {
		for _, list := range [...][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
			for i := range list {
				weigh(&list[i].Resources)
			}
		}
	}
	switch {
	case !some:
		return corev1.PodQOSBestEffort
	case guaranteed:
		return corev1.PodQOSGuaranteed
	default:
		return corev1.PodQOSBurstable
	}
}
