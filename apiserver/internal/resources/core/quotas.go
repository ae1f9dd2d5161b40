package core

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type quota = corev1.ResourceQuota

// ResourceQuotas declares quotas.
var ResourceQuotas = rest.Resource[quota]{
	Names:  declare.Namespaced(v1, "resourcequotas", "quota"),
	Policy: rest.Policy{ReturnDeleted: true},
	Default: func(q *quota) {
		podspec.RoundResources(q.Spec.Hard)
		podspec.RoundResources(q.Status.Hard)
		podspec.RoundResources(q.Status.Used)
	},
	Validate: declare.Rules[quota]{Always: checkQuota, OnUpdate: func(f check.Field, q, old *quota) {
		sorted := func(q *quota) []corev1.ResourceQuotaScope {
			return slices.Compact(slices.Sorted(slices.Values(q.Spec.Scopes)))
		}
		check.Immutable(f.At("spec.scopes"), sorted(q), sorted(old))
	}}.Validate,
	Status: &rest.Part[*quota]{Validate: declare.Always(func(f check.Field, q *quota) {
		quotaAmounts(f.At("status.hard"), q.Status.Hard)
		quotaAmounts(f.At("status.used"), q.Status.Used)
	})},
	Columns: column.Table(
		column.Text("Request", "Use and bound of requests and counts.", func(q *quota) string { return quotaCell(q, false) }),
		column.Text("Limit", "Use and bound of limits.", func(q *quota) string { return quotaCell(q, true) }),
	),
}

func quotaCell(q *quota, limits bool) string {
	var cells []string
	for _, name := range slices.Sorted(maps.Keys(q.Status.Hard)) {
		if used, hard := q.Status.Used[name], q.Status.Hard[name]; strings.HasPrefix(string(name), "limits.") == limits {
			cells = append(cells, string(name)+": "+used.String()+"/"+hard.String())
		}
	}
	return strings.Join(cells, ", ")
}

func quotaAmounts(f check.Field, list corev1.ResourceList) {
	for name, amount := range list {
		f := f.Key(string(name))
		if f.ResourceName(name) && name == corev1.ResourceStorage {
			f.Invalid(name, "a quota calls this requests.storage")
		}
		f.ResourceAmount(name, amount)
	}
}

func checkQuota(f check.Field, q *quota) {
	f = f.At("spec")
	quotaAmounts(f.At("hard"), q.Spec.Hard)
	checkScopes(f.At("scopes"), f.At("scopes"), q.Spec.Scopes, q.Spec.Hard)
	if q.Spec.ScopeSelector == nil {
		return
	}
	f = f.At("scopeSelector.matchExpressions")
	var scopes []corev1.ResourceQuotaScope
	for _, r := range q.Spec.ScopeSelector.MatchExpressions {
		scopes = append(scopes, r.ScopeName)
		if slices.Contains(plainScopes, r.ScopeName) && r.Operator != corev1.ScopeSelectorOpExists {
			f.At("operator").Invalidf(r.Operator, "must be Exists for the scope %s", r.ScopeName)
		}
		switch r.Operator {
		case corev1.ScopeSelectorOpIn, corev1.ScopeSelectorOpNotIn:
			f.At("values").NeedIf(len(r.Values) == 0)
		case corev1.ScopeSelectorOpExists, corev1.ScopeSelectorOpDoesNotExist:
			if len(r.Values) > 0 {
				f.At("values").Invalid(r.Values, "Exists and DoesNotExist take no values")
			}
		default:
			f.At("operator").Invalid(r.Operator, "must be In, NotIn, Exists or DoesNotExist")
		}
	}
	checkScopes(f, f.At("scopeName"), scopes, q.Spec.Hard)
}

// plainScopes either hold for a pod or do not; the others have a value.
var plainScopes = []corev1.ResourceQuotaScope{"Terminating", "NotTerminating", "BestEffort", "NotBestEffort", "CrossNamespacePodAffinity"}

// scopeCovers returns the standard resources that a quota with the scope can limit, or nil for an unknown scope.
func scopeCovers(scope corev1.ResourceQuotaScope) []corev1.ResourceName {
	switch {
	case scope == corev1.ResourceQuotaScopeBestEffort:
		return []corev1.ResourceName{"pods"}
	case scope == corev1.ResourceQuotaScopeVolumeAttributesClass:
		return []corev1.ResourceName{"persistentvolumeclaims", "requests.storage"}
	case scope == corev1.ResourceQuotaScopePriorityClass, slices.Contains(plainScopes, scope):
		return []corev1.ResourceName{"pods", "cpu", "memory", "limits.cpu", "limits.memory", "requests.cpu", "requests.memory"}
	}
	return nil
}

func checkScopes(list, item check.Field, scopes []corev1.ResourceQuotaScope, hard corev1.ResourceList) {
	for _, scope := range scopes {
		covered := scopeCovers(scope)
		if covered == nil {
			item.Invalid(scope, "is no known scope")
			continue
		}
		for name := range hard {
			if check.IsQuotaResource(name) && !slices.Contains(covered, name) {
				list.Invalidf(scope, "a quota with this scope cannot limit %s", name)
			}
		}
	}
	for _, scope := range scopes {
		if (scope == "BestEffort" || scope == "Terminating") && slices.Contains(scopes, "Not"+scope) {
			list.Invalidf(scopes, "no pod is both %s and Not%[1]s", scope)
		}
	}
}
