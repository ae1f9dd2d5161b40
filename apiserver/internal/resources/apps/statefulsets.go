package apps

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/resources/volumes"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type statefulSet = appsv1.StatefulSet

// StatefulSets declares StatefulSets.
func StatefulSets(rules podrules.Rules) rest.Resource[statefulSet] {
	pods := func(s *statefulSet) *corev1.PodSpec { return &s.Spec.Template.Spec }
	gates := append(gate.Within(podrules.Gates, pods), gate.Gate[statefulSet]{
		Name: "MaxUnavailableStatefulSet", Fields: "spec.updateStrategy.rollingUpdate.maxUnavailable",
		Sweep: func(sweep *gate.Sweep, s *statefulSet) {
			if rolling := s.Spec.UpdateStrategy.RollingUpdate; rolling != nil {
				gate.Value(sweep, &rolling.MaxUnavailable)
			}
		},
	})
	return rest.Resource[statefulSet]{
		Names:       declare.InAll(declare.Namespaced(v1, "statefulsets", "sts")),
		Policy:      rest.Policy{ValidateName: apivalidation.NameIsDNSLabel},
		Default:     defaultStatefulSet,
		Prepare:     gates.Drop,
		SpecChanged: func(s, old *statefulSet) bool { return !check.Equal(&s.Spec, &old.Spec) },
		Validate: declare.Rules[statefulSet]{
			Always:   func(f check.Field, s *statefulSet) { checkStatefulSet(f.At("spec"), &s.Spec, rules) },
			OnCreate: checkIdentity,
			OnUpdate: checkStatefulSetUpdate,
			Warnings: warnStatefulSet,
		}.Validate,
		Status: &rest.Part[*statefulSet]{Validate: declare.Rules[statefulSet]{
			Always: func(f check.Field, set *statefulSet) {
				s := &set.Status
				podrules.Counts{
					Replicas: s.Replicas, Ready: s.ReadyReplicas, Available: s.AvailableReplicas, ObservedGeneration: s.ObservedGeneration,
					Shares: map[string]int32{"currentReplicas": s.CurrentReplicas, "updatedReplicas": s.UpdatedReplicas},
				}.Check(f.At("status"))
				check.MaybeNonNegative(f.At("status.collisionCount"), s.CollisionCount)
			},
			OnUpdate: func(f check.Field, s, old *statefulSet) {
				neverLower(f, s.Status.CollisionCount, old.Status.CollisionCount)
			},
		}.Validate},
		Scale: &rest.Scale[*statefulSet]{
			Get: func(s *statefulSet) (int32, int32, string, error) {
				return scaleOf(s.Spec.Replicas, s.Status.Replicas, s.Spec.Selector)
			},
			Set: func(s *statefulSet, n int32) error { s.Spec.Replicas = &n; return nil },
		},
		Columns: column.Table(
			column.Text("Ready", "Ready pods, of those wanted.", func(s *statefulSet) string { return fmt.Sprintf("%d/%d", s.Status.ReadyReplicas, *s.Spec.Replicas) }),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
		),
	}
}

