package authz

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	"k8s.io/apiserver/pkg/authentication/user"
	authorizationcel "k8s.io/apiserver/pkg/authorization/cel"

	"kermo.dev/apiserver/internal/callout"
)

const webhookCacheSize = 8192

// webhook asks a remote service with a SubjectAccessReview, and remembers its answers.
type webhook struct {
	name       string
	config     *apiserver.WebhookConfiguration
	remote     *callout.Webhook
	conditions *authorizationcel.CELMatcher // nil if it is asked about everything
	answers    *cache.LRUExpireCache
}

func newWebhook(name string, config *apiserver.WebhookConfiguration) (*webhook, error) {
	if config.ConnectionInfo.KubeConfigFile == nil {
		return nil, fmt.Errorf("authorizer %q: connectionInfo.type must be KubeConfigFile", name)
	}
	remote, err := callout.New(*config.ConnectionInfo.KubeConfigFile, config.Timeout.Duration)
	if err != nil {
		return nil, err
	}
	w := &webhook{name: name, config: config, remote: remote, answers: cache.NewLRUExpireCache(webhookCacheSize)}
	if len(config.MatchConditions) > 0 {
		conditions, errs := validation.ValidateAndCompileMatchConditions(authorizationcel.NewDefaultCompiler(), config.MatchConditions)
		if len(errs) > 0 {
			return nil, errs.ToAggregate()
		}
		conditions.Metrics = authorizationcel.NoopMatcherMetrics{}
		w.conditions = conditions
	}
	return w, nil
}

func (w *webhook) authorize(ctx context.Context, a *Attributes) Verdict {
	status, err := w.review(ctx, specOf(a))
	if err != nil {
		return Verdict{
			Denied: w.config.FailurePolicy == apiserver.FailurePolicyDeny,
			Reason: fmt.Sprintf("the authorizer %q could not answer", w.name),
			Err:    fmt.Errorf("authorizer %q: %w", w.name, err),
		}
	}
	return Verdict{Allowed: status.Allowed && !status.Denied, Denied: status.Denied, Reason: status.Reason}
}

func (w *webhook) review(ctx context.Context, spec authorizationv1.SubjectAccessReviewSpec) (none authorizationv1.SubjectAccessReviewStatus, _ error) {
	if w.conditions != nil {
		if concerned, err := w.conditions.Eval(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}); err != nil || !concerned {
			return none, err
		}
	}
	question := wireReview{
		TypeMeta: metav1.TypeMeta{APIVersion: authorizationv1.GroupName + "/" + w.config.SubjectAccessReviewVersion, Kind: "SubjectAccessReview"},
		Spec:     wireSpec{SubjectAccessReviewSpec: spec},
	}
	if w.config.SubjectAccessReviewVersion == "v1beta1" {
		question.Spec.BetaGroups, question.Spec.Groups = spec.Groups, nil
	}
	encoded, err := json.Marshal(question)
	if err != nil {
		return none, err
	}
	cacheKey := sha256.Sum256(encoded)
	if status, ok := w.answers.Get(cacheKey); ok {
		return status.(authorizationv1.SubjectAccessReviewStatus), nil
	}
	var answer authorizationv1.SubjectAccessReview
	if err := w.remote.Post(ctx, json.RawMessage(encoded), &answer); err != nil {
		return none, err
	}
	if allowed := answer.Status.Allowed; allowed && w.config.CacheAuthorizedRequests {
		w.answers.Add(cacheKey, answer.Status, w.config.AuthorizedTTL.Duration)
	} else if !allowed && w.config.CacheUnauthorizedRequests {
		w.answers.Add(cacheKey, answer.Status, w.config.UnauthorizedTTL.Duration)
	}
	return answer.Status, nil
}

func (w *webhook) rules(user.Info, string) ([]rbacv1.PolicyRule, error) {
	return nil, errors.New("a webhook cannot list what it would allow")
}

// wireReview is a SubjectAccessReview of either version. They differ in the name of one field.
type wireReview struct {
	metav1.TypeMeta
	Spec wireSpec `json:"spec"`
}

type wireSpec struct {
	authorizationv1.SubjectAccessReviewSpec
	BetaGroups []string `json:"group,omitempty"`
}

func specOf(a *Attributes) authorizationv1.SubjectAccessReviewSpec {
	spec := authorizationv1.SubjectAccessReviewSpec{User: a.User.GetName(), UID: a.User.GetUID(), Groups: a.User.GetGroups()}
	spec.Extra = map[string]authorizationv1.ExtraValue{}
	for name, values := range a.User.GetExtra() {
		spec.Extra[name] = values
	}
	if !a.ResourceRequest {
		spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{Path: a.Path, Verb: a.Verb}
		return spec
	}
	spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
		Verb: a.Verb, Group: a.APIGroup, Version: a.APIVersion, Resource: a.Resource, Subresource: a.Subresource,
		Namespace: a.Namespace, Name: a.Name,
	}
	var byField []metav1.FieldSelectorRequirement
	for _, r := range a.FieldSelectorRequirements {
		operator := metav1.FieldSelectorOperator(reviewOperators[r.Operator])
		byField = append(byField, metav1.FieldSelectorRequirement{Key: r.Field, Operator: operator, Values: []string{r.Value}})
	}
	if len(byField) > 0 {
		spec.ResourceAttributes.FieldSelector = &authorizationv1.FieldSelectorAttributes{Requirements: byField}
	}
	var byLabel []metav1.LabelSelectorRequirement
	for _, r := range a.LabelSelectorRequirements {
		// A review cannot say "greater than". Leaving it out only asks for more.
		if operator, ok := reviewOperators[r.Operator()]; ok {
			byLabel = append(byLabel, metav1.LabelSelectorRequirement{Key: r.Key(), Operator: operator, Values: r.ValuesUnsorted()})
		}
	}
	if len(byLabel) > 0 {
		spec.ResourceAttributes.LabelSelector = &authorizationv1.LabelSelectorAttributes{Requirements: byLabel}
	}
	return spec
}

var reviewOperators = map[selection.Operator]metav1.LabelSelectorOperator{
	selection.Equals: metav1.LabelSelectorOpIn, selection.DoubleEquals: metav1.LabelSelectorOpIn, selection.In: metav1.LabelSelectorOpIn,
	selection.NotEquals: metav1.LabelSelectorOpNotIn, selection.NotIn: metav1.LabelSelectorOpNotIn,
	selection.Exists: metav1.LabelSelectorOpExists, selection.DoesNotExist: metav1.LabelSelectorOpDoesNotExist,
}
