// Package match holds what admission webhooks and admission policies share: the
// rules, selectors and CEL conditions that pick requests, their validation, and
// the view of a request in the version that was asked for.
package match

import (
	"context"
	"slices"
	"strings"

	registration "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

// Matcher decides which requests concern a webhook or a policy.
type Matcher struct {
	Registry *rest.Registry
	// Authorizer answers the `authorizer` variable of CEL expressions.
	Authorizer authorizer.UnconditionalAuthorizer
}

// Match returns the resource under which criteria see the request: its own, or
// another version of it. Criteria without resource rules take any resource.
func (m *Matcher) Match(ctx context.Context, criteria *registration.MatchResources, r *admission.Request) (schema.GroupVersionResource, bool, error) {
	resource, ok := r.Resource, true
	if len(criteria.ResourceRules) > 0 {
		resource, ok = m.matchRules(criteria.ResourceRules, criteria.MatchPolicy, r)
	}
	if !ok {
		return resource, false, nil
	}
	if _, excluded := m.matchRules(criteria.ExcludeResourceRules, criteria.MatchPolicy, r); excluded {
		return resource, false, nil
	}
	ok, err := matchObject(criteria.ObjectSelector, r)
	if ok {
		ok, err = m.matchNamespace(ctx, criteria.NamespaceSelector, r)
	}
	return resource, ok, err
}

func (m *Matcher) matchRules(rules []registration.NamedRuleWithOperations, policy *registration.MatchPolicyType, r *admission.Request) (schema.GroupVersionResource, bool) {
	ruled := func(resource schema.GroupVersionResource) bool {
		return slices.ContainsFunc(rules, func(rule registration.NamedRuleWithOperations) bool { return matchRule(&rule, resource, r) })
	}
	if ruled(r.Resource) {
		return r.Resource, true
	}
	if kind := m.Registry.Lookup(r.Resource); kind != nil && len(rules) > 0 && ptr.Deref(policy, registration.Equivalent) == registration.Equivalent {
		for _, version := range kind.Equivalents() {
			if !version.Hidden && ruled(version.GVR()) {
				return version.GVR(), true
			}
		}
	}
	return r.Resource, false
}

func matchRule(rule *registration.NamedRuleWithOperations, resource schema.GroupVersionResource, r *admission.Request) bool {
	scope := registration.ClusterScope
	if r.Namespace != "" && !isNamespace(r) {
		scope = registration.NamespacedScope
	}
	return lists(rule.Operations, registration.OperationType(r.Operation)) &&
		lists(rule.APIGroups, resource.Group) && lists(rule.APIVersions, resource.Version) &&
		covers(ptr.Deref(rule.Scope, registration.AllScopes), scope) &&
		(len(rule.ResourceNames) == 0 || slices.Contains(rule.ResourceNames, r.Name)) &&
		slices.ContainsFunc(rule.Resources, func(pattern string) bool {
			name, subresource, _ := strings.Cut(pattern, "/")
			return covers(name, resource.Resource) && covers(subresource, r.Subresource)
		})
}

func covers[T ~string](pattern, value T) bool { return pattern == "*" || pattern == value }

func lists[T ~string](patterns []T, value T) bool {
	return slices.ContainsFunc(patterns, func(pattern T) bool { return covers(pattern, value) })
}

func isNamespace(r *admission.Request) bool {
	return r.Resource.Group == "" && r.Resource.Resource == "namespaces"
}

func selectsAll(selector *metav1.LabelSelector) bool {
	return selector == nil || len(selector.MatchLabels)+len(selector.MatchExpressions) == 0
}

// selects reports whether any of the objects has labels that the selector picks.
func selects(selector *metav1.LabelSelector, objects ...runtime.Object) (bool, error) {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(objects, func(obj runtime.Object) bool {
		labelled, ok := obj.(metav1.Object)
		return ok && parsed.Matches(labels.Set(labelled.GetLabels()))
	}), nil
}

func matchObject(selector *metav1.LabelSelector, r *admission.Request) (bool, error) {
	if selectsAll(selector) {
		return true, nil
	}
	return selects(selector, r.Object, r.Old)
}

func (m *Matcher) matchNamespace(ctx context.Context, selector *metav1.LabelSelector, r *admission.Request) (bool, error) {
	switch {
	case selectsAll(selector):
		return true, nil
	case isNamespace(r) && r.Subresource == "" && r.Object != nil:
		return selects(selector, r.Object)
	case isNamespace(r):
		return selects(selector, r.Old)
	case r.Namespace == "":
		return true, nil
	}
	namespace, err := m.Namespace(ctx, r)
	if err != nil {
		return false, err
	}
	return selects(selector, namespace)
}

// Namespace returns the namespace that the request's object is in, or nil.
func (m *Matcher) Namespace(ctx context.Context, r *admission.Request) (*corev1.Namespace, error) {
	if r.Namespace == "" || isNamespace(r) {
		return nil, nil
	}
	namespaces := rest.ClientFor[corev1.Namespace](m.Registry)
	namespace, err := namespaces.Cached(ctx, "", r.Namespace)
	if apierrors.IsNotFound(err) {
		return namespaces.Get(ctx, "", r.Namespace)
	}
	return namespace, err
}
