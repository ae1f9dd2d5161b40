package networking

import (
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type ingressClass = networkingv1.IngressClass

// IngressClasses declares which controller serves which Ingresses.
var IngressClasses = rest.Resource[ingressClass]{
	Names: declare.ClusterWide(v1, "ingressclasses"),
	Default: func(c *ingressClass) {
		if c.Spec.Parameters != nil {
			check.DefaultPtr(&c.Spec.Parameters.Scope, networkingv1.IngressClassParametersReferenceScopeCluster)
		}
	},
	SpecChanged: func(c, old *ingressClass) bool { return !check.Equal(&c.Spec, &old.Spec) },
	Validate: declare.Rules[ingressClass]{Always: checkClass, OnUpdate: func(f check.Field, c, old *ingressClass) {
		check.Immutable(f.At("spec.controller"), c.Spec.Controller, old.Spec.Controller)
	}}.Validate,
	Columns: column.Table(
		column.Text("Controller", "Who serves the class.", func(c *ingressClass) string { return c.Spec.Controller }),
		column.Text("Parameters", "The object that configures it.", func(c *ingressClass) string {
			p := c.Spec.Parameters
			if p == nil {
				return column.None
			}
			return schema.GroupKind{Group: ptr.Deref(p.APIGroup, ""), Kind: p.Kind}.String() + "/" + p.Name
		}),
	),
}

func checkClass(f check.Field, c *ingressClass) {
	controller := f.At("spec.controller")
	controller.MaxBytes(len(c.Spec.Controller), 250)
	controller.Add(validation.IsDomainPrefixedPath(controller.Path(), c.Spec.Controller)...)
	f, p := f.At("spec.parameters"), c.Spec.Parameters
	if p == nil {
		return
	}
	checkReference(f, p.APIGroup, p.Kind, p.Name)
	switch {
	case !check.OneOf(f.At("scope"), *p.Scope, "Cluster", "Namespace"):
	case *p.Scope == networkingv1.IngressClassParametersReferenceScopeCluster:
		f.At("namespace").ForbidIf(p.Namespace != nil, "needs the scope Namespace")
	case f.At("namespace").NeedIf(p.Namespace == nil):
		f.At("namespace").Is(*p.Namespace, check.Label)
	}
}
