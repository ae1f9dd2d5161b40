// Package deployment rolls Deployments out through ReplicaSets.
//
// A ReplicaSet is found by its template, never by its hash, so those made by upstream's controller are
// taken over as they are. A step of a rollout is taken only when every ReplicaSet has carried out the
// last one, so the limits on surge and unavailability hold for real pods and not only for replica counts.
package deployment

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

type controller struct {
	sets workload.Children[*appsv1.ReplicaSet]
	pods cache.Of[*corev1.Pod]
}

// Setup makes c the controller of Deployments.
func Setup(c *loop.Controller) {
	ctl := controller{
		sets: workload.ChildrenOf[*appsv1.Deployment, *appsv1.ReplicaSet](c, func(d *appsv1.Deployment) *metav1.LabelSelector { return d.Spec.Selector }),
		pods: loop.Read[*corev1.Pod](c),
	}
	loop.For(c, ctl.plan)
	// The Recreate strategy waits for the end of pods that no status counts any more.
	ctl.pods.OnChange(func(before, after *corev1.Pod) {
		if before == nil || after != nil && !workload.Finished(after) {
			return
		}
		if owner := metav1.GetControllerOfNoCopy(before); owner != nil {
			if set := ctl.sets.Get(before.Namespace, owner.Name); set != nil && *set.Spec.Replicas == 0 && metav1.GetControllerOfNoCopy(set) != nil {
				c.Enqueue(api.Named[*appsv1.Deployment](set.Namespace, metav1.GetControllerOfNoCopy(set).Name))
			}
		}
	})
}

// rollout is a Deployment with its ReplicaSets.
type rollout struct {
	*loop.Plan
	d *appsv1.Deployment
	// current has the Deployment's template, and is nil if none has. All and old are sorted, oldest first.
	current  *appsv1.ReplicaSet
	all, old []*appsv1.ReplicaSet

	replicas, surge, unavailable int32
}

func (c controller) plan(p *loop.Plan, d *appsv1.Deployment) {
	sets, settled := c.sets.Claim(p, d, d.Spec.Selector, nil)
	if !settled {
		return
	}
	slices.SortStableFunc(sets, func(a, b *appsv1.ReplicaSet) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(revisionOf(a), revisionOf(b)))
	})
	r := &rollout{Plan: p, d: d, all: sets, replicas: *d.Spec.Replicas}
	r.surge, r.unavailable = limits(d)
	current := findCurrent(d, sets)
	for i, set := range sets {
		if i == current {
			r.current = set
		} else {
			r.old = append(r.old, set)
		}
	}

	switch {
	case d.DeletionTimestamp != nil:
	case r.current != nil && r.refreshCurrent():
	case r.rescaled() && r.scale():
	case d.Spec.Paused:
		r.scale()
	case d.Spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType:
		c.recreate(r)
	default:
		c.roll(r)
	}
	if p.Settled() {
		r.report()
	}
}

func sameTemplate(a, b corev1.PodTemplateSpec) bool {
	a.Labels, b.Labels = maps.Clone(a.Labels), maps.Clone(b.Labels)
	delete(a.Labels, appsv1.DefaultDeploymentUniqueLabelKey)
	delete(b.Labels, appsv1.DefaultDeploymentUniqueLabelKey)
	first, firstErr := a.Marshal() // much quicker than a walk, and mostly enough
	second, secondErr := b.Marshal()
	return firstErr == nil && secondErr == nil && bytes.Equal(first, second) || equality.Semantic.DeepEqual(&a, &b)
}

// busy reports whether a ReplicaSet has yet to act on its spec.
func busy(set *appsv1.ReplicaSet) bool { return set.Status.ObservedGeneration < set.Generation }

func (c controller) recreate(r *rollout) {
	waiting := false
	for _, set := range r.old {
		if *set.Spec.Replicas > 0 {
			r.resize(set, 0)
		}
		running := slices.ContainsFunc(c.pods.ControlledBy(set), func(pod *corev1.Pod) bool { return !workload.Finished(pod) })
		waiting = waiting || *set.Spec.Replicas > 0 || busy(set) || running
	}
	switch {
	case waiting:
	case r.current == nil:
		c.create(r, r.replicas)
	default:
		r.resize(r.current, r.replicas)
	}
}

func (c controller) roll(r *rollout) {
	var pods, available int32
	for _, set := range r.all {
		pods += max(*set.Spec.Replicas, set.Status.Replicas)
		available += availableIn(set)
	}
	room := max(r.replicas+r.surge-pods, 0)
	waiting := slices.ContainsFunc(r.all, busy)
	if r.current == nil {
		if waiting {
			room = 0
		}
		c.create(r, min(room, r.replicas))
		return
	}
	if waiting {
		return
	}
	if size := min(*r.current.Spec.Replicas+room, r.replicas); size != *r.current.Spec.Replicas {
		r.resize(r.current, size)
		return
	}

	// Old pods that are not available go first, but only as far as they are not needed to make up the
	// minimum: they may recover, and the new template has yet to prove itself.
	spare := available - (r.replicas - r.unavailable)
	budget := spare
	for _, set := range r.old {
		budget += *set.Spec.Replicas - availableIn(set)
	}
	for _, set := range r.old {
		sick := max(min(*set.Spec.Replicas-availableIn(set), budget), 0)
		well := max(min(availableIn(set), spare), 0)
		budget, spare = budget-sick-well, spare-well
		if sick+well > 0 {
			r.resize(set, *set.Spec.Replicas-sick-well)
		}
	}
}

func availableIn(set *appsv1.ReplicaSet) int32 {
	return min(set.Status.AvailableReplicas, *set.Spec.Replicas)
}
