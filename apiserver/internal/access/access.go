// Package access stands between the network and the API's verbs. Each request is authenticated, audited,
// perhaps impersonated, given its turn by flow control, and authorized, in that order. The package also
// assembles admission, serves the review APIs, and keeps the default roles in place.
package access

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/access/defaults"
	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/audit"
	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/encryption"
	"kermo.dev/apiserver/internal/flowcontrol"
	"kermo.dev/apiserver/internal/plugins"
	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/store"
)

// Options are the flags of everything in this package.
type Options struct {
	// Address is the host and port at which others reach this apiserver. It is no flag of ours.
	Address string

	authn       authn.Options
	authz       authz.Options
	plugins     plugins.Options
	audit       audit.Options
	flowControl flowcontrol.Options
	encryption  encryption.Options

	keys *encryption.Keys
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	o.authn.AddFlags(flags)
	o.authz.AddFlags(flags)
	o.plugins.AddFlags(flags)
	o.audit.AddFlags(flags)
	o.flowControl.AddFlags(flags)
	o.encryption.AddFlags(flags)
}

// Encryption returns each resource's transformer, or nil if nothing is encrypted. It comes before New.
func Encryption(ctx context.Context, o *Options, log *zap.Logger) (_ func(schema.GroupResource) store.Transformer, err error) {
	if o.keys, err = encryption.Load(ctx, &o.encryption, log); err != nil || o.keys == nil {
		return nil, err
	}
	return o.keys.For, nil
}

// Guard is the assembled pipeline.
type Guard struct {
	options  *Options
	registry *rest.Registry
	log      *zap.Logger

	accounts      *authn.Accounts
	authenticator *authn.Authenticator
	authorizer    *authz.Authorizer
	flowControl   *flowcontrol.Controller
	auditor       *audit.Auditor // nil if nothing is audited

	// settled is closed once the roles have loaded and the default ones have had their first repair.
	// Until then a refusal would be a guess.
	settled    chan struct{}
	reconciled atomic.Bool
	// sessions counts the requests under way that may take their connection over.
	sessions atomic.Int64
	// refusals bounds how much a stranger can make us log.
	refusals *rate.Limiter
}

// New reads every file that the flags name, and adds the review APIs and serviceaccounts/token to the
// registry, which must hold the built-in kinds. Files are reloaded until ctx ends.
func New(ctx context.Context, o *Options, reg *rest.Registry, log *zap.Logger) (_ *Guard, err error) {
	g := &Guard{options: o, registry: reg, log: log, settled: make(chan struct{}), refusals: rate.NewLimiter(rate.Every(time.Second), 20)}
	if o.authz.AllowsEveryone() && o.authn.Anonymous {
		log.Warn("anonymous requests are refused, because --authorization-mode has AlwaysAllow")
		o.authn.Anonymous = false
	}
	objects := defaults.Load()
	if g.accounts, err = authn.NewAccounts(ctx, &o.authn, reg, log); err != nil {
		return nil, err
	}
	if g.authenticator, err = authn.New(ctx, &o.authn, reg, g.accounts, log); err != nil {
		return nil, err
	}
	if g.authorizer, err = authz.New(ctx, &o.authz, reg, objects.NodeRules(), log); err != nil {
		return nil, err
	}
	if g.flowControl, err = flowcontrol.New(o.flowControl, reg, objects.FlowSchemas, objects.PriorityLevels); err != nil {
		return nil, err
	}
	if g.auditor, err = audit.New(ctx, &o.audit, reg, log); err != nil {
		return nil, err
	}
	reg.AddSubresource(corev1.SchemeGroupVersion.WithResource("serviceaccounts"), g.accounts.TokenSubresource())
	reg.Add(g.reviews()...)
	return g, nil
}

// Admission returns the enabled plugins in order. The provided ones, such as the webhooks, take the
// places of their names.
func (g *Guard) Admission(provided ...admission.Plugin) (admission.Chain, error) {
	first := admission.Chain{g.authorizer.NoEscalation(g.registry)}
	if g.auditor != nil {
		first = slices.Insert(first, 0, audit.NameRecorder())
	}
	chain, err := plugins.Chain(&g.options.plugins, g.registry, g.authorizer, provided...)
	return append(first, chain...), err
}

// Authorizer returns the configured authorizers, for questions beyond that of the request itself.
func (g *Guard) Authorizer() *authz.Authorizer { return g.authorizer }

// Collectors returns the metrics of the pipeline.
func Collectors() []prometheus.Collector {
	return slices.Concat(flowcontrol.Collectors(), audit.Collectors(), []prometheus.Collector{reload.Reloads, authn.CertificateLife, authentications, authorizations})
}
