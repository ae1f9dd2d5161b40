// Package policy enforces ValidatingAdmissionPolicies, and declares them and
// their bindings. A policy is compiled when a request first matches it.
package policy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	registration "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/request"
)

// Policies evaluates the cluster's policies.
type Policies struct {
	matcher  *match.Matcher
	policies *match.Compiled[*policy]
	bindings *match.Compiled[*binding]
}

type policy struct {
	*definition
	conditions match.Conditions
	program    func() *program
}

func (p *policy) failsClosed() bool { return *p.Spec.FailurePolicy == registration.Fail }

// Install adds the two resources to the matcher's registry, and follows them.
func Install(matcher *match.Matcher) *Policies {
	p := &Policies{matcher: matcher}
	matcher.Registry.Add(p.declareDefinitions(), p.declareBindings())
	p.bindings = match.Compile(matcher.Registry, func(b *binding) *binding { return b })
	p.policies = match.Compile(matcher.Registry, func(d *definition) *policy {
		return &policy{
			definition: d, conditions: match.NewConditions(d.Spec.MatchConditions, d.Spec.ParamKind != nil),
			program: sync.OnceValue(func() *program { return compile(&d.Spec, sources(&d.Spec)) }),
		}
	})
	return p
}

// exempt keeps a policy from barring its own repair, or the reviews on which
// other servers' authentication rests.
func exempt(resource schema.GroupVersionResource) bool {
	return resource.Group == "authentication.k8s.io" || resource.Group == "authorization.k8s.io" ||
		resource.Group == registration.GroupName && strings.HasPrefix(resource.Resource, "validatingadmissionpolic")
}

// Validate runs every bound policy that matches, and returns the first denial.
func (p *Policies) Validate(ctx context.Context, r *admission.Request) error {
	if exempt(r.Resource) {
		return nil
	}
	bindings, err := p.bindings.All(ctx)
	if len(bindings) == 0 {
		return err
	}
	policies, err := p.policies.All(ctx)
	if err != nil {
		return err
	}
	v := verdict{request: r, annotations: map[string][]string{}}
	for _, b := range bindings {
		i, ok := slices.BinarySearchFunc(policies, b.Spec.PolicyName, func(p *policy, name string) int { return strings.Compare(p.Name, name) })
		if !ok {
			continue
		}
		if err := p.enforce(ctx, policies[i], b, &v); err != nil && policies[i].failsClosed() {
			v.deny(b, failure{message: "it cannot be evaluated: " + err.Error()})
		}
	}
	v.annotate(ctx)
	return v.denial
}

// enforce returns an error if the policy and its binding cannot be run at all.
func (p *Policies) enforce(ctx context.Context, policy *policy, b *binding, v *verdict) error {
	r := v.request
	resource, ok, err := p.matcher.Match(ctx, policy.Spec.MatchConstraints, r)
	if ok && b.Spec.MatchResources != nil {
		_, ok, err = p.matcher.Match(ctx, b.Spec.MatchResources, r)
	}
	if !ok {
		return err
	}
	namespace, err := p.matcher.Namespace(ctx, r)
	if err != nil {
		return err
	}
	within := ""
	if namespace != nil {
		within = namespace.Name
	}
	params, err := p.params(ctx, policy.Spec.ParamKind, b.Spec.ParamRef, within)
	if err != nil {
		return err
	}
	view, err := p.matcher.View(ctx, r, resource)
	if err != nil {
		return err
	}
	for _, param := range params {
		v.add(ctx, b, policy.evaluate(ctx, view, param, namespace))
	}
	return nil
}

// verdict gathers the outcomes of all policies for one request.
type verdict struct {
	request     *admission.Request
	denial      error
	audited     []auditedFailure
	annotations map[string][]string
}

// auditedFailure is the documented form of a failure in an audit event.
type auditedFailure struct {
	Message           string                          `json:"message"`
	Policy            string                          `json:"policy"`
	Binding           string                          `json:"binding"`
	ExpressionIndex   int                             `json:"expressionIndex"`
	ValidationActions []registration.ValidationAction `json:"validationActions"`
}

func (v *verdict) add(ctx context.Context, b *binding, o outcome) {
	for key, value := range o.annotations {
		if !slices.Contains(v.annotations[key], value) {
			v.annotations[key] = append(v.annotations[key], value)
		}
	}
	for _, f := range o.failures {
		for _, action := range b.Spec.ValidationActions {
			switch action {
			case registration.Deny:
				v.deny(b, f)
			case registration.Warn:
				request.Warn(ctx, fmt.Sprintf("Validation failed for ValidatingAdmissionPolicy '%s' with binding '%s': %s", b.Spec.PolicyName, b.Name, f.message))
			case registration.Audit:
				v.audited = append(v.audited, auditedFailure{f.message, b.Spec.PolicyName, b.Name, f.index, b.Spec.ValidationActions})
			}
		}
	}
}

var codes = map[metav1.StatusReason]int32{
	metav1.StatusReasonForbidden:             http.StatusForbidden,
	metav1.StatusReasonRequestEntityTooLarge: http.StatusRequestEntityTooLarge,
}

func (v *verdict) deny(b *binding, f failure) {
	if v.denial != nil {
		return
	}
	message := fmt.Sprintf("ValidatingAdmissionPolicy '%s' with binding '%s' denied request: %s", b.Spec.PolicyName, b.Name, f.message)
	err := apierrors.NewForbidden(v.request.Resource.GroupResource(), v.request.Name, errors.New(message))
	err.ErrStatus.Reason = cmp.Or(f.reason, metav1.StatusReasonInvalid)
	err.ErrStatus.Code = cmp.Or(codes[f.reason], http.StatusUnprocessableEntity)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Message: message}}
	v.denial = err
}

func (v *verdict) annotate(ctx context.Context) {
	for key, values := range v.annotations {
		request.Annotate(ctx, key, strings.Join(values, ", "))
	}
	if encoded, err := json.Marshal(v.audited); err == nil && len(v.audited) > 0 {
		request.Annotate(ctx, "validation.policy.admission.k8s.io/validation_failure", string(encoded))
	}
}
