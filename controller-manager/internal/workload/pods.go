// Package workload holds what the controllers of pods have in common: what a pod's state means, how a
// pod is made from a template, and how an owner adopts and releases what its selector matches.
package workload

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"strconv"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// Burst is the most pods that one plan creates or deletes, so that a large owner keeps no worker for long.
const Burst = 500

// Finished reports whether a pod has ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Active reports whether a pod has neither ended nor been told to.
func Active(pod *corev1.Pod) bool { return !Finished(pod) && pod.DeletionTimestamp == nil }

// Condition returns a pod's condition of a type, or nil.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	return Find(pod.Status.Conditions, func(c *corev1.PodCondition) bool { return c.Type == kind })
}

// Ready reports whether a pod's Ready condition is true.
func Ready(pod *corev1.Pod) bool {
	ready := Condition(pod, corev1.PodReady)
	return ready != nil && ready.Status == corev1.ConditionTrue
}

// Available reports whether a pod has been ready for long enough. If it soon will have, the key is planned again then.
func Available(p *loop.Plan, pod *corev1.Pod, minReadySeconds int32) bool {
	if !Ready(pod) || minReadySeconds == 0 {
		return Ready(pod)
	}
	since := Condition(pod, corev1.PodReady).LastTransitionTime
	return !since.IsZero() && p.Due(since.Add(time.Duration(minReadySeconds)*time.Second))
}

// WithCondition returns a copy of a pod with one condition set.
func WithCondition(pod *corev1.Pod, condition corev1.PodCondition, now metav1.Time) *corev1.Pod {
	next := pod.DeepCopy()
	condition.LastTransitionTime = now
	if old := Condition(next, condition.Type); old == nil {
		next.Status.Conditions = append(next.Status.Conditions, condition)
	} else if old.Status != condition.Status {
		*old = condition
	}
	return next
}

// Disrupted returns a copy of a pod that is marked as about to be deleted through no fault of its own.
func Disrupted(pod *corev1.Pod, reason, message string, now metav1.Time) *corev1.Pod {
	return WithCondition(pod, corev1.PodCondition{
		Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: reason, Message: message, ObservedGeneration: pod.Generation,
	}, now)
}

// NewPod returns a pod for an owner. Its labels and annotations are its own, but its spec shares memory with the template.
func NewPod(owner api.Object, template *corev1.PodTemplateSpec) *corev1.Pod {
	labels := map[string]string{}
	maps.Copy(labels, template.Labels)
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: owner.GetNamespace(), GenerateName: owner.GetName() + "-", OwnerReferences: api.ControlledBy(owner),
			Labels: labels, Annotations: maps.Clone(template.Annotations), Finalizers: slices.Clone(template.Finalizers),
		},
		Spec: template.Spec,
	}
}

// ByNode indexes pods by the node that they are bound to.
func ByNode(pods cache.Of[*corev1.Pod]) cache.Index[*corev1.Pod] {
	return pods.Index("node", func(pod *corev1.Pod) []string {
		if pod.Spec.NodeName == "" {
			return nil
		}
		return []string{pod.Spec.NodeName}
	})
}

// CheapestToLose returns the count pods whose loss costs least: first those that are not scheduled, not
// running, not ready or not available, then by their deletion cost, then those on the most crowded nodes, then the youngest.
func CheapestToLose(p *loop.Plan, pods []*corev1.Pod, count int, minReadySeconds int32) []*corev1.Pod {
	crowd := map[string]int{}
	for _, pod := range pods {
		crowd[pod.Spec.NodeName]++
	}
	pods = slices.Clone(pods)
	slices.SortStableFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(
			cmp.Compare(progress(p, a, minReadySeconds), progress(p, b, minReadySeconds)),
			cmp.Compare(deletionCost(a), deletionCost(b)),
			cmp.Compare(crowd[b.Spec.NodeName], crowd[a.Spec.NodeName]),
			cmp.Compare(readyFor(a, p.Now), readyFor(b, p.Now)),
			cmp.Compare(Restarts(b), Restarts(a)),
			b.CreationTimestamp.Compare(a.CreationTimestamp.Time),
		)
	})
	return pods[:min(count, len(pods))]
}

func progress(p *loop.Plan, pod *corev1.Pod, minReadySeconds int32) int {
	switch {
	case pod.Spec.NodeName == "":
		return 0
	case Available(p, pod, minReadySeconds):
		return 5
	case Ready(pod):
		return 4
	case pod.Status.Phase == corev1.PodRunning:
		return 3
	case pod.Status.Phase == corev1.PodUnknown:
		return 2
	}
	return 1
}

func deletionCost(pod *corev1.Pod) int {
	cost, _ := strconv.Atoi(pod.Annotations[corev1.PodDeletionCost])
	return cost
}

// readyFor is logarithmic, so that pods of about the same age count as equal.
func readyFor(pod *corev1.Pod, now time.Time) int {
	if !Ready(pod) {
		return 0
	}
	return bits.Len64(uint64(max(now.Sub(Condition(pod, corev1.PodReady).LastTransitionTime.Time), 0)))
}

// Restarts counts the restarts of all of a pod's containers.
func Restarts(pod *corev1.Pod) (count int32) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		count += status.RestartCount
	}
	return count
}

// Where returns the items for which keep is true.
func Where[T any](items []T, keep func(T) bool) (kept []T) {
	for _, item := range items {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// Find returns a pointer to the first item that matches, or nil.
func Find[T any](items []T, matches func(*T) bool) *T {
	for i := range items {
		if matches(&items[i]) {
			return &items[i]
		}
	}
	return nil
}

// JobOutcome returns a Job's Complete or Failed condition, or nil while it has not finished.
func JobOutcome(job *batchv1.Job) *batchv1.JobCondition {
	return Find(job.Status.Conditions, func(c *batchv1.JobCondition) bool {
		return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
	})
}

// Seconds converts a number from the API, which may be too large for a Duration, and is then a century.
func Seconds(n int64) time.Duration {
	return time.Duration(min(max(n, 0), 100*365*24*3600)) * time.Second
}

// Sidecars returns the init containers that keep running.
func Sidecars(pod *corev1.Pod) []corev1.Container {
	return Where(pod.Spec.InitContainers, func(c corev1.Container) bool {
		return c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
	})
}
