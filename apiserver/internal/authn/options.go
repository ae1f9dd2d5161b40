package authn

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/rest"
)

// Options are the authentication flags.
type Options struct {
	Anonymous bool

	flags           *pflag.FlagSet
	configFile      string
	clientCAFile    string
	proxyCAFile     string
	proxy           frontProxy
	tokenFile       string
	bootstrapTokens bool
	webhookFile     string
	webhookVersion  string
	webhookTTL      time.Duration
	accounts        accountOptions
	oidc            oidcOptions
}

type accountOptions struct {
	issuers, audiences, keyFiles []string
	signingKeyFile, keySetURL    string
	lookup, extend               bool
	maxLifetime                  time.Duration
}

type oidcOptions struct {
	issuer, clientID, caFile      string
	usernameClaim, usernamePrefix string
	groupsClaim, groupsPrefix     string
	algorithms                    []string
	requiredClaims                map[string]string
}

func (*oidcOptions) given(flags *pflag.FlagSet) (given bool) {
	flags.VisitAll(func(f *pflag.Flag) {
		given = given || strings.HasPrefix(f.Name, "oidc-") && f.Changed && f.Value.String() != f.DefValue
	})
	return given
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	o.flags = flags
	flags.BoolVar(&o.Anonymous, "anonymous-auth", true, "treat a request without credentials as made by system:anonymous")
	flags.StringVar(&o.configFile, "authentication-config", "", "AuthenticationConfiguration file, for JWT issuers and anonymous paths")
	flags.StringVar(&o.clientCAFile, "client-ca-file", "", "CAs whose client certificates name a user (CN) and groups (O)")
	flags.StringVar(&o.tokenFile, "token-auth-file", "", `file of static tokens, with lines like: token,user,uid,"group1,group2"`)
	flags.BoolVar(&o.bootstrapTokens, "enable-bootstrap-token-auth", false, "accept the bootstrap tokens whose Secrets are in kube-system")
	flags.StringVar(&o.webhookFile, "authentication-token-webhook-config-file", "", "kubeconfig of a service that reviews bearer tokens")
	flags.StringVar(&o.webhookVersion, "authentication-token-webhook-version", "v1beta1", "version of the TokenReviews sent to the webhook")
	flags.DurationVar(&o.webhookTTL, "authentication-token-webhook-cache-ttl", 2*time.Minute, "how long the webhook's answers are remembered")

	flags.StringVar(&o.proxyCAFile, "requestheader-client-ca-file", "", "CAs of the front proxies whose identity headers are believed")
	flags.StringSliceVar(&o.proxy.allowedNames, "requestheader-allowed-names", nil, "common names of the front proxies; if empty, any")
	flags.StringSliceVar(&o.proxy.nameHeaders, "requestheader-username-headers", nil, "headers with the user's name, such as X-Remote-User")
	flags.StringSliceVar(&o.proxy.uidHeaders, "requestheader-uid-headers", nil, "headers with the user's UID, such as X-Remote-Uid")
	flags.StringSliceVar(&o.proxy.groupHeaders, "requestheader-group-headers", nil, "headers with the user's groups, such as X-Remote-Group")
	flags.StringSliceVar(&o.proxy.extraPrefixes, "requestheader-extra-headers-prefix", nil, "prefixes of headers with extra values, such as X-Remote-Extra-")

	a := &o.accounts
	flags.StringArrayVar(&a.issuers, "service-account-issuer", nil, "issuer of service account tokens; repeat it to accept former issuers too")
	flags.StringSliceVar(&a.audiences, "api-audiences", nil, "audiences that mean this apiserver (default the issuers)")
	flags.StringArrayVar(&a.keyFiles, "service-account-key-file", nil, "PEM keys that verify service account tokens; may be repeated")
	flags.StringVar(&a.signingKeyFile, "service-account-signing-key-file", "", "PEM private key that signs service account tokens")
	flags.StringVar(&a.keySetURL, "service-account-jwks-uri", "", "address of the public keys, as the issuer's discovery document gives it")
	flags.BoolVar(&a.lookup, "service-account-lookup", true, "accept a legacy token only while its Secret exists")
	flags.BoolVar(&a.extend, "service-account-extend-token-expiration", true, "let the token injected into a pod live as long as the pod, up to a year")
	flags.DurationVar(&a.maxLifetime, "service-account-max-token-expiration", 0, "longest lifetime that a TokenRequest gets")

	flags.StringVar(&o.oidc.issuer, "oidc-issuer-url", "", "https URL of an OpenID Connect issuer")
	flags.StringVar(&o.oidc.clientID, "oidc-client-id", "", "audience that the issuer's tokens must have")
	flags.StringVar(&o.oidc.caFile, "oidc-ca-file", "", "CAs of the issuer's serving certificate (default the host's)")
	flags.StringVar(&o.oidc.usernameClaim, "oidc-username-claim", "sub", "claim with the user's name")
	flags.StringVar(&o.oidc.usernamePrefix, "oidc-username-prefix", "", `prefix of user names; "-" for none (default the issuer and "#", but none for email)`)
	flags.StringVar(&o.oidc.groupsClaim, "oidc-groups-claim", "", "claim with the user's groups")
	flags.StringVar(&o.oidc.groupsPrefix, "oidc-groups-prefix", "", "prefix of group names")
	flags.StringSliceVar(&o.oidc.algorithms, "oidc-signing-algs", []string{"RS256"}, "signature algorithms to accept")
	flags.StringToStringVar(&o.oidc.requiredClaims, "oidc-required-claim", nil, "claim=value that a token must have; may be repeated")
}

