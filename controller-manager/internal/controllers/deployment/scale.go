package deployment

import (
	"cmp"
	"math"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/controller-manager/internal/workload"
)

// limits returns how many pods a rollout may add beyond, and have unavailable below, the Deployment's size.
func limits(d *appsv1.Deployment) (surge, unavailable int32) {
	rolling := d.Spec.Strategy.RollingUpdate
	if d.Spec.Strategy.Type != appsv1.RollingUpdateDeploymentStrategyType || rolling == nil {
		return 0, 0
	}
	// The apiserver has checked both values; one that is absent counts as 0.
	up, _ := intstr.GetScaledValueFromIntOrPercent(rolling.MaxSurge, int(*d.Spec.Replicas), true)
	down, _ := intstr.GetScaledValueFromIntOrPercent(rolling.MaxUnavailable, int(*d.Spec.Replicas), false)
	if up == 0 && down == 0 {
		down = 1 // both were rounded away, and no rollout could start
	}
	return min(int32(up), math.MaxInt32-*d.Spec.Replicas), min(int32(down), *d.Spec.Replicas)
}

func (r *rollout) active() []*appsv1.ReplicaSet {
	return workload.Where(r.all, func(set *appsv1.ReplicaSet) bool { return *set.Spec.Replicas > 0 })
}

// rescaled reports whether the Deployment's size has changed since its ReplicaSets were last sized.
func (r *rollout) rescaled() bool {
	return slices.ContainsFunc(r.active(), func(set *appsv1.ReplicaSet) bool {
		return set.Annotations[desiredKey] != "" && number(set, desiredKey) != int64(r.replicas)
	})
}

// scale follows the Deployment's size without advancing a rollout. It reports whether the strategy allows that.
func (r *rollout) scale() bool {
	active := r.active()
	switch {
	case len(r.all) == 0:
	case len(active) == 0:
		r.resize(cmp.Or(r.current, r.all[len(r.all)-1]), r.replicas)
	case len(active) == 1:
		r.resize(active[0], r.replicas)
	case r.current != nil && *r.current.Spec.Replicas == r.replicas && availableIn(r.current) == r.replicas:
		for _, set := range active {
			if set == r.current {
				r.resize(set, r.replicas)
			} else {
				r.resize(set, 0)
			}
		}
	case r.d.Spec.Strategy.Type == appsv1.RollingUpdateDeploymentStrategyType:
		r.scaleInProportion(active)
	default:
		return false
	}
	return true
}

// scaleInProportion spreads a change of size over the ReplicaSets of an unfinished rollout. Each is scaled
// from the total that it remembers, so the result is the same if only some were written before a crash.
func (r *rollout) scaleInProportion(sets []*appsv1.ReplicaSet) {
	var total, allowed int32
	if r.replicas > 0 {
		allowed = r.replicas + r.surge
	}
	for _, set := range sets {
		total += *set.Spec.Replicas
	}
	left := allowed - total
	if left > 0 {
		slices.Reverse(sets) // among equals, growth goes to the newest and loss to the oldest
	}
	slices.SortStableFunc(sets, func(a, b *appsv1.ReplicaSet) int { return cmp.Compare(*b.Spec.Replicas, *a.Spec.Replicas) })

	sizes := make([]int32, len(sets))
	for i, set := range sets {
		size, remembered := *set.Spec.Replicas, cmp.Or(number(set, maxKey), int64(total))
		change := int32(math.Round(float64(size)*float64(allowed)/float64(remembered))) - size
		change = min(max(change, min(left, 0)), max(left, 0))
		sizes[i], left = size+change, left-change
	}
	for i, set := range sets { // the largest takes what rounding left over
		size := max(sizes[i]+left, 0)
		left -= size - sizes[i]
		r.resize(set, size)
	}
}
