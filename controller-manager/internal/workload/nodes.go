package workload

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
)

// Toleration returns the first of a pod's tolerations that covers a taint, or nil.
func Toleration(spec *corev1.PodSpec, taint *corev1.Taint) *corev1.Toleration {
	return Find(spec.Tolerations, func(t *corev1.Toleration) bool { return t.ToleratesTaint(klog.Background(), taint, false) })
}

// NodeCondition returns a node's condition of a type, or nil.
func NodeCondition(node *corev1.Node, kind corev1.NodeConditionType) *corev1.NodeCondition {
	return Find(node.Status.Conditions, func(c *corev1.NodeCondition) bool { return c.Type == kind })
}

// NodeReadiness returns the value of a node's Ready condition, or "" if it has none.
func NodeReadiness(node *corev1.Node) corev1.ConditionStatus {
	if ready := NodeCondition(node, corev1.NodeReady); ready != nil {
		return ready.Status
	}
	return ""
}

// OutOfService reports whether an operator has declared that a node is shut down.
func OutOfService(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
}
