// Package webhook calls mutating and validating admission webhooks, and declares
// their configurations.
//
// A dead webhook must not take the cluster with it. So no webhook sees a write
// to the admission configuration, and one that catches the leases of leaders and
// nodes through a wildcard may refuse them, but cannot fail or stall them.
package webhook

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	admissionv1 "k8s.io/api/admission/v1"
	registration "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/request"
)

// leasePatience is how long all catch-all webhooks of one phase together may
// hold up a system lease. Leaders give a renewal five seconds.
const leasePatience = time.Second

// Webhooks calls the configured webhooks.
type Webhooks struct {
	matcher              *match.Matcher
	mutating, validating *match.Compiled[[]*hook]
	metrics              *metrics
}

// New follows the configurations, whose resources must have been added.
func New(matcher *match.Matcher, dialer *callout.Dialer, registerer prometheus.Registerer) *Webhooks {
	return &Webhooks{
		matcher: matcher, metrics: newMetrics(registerer),
		mutating: match.Compile(matcher.Registry, func(c *mutatingConfiguration) []*hook {
			return newHooks(dialer, c.Name, mutatingSettings(c))
		}),
		validating: match.Compile(matcher.Registry, func(c *validatingConfiguration) []*hook {
			return newHooks(dialer, c.Name, validatingSettings(c))
		}),
	}
}

// phase is one pass of one sort of webhook over a request.
type phase struct {
	*Webhooks
	request       *admission.Request
	hooks         []*hook
	mutates       bool
	round         int
	leaseDeadline time.Time
}

// begin returns nil if no webhook can concern the request.
func (w *Webhooks) begin(ctx context.Context, r *admission.Request, configured *match.Compiled[[]*hook]) (*phase, error) {
	if r.Resource.Group == registration.GroupName {
		return nil, nil
	}
	hooks, err := configured.All(ctx)
	if len(hooks) == 0 {
		return nil, err
	}
	return &phase{
		Webhooks: w, request: r, hooks: slices.Concat(hooks...), mutates: configured == w.mutating,
		leaseDeadline: time.Now().Add(leasePatience),
	}, nil
}

// Validate asks all validating webhooks at once. The first refusal in their order is returned.
func (w *Webhooks) Validate(ctx context.Context, r *admission.Request) error {
	p, err := w.begin(ctx, r, w.validating)
	if p == nil {
		return err
	}
	errs := make([]error, len(p.hooks))
	var calls sync.WaitGroup
	for i, h := range p.hooks {
		view, err := h.view(ctx, w.matcher, r)
		if errs[i] = err; view != nil {
			calls.Go(func() {
				errs[i] = p.call(ctx, i, view, func(answer *admissionv1.AdmissionResponse) error {
					if len(answer.Patch) > 0 && reviewVersion(h.AdmissionReviewVersions) == "v1" {
						return errors.New("a validating webhook may not return a patch")
					}
					return nil
				})
			})
		}
	}
	calls.Wait()
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// call asks one webhook, and hands an approval to use. An error from either is
// the webhook's failure, and follows its failure policy.
func (p *phase) call(ctx context.Context, index int, view *match.View, use func(*admissionv1.AdmissionResponse) error) error {
	h := p.hooks[index]
	if effects := *h.SideEffects; p.request.DryRun && effects != registration.SideEffectClassNone && effects != registration.SideEffectClassNoneOnDryRun {
		return apierrors.NewBadRequest(fmt.Sprintf("admission webhook %q does not support dry run", h.Name))
	}
	failOpen := *h.FailurePolicy == registration.Ignore
	if h.catchesSystemLease(p.request) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, p.leaseDeadline)
		defer cancel()
		failOpen = true
	}
	started := time.Now()
	answer, err := h.consult(ctx, view, use)
	var verdict error
	switch {
	case err != nil && failOpen:
		sort := map[bool]string{true: "mutating", false: "validating"}[p.mutates]
		request.Annotate(ctx, p.auditKey("failed-open."+sort, index), h.Name)
	case err != nil:
		verdict = apierrors.NewInternalError(fmt.Errorf("failed calling webhook %q: %w", h.Name, err))
	case !answer.Allowed:
		verdict = h.denial(answer.Result)
	}
	p.metrics.observe(p, h, time.Since(started), err != nil, verdict)
	return verdict
}

// consult turns a panic over a reply into the webhook's failure. Validating
// webhooks run outside the request's goroutine, where it would end the server.
func (h *hook) consult(ctx context.Context, view *match.View, use func(*admissionv1.AdmissionResponse) error) (answer *admissionv1.AdmissionResponse, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its reply cannot be handled: %v", cause)
		}
	}()
	if answer, err = h.ask(ctx, view); err == nil && answer.Allowed {
		err = use(answer)
	}
	return answer, err
}

func (p *phase) auditKey(prefix string, index int) string {
	return fmt.Sprintf("%s.webhook.admission.k8s.io/round_%d_index_%d", prefix, p.round, index)
}
