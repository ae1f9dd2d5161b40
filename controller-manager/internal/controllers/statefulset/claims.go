package statefulset

import (
	"maps"
	"slices"
	"sync"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
)

func (s *pass) claimName(template string, ordinal int) string {
	return template + "-" + s.podName(ordinal)
}

// volumes returns a pod's volumes: its claims, and those of the template that they do not replace.
func (s *pass) volumes(ordinal int, own []corev1.Volume) (volumes []corev1.Volume) {
	for _, template := range s.set.Spec.VolumeClaimTemplates {
		source := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: s.claimName(template.Name, ordinal)}
		volumes = append(volumes, corev1.Volume{Name: template.Name, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: source}})
	}
	for _, volume := range own {
		if !slices.ContainsFunc(volumes, func(v corev1.Volume) bool { return v.Name == volume.Name }) {
			volumes = append(volumes, volume)
		}
	}
	return volumes
}

// provideClaims creates an ordinal's missing claims, and reports whether a pod can use them all.
func (s *pass) provideClaims(ordinal int, pod *corev1.Pod) bool {
	ready := true
	ownedByPod := func(r metav1.OwnerReference) bool { return r.Kind == "Pod" && r.Name == s.podName(ordinal) }
	for _, template := range s.set.Spec.VolumeClaimTemplates {
		name := s.claimName(template.Name, ordinal)
		if claim := s.claims.Get(s.set.Namespace, name); claim != nil {
			// One that a scale-down has doomed is about to be collected, and is then made anew.
			if claim.DeletionTimestamp != nil || pod == nil && slices.ContainsFunc(claim.OwnerReferences, ownedByPod) {
				s.Warn("FailedCreate", "Pod %s waits until its old claim %s has been deleted", s.podName(ordinal), name)
				ready = false
			}
			continue
		}
		claim := &corev1.PersistentVolumeClaim{Spec: template.Spec, ObjectMeta: metav1.ObjectMeta{
			Namespace: s.set.Namespace, Name: name, Labels: map[string]string{}, Annotations: template.Annotations,
			Finalizers: template.Finalizers, OwnerReferences: template.OwnerReferences,
		}}
		if metav1.GetControllerOfNoCopy(claim) == nil { // operators name their own objects in the template
			claim.OwnerReferences = slices.Concat(claim.OwnerReferences, s.claimOwner(ordinal, nil))
		}
		maps.Copy(claim.Labels, template.Labels)
		maps.Copy(claim.Labels, s.set.Spec.Selector.MatchLabels)
		s.Create(claim)
		ready = false
	}
	return ready
}

// claimOwner returns what a claim is to be deleted with under the retention policy: its pod, the set, or nothing.
func (s *pass) claimOwner(ordinal int, pod *corev1.Pod) []metav1.OwnerReference {
	switch policy := s.set.Spec.PersistentVolumeClaimRetentionPolicy; {
	case policy == nil:
	case policy.WhenScaled == appsv1.DeletePersistentVolumeClaimRetentionPolicyType && !s.wanted(ordinal):
		return api.ControlledBy(pod)
	case policy.WhenDeleted == appsv1.DeletePersistentVolumeClaimRetentionPolicyType:
		return api.ControlledBy(s.set)
	}
	return nil
}

// ownClaims makes the owners of the pods' claims follow the retention policy, and reports whether they
// already do. No pod is deleted until then, or its claim would be left behind.
func (s *pass) ownClaims() bool {
	settled := true
	// An owner decides when data is deleted. A set that has since been orphaned or scaled up must not name one.
	current := sync.OnceValue(func() bool { return s.Current(s.set) })
	for _, ordinal := range slices.Sorted(maps.Keys(s.byOrdinal)) {
		pod := s.byOrdinal[ordinal]
		ours := func(r metav1.OwnerReference) bool {
			return r.Kind == "Pod" && r.Name == pod.Name || r.Kind == "StatefulSet" && r.Name == s.set.Name
		}
		for _, template := range s.set.Spec.VolumeClaimTemplates {
			claim := s.claims.Get(s.set.Namespace, s.claimName(template.Name, ordinal))
			if claim == nil || claim.DeletionTimestamp != nil {
				continue
			}
			want := s.claimOwner(ordinal, pod)
			if other := metav1.GetControllerOfNoCopy(claim); other != nil && !ours(*other) && want != nil {
				s.Warn("ConflictingController", "Claim %s is controlled by %s %s, so the retention policy does not apply to it", claim.Name, other.Kind, other.Name)
				want = nil
			}
			have := slices.DeleteFunc(slices.Clone(claim.OwnerReferences), func(r metav1.OwnerReference) bool { return !ours(r) })
			if !slices.EqualFunc(have, want, func(a, b metav1.OwnerReference) bool { return a.UID == b.UID }) {
				if want != nil && !current() {
					return false
				}
				next := *claim
				next.OwnerReferences = append(slices.DeleteFunc(slices.Clone(claim.OwnerReferences), ours), want...)
				s.Update(claim, &next)
				settled = false
			}
		}
	}
	return settled
}
