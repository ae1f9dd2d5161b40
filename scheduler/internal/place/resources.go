package place

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"
)

// A resourceID indexes amounts. Names beyond the fixed ones are numbered as they turn up.
type resourceID int

const (
	podSlots resourceID = iota
	cpu
	memory
	ephemeralStorage
	// For scores, a container that requests nothing counts as a small one, so that such pods spread.
	scoredCPU
	scoredMemory
	firstScalar
)

// largest bounds every amount (it is 72 PB), so that percentages of it cannot overflow.
const largest = 1 << 56

var assumedRequests = corev1.ResourceList{
	corev1.ResourceCPU:    resource.MustParse("100m"),
	corev1.ResourceMemory: resource.MustParse("200Mi"),
}

// amounts are millicores for CPU, and whole units for all else.
type amounts []int64

func (a amounts) of(id resourceID) int64 {
	if int(id) < len(a) {
		return a[id]
	}
	return 0
}

func (a *amounts) add(id resourceID, amount int64) {
	grow(a, int(id))
	(*a)[id] += amount
}

// grow makes index valid in a slice.
func grow[S ~[]E, E any](s *S, index int) {
	if missing := index + 1 - len(*s); missing > 0 {
		*s = append(*s, make(S, missing)...)
	}
}

type resourceNames []corev1.ResourceName

func newResourceNames() resourceNames {
	return resourceNames{corev1.ResourcePods, corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage, "", ""}
}

func (r *resourceNames) id(name corev1.ResourceName) resourceID {
	i := slices.Index(*r, name)
	if i < 0 {
		i, *r = len(*r), append(*r, name)
	}
	return resourceID(i)
}

func amountOf(name corev1.ResourceName, q resource.Quantity, limit int64) int64 {
	switch {
	case name == corev1.ResourceCPU && q.CmpInt64(limit/1000) <= 0:
		return q.MilliValue()
	case name != corev1.ResourceCPU && q.CmpInt64(limit) <= 0:
		return q.Value()
	}
	return limit
}

func (r *resourceNames) amounts(list corev1.ResourceList, limit int64) amounts {
	a := make(amounts, firstScalar)
	for name, q := range list {
		a.add(r.id(name), amountOf(name, q, limit))
	}
	return a
}

// requestsOf sums a pod's containers, sidecars, init containers and overhead as the kubelet does.
func (r *resourceNames) requestsOf(pod *corev1.Pod) amounts {
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	assumed := maps.Clone(assumedRequests)
	if resourcehelper.IsPodLevelRequestsSet(pod) {
		for name := range requests {
			delete(assumed, name)
		}
	}
	scored := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{NonMissingContainerRequests: assumed})
	a := r.amounts(requests, largest+1) // so that an absurd request exceeds an absurd capacity
	a[podSlots] = 1
	a[scoredCPU] = amountOf(corev1.ResourceCPU, scored[corev1.ResourceCPU], largest)
	a[scoredMemory] = amountOf(corev1.ResourceMemory, scored[corev1.ResourceMemory], largest)
	return a
}

// heldRequests returns what a container holds while it may be in the middle of a resize: the most
// that it was asked for, granted or is running with. A resize that can never happen does not count.
func heldRequests(pod *corev1.Pod, container *corev1.Container, statuses []corev1.ContainerStatus) corev1.ResourceList {
	i := slices.IndexFunc(statuses, func(s corev1.ContainerStatus) bool { return s.Name == container.Name })
	if i < 0 || statuses[i].Resources == nil {
		return container.Resources.Requests
	}
	held := corev1.ResourceList{}
	if !resourcehelper.IsPodResizeInfeasible(pod) {
		maps.Copy(held, container.Resources.Requests)
	}
	for _, list := range []corev1.ResourceList{statuses[i].Resources.Requests, statuses[i].AllocatedResources} {
		for name, q := range list {
			if have, ok := held[name]; !ok || q.Cmp(have) > 0 {
				held[name] = q
			}
		}
	}
	return held
}
