// Package rbac declares roles and their bindings. Who may grant what is for admission to decide.
package rbac

import (
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

var (
	v1     = rbacv1.SchemeGroupVersion
	policy = rest.Policy{ValidateName: declare.AnyName, CreateOnUpdate: true, Incompatible: []string{"rbac.authorization.k8s.io/v1alpha1"}}
)

// Roles declares the roles of a namespace.
var Roles = rest.Resource[rbacv1.Role]{
	Names:    declare.Namespaced(v1, "roles"),
	Policy:   policy,
	Validate: declare.Always(func(f check.Field, role *rbacv1.Role) { checkRules(f, role.Rules, true) }),
}

// ClusterRoles declares the roles of the whole cluster.
var ClusterRoles = rest.Resource[rbacv1.ClusterRole]{
	Names:  declare.ClusterWide(v1, "clusterroles"),
	Policy: policy,
	Validate: declare.Always(func(f check.Field, role *rbacv1.ClusterRole) {
		checkRules(f, role.Rules, false)
		if role.AggregationRule == nil {
			return
		}
		f, selectors := f.At("aggregationRule.clusterRoleSelectors"), role.AggregationRule.ClusterRoleSelectors
		f.NeedIf(len(selectors) == 0)
		for f, selector := range check.Each(f, selectors) {
			if !f.Passes(func() { f.Selector(selector) }) {
				f.Invalid(selector, "cannot be used as a selector")
			}
		}
	}),
}

// RoleBindings declares the grants of a role within a namespace.
var RoleBindings = bindings(declare.Namespaced(v1, "rolebindings"), func(b *rbacv1.RoleBinding) (*rbacv1.RoleRef, []rbacv1.Subject) {
	return &b.RoleRef, b.Subjects
})

// ClusterRoleBindings declares the grants of a role in the whole cluster.
var ClusterRoleBindings = bindings(declare.ClusterWide(v1, "clusterrolebindings"), func(b *rbacv1.ClusterRoleBinding) (*rbacv1.RoleRef, []rbacv1.Subject) {
	return &b.RoleRef, b.Subjects
})

func checkRules(f check.Field, rules []rbacv1.PolicyRule, namespaced bool) {
	for f, rule := range check.Each(f.At("rules"), rules) {
		f.At("verbs").NeedIf(len(rule.Verbs) == 0)
		switch {
		case len(rule.NonResourceURLs) == 0:
			f.At("apiGroups").NeedIf(len(rule.APIGroups) == 0)
			f.At("resources").NeedIf(len(rule.Resources) == 0)
		case namespaced:
			f.At("nonResourceURLs").Invalid(rule.NonResourceURLs, "only a ClusterRole can grant these")
		case len(rule.APIGroups)+len(rule.Resources)+len(rule.ResourceNames) > 0:
			f.At("nonResourceURLs").Invalid(rule.NonResourceURLs, "a rule is for resources or for URLs, not both")
		}
	}
}

// bindings declares either kind of binding, given the way to its two fields.
func bindings[T any, P interface {
	*T
	metav1.Object
}](names rest.Names, parts func(P) (*rbacv1.RoleRef, []rbacv1.Subject)) rest.Declaration[P] {
	rules := declare.Rules[T]{
		Always: func(f check.Field, b *T) {
			role, subjects := parts(b)
			checkBinding(f, role, subjects, names.Namespaced)
		},
		OnUpdate: func(f check.Field, b, old *T) {
			role, _ := parts(b)
			if was, _ := parts(old); *role != *was {
				f.At("roleRef").Invalid(role, "cannot change roleRef") // installers match on these words, and recreate the binding
			}
		},
	}
	subjectsOf := func(name, kind string) rest.Column[P] {
		return column.Wide(column.Text(name, "The subjects of this kind.", func(b P) string {
			var names []string
			_, subjects := parts(b)
			for _, s := range subjects {
				if s.Kind == kind && kind == rbacv1.ServiceAccountKind {
					names = append(names, s.Namespace+"/"+s.Name)
				} else if s.Kind == kind {
					names = append(names, s.Name)
				}
			}
			return strings.Join(names, ", ")
		}))
	}
	return rest.Declaration[P]{
		Names:    names,
		Policy:   policy,
		Default:  func(b P) { defaultBinding(parts(b)) },
		Validate: func(c *rest.Call, b, old P) field.ErrorList { return rules.Validate(c, b, old) },
		Columns: column.Table(
			column.Text("Role", "The role that is granted.", func(b P) string {
				role, _ := parts(b)
				return role.Kind + "/" + role.Name
			}),
			subjectsOf("Users", rbacv1.UserKind), subjectsOf("Groups", rbacv1.GroupKind), subjectsOf("ServiceAccounts", rbacv1.ServiceAccountKind),
		),
	}
}

func defaultBinding(role *rbacv1.RoleRef, subjects []rbacv1.Subject) {
	check.Default(&role.APIGroup, rbacv1.GroupName)
	for i := range subjects {
		if s := &subjects[i]; s.Kind == rbacv1.UserKind || s.Kind == rbacv1.GroupKind {
			check.Default(&s.APIGroup, rbacv1.GroupName)
		}
	}
}

func checkBinding(f check.Field, role *rbacv1.RoleRef, subjects []rbacv1.Subject, namespaced bool) {
	check.OneOf(f.At("roleRef.apiGroup"), role.APIGroup, rbacv1.GroupName)
	kinds := []string{"ClusterRole"}
	if namespaced {
		kinds = append(kinds, "Role")
	}
	check.OneOf(f.At("roleRef.kind"), role.Kind, kinds...)
	f.At("roleRef.name").NeedIs(role.Name, check.PathSegment)
	for f, s := range check.Each(f.At("subjects"), subjects) {
		f.At("name").Need(s.Name)
		if s.Kind == rbacv1.ServiceAccountKind {
			f.At("name").EmptyOr(s.Name, check.Subdomain)
			check.OneOf(f.At("apiGroup"), s.APIGroup, "")
			f.At("namespace").NeedIf(s.Namespace == "" && !namespaced)
		} else if check.OneOf(f.At("kind"), s.Kind, rbacv1.ServiceAccountKind, rbacv1.UserKind, rbacv1.GroupKind) {
			check.OneOf(f.At("apiGroup"), s.APIGroup, rbacv1.GroupName)
		}
	}
}
