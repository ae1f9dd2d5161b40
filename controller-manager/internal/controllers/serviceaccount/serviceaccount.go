// Package serviceaccount gives every namespace its default service account, and looks after the Secrets
// that hold long-lived tokens.
package serviceaccount

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
)

const defaultName = "default"

// Setup makes c the controller of default service accounts.
func Setup(c *loop.Controller) {
	accounts := loop.Read[*corev1.ServiceAccount](c)
	accounts.OnChange(func(before, after *corev1.ServiceAccount) {
		if after == nil {
			c.Enqueue(api.Named[*corev1.Namespace]("", before.Namespace))
		}
	})
	loop.For(c, func(p *loop.Plan, ns *corev1.Namespace) {
		if ns.DeletionTimestamp == nil && accounts.Get(ns.Name, defaultName) == nil {
			p.Create(&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: ns.Name, Name: defaultName}})
		}
	})
}
