package access

import (
	"errors"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/store"
)

var specPath = field.NewPath("spec")

// reviews declares the resources through which others ask what this package knows.
func (g *Guard) reviews() []rest.Declared {
	who, what := authenticationv1.SchemeGroupVersion, authorizationv1.SchemeGroupVersion
	return []rest.Declared{
		rest.Virtual[authenticationv1.SelfSubjectReview]{Names: rest.Names{GroupVersion: who, Plural: "selfsubjectreviews"}, Create: reviewSelf},
		rest.Virtual[authenticationv1.TokenReview]{Names: rest.Names{GroupVersion: who, Plural: "tokenreviews"}, Create: g.reviewToken},
		rest.Virtual[authorizationv1.LocalSubjectAccessReview]{Names: rest.Names{GroupVersion: what, Plural: "localsubjectaccessreviews", Namespaced: true}, Create: g.reviewLocalAccess},
		rest.Virtual[authorizationv1.SelfSubjectAccessReview]{Names: rest.Names{GroupVersion: what, Plural: "selfsubjectaccessreviews"}, Create: g.reviewOwnAccess},
		rest.Virtual[authorizationv1.SelfSubjectRulesReview]{Names: rest.Names{GroupVersion: what, Plural: "selfsubjectrulesreviews"}, Create: g.reviewOwnRules},
		rest.Virtual[authorizationv1.SubjectAccessReview]{Names: rest.Names{GroupVersion: what, Plural: "subjectaccessreviews"}, Create: g.reviewAccess},
	}
}

func reviewSelf(c *rest.Call, _ *authenticationv1.SelfSubjectReview) (runtime.Object, error) {
	return &authenticationv1.SelfSubjectReview{
		ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.Now()},
		Status:     authenticationv1.SelfSubjectReviewStatus{UserInfo: authn.Describe(c.User)},
	}, nil
}

func (g *Guard) reviewToken(c *rest.Call, review *authenticationv1.TokenReview) (runtime.Object, error) {
	if review.Spec.Token == "" {
		return nil, apierrors.NewBadRequest("spec.token is required")
	}
	u, audiences, err := g.authenticator.ReviewToken(c.Context, review.Spec.Token, review.Spec.Audiences)
	switch {
	case errors.Is(err, authn.ErrUndecided): // the caller would remember a refusal
		return nil, store.Unavailable(err.Error())
	case err != nil:
		review.Status = authenticationv1.TokenReviewStatus{Error: err.Error()}
	default:
		review.Status = authenticationv1.TokenReviewStatus{Authenticated: true, User: authn.Describe(u), Audiences: audiences}
	}
	return review, nil
}

