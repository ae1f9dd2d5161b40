package authz

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	coverage "k8s.io/component-helpers/auth/rbac/validation"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

// NoEscalation returns the check that nobody hands out, by a role or a binding, rights that they do
// not hold. The verbs escalate and bind lift it. No flag turns it off.
func (z *Authorizer) NoEscalation(reg *rest.Registry) admission.Plugin {
	e := escalation{z, rest.ClientFor[rbacv1.Role](reg), rest.ClientFor[rbacv1.ClusterRole](reg)}
	return admission.Plugin{Name: "NoEscalation", Validate: e.validate}
}

type escalation struct {
	*Authorizer
	roles        rest.Client[*rbacv1.Role]
	clusterRoles rest.Client[*rbacv1.ClusterRole]
}

func (e escalation) validate(ctx context.Context, r *admission.Request) error {
	if r.Resource.Group != rbacv1.GroupName || r.Object == nil || Privileged(r.User) || onlyCollectorFieldsChanged(r) {
		return nil
	}
	switch obj := r.Object.(type) {
	case *rbacv1.Role:
		return e.checkRole(ctx, r, obj.Rules)
	case *rbacv1.ClusterRole:
		// An aggregation rule can come to hold any right at all.
		if old, _ := r.Old.(*rbacv1.ClusterRole); obj.AggregationRule != nil || old != nil && old.AggregationRule != nil {
			return e.checkRole(ctx, r, everything)
		}
		return e.checkRole(ctx, r, obj.Rules)
	case *rbacv1.RoleBinding:
		return e.checkBinding(ctx, r, obj.RoleRef)
	case *rbacv1.ClusterRoleBinding:
		return e.checkBinding(ctx, r, obj.RoleRef)
	}
	return nil
}

func (e escalation) checkRole(ctx context.Context, r *admission.Request, rules []rbacv1.PolicyRule) error {
	// As with the verb create, a right to escalate one name does not cover a POST.
	if e.may(ctx, r, "escalate", r.Resource.Resource, request.From(ctx).Name) {
		return nil
	}
	return e.mustHold(ctx, r, rules)
}

func (e escalation) checkBinding(ctx context.Context, r *admission.Request, ref rbacv1.RoleRef) error {
	if e.may(ctx, r, "bind", strings.ToLower(ref.Kind)+"s", ref.Name) {
		return nil
	}
	if ref.Kind == "Role" {
		role, err := e.roles.Get(ctx, r.Namespace, ref.Name)
		if err != nil {
			return err
		}
		return e.mustHold(ctx, r, role.Rules)
	}
	role, err := e.clusterRoles.Get(ctx, "", ref.Name)
	if err != nil {
		return err
	}
	return e.mustHold(ctx, r, role.Rules)
}

func (e escalation) may(ctx context.Context, r *admission.Request, verb, resource, name string) bool {
	return e.Allows(ctx, &Attributes{
		User: r.User, Verb: verb, ResourceRequest: true,
		APIGroup: rbacv1.GroupName, APIVersion: "v1", Resource: resource, Namespace: r.Namespace, Name: name,
	})
}

func (e escalation) mustHold(ctx context.Context, r *admission.Request, wanted []rbacv1.PolicyRule) error {
	if err := e.CatchUp(ctx); err != nil {
		return err
	}
	held, err := e.rbac.rules(r.User, r.Namespace)
	if err != nil {
		return err
	}
	covered, missing := coverage.Covers(held, wanted)
	if covered {
		return nil
	}
	// Operators search for this phrase.
	message := fmt.Sprintf("user %q (groups=%q) is attempting to grant RBAC permissions not currently held:\n%s",
		r.User.GetName(), r.User.GetGroups(), describe(missing))
	return apierrors.NewForbidden(r.Resource.GroupResource(), r.Name, errors.New(message))
}

// describe lists single-verb rules, one target a line.
func describe(rules []rbacv1.PolicyRule) string {
	verbs := map[string][]string{}
	for _, rule := range rules {
		target := strings.Join(slices.Concat(rule.NonResourceURLs, rule.Resources, rule.ResourceNames), " ")
		if len(rule.APIGroups) > 0 {
			target += fmt.Sprintf(" in API group %q", rule.APIGroups[0])
		}
		verbs[target] = append(verbs[target], rule.Verbs...)
	}
	var lines []string
	for target, list := range verbs {
		lines = append(lines, target+": "+strings.Join(list, ", "))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// onlyCollectorFieldsChanged lets the garbage collector, which holds few rights, do its work on any role.
func onlyCollectorFieldsChanged(r *admission.Request) bool {
	if r.Old == nil {
		return false
	}
	bare := func(obj runtime.Object) metav1.Object {
		meta := obj.DeepCopyObject().(metav1.Object)
		meta.SetOwnerReferences(nil)
		meta.SetFinalizers(nil)
		meta.SetManagedFields(nil)
		meta.SetResourceVersion("")
		return meta
	}
	return equality.Semantic.DeepEqual(bare(r.Object), bare(r.Old))
}
