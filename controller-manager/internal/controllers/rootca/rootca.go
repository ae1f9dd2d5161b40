// Package rootca publishes the cluster's CA certificate in every namespace, where pods mount it to verify the apiserver.
package rootca

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
)

const name = "kube-root-ca.crt"

// Setup makes c the publisher of a CA bundle.
func Setup(c *loop.Controller, bundle []byte) {
	data := map[string]string{corev1.ServiceAccountRootCAKey: string(bundle)}
	configMaps := loop.Read[*corev1.ConfigMap](c)
	configMaps.OnEither(func(cm *corev1.ConfigMap) {
		if cm.Name == name {
			c.Enqueue(api.Named[*corev1.Namespace]("", cm.Namespace))
		}
	})
	loop.For(c, func(p *loop.Plan, ns *corev1.Namespace) {
		switch seen := configMaps.Get(ns.Name, name); {
		case ns.DeletionTimestamp != nil:
		case seen == nil:
			p.Create(&corev1.ConfigMap{Data: data, ObjectMeta: metav1.ObjectMeta{Namespace: ns.Name, Name: name, Annotations: map[string]string{
				"kubernetes.io/description": "The CA bundle that verifies the apiserver at its addresses inside the cluster.",
			}}})
		default:
			next := *seen
			next.Data = data
			p.Update(seen, &next)
		}
	})
}