func (g *Guard) reviewAccess(c *rest.Call, review *authorizationv1.SubjectAccessReview) (_ runtime.Object, err error) {
	review.Status, err = g.answer(c, "SubjectAccessReview", subjectOf(&review.Spec), review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
	return review, err
}

func (g *Guard) reviewOwnAccess(c *rest.Call, review *authorizationv1.SelfSubjectAccessReview) (_ runtime.Object, err error) {
	review.Status, err = g.answer(c, "SelfSubjectAccessReview", c.User, review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
	return review, err
}

func (g *Guard) reviewLocalAccess(c *rest.Call, review *authorizationv1.LocalSubjectAccessReview) (_ runtime.Object, err error) {
	const kind = "LocalSubjectAccessReview"
	if resource := review.Spec.ResourceAttributes; resource == nil || resource.Namespace != c.Namespace {
		return nil, invalidReview(kind, field.Required(specPath.Child("resourceAttributes", "namespace"), "must be the namespace of the review"))
	}
	review.Status, err = g.answer(c, kind, subjectOf(&review.Spec), review.Spec.ResourceAttributes, review.Spec.NonResourceAttributes)
	return review, err
}

func subjectOf(spec *authorizationv1.SubjectAccessReviewSpec) user.Info {
	u := &user.DefaultInfo{Name: spec.User, UID: spec.UID, Groups: spec.Groups, Extra: map[string][]string{}}
	for key, values := range spec.Extra {
		u.Extra[key] = values
	}
	return u
}

func invalidReview(kind string, fault *field.Error) error {
	return apierrors.NewInvalid(authorizationv1.SchemeGroupVersion.WithKind(kind).GroupKind(), "", field.ErrorList{fault})
}

func (g *Guard) answer(c *rest.Call, kind string, u user.Info, resource *authorizationv1.ResourceAttributes, path *authorizationv1.NonResourceAttributes) (status authorizationv1.SubjectAccessReviewStatus, _ error) {
	var question *authz.Attributes
	switch {
	case u.GetName() == "" && len(u.GetGroups()) == 0:
		return status, invalidReview(kind, field.Invalid(specPath.Child("user"), "", "a user or a group is required"))
	case resource != nil && path != nil:
		return status, invalidReview(kind, field.Invalid(specPath.Child("nonResourceAttributes"), path, "excludes resourceAttributes"))
	case resource != nil:
		question = questionOf(resource)
	case path != nil:
		question = &authz.Attributes{Verb: path.Verb, Path: path.Path}
	default:
		return status, invalidReview(kind, field.Invalid(specPath.Child("resourceAttributes"), resource, "this or nonResourceAttributes is required"))
	}
	question.User = u
	verdict, err := g.decide(c.Context, question)
	status = authorizationv1.SubjectAccessReviewStatus{Allowed: verdict.Allowed, Denied: verdict.Denied, Reason: verdict.Reason}
	if verdict.Err != nil {
		status.EvaluationError = verdict.Err.Error()
	}
	return status, err
}

// questionOf leaves out the requirements that it cannot express, which only asks for more.
func questionOf(r *authorizationv1.ResourceAttributes) *authz.Attributes {
	a := &authz.Attributes{
		ResourceRequest: true, Verb: r.Verb, APIGroup: r.Group, APIVersion: r.Version, Resource: r.Resource, Subresource: r.Subresource,
		Namespace: r.Namespace, Name: r.Name,
	}
	if a.APIVersion == "" {
		a.APIVersion = "*"
	}
	if s := r.LabelSelector; s != nil {
		authz.SetSelectors(a, "", s.RawSelector)
		if selector, err := metav1.LabelSelectorAsSelector(&metav1.LabelSelector{MatchExpressions: s.Requirements}); err == nil && s.RawSelector == "" {
			a.LabelSelectorRequirements, _ = selector.Requirements()
		}
	}
	if s := r.FieldSelector; s != nil {
		authz.SetSelectors(a, s.RawSelector, "")
		operators := map[metav1.FieldSelectorOperator]selection.Operator{metav1.FieldSelectorOpIn: selection.Equals, metav1.FieldSelectorOpNotIn: selection.NotEquals}
		for _, requirement := range s.Requirements {
			if operator, ok := operators[requirement.Operator]; ok && len(requirement.Values) == 1 {
				a.FieldSelectorRequirements = append(a.FieldSelectorRequirements, fields.Requirement{Field: requirement.Key, Operator: operator, Value: requirement.Values[0]})
			}
		}
	}
	return a
}

func (g *Guard) reviewOwnRules(c *rest.Call, review *authorizationv1.SelfSubjectRulesReview) (runtime.Object, error) {
	if review.Spec.Namespace == "" {
		return nil, apierrors.NewBadRequest("spec.namespace is required")
	}
	rules, incomplete := g.authorizer.Rules(c.User, review.Spec.Namespace)
	status := authorizationv1.SubjectRulesReviewStatus{ResourceRules: []authorizationv1.ResourceRule{}, NonResourceRules: []authorizationv1.NonResourceRule{}}
	if incomplete != nil {
		status.Incomplete, status.EvaluationError = true, incomplete.Error()
	}
	for _, rule := range rules {
		if len(rule.Resources) > 0 {
			status.ResourceRules = append(status.ResourceRules, authorizationv1.ResourceRule{
				Verbs: rule.Verbs, APIGroups: rule.APIGroups, Resources: rule.Resources, ResourceNames: rule.ResourceNames,
			})
		}
		if len(rule.NonResourceURLs) > 0 {
			status.NonResourceRules = append(status.NonResourceRules, authorizationv1.NonResourceRule{Verbs: rule.Verbs, NonResourceURLs: rule.NonResourceURLs})
		}
	}
	review.Status = status
	return review, nil
}
