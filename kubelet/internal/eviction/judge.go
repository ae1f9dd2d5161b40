package eviction

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/staging/podspec"
)

// reading is how much of something is left.
type reading struct{ available, capacity uint64 }

// crossings holds since when each threshold has been crossed.
type crossings map[config.Threshold]time.Time

// judge returns the thresholds that are crossed now, and those among them that call for an
// eviction: memory first, hard before soft.
func judge(thresholds []config.Threshold, readings map[config.Signal]reading, before crossings, now time.Time) (crossed crossings, acute []config.Threshold) {
	crossed = crossings{}
	for _, t := range thresholds {
		r, measured := readings[t.Signal]
		level := t.Level.Of(r.capacity)
		since, already := before[t]
		if already {
			level += t.Reclaim.Of(r.capacity)
		} else {
			since = now
		}
		if !measured || r.available >= level {
			continue
		}
		if crossed[t] = since; now.Sub(since) >= t.Grace {
			acute = append(acute, t)
		}
	}
	slices.SortStableFunc(acute, func(a, b config.Threshold) int {
		return cmp.Or(trueFirst(a.Signal == config.Memory, b.Signal == config.Memory), trueFirst(!a.Soft, !b.Soft))
	})
	return crossed, acute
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

func conditionOf(signal config.Signal) corev1.NodeConditionType {
	switch signal {
	case config.Memory:
		return corev1.NodeMemoryPressure
	case config.PIDs:
		return corev1.NodePIDPressure
	}
	return corev1.NodeDiskPressure
}

type candidate struct {
	pod   *corev1.Pod
	stats statsapi.PodStats
	tasks uint64 // the process IDs that it holds; the count in stats leaves out threads
}

// excess is how much more of what the signal measures the pod uses than it asked for.
func (c candidate) excess(signal config.Signal) int64 {
	requests := cgroup.Requests(c.pod)
	storage := ptr.Deref(c.stats.EphemeralStorage, statsapi.FsStats{})
	switch signal {
	case config.Memory:
		return amount(ptr.Deref(c.stats.Memory, statsapi.MemoryStats{}).WorkingSetBytes) - requests.Memory().Value()
	case config.PIDs:
		return int64(c.tasks)
	case config.NodeInodes, config.ImageInodes:
		return amount(storage.InodesUsed)
	}
	return amount(storage.UsedBytes) - requests.StorageEphemeral().Value()
}

func amount(n *uint64) int64 { return int64(ptr.Deref(n, 0)) }

// victim picks among those that use more than they asked for, if any, the one of the lowest
// priority, and among equals the greediest.
func victim(candidates []candidate, signal config.Signal) candidate {
	return slices.MinFunc(candidates, func(a, b candidate) int {
		return cmp.Or(
			trueFirst(a.excess(signal) > 0, b.excess(signal) > 0),
			cmp.Compare(ptr.Deref(a.pod.Spec.Priority, 0), ptr.Deref(b.pod.Spec.Priority, 0)),
			cmp.Compare(b.excess(signal), a.excess(signal)))
	})
}

// hasStorageLimit reports whether a pod's use of the disk needs watching.
func hasStorageLimit(pod *corev1.Pod) bool {
	for c := range podspec.Containers(&pod.Spec) {
		if !c.Resources.Limits.StorageEphemeral().IsZero() {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.EmptyDir != nil && v.EmptyDir.SizeLimit != nil })
}

// overLimit says which of its own storage limits a pod has passed, if any.
func overLimit(c candidate) string {
	for _, v := range c.pod.Spec.Volumes {
		for _, s := range c.stats.VolumeStats {
			if e := v.EmptyDir; s.Name == v.Name && e != nil && e.SizeLimit != nil && e.SizeLimit.Sign() > 0 && amount(s.UsedBytes) > e.SizeLimit.Value() {
				return fmt.Sprintf("The emptyDir volume %q holds more than its sizeLimit of %s", v.Name, e.SizeLimit)
			}
		}
	}
	for spec := range podspec.Containers(&c.pod.Spec) {
		limit := spec.Resources.Limits.StorageEphemeral()
		for _, s := range c.stats.Containers {
			if s.Name == spec.Name && !limit.IsZero() && amount(s.Rootfs.UsedBytes)+amount(s.Logs.UsedBytes) > limit.Value() {
				return fmt.Sprintf("Container %s has written more than its ephemeral-storage limit of %s", spec.Name, limit)
			}
		}
	}
	limits := resourcehelper.PodLimits(c.pod, resourcehelper.PodResourcesOptions{})
	if limit := limits.StorageEphemeral(); !limit.IsZero() && amount(c.stats.EphemeralStorage.UsedBytes) > limit.Value() {
		return fmt.Sprintf("The pod has written more than the %s of ephemeral-storage that its containers' limits add up to", limit)
	}
	return ""
}