// NewAccounts loads the service account keys.
func NewAccounts(ctx context.Context, o *Options, reg *rest.Registry, log *zap.Logger) (*Accounts, error) {
	a := &o.accounts
	switch {
	case len(a.issuers) == 0 || a.issuers[0] == "" || a.signingKeyFile == "" || len(a.keyFiles) == 0:
		return nil, errors.New("--service-account-issuer, --service-account-key-file and --service-account-signing-key-file are required")
	case a.maxLifetime != 0 && a.maxLifetime < time.Hour:
		return nil, errors.New("--service-account-max-token-expiration must be at least 1h")
	case a.keySetURL != "" && !strings.HasPrefix(a.keySetURL, "https://"):
		return nil, errors.New("--service-account-jwks-uri must be an https URL")
	case len(a.audiences) == 0:
		a.audiences = a.issuers
	}
	load := func() (*accountKeys, error) { return loadAccountKeys(a.signingKeyFile, a.keyFiles) }
	keys, err := reload.Watch(ctx, log, load, append([]string{a.signingKeyFile}, a.keyFiles...)...)
	return &Accounts{
		options: a, keys: keys, log: log,
		accounts: rest.ClientFor[corev1.ServiceAccount](reg), pods: rest.ClientFor[corev1.Pod](reg),
		secrets: rest.ClientFor[corev1.Secret](reg), nodes: rest.ClientFor[corev1.Node](reg),
	}, err
}

// New builds the configured ways to authenticate. Their files are reloaded until ctx ends.
func New(ctx context.Context, o *Options, reg *rest.Registry, accounts *Accounts, log *zap.Logger) (_ *Authenticator, err error) {
	a := &Authenticator{frontProxy: &o.proxy, revocations: followRevocations(ctx, reg)}
	if o.clientCAFile != "" {
		if a.clientCA, err = newAuthority(ctx, o.clientCAFile, log); err != nil {
			return nil, err
		}
	}
	if o.proxyCAFile != "" {
		if a.frontProxy.ca, err = newAuthority(ctx, o.proxyCAFile, log); err != nil {
			return nil, err
		}
	}
	if a.structured, err = (&structuredLoader{Options: o, log: log}).watch(ctx); err != nil {
		return nil, err
	}
	sources, err := o.tokenSources(ctx, reg, accounts, a.structured, log)
	a.tokens = &tokenChain{sources: sources, audiences: o.accounts.audiences, known: cache.NewLRUExpireCache(tokenCacheSize)}
	return a, err
}

// tokenSources are in upstream's order. The webhook comes last, so it never sees a token that we accept.
func (o *Options) tokenSources(ctx context.Context, reg *rest.Registry, accounts *Accounts, config *reload.Value[structured], log *zap.Logger) (sources []tokenSource, _ error) {
	if o.tokenFile != "" {
		source, err := tokenFile(ctx, o.tokenFile, log)
		if err != nil {
			return nil, err
		}
		sources = append(sources, source)
	}
	sources = append(sources, accounts.review)
	if o.bootstrapTokens {
		sources = append(sources, bootstrapTokens(reg))
	}
	sources = append(sources, func(ctx context.Context, token bearer) (tokenResult, error) {
		if p := config.Get().providers[token.issuer]; p != nil {
			return p.review(ctx, token)
		}
		return tokenResult{}, nil
	})
	if o.webhookFile != "" {
		source, err := tokenWebhook(o.webhookFile, o.webhookVersion, o.webhookTTL)
		if err != nil {
			return nil, err
		}
		sources = append(sources, source)
	}
	return sources, nil
}
