// Package policy declares disruption budgets.
package policy

import (
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type budget = policyv1.PodDisruptionBudget

// DisruptionBudgets declares the bounds on evictions.
var DisruptionBudgets = rest.Resource[budget]{
	Names:       declare.Namespaced(policyv1.SchemeGroupVersion, "poddisruptionbudgets", "pdb"),
	Policy:      rest.Policy{ValidateName: declare.AnyName, RequireResourceVersion: true},
	SpecChanged: func(b, old *budget) bool { return !check.Equal(&b.Spec, &old.Spec) },
	Validate:    declare.Rules[budget]{Always: checkSpec, AnyFinalizer: true}.Validate,
	Status:      &rest.Part[*budget]{Validate: declare.Rules[budget]{Always: checkStatus, AnyFinalizer: true}.Validate},
	Columns: column.Table(
		column.Text("Min Available", "The pods that must stay.", func(b *budget) string { return boundCell(b.Spec.MinAvailable) }),
		column.Text("Max Unavailable", "The pods that may be away.", func(b *budget) string { return boundCell(b.Spec.MaxUnavailable) }),
		column.Number("Allowed Disruptions", "The pods that can be evicted now.", func(b *budget) int32 { return b.Status.DisruptionsAllowed }),
	),
}

func boundCell(bound *intstr.IntOrString) string {
	if bound == nil {
		return "N/A"
	}
	return bound.String()
}

func checkSpec(f check.Field, b *budget) {
	f, spec := f.At("spec"), &b.Spec
	if spec.MinAvailable != nil && spec.MaxUnavailable != nil {
		f.Invalid(spec, "takes minAvailable or maxUnavailable, not both")
	}
	if spec.MinAvailable != nil {
		f.At("minAvailable").CountOrShare(*spec.MinAvailable)
	}
	if spec.MaxUnavailable != nil {
		f.At("maxUnavailable").CountOrShare(*spec.MaxUnavailable)
	}
	f.At("selector").Selector(spec.Selector)
	check.MaybeOneOf(f.At("unhealthyPodEvictionPolicy"), spec.UnhealthyPodEvictionPolicy, "AlwaysAllow", "IfHealthyBudget")
}

func checkStatus(f check.Field, b *budget) {
	f, s := f.At("status"), &b.Status
	f.At("conditions").Conditions(s.Conditions)
	check.NonNegative(f.At("disruptionsAllowed"), s.DisruptionsAllowed)
	check.NonNegative(f.At("currentHealthy"), s.CurrentHealthy)
	check.NonNegative(f.At("desiredHealthy"), s.DesiredHealthy)
	check.NonNegative(f.At("expectedPods"), s.ExpectedPods)
}
