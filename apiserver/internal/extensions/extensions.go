// Package extensions puts together the ways in which users extend the API:
// custom resources, admission webhooks and policies, and aggregated servers.
package extensions

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"go.uber.org/zap"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/util/compatibility"
	basecompatibility "k8s.io/component-base/compatibility"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/extensions/aggregate"
	"kermo.dev/apiserver/internal/extensions/callout"
	"kermo.dev/apiserver/internal/extensions/custom"
	"kermo.dev/apiserver/internal/extensions/match"
	"kermo.dev/apiserver/internal/extensions/policy"
	"kermo.dev/apiserver/internal/extensions/webhook"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/version"
)

// Options are the flags of this package.
type Options struct {
	proxyCertFile, proxyKeyFile string
	viaEndpoints                bool
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.proxyCertFile, "proxy-client-cert-file", "", "Client certificate by which aggregated apiservers know this one. It is read anew for each connection.")
	flags.StringVar(&o.proxyKeyFile, "proxy-client-key-file", "", "Key of --proxy-client-cert-file.")
	flags.BoolVar(&o.viaEndpoints, "enable-aggregator-routing", false, "Reach webhooks and aggregated apiservers at a Service's endpoints instead of its cluster IP.")
}

func (o *Options) clientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	if o.proxyCertFile == "" && o.proxyKeyFile == "" {
		return &tls.Certificate{}, nil
	}
	certificate, err := tls.LoadX509KeyPair(o.proxyCertFile, o.proxyKeyFile)
	if err != nil {
		return nil, fmt.Errorf("loading --proxy-client-cert-file and --proxy-client-key-file: %w", err)
	}
	return &certificate, nil
}

// Extensions are the running parts.
type Extensions struct {
	// Aggregator adds to discovery and OpenAPI.
	Aggregator *aggregate.Aggregator

	registry    *rest.Registry
	builtin     map[string]bool // by group
	definitions *custom.Definitions
	webhooks    *webhook.Webhooks
	policies    *policy.Policies
}

// Install adds the resources that configure extensions, and starts to follow
// them. All other built-in resources must have been added.
func Install(registry *rest.Registry, o *Options, permissions *authz.Authorizer, metrics prometheus.Registerer, log *zap.Logger) (*Extensions, error) {
	if _, err := o.clientCertificate(nil); err != nil {
		return nil, err
	}
	if err := limitCEL(); err != nil {
		return nil, err
	}
	registry.Add(aggregate.APIServices, custom.Resource, webhook.MutatingConfigurations, webhook.ValidatingConfigurations)
	metrics.MustRegister(aggregate.Metrics()...)
	dialer := &callout.Dialer{Registry: registry, ViaEndpoints: o.viaEndpoints}
	matcher := &match.Matcher{Registry: registry, Authorizer: forCEL(permissions)}
	e := &Extensions{registry: registry, builtin: map[string]bool{}, webhooks: webhook.New(matcher, dialer, metrics), policies: policy.Install(matcher)}
	for _, kind := range registry.Kinds() {
		e.builtin[kind.GroupVersion.Group] = true
	}
	e.Aggregator = aggregate.New(aggregate.Config{
		Dialer: dialer, ClientCertificate: o.clientCertificate, Log: log,
		Settle: func(ctx context.Context) error { return e.definitions.CatchUp(ctx) },
	})
	e.definitions = custom.Follow(dialer, e.Aggregator.Wake, log)
	return e, nil
}

// limitCEL holds new expressions to the functions that upstream allows at the
// served API level: those of the release before it. The libraries would
// otherwise go by their own, newer version, which they keep in a global.
func limitCEL() error {
	level, ok := compatibility.DefaultComponentGlobalsRegistry.EffectiveVersionFor(basecompatibility.DefaultKubeComponent).(basecompatibility.MutableEffectiveVersion)
	if !ok {
		return errors.New("the version of the CEL libraries cannot be set")
	}
	level.SetMinCompatibilityVersion(utilversion.MustParse(version.Major + "." + version.Minor).SubtractMinor(1))
	return nil
}

// forCEL gives the authorizer the interface that the CEL library asks through.
func forCEL(permissions *authz.Authorizer) authorizer.AuthorizerFunc {
	return func(ctx context.Context, question authorizer.Attributes) (authorizer.Decision, string, error) {
		record, ok := question.(*authz.Attributes)
		if !ok {
			return authorizer.DecisionNoOpinion, "", fmt.Errorf("cannot authorize a %T", question)
		}
		verdict := permissions.Authorize(ctx, record)
		if verdict.Allowed {
			return authorizer.DecisionAllow, verdict.Reason, nil
		}
		return authorizer.DecisionNoOpinion, verdict.Reason, verdict.Err
	}
}

// Admission has arrange put the webhooks and policies among the built-in plugins.
func (e *Extensions) Admission(arrange func(...admission.Plugin) (admission.Chain, error)) (admission.Chain, error) {
	const mutating = "MutatingAdmissionWebhook"
	var earlier admission.Chain // these run again on what a webhook has changed
	chain, err := arrange(
		admission.Plugin{Name: mutating, Mutate: func(ctx context.Context, r *admission.Request) error { return e.webhooks.Mutate(ctx, r, earlier) }},
		admission.Plugin{Name: "ValidatingAdmissionPolicy", Validate: e.policies.Validate},
		admission.Plugin{Name: "ValidatingAdmissionWebhook", Validate: e.webhooks.Validate})
	earlier = chain[:max(slices.IndexFunc(chain, func(p admission.Plugin) bool { return p.Name == mutating }), 0)]
	return chain, err
}

// Ready waits until the custom and the aggregated APIs are known.
func (e *Extensions) Ready(ctx context.Context) error {
	if err := e.definitions.Loaded(ctx); err != nil {
		return err
	}
	return e.Aggregator.Loaded(ctx)
}

// Run keeps the status of definitions and APIServices until ctx ends.
func (e *Extensions) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { e.definitions.Run(ctx) })
	e.Aggregator.Run(ctx)
	loops.Wait()
}
