package podrules

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"kermo.dev/apiserver/internal/resources/check"
)

// Replicated checks the template of a workload that finds its pods by selector and replaces them when they end.
func (r Rules) Replicated(f check.Field, t *corev1.PodTemplateSpec, selector labels.Selector) {
	r.Template(f, t)
	Selected(f, t, selector)
	KeepsRunning(f, t)
}

// Selected requires that a workload will find the pods that it makes.
func Selected(f check.Field, t *corev1.PodTemplateSpec, selector labels.Selector) {
	if !selector.Matches(labels.Set(t.Labels)) {
		f.At("metadata.labels").Invalid(t.Labels, "the selector does not match these labels")
	}
}

// KeepsRunning requires a template whose pods do not end by themselves.
func KeepsRunning(f check.Field, t *corev1.PodTemplateSpec) {
	check.OneOf(f.At("spec.restartPolicy"), t.Spec.RestartPolicy, corev1.RestartPolicyAlways)
	f.At("spec.activeDeadlineSeconds").ForbidIf(t.Spec.ActiveDeadlineSeconds != nil, "pods that are meant to keep running cannot have a deadline")
}

// Counts are the numbers in the status of a workload with replicas.
type Counts struct {
	Replicas, Ready, Available int32
	ObservedGeneration         int64
	// Shares are the other counts that are part of Replicas, by field.
	Shares map[string]int32
}

// Check requires that the counts can all be true.
func (c Counts) Check(f check.Field) {
	share := func(name string, n int32) {
		check.NonNegative(f.At(name), n)
		check.AtMost(f.At(name), n, c.Replicas, "replicas")
	}
	check.NonNegative(f.At("replicas"), c.Replicas)
	check.NonNegative(f.At("observedGeneration"), c.ObservedGeneration)
	share("readyReplicas", c.Ready)
	share("availableReplicas", c.Available)
	check.AtMost(f.At("availableReplicas"), c.Available, c.Ready, "readyReplicas")
	for name, n := range c.Shares {
		share(name, n)
	}
}
