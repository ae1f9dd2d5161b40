package replicaset

import (
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// SetupReplicationControllers makes c the controller of ReplicationControllers, which it treats as ReplicaSets.
func SetupReplicationControllers(c *loop.Controller) {
	c.AnnouncePods = true
	selectorOf := func(rc *corev1.ReplicationController) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: rc.Spec.Selector}
	}
	pods := workload.ChildrenOf[*corev1.ReplicationController, *corev1.Pod](c, selectorOf)
	loop.For(c, func(p *loop.Plan, rc *corev1.ReplicationController) {
		spec := appsv1.ReplicaSetSpec{Replicas: rc.Spec.Replicas, MinReadySeconds: rc.Spec.MinReadySeconds, Selector: selectorOf(rc), Template: *rc.Spec.Template}
		var conditions []appsv1.ReplicaSetCondition
		for _, c := range rc.Status.Conditions {
			conditions = append(conditions, appsv1.ReplicaSetCondition{
				Type: appsv1.ReplicaSetConditionType(c.Type), Status: c.Status, LastTransitionTime: c.LastTransitionTime, Reason: c.Reason, Message: c.Message,
			})
		}
		status, ok := plan(p, rc, &spec, conditions, pods)
		if !ok {
			return
		}
		next := *rc
		next.Status = corev1.ReplicationControllerStatus{
			ObservedGeneration: status.ObservedGeneration, Replicas: status.Replicas, FullyLabeledReplicas: status.FullyLabeledReplicas,
			ReadyReplicas: status.ReadyReplicas, AvailableReplicas: status.AvailableReplicas,
		}
		for _, c := range status.Conditions {
			next.Status.Conditions = append(next.Status.Conditions, corev1.ReplicationControllerCondition{
				Type: corev1.ReplicationControllerConditionType(c.Type), Status: c.Status, LastTransitionTime: c.LastTransitionTime, Reason: c.Reason, Message: c.Message,
			})
		}
		p.Status(rc, &next)
	})
}
