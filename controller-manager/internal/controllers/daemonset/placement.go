package daemonset

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"kermo.dev/controller-manager/internal/workload"
)

// withDaemonTolerations returns a template whose pods also run on nodes that are in trouble.
func withDaemonTolerations(template *corev1.PodTemplateSpec) *corev1.PodTemplateSpec {
	next := *template
	next.Spec.Tolerations = slices.Clone(template.Spec.Tolerations)
	tolerate := func(effect corev1.TaintEffect, keys ...string) {
		for _, key := range keys {
			toleration := corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists, Effect: effect}
			if same := workload.Find(next.Spec.Tolerations, toleration.MatchToleration); same != nil {
				*same = toleration
			} else {
				next.Spec.Tolerations = append(next.Spec.Tolerations, toleration)
			}
		}
	}
	tolerate(corev1.TaintEffectNoExecute, corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable)
	tolerate(corev1.TaintEffectNoSchedule, corev1.TaintNodeDiskPressure, corev1.TaintNodeMemoryPressure, corev1.TaintNodePIDPressure, corev1.TaintNodeUnschedulable)
	if template.Spec.HostNetwork {
		tolerate(corev1.TaintEffectNoSchedule, corev1.TaintNodeNetworkUnavailable)
	}
	return &next
}

// newFit returns a test of whether a pod may start on a node, and whether one that runs there may stay.
func newFit(spec *corev1.PodSpec) func(*corev1.Node) (start, stay bool) {
	affinity := nodeaffinity.NewRequiredNodeAffinity(spec.NodeSelector, spec.Affinity)
	return func(node *corev1.Node) (start, stay bool) {
		// A term that cannot be parsed matches no node, as in the scheduler.
		if matches, _ := affinity.Match(node); !matches || spec.NodeName != "" && spec.NodeName != node.Name {
			return false, false
		}
		start, stay = true, true
		for _, taint := range node.Spec.Taints {
			if taint.Effect != corev1.TaintEffectPreferNoSchedule && workload.Toleration(spec, &taint) == nil {
				start, stay = false, stay && taint.Effect != corev1.TaintEffectNoExecute
			}
		}
		return start, stay
	}
}

// pinnedTo returns an affinity that lets the scheduler choose only one node.
func pinnedTo(node string, affinity *corev1.Affinity) *corev1.Affinity {
	if affinity = affinity.DeepCopy(); affinity == nil {
		affinity = &corev1.Affinity{}
	}
	if affinity.NodeAffinity == nil {
		affinity.NodeAffinity = &corev1.NodeAffinity{}
	}
	affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution = &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchFields: []corev1.NodeSelectorRequirement{{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}},
	}}}
	return affinity
}

// nodeOf returns the node that a pod is bound or pinned to, or "".
func nodeOf(pod *corev1.Pod) string {
	affinity := pod.Spec.Affinity
	if pod.Spec.NodeName != "" || affinity == nil || affinity.NodeAffinity == nil || affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return pod.Spec.NodeName
	}
	for _, term := range affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		for _, field := range term.MatchFields {
			if field.Key == metav1.ObjectNameField && field.Operator == corev1.NodeSelectorOpIn && len(field.Values) == 1 {
				return field.Values[0]
			}
		}
	}
	return ""
}