func defaultStatefulSet(s *statefulSet) {
	spec := &s.Spec
	podspec.DefaultTemplate(&spec.Template)
	check.DefaultPtr(&spec.Replicas, 1)
	check.DefaultPtr(&spec.RevisionHistoryLimit, 10)
	check.Default(&spec.PodManagementPolicy, appsv1.OrderedReadyPodManagement)
	strategy := &spec.UpdateStrategy
	if strategy.Type == "" {
		strategy.Type = appsv1.RollingUpdateStatefulSetStrategyType
		check.DefaultPtr(&strategy.RollingUpdate, appsv1.RollingUpdateStatefulSetStrategy{})
	}
	if strategy.RollingUpdate != nil {
		check.DefaultPtr(&strategy.RollingUpdate.Partition, 0)
	}
	check.DefaultPtr(&spec.PersistentVolumeClaimRetentionPolicy, appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{})
	check.Default(&spec.PersistentVolumeClaimRetentionPolicy.WhenDeleted, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	check.Default(&spec.PersistentVolumeClaimRetentionPolicy.WhenScaled, appsv1.RetainPersistentVolumeClaimRetentionPolicyType)
	for i := range spec.VolumeClaimTemplates {
		claim := &spec.VolumeClaimTemplates[i]
		volumes.DefaultClaim(claim)
		claim.TypeMeta = metav1.TypeMeta{} // protobuf has no place for it; JSON answers get it back
	}
}

func checkStatefulSet(f check.Field, spec *appsv1.StatefulSetSpec, rules podrules.Rules) {
	check.MaybeNonNegative(f.At("replicas"), spec.Replicas)
	check.NonNegative(f.At("minReadySeconds"), spec.MinReadySeconds)
	if spec.Ordinals != nil {
		check.NonNegative(f.At("ordinals.start"), spec.Ordinals.Start)
	}
	if policy := spec.PodManagementPolicy; policy != appsv1.OrderedReadyPodManagement && policy != appsv1.ParallelPodManagement {
		f.At("podManagementPolicy").Invalid(policy, "must be OrderedReady or Parallel")
	}
	switch strategy, at := spec.UpdateStrategy, f.At("updateStrategy"); {
	case strategy.Type != appsv1.RollingUpdateStatefulSetStrategyType && strategy.Type != appsv1.OnDeleteStatefulSetStrategyType:
		at.Invalid(strategy.Type, "the type must be RollingUpdate or OnDelete")
	case strategy.RollingUpdate == nil:
	case strategy.Type == appsv1.OnDeleteStatefulSetStrategyType:
		at.At("rollingUpdate").Invalid(strategy.RollingUpdate, "needs the type RollingUpdate")
	default:
		check.MaybeNonNegative(at.At("rollingUpdate.partition"), strategy.RollingUpdate.Partition)
	}
	retention := spec.PersistentVolumeClaimRetentionPolicy
	check.OneOf(f.At("persistentVolumeClaimRetentionPolicy.whenDeleted"), retention.WhenDeleted, "Retain", "Delete")
	check.OneOf(f.At("persistentVolumeClaimRetentionPolicy.whenScaled"), retention.WhenScaled, "Retain", "Delete")
	if selector, ok := checkSelector(f, spec.Selector); ok {
		template := asControllerMakesIt(spec)
		rules.Template(f.At("template"), template)
		podrules.Selected(f.At("template"), template, selector)
	}
	podrules.KeepsRunning(f.At("template"), &spec.Template)
}

// asControllerMakesIt returns the template with a volume for each claim, and without the names that are replaced.
func asControllerMakesIt(spec *appsv1.StatefulSetSpec) *corev1.PodTemplateSpec {
	template := spec.Template
	template.Spec.Hostname, template.Spec.Subdomain, template.Spec.Volumes = "", "", nil
	claimed := func(name string) bool {
		return slices.ContainsFunc(template.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })
	}
	for _, claim := range spec.VolumeClaimTemplates {
		if !claimed(claim.Name) {
			template.Spec.Volumes = append(template.Spec.Volumes, corev1.Volume{Name: claim.Name, VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
			}})
		}
	}
	own := slices.DeleteFunc(slices.Clone(spec.Template.Spec.Volumes), func(v corev1.Volume) bool { return claimed(v.Name) })
	template.Spec.Volumes = append(template.Spec.Volumes, own...)
	return &template
}

// checkIdentity checks what gives the pods their names and volumes, none of which can change later.
func checkIdentity(f check.Field, s *statefulSet) {
	f.At("spec.serviceName").EmptyOr(s.Spec.ServiceName, check.Label)
	for f, claim := range check.Each(f.At("spec.volumeClaimTemplates"), s.Spec.VolumeClaimTemplates) {
		volumes.ClaimSpec(f.At("spec"), &claim.Spec)
	}
}

func checkStatefulSetUpdate(f check.Field, s, old *statefulSet) {
	spec, was := &s.Spec, &old.Spec
	same := check.Equal(spec.Selector, was.Selector) && check.Equal(spec.VolumeClaimTemplates, was.VolumeClaimTemplates) &&
		spec.ServiceName == was.ServiceName && spec.PodManagementPolicy == was.PodManagementPolicy
	// Operators look for the first words to learn that they must recreate the set.
	f.At("spec").ForbidIf(!same, "updates to statefulset spec for fields other than the template, the counts and the update and retention policies are forbidden: "+
		"selector, serviceName, podManagementPolicy and volumeClaimTemplates cannot change")
}

func warnStatefulSet(f check.Field, s *statefulSet) {
	podrules.WarnTemplate(f.At("spec.template"), &s.Spec.Template)
	for f, claim := range check.Each(f.At("spec.volumeClaimTemplates"), s.Spec.VolumeClaimTemplates) {
		volumes.WarnClaim(f.At("spec"), &claim.Spec)
	}
	if *s.Spec.RevisionHistoryLimit < 0 {
		f.At("spec.revisionHistoryLimit").Warn("a negative limit keeps every revision")
	}
}
