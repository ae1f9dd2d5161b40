// Package replicaset keeps ReplicaSets and ReplicationControllers at their number of pods.
//
// A status is written only when the pods match the spec, or cannot be made to. So observedGeneration
// tells a Deployment that a scaling has been carried out, not merely noticed.
package replicaset

import (
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Setup makes c the controller of ReplicaSets.
func Setup(c *loop.Controller) {
	c.AnnouncePods = true
	pods := workload.ChildrenOf[*appsv1.ReplicaSet, *corev1.Pod](c, func(set *appsv1.ReplicaSet) *metav1.LabelSelector { return set.Spec.Selector })
	loop.For(c, func(p *loop.Plan, set *appsv1.ReplicaSet) {
		if status, ok := plan(p, set, &set.Spec, set.Status.Conditions, pods); ok {
			next := *set
			next.Status = status
			p.Status(set, &next)
		}
	})
}

// plan brings an owner to its size, and returns its status if that is to be written.
func plan(p *loop.Plan, owner api.Object, spec *appsv1.ReplicaSetSpec, conditions []appsv1.ReplicaSetCondition, children workload.Children[*corev1.Pod]) (status appsv1.ReplicaSetStatus, ok bool) {
	pods, settled := children.Claim(p, owner, spec.Selector, nil)
	if !settled {
		return status, false
	}
	live := workload.Where(pods, workload.Active)
	if missing := int(*spec.Replicas) - len(live); owner.GetDeletionTimestamp() == nil {
		for range min(missing, workload.Burst) {
			p.Create(workload.NewPod(owner, &spec.Template))
		}
		if missing < 0 {
			for _, pod := range workload.CheapestToLose(p, live, min(-missing, workload.Burst), spec.MinReadySeconds) {
				p.Delete(pod)
			}
		}
	}

	status = appsv1.ReplicaSetStatus{ObservedGeneration: owner.GetGeneration(), Replicas: int32(len(live)), Conditions: withFailure(p, conditions)}
	templateLabels := labels.ValidatedSetSelector(spec.Template.Labels)
	for _, pod := range live {
		if templateLabels.Matches(labels.Set(pod.Labels)) {
			status.FullyLabeledReplicas++
		}
		if workload.Ready(pod) {
			status.ReadyReplicas++
		}
		if workload.Available(p, pod, spec.MinReadySeconds) {
			status.AvailableReplicas++
		}
	}
	return status, p.Settled()
}

func withFailure(p *loop.Plan, conditions []appsv1.ReplicaSetCondition) []appsv1.ReplicaSetCondition {
	isFailure := func(c appsv1.ReplicaSetCondition) bool { return c.Type == workload.ReplicaFailure }
	return workload.WithFailure(p, conditions, isFailure, func(reason, message string) appsv1.ReplicaSetCondition {
		return appsv1.ReplicaSetCondition{Type: workload.ReplicaFailure, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastTransitionTime: p.Time()}
	})
}
