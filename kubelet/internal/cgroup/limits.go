package cgroup

import (
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"kermo.dev/staging/podspec"
)

// Limits are the settings of one cgroup. A zero quota, memory or PID limit means none.
type Limits struct {
	CPUShares           int64
	CPUQuota, CPUPeriod int64 // microseconds
	Memory              int64
	PIDs                int64
}

// The kernel's bounds.
const (
	minShares, maxShares = 2, 262144
	minQuota             = 1000
)

// Shares converts a CPU request.
func Shares(milliCPU int64) int64 {
	return min(max(milliCPU*1024/1000, minShares), maxShares)
}

// Quota converts a CPU limit; no limit gives zero.
func Quota(milliCPU, period int64) int64 {
	if milliCPU == 0 {
		return 0
	}
	return max(milliCPU*period/1000, minQuota)
}

// weight maps v1's shares onto v2's weights as runc does, taking the least, the default and the
// greatest of one scale to those of the other.
func weight(shares int64) int64 {
	l := math.Log2(float64(shares))
	return min(max(int64(math.Ceil(math.Pow(10, (l*l+125*l)/612-7.0/34))), 1), 10000)
}

// Requests is what a pod needs of the node, overhead included.
func Requests(pod *corev1.Pod) corev1.ResourceList {
	return resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
}

// podLimits caps a pod only in resources that are capped for each container, or for the pod as a whole.
func podLimits(pod *corev1.Pod, period int64) Limits {
	requests, limits := Requests(pod), resourcehelper.PodLimits(pod, resourcehelper.PodResourcesOptions{})
	capped := func(name corev1.ResourceName) bool {
		if pod.Spec.Resources != nil && positive(pod.Spec.Resources.Limits, name) {
			return true
		}
		open := func(c corev1.Container) bool { return !positive(c.Resources.Limits, name) }
		return !slices.ContainsFunc(pod.Spec.Containers, open) && !slices.ContainsFunc(pod.Spec.InitContainers, open)
	}
	l := Limits{CPUShares: Shares(requests.Cpu().MilliValue()), CPUPeriod: period}
	if capped(corev1.ResourceCPU) {
		l.CPUQuota = Quota(limits.Cpu().MilliValue(), period)
	}
	if capped(corev1.ResourceMemory) {
		l.Memory = limits.Memory().Value()
	}
	return l
}

// MemoryLimit is the most that a pod's containers may use together, or zero if one is not capped.
func MemoryLimit(pod *corev1.Pod) int64 { return podLimits(pod, 0).Memory }

func positive(list corev1.ResourceList, name corev1.ResourceName) bool {
	return list.Name(name, resource.DecimalSI).Sign() > 0
}

// QOS returns a pod's class: the one that the apiserver gave it or, for a static pod, the one
// that follows from its resources.
func QOS(pod *corev1.Pod) corev1.PodQOSClass {
	if pod.Status.QOSClass != "" {
		return pod.Status.QOSClass
	}
	return podspec.QOSClass(pod)
}

// name is a cgroup's place in the tree, as in {"kubepods", "burstable", "pod123"}.
type name []string

func (n name) child(part string) name { return append(slices.Clip(n), part) }

// slice is systemd's unit for the cgroup. A hyphen there means nesting.
func (n name) slice() string {
	parts := make([]string, len(n))
	for i, part := range n {
		parts[i] = strings.ReplaceAll(part, "-", "_")
	}
	return strings.Join(parts, "-") + ".slice"
}

func (n name) path(systemd bool) string {
	if !systemd {
		return "/" + strings.Join(n, "/")
	}
	var path string
	for i := range n {
		path += "/" + n[:i+1].slice()
	}
	return path
}
