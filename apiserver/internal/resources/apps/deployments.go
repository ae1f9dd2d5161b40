package apps

import (
	"fmt"
	"maps"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type deployment = appsv1.Deployment

// Deployments declares Deployments.
func Deployments(rules podrules.Rules) rest.Resource[deployment] {
	pods := func(d *deployment) *corev1.PodSpec { return &d.Spec.Template.Spec }
	statusGates := terminatingGate(func(d *deployment) **int32 { return &d.Status.TerminatingReplicas })
	return rest.Resource[deployment]{
		Names:   declare.InAll(declare.Namespaced(v1, "deployments", "deploy")),
		Default: defaultDeployment,
		Prepare: gate.Within(podrules.Gates, pods).Drop,
		// Annotations count, because the controller copies them to the ReplicaSets.
		SpecChanged: func(d, old *deployment) bool {
			return !check.Equal(&d.Spec, &old.Spec) || !maps.Equal(d.Annotations, old.Annotations)
		},
		Validate: declare.Rules[deployment]{
			Always: func(f check.Field, d *deployment) { checkDeployment(f.At("spec"), &d.Spec, rules) },
			OnUpdate: func(f check.Field, d, old *deployment) {
				check.Immutable(f.At("spec.selector"), d.Spec.Selector, old.Spec.Selector)
			},
			Warnings: func(f check.Field, d *deployment) { podrules.WarnWorkload(f, d.Name, &d.Spec.Template) },
		}.Validate,
		Status: &rest.Part[*deployment]{
			Prepare: func(c *rest.Call, d, old *deployment) {
				d.Labels = old.Labels
				statusGates.Drop(c, d, old)
			},
			Validate: declare.Rules[deployment]{
				Always: checkDeploymentStatus,
				OnUpdate: func(f check.Field, d, old *deployment) {
					neverLower(f, d.Status.CollisionCount, old.Status.CollisionCount)
				},
			}.Validate,
			Ignored: [][]string{{"spec"}, {"metadata", "labels"}},
		},
		Scale: &rest.Scale[*deployment]{
			Get: func(d *deployment) (int32, int32, string, error) {
				return scaleOf(d.Spec.Replicas, d.Status.Replicas, d.Spec.Selector)
			},
			Set: func(d *deployment, n int32) error { d.Spec.Replicas = &n; return nil },
		},
		Columns: column.Table(
			column.Text("Ready", "Ready pods, of those wanted.", func(d *deployment) string { return fmt.Sprintf("%d/%d", d.Status.ReadyReplicas, *d.Spec.Replicas) }),
			column.Untyped(column.Number("Up-to-date", "Pods of the latest template.", func(d *deployment) int32 { return d.Status.UpdatedReplicas })),
			column.Untyped(column.Number("Available", "Pods that have been ready for long enough.", func(d *deployment) int32 { return d.Status.AvailableReplicas })),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
			column.Wide(column.Selector(func(d *deployment) *metav1.LabelSelector { return d.Spec.Selector })),
		),
	}
}

func terminatingGate[T any](field func(*T) **int32) gate.Off[T] {
	return gate.Off[T]{{
		Name: "DeploymentReplicaSetTerminatingReplicas", Fields: "status.terminatingReplicas",
		Sweep: func(s *gate.Sweep, obj *T) { gate.Value(s, field(obj)) },
	}}
}

func defaultDeployment(d *deployment) {
	spec := &d.Spec
	podspec.DefaultTemplate(&spec.Template)
	check.DefaultPtr(&spec.Replicas, 1)
	check.DefaultPtr(&spec.RevisionHistoryLimit, 10)
	check.DefaultPtr(&spec.ProgressDeadlineSeconds, 600)
	check.Default(&spec.Strategy.Type, appsv1.RollingUpdateDeploymentStrategyType)
	if spec.Strategy.Type == appsv1.RollingUpdateDeploymentStrategyType {
		check.DefaultPtr(&spec.Strategy.RollingUpdate, appsv1.RollingUpdateDeployment{})
		check.DefaultPtr(&spec.Strategy.RollingUpdate.MaxUnavailable, intstr.FromString("25%"))
		check.DefaultPtr(&spec.Strategy.RollingUpdate.MaxSurge, intstr.FromString("25%"))
	}
}

func checkDeployment(f check.Field, spec *appsv1.DeploymentSpec, rules podrules.Rules) {
	checkPods(f, spec.Selector, &spec.Template, rules)
	check.MaybeNonNegative(f.At("replicas"), spec.Replicas)
	check.NonNegative(f.At("minReadySeconds"), spec.MinReadySeconds)
	check.MaybeNonNegative(f.At("revisionHistoryLimit"), spec.RevisionHistoryLimit)
	if deadline := *spec.ProgressDeadlineSeconds; deadline < 0 || deadline <= spec.MinReadySeconds {
		f.At("progressDeadlineSeconds").Invalid(deadline, "must be positive, and more than minReadySeconds")
	}
	switch rolling, at := spec.Strategy.RollingUpdate, f.At("strategy.rollingUpdate"); spec.Strategy.Type {
	case appsv1.RecreateDeploymentStrategyType:
		at.ForbidIf(rolling != nil, "cannot be set when the strategy is Recreate")
	case appsv1.RollingUpdateDeploymentStrategyType:
		unavailable, surge := at.At("maxUnavailable").CountOrShare(*rolling.MaxUnavailable), at.At("maxSurge").CountOrPercent(*rolling.MaxSurge)
		if unavailable == 0 && surge == 0 {
			at.At("maxUnavailable").Invalid(rolling.MaxUnavailable, "cannot be 0 when maxSurge is, or no rollout could start")
		}
	default:
		check.Unsupported(f.At("strategy"), spec.Strategy.Type, "Recreate", "RollingUpdate")
	}
}

func checkDeploymentStatus(f check.Field, d *deployment) {
	f, s := f.At("status"), &d.Status
	podrules.Counts{
		Replicas: s.Replicas, Ready: s.ReadyReplicas, Available: s.AvailableReplicas, ObservedGeneration: s.ObservedGeneration,
		Shares: map[string]int32{"updatedReplicas": s.UpdatedReplicas},
	}.Check(f)
	check.NonNegative(f.At("unavailableReplicas"), s.UnavailableReplicas)
	check.MaybeNonNegative(f.At("collisionCount"), s.CollisionCount)
}
