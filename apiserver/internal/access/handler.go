package access

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/store"
)

const settleTimeout = 5 * time.Second

var (
	authentications = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "authentication_attempts", Help: "Requests by the outcome of authentication."}, []string{"result"})
	authorizations  = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "authorization_attempts_total", Help: "Requests by the outcome of authorization."}, []string{"result"})

	authenticated, allowed = authentications.WithLabelValues("success"), authorizations.WithLabelValues("allowed")
)

// Wrap returns a handler that lets through to next only what is authorized. A request's context must
// carry its request.Info, whose User it fills in, and its connection.
func (g *Guard) Wrap(next http.Handler) http.Handler {
	next = g.accounts.ServeIssuer(g.options.Address, next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if upgrades(r) {
			g.sessions.Add(1)
			defer g.sessions.Add(-1)
		}
		identity, err := g.authenticator.Authenticate(r)
		request.From(r.Context()).User = identity.User
		serve := func(w http.ResponseWriter, r *http.Request) {
			if err != nil {
				request.Fail(w, r, g.unauthenticated(r, err))
			} else if err := g.serve(w, r, identity, next); err != nil {
				request.Fail(w, r, err)
			}
		}
		if g.auditor != nil {
			g.auditor.Serve(w, r, serve)
		} else {
			serve(w, r)
		}
	})
}

// unauthenticated logs the cause, and keeps it from the caller.
func (g *Guard) unauthenticated(r *http.Request, cause error) error {
	authentications.WithLabelValues("error").Inc()
	if g.refusals.Allow() {
		g.log.Info("cannot authenticate a request", zap.String("from", r.RemoteAddr), zap.Error(cause))
	}
	if errors.Is(cause, authn.ErrUndecided) {
		return store.Unavailable(authn.ErrUndecided.Error())
	}
	return apierrors.NewUnauthorized("Unauthorized")
}

// serve returns an error if it has not passed the request on.
func (g *Guard) serve(w http.ResponseWriter, r *http.Request, identity authn.Identity, next http.Handler) error {
	authenticated.Inc()
	ctx := r.Context()
	info := request.From(ctx)
	if err := g.impersonate(ctx, info, r.Header); err != nil {
		return err
	}
	done, err := g.flowControl.Admit(ctx, info, w.Header())
	if err != nil {
		return err
	}
	defer done()
	if err := g.Authorize(ctx, info); err != nil {
		return err
	}
	if upgrades(r) || info.LongRunning() && identity.Revocable() {
		g.serveOpenEnded(w, r, identity, next)
	} else {
		next.ServeHTTP(w, r)
	}
	return nil
}

// Authorize returns nil if the request's user may do what info says, and otherwise the error for the client.
func (g *Guard) Authorize(ctx context.Context, info *request.Info) error {
	return g.authorize(ctx, authz.AttributesOf(info))
}

func (g *Guard) authorize(ctx context.Context, a *authz.Attributes) error {
	verdict, err := g.decide(ctx, a)
	if err != nil {
		return err
	}
	if g.auditor != nil {
		request.Annotate(ctx, "authorization.k8s.io/decision", map[bool]string{true: "allow", false: "forbid"}[verdict.Allowed])
		request.Annotate(ctx, "authorization.k8s.io/reason", verdict.Reason)
	}
	switch {
	case verdict.Allowed:
		allowed.Inc()
		return nil
	case verdict.Err != nil:
		authorizations.WithLabelValues("error").Inc()
		if g.refusals.Allow() {
			g.log.Error("an authorizer cannot answer, so the request is refused", zap.String("user", a.User.GetName()), zap.Error(verdict.Err))
		}
	case verdict.Denied:
		authorizations.WithLabelValues("denied").Inc()
	default:
		authorizations.WithLabelValues("no-opinion").Inc()
	}
	return authz.Forbidden(a, verdict.Reason)
}

// decide asks the authorizers. Just after a start it turns a refusal into a wait or a retryable error.
func (g *Guard) decide(ctx context.Context, a *authz.Attributes) (authz.Verdict, error) {
	select {
	case <-g.settled:
		return g.authorizer.Authorize(ctx, a), nil
	default:
	}
	if verdict := g.authorizer.Authorize(ctx, a); verdict.Allowed {
		return verdict, nil
	}
	select {
	case <-g.settled:
		return g.authorizer.Authorize(ctx, a), nil
	case <-ctx.Done():
	case <-time.After(settleTimeout):
	}
	return authz.Verdict{}, store.Unavailable("this apiserver has not loaded the roles yet")
}
