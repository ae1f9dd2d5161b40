// Package ephemeral creates the claims of pods' ephemeral volumes. A pod owns its claims, so they go with it.
package ephemeral

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Setup makes c the controller of ephemeral volumes.
func Setup(c *loop.Controller) {
	pods, claims := loop.Read[*corev1.Pod](c), loop.Read[*corev1.PersistentVolumeClaim](c)
	users := workload.ByClaim(pods)
	pods.OnChange(func(before, after *corev1.Pod) {
		if before == nil && len(after.Spec.Volumes) > 0 {
			c.Enqueue(api.RefOf(after))
		}
	})
	claims.OnChange(func(before, after *corev1.PersistentVolumeClaim) {
		if after == nil {
			loop.EnqueueAll(c, users(before.Namespace, before.Name))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		pod := pods.Get(key.Namespace, key.Name)
		if pod == nil || pod.DeletionTimestamp != nil {
			return
		}
		for _, volume := range workload.Where(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil }) {
			name, template := ephemeral.VolumeClaimName(pod, &volume), volume.Ephemeral.VolumeClaimTemplate
			if claim := claims.Get(pod.Namespace, name); claim == nil {
				p.Create(&corev1.PersistentVolumeClaim{Spec: template.Spec, ObjectMeta: metav1.ObjectMeta{
					Namespace: pod.Namespace, Name: name, Labels: template.Labels, Annotations: template.Annotations, OwnerReferences: api.ControlledBy(pod),
				}})
			} else if !metav1.IsControlledBy(claim, pod) {
				p.Warn("FailedBinding", "Volume %s needs the claim %s, and one of that name exists that is not this pod's", volume.Name, name)
			}
		}
	}
}
