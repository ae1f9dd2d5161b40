// Package clusterrole fills each ClusterRole that has an aggregation rule with the rules of the roles that it selects.
package clusterrole

import (
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Setup makes c the controller of aggregated ClusterRoles.
func Setup(c *loop.Controller) {
	roles := loop.Read[*rbacv1.ClusterRole](c)
	roles.OnChange(func(_, _ *rbacv1.ClusterRole) {
		loop.EnqueueAll(c, roles.Filter("", func(role *rbacv1.ClusterRole) bool { return role.AggregationRule != nil }))
	})
	loop.For(c, func(p *loop.Plan, role *rbacv1.ClusterRole) {
		if role.AggregationRule != nil {
			next := *role
			next.Rules = gather(nil, role, roles.All(), map[string]bool{role.Name: true})
			p.Update(role, &next)
		}
	})
}

// gather adds the rules that a role selects. It looks through other aggregated roles to their sources,
// so that a rule that was withdrawn cannot live on in two roles that select each other.
func gather(rules []rbacv1.PolicyRule, role *rbacv1.ClusterRole, all []*rbacv1.ClusterRole, visited map[string]bool) []rbacv1.PolicyRule {
	for _, selector := range role.AggregationRule.ClusterRoleSelectors {
		for _, source := range all {
			if visited[source.Name] || !workload.Selects(&selector, source) {
				continue
			}
			if visited[source.Name] = true; source.AggregationRule != nil {
				rules = gather(rules, source, all, visited)
				continue
			}
			for _, rule := range source.Rules {
				if !slices.ContainsFunc(rules, func(r rbacv1.PolicyRule) bool { return equality.Semantic.DeepEqual(r, rule) }) {
					rules = append(rules, rule)
				}
			}
		}
	}
	return rules
}
