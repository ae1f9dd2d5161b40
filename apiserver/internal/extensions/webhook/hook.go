package webhook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registration "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/request"
)

// hook is one webhook of a configuration, ready to be called.
type hook struct {
	settings
	configuration string
	criteria      registration.MatchResources
	conditions    match.Conditions
	server        *callout.Webhook
}

func newHooks(dialer *callout.Dialer, configuration string, all []settings) (hooks []*hook) {
	for _, s := range all {
		if len(s.Rules) == 0 {
			continue
		}
		h := &hook{settings: s, configuration: configuration, conditions: match.NewConditions(s.MatchConditions, false)}
		h.criteria = registration.MatchResources{NamespaceSelector: s.NamespaceSelector, ObjectSelector: s.ObjectSelector, MatchPolicy: s.MatchPolicy}
		for _, rule := range s.Rules {
			h.criteria.ResourceRules = append(h.criteria.ResourceRules, registration.NamedRuleWithOperations{RuleWithOperations: rule})
		}
		if c := s.ClientConfig; c.Service != nil {
			service := &callout.Service{Namespace: c.Service.Namespace, Name: c.Service.Name, Port: *c.Service.Port}
			h.server = dialer.Webhook(service, ptr.Deref(c.Service.Path, ""), c.CABundle)
		} else {
			h.server = dialer.Webhook(nil, ptr.Deref(c.URL, ""), c.CABundle)
		}
		hooks = append(hooks, h)
	}
	return hooks
}

// view returns the request as the webhook wants it, or nil if it is not for this one.
func (h *hook) view(ctx context.Context, matcher *match.Matcher, r *admission.Request) (*match.View, error) {
	resource, ok, err := matcher.Match(ctx, &h.criteria, r)
	if !ok {
		return nil, err
	}
	view, err := matcher.View(ctx, r, resource)
	if err != nil {
		return nil, err
	}
	ok, err = h.conditions.Hold(ctx, view, nil)
	if err != nil && *h.FailurePolicy == registration.Fail {
		return nil, apierrors.NewForbidden(r.Resource.GroupResource(), r.Name, fmt.Errorf("the match conditions of webhook %q failed: %w", h.Name, err))
	}
	if !ok {
		return nil, nil
	}
	return view, nil
}

// catchesSystemLease reports whether the request renews a leader's or a node's
// lease, and the webhook sees it only through a wildcard.
func (h *hook) catchesSystemLease(r *admission.Request) bool {
	return r.Resource.Group == "coordination.k8s.io" && r.Resource.Resource == "leases" && r.Operation != admission.Delete &&
		(r.Namespace == metav1.NamespaceSystem || r.Namespace == corev1.NamespaceNodeLease) &&
		!slices.ContainsFunc(h.Rules, func(rule registration.RuleWithOperations) bool { return slices.Contains(rule.Resources, "leases") })
}

// ask sends the review. An error means that no usable reply came.
func (h *hook) ask(ctx context.Context, view *match.View) (*admissionv1.AdmissionResponse, error) {
	question := *view.Review
	question.UID, question.Object.Object, question.OldObject.Object = uuid.NewUUID(), view.Object, view.Old
	version := reviewVersion(h.AdmissionReviewVersions)
	// The two versions of a review have the same JSON.
	review := &admissionv1.AdmissionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: admissionv1.GroupName + "/" + version, Kind: "AdmissionReview"}, Request: &question,
	}
	reply, err := callout.Post(ctx, h.server, time.Duration(*h.TimeoutSeconds)*time.Second, review)
	if err != nil {
		return nil, err
	}
	answer := reply.Response
	switch {
	case answer == nil:
		return nil, errors.New("its reply has no response")
	case version != "v1":
		answer.PatchType = new(admissionv1.PatchTypeJSONPatch)
	case answer.UID != question.UID:
		return nil, fmt.Errorf("its reply has the uid %q, not the request's", answer.UID)
	case reply.TypeMeta != review.TypeMeta:
		return nil, fmt.Errorf("its reply has apiVersion %q and kind %q, not the request's", reply.APIVersion, reply.Kind)
	case (len(answer.Patch) > 0) != (answer.PatchType != nil):
		return nil, errors.New("its reply must have both patch and patchType, or neither")
	}
	for _, warning := range answer.Warnings {
		request.Warn(ctx, warning)
	}
	for key, value := range answer.AuditAnnotations {
		request.Annotate(ctx, h.Name+"/"+key, value)
	}
	return answer, nil
}

// denial words a refusal as clients expect it.
func (h *hook) denial(given *metav1.Status) error {
	status := ptr.Deref(given, metav1.Status{})
	status.Status, status.Code = metav1.StatusFailure, max(status.Code, http.StatusBadRequest)
	if status.Code > 599 {
		status.Code = http.StatusBadRequest
	}
	explanation := cmp.Or(status.Message, string(status.Reason))
	status.Message = fmt.Sprintf("admission webhook %q denied the request: %s", h.Name, explanation)
	if explanation == "" {
		status.Message = fmt.Sprintf("admission webhook %q denied the request without explanation", h.Name)
	}
	return &apierrors.StatusError{ErrStatus: status}
}
