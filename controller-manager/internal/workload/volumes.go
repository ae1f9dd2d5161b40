package workload

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/cache"
)

// ClaimNames returns the claims that a pod's volumes name, ephemeral ones included.
func ClaimNames(pod *corev1.Pod) (names []string) {
	for i, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		} else if volume.Ephemeral != nil {
			names = append(names, ephemeral.VolumeClaimName(pod, &pod.Spec.Volumes[i]))
		}
	}
	return names
}

// ByClaim returns the function that lists the pods that name a claim.
func ByClaim(pods cache.Of[*corev1.Pod]) func(namespace, claim string) []*corev1.Pod {
	index := pods.Index("claim", func(pod *corev1.Pod) (terms []string) {
		for _, name := range ClaimNames(pod) {
			terms = append(terms, pod.Namespace+"/"+name)
		}
		return terms
	})
	return func(namespace, claim string) []*corev1.Pod { return index.Get(namespace + "/" + claim) }
}

// Entitled reports whether a pod that names a claim may use it. An ephemeral volume's claim must be the pod's own,
// and not that of an earlier pod of the same name.
func Entitled(pod *corev1.Pod, claim *corev1.PersistentVolumeClaim) bool {
	return metav1.IsControlledBy(claim, pod) || slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ClaimName == claim.Name
	})
}

// ClassOf returns the storage class of a claim or volume, given its field: the older annotation wins.
func ClassOf(obj metav1.Object, field string) string {
	if class, ok := obj.GetAnnotations()[corev1.BetaStorageClassAnnotation]; ok {
		return class
	}
	return field
}

// AttributeClasses returns the VolumeAttributesClasses that a claim wants, has, or is changing to.
func AttributeClasses(claim *corev1.PersistentVolumeClaim) []string {
	classes := []string{ptr.Deref(claim.Spec.VolumeAttributesClassName, ""), ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, "")}
	if change := claim.Status.ModifyVolumeStatus; change != nil {
		classes = append(classes, change.TargetVolumeAttributesClassName)
	}
	return slices.DeleteFunc(classes, func(class string) bool { return class == "" })
}
