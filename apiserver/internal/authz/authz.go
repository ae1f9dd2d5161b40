// Package authz decides whether a known user may do something: by RBAC, as a node, by an ABAC file or
// by asking a webhook, in the order that the operator configured.
//
// What no authorizer allows is denied, and so is what an authorizer failed to decide.
package authz

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/request"
)

// Attributes is the question: who wants to do what.
type Attributes = authorizer.AttributesRecord

// A Verdict is one answer. The zero value has no opinion.
type Verdict struct {
	Allowed bool
	Denied  bool // no later authorizer is asked
	Reason  string
	Err     error // what went wrong on the way; it never allows
}

// mode is one way to decide.
type mode interface {
	authorize(ctx context.Context, a *Attributes) Verdict
	// rules lists what u may do in a namespace. An error says why the list is incomplete.
	rules(u user.Info, namespace string) ([]rbacv1.PolicyRule, error)
}

// Authorizer is the configured chain of modes.
type Authorizer struct {
	modes *reload.Value[[]mode]
	rbac  *rbac
}

// Authorize asks each mode in turn until one has an opinion. Members of system:masters may do anything.
func (z *Authorizer) Authorize(ctx context.Context, a *Attributes) Verdict {
	if Privileged(a.User) {
		return Verdict{Allowed: true}
	}
	var reasons []string
	var errs []error
	for _, m := range *z.modes.Get() {
		verdict := m.authorize(ctx, a)
		if verdict.Allowed || verdict.Denied {
			return verdict
		}
		if verdict.Reason != "" {
			reasons = append(reasons, verdict.Reason)
		}
		errs = append(errs, verdict.Err)
	}
	return Verdict{Reason: strings.Join(reasons, "; "), Err: errors.Join(errs...)}
}

// Allows is Authorize for a caller that needs no reason.
func (z *Authorizer) Allows(ctx context.Context, a *Attributes) bool {
	return z.Authorize(ctx, a).Allowed
}

// Rules lists what u may do in a namespace. An error comes with the rules that are known, and says why
// there may be more.
func (z *Authorizer) Rules(u user.Info, namespace string) (all []rbacv1.PolicyRule, incomplete error) {
	if Privileged(u) {
		all = slices.Clone(everything)
	}
	for _, m := range *z.modes.Get() {
		rules, err := m.rules(u, namespace)
		all, incomplete = append(all, rules...), errors.Join(incomplete, err)
	}
	return all, incomplete
}

// Privileged reports whether u is exempt from authorization.
func Privileged(u user.Info) bool { return slices.Contains(u.GetGroups(), user.SystemPrivilegedGroup) }

// AttributesOf returns the question that a request poses.
func AttributesOf(info *request.Info) *Attributes {
	a := &Attributes{
		User: info.User, Verb: info.Verb, Path: info.Path, ResourceRequest: info.IsResource,
		APIGroup: info.Group, APIVersion: info.Version, Resource: info.Resource, Subresource: info.Subresource,
		Namespace: info.Namespace, Name: info.Name,
	}
	if info.Verb == "list" || info.Verb == "watch" || info.Verb == "deletecollection" {
		SetSelectors(a, info.Query.Get("fieldSelector"), info.Query.Get("labelSelector"))
	}
	return a
}

// SetSelectors narrows a question to the objects that the selectors match. One that does not parse
// narrows nothing, so the user then needs the right to all.
func SetSelectors(a *Attributes, fieldSelector, labelSelector string) {
	if fieldSelector != "" {
		if selector, err := fields.ParseSelector(fieldSelector); err == nil {
			a.FieldSelectorRequirements = selector.Requirements()
		}
	}
	if labelSelector != "" {
		if requirements, err := labels.ParseToRequirements(labelSelector); err == nil {
			a.LabelSelectorRequirements = requirements
		}
	}
}

var markup = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

// Forbidden returns the error for a refused request. Tools parse its message, so it has upstream's form.
func Forbidden(a *Attributes, reason string) error {
	message := fmt.Sprintf("User %q cannot %s ", a.User.GetName(), a.Verb)
	switch {
	case !a.ResourceRequest:
		message += fmt.Sprintf("path %q", a.Path)
	case a.Namespace == "":
		message += fmt.Sprintf("resource %q in API group %q at the cluster scope", fullResource(a), a.APIGroup)
	default:
		message += fmt.Sprintf("resource %q in API group %q in the namespace %q", fullResource(a), a.APIGroup, a.Namespace)
	}
	if message = markup.Replace(message); reason != "" {
		message += ": " + reason
	}
	return apierrors.NewForbidden(schema.GroupResource{Group: a.APIGroup, Resource: a.Resource}, a.Name, errors.New(message))
}

func fullResource(a *Attributes) string {
	if a.Subresource == "" {
		return a.Resource
	}
	return a.Resource + "/" + a.Subresource
}

var everything = []rbacv1.PolicyRule{
	{Verbs: []string{"*"}, APIGroups: []string{"*"}, Resources: []string{"*"}},
	{Verbs: []string{"*"}, NonResourceURLs: []string{"*"}},
}

type alwaysAllow struct{}

func (alwaysAllow) authorize(context.Context, *Attributes) Verdict       { return Verdict{Allowed: true} }
func (alwaysAllow) rules(user.Info, string) ([]rbacv1.PolicyRule, error) { return everything, nil }

// alwaysDeny has no opinion, as upstream's: a later mode may still allow.
type alwaysDeny struct{}

func (alwaysDeny) authorize(context.Context, *Attributes) Verdict {
	return Verdict{Reason: "the AlwaysDeny mode allows nothing"}
}
func (alwaysDeny) rules(user.Info, string) ([]rbacv1.PolicyRule, error) { return nil, nil }
