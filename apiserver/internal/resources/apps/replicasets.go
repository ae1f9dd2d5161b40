package apps

import (
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type replicaSet = appsv1.ReplicaSet

// ReplicaSets declares ReplicaSets.
func ReplicaSets(rules podrules.Rules) rest.Resource[replicaSet] {
	pods := func(rs *replicaSet) *corev1.PodSpec { return &rs.Spec.Template.Spec }
	return rest.Resource[replicaSet]{
		Names: declare.InAll(declare.Namespaced(v1, "replicasets", "rs")),
		Default: func(rs *replicaSet) {
			podspec.DefaultTemplate(&rs.Spec.Template)
			check.DefaultPtr(&rs.Spec.Replicas, 1)
		},
		Prepare:     gate.Within(podrules.Gates, pods).Drop,
		SpecChanged: func(rs, old *replicaSet) bool { return !check.Equal(&rs.Spec, &old.Spec) },
		Validate: declare.Rules[replicaSet]{
			Always: func(f check.Field, rs *replicaSet) {
				f = f.At("spec")
				checkPods(f, rs.Spec.Selector, &rs.Spec.Template, rules)
				check.MaybeNonNegative(f.At("replicas"), rs.Spec.Replicas)
				check.NonNegative(f.At("minReadySeconds"), rs.Spec.MinReadySeconds)
			},
			OnUpdate: func(f check.Field, rs, old *replicaSet) {
				check.Immutable(f.At("spec.selector"), rs.Spec.Selector, old.Spec.Selector)
			},
			Warnings: func(f check.Field, rs *replicaSet) { podrules.WarnWorkload(f, rs.Name, &rs.Spec.Template) },
		}.Validate,
		Status: &rest.Part[*replicaSet]{
			Prepare: terminatingGate(func(rs *replicaSet) **int32 { return &rs.Status.TerminatingReplicas }).Drop,
			Validate: declare.Always(func(f check.Field, rs *replicaSet) {
				s := &rs.Status
				podrules.Counts{
					Replicas: s.Replicas, Ready: s.ReadyReplicas, Available: s.AvailableReplicas, ObservedGeneration: s.ObservedGeneration,
					Shares: map[string]int32{"fullyLabeledReplicas": s.FullyLabeledReplicas},
				}.Check(f.At("status"))
			}),
		},
		Scale: &rest.Scale[*replicaSet]{
			Get: func(rs *replicaSet) (int32, int32, string, error) {
				return scaleOf(rs.Spec.Replicas, rs.Status.Replicas, rs.Spec.Selector)
			},
			Set: func(rs *replicaSet, n int32) error { rs.Spec.Replicas = &n; return nil },
		},
		Columns: column.Table(
			column.Number("Desired", "The pods that are wanted.", func(rs *replicaSet) int32 { return *rs.Spec.Replicas }),
			column.Number("Current", "The pods that exist.", func(rs *replicaSet) int32 { return rs.Status.Replicas }),
			column.Number("Ready", "The pods that are ready.", func(rs *replicaSet) int32 { return rs.Status.ReadyReplicas }),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
			column.Wide(column.Selector(func(rs *replicaSet) *metav1.LabelSelector { return rs.Spec.Selector })),
		),
	}
}
