// Package volumeprotection keeps a claim, a volume or a VolumeAttributesClass from going while it is in use.
package volumeprotection

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// protect keeps a finalizer on an object until it is deleted and unused. Users are the stores that inUse reads.
func protect(p *loop.Plan, obj api.Object, finalizer string, inUse func() bool, users ...*cache.Store) {
	if obj.GetDeletionTimestamp() == nil {
		p.Update(obj, loop.WithFinalizer(obj, finalizer, true))
		return
	}
	behind := func(store *cache.Store) bool { return !p.CaughtUp(store, obj.GetNamespace()) }
	if slices.Contains(obj.GetFinalizers(), finalizer) && !inUse() && !slices.ContainsFunc(users, behind) && !inUse() {
		p.Update(obj, loop.WithFinalizer(obj, finalizer, false))
	}
}

// SetupClaims makes c protect the claims that scheduled pods use.
func SetupClaims(c *loop.Controller) {
	pods := loop.Read[*corev1.Pod](c)
	users := workload.ByClaim(pods)
	pods.OnEither(func(pod *corev1.Pod) {
		for _, name := range workload.ClaimNames(pod) {
			c.Enqueue(api.Named[*corev1.PersistentVolumeClaim](pod.Namespace, name))
		}
	})
	loop.For(c, func(p *loop.Plan, claim *corev1.PersistentVolumeClaim) {
		protect(p, claim, "kubernetes.io/pvc-protection", func() bool {
			return slices.ContainsFunc(users(claim.Namespace, claim.Name), func(pod *corev1.Pod) bool {
				// A pod that has shut down may itself be waiting, in a foreground deletion, for the claim that it owns.
				shutDown := pod.DeletionTimestamp != nil && ptr.Deref(pod.DeletionGracePeriodSeconds, 0) == 0 && metav1.IsControlledBy(claim, pod)
				return pod.Spec.NodeName != "" && !shutDown && workload.Entitled(pod, claim)
			})
		}, pods.Store)
	})
}

// SetupVolumes makes c protect the volumes that are bound.
func SetupVolumes(c *loop.Controller) {
	loop.For(c, func(p *loop.Plan, volume *corev1.PersistentVolume) {
		protect(p, volume, "kubernetes.io/pv-protection", func() bool {
			// A binding that has begun counts too, though the phase does not show it yet.
			phase, ref := volume.Status.Phase, volume.Spec.ClaimRef
			return phase == corev1.VolumeBound || ref != nil && ref.UID != "" && phase != corev1.VolumeReleased && phase != corev1.VolumeFailed
		})
	})
}

// SetupAttributeClasses makes c protect the VolumeAttributesClasses that a claim or volume names.
func SetupAttributeClasses(c *loop.Controller) {
	claims, volumes := loop.Read[*corev1.PersistentVolumeClaim](c), loop.Read[*corev1.PersistentVolume](c)
	ofVolume := func(v *corev1.PersistentVolume) []string {
		if v.Spec.VolumeAttributesClassName == nil {
			return nil
		}
		return []string{*v.Spec.VolumeAttributesClassName}
	}
	claimsOf, volumesOf := claims.Index("attributes", workload.AttributeClasses), volumes.Index("attributes", ofVolume)
	wake := func(names []string) {
		for _, name := range names {
			c.Enqueue(api.Named[*storagev1.VolumeAttributesClass]("", name))
		}
	}
	claims.OnEither(func(claim *corev1.PersistentVolumeClaim) { wake(workload.AttributeClasses(claim)) })
	volumes.OnEither(func(v *corev1.PersistentVolume) { wake(ofVolume(v)) })
	loop.For(c, func(p *loop.Plan, class *storagev1.VolumeAttributesClass) {
		protect(p, class, "kubernetes.io/vac-protection", func() bool { return claimsOf.Count(class.Name)+volumesOf.Count(class.Name) > 0 }, claims.Store, volumes.Store)
	})
}
