package authn

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"go.uber.org/zap"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	authenticationcel "k8s.io/apiserver/pkg/authentication/cel"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/serverconfig"
	"kermo.dev/staging/configfile"
)

// structured is what an AuthenticationConfiguration says, or the flags that stand for one.
type structured struct {
	providers map[string]*provider // by issuer
	anonymous apiserver.AnonymousAuthConfig
}

// structuredLoader builds one structured after another.
type structuredLoader struct {
	*Options
	log *zap.Logger
	// keySets are those of the last good one. They outlast a reload, which may come while an issuer is down.
	keySets map[keySource]*keySet
}

func (o *structuredLoader) watch(ctx context.Context) (*reload.Value[structured], error) {
	switch {
	case o.configFile != "" && o.oidc.given(o.flags):
		return nil, errors.New("--authentication-config excludes the --oidc-* flags")
	case o.configFile != "":
		return reload.Watch(ctx, o.log, o.fromFile, o.configFile)
	case o.oidc.caFile != "":
		return reload.Watch(ctx, o.log, o.fromFlags, o.oidc.caFile)
	}
	fixed, err := o.fromFlags()
	return reload.Fixed(fixed), err
}

func (o *structuredLoader) fromFile() (*structured, error) {
	config, err := serverconfig.Load[apiserver.AuthenticationConfiguration](o.configFile)
	if err != nil {
		return nil, err
	}
	if config.Anonymous != nil && o.flags.Changed("anonymous-auth") {
		return nil, fmt.Errorf("%s: its anonymous section excludes --anonymous-auth", o.configFile)
	}
	s, err := o.compile(config, oidcAlgorithms)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", o.configFile, err)
	}
	return s, nil
}

func (o *structuredLoader) fromFlags() (*structured, error) {
	if !o.oidc.given(o.flags) {
		return &structured{anonymous: apiserver.AnonymousAuthConfig{Enabled: o.Anonymous}}, nil
	}
	jwt, err := o.oidc.authenticator()
	if err != nil {
		return nil, err
	}
	s, err := o.compile(&apiserver.AuthenticationConfiguration{JWT: []apiserver.JWTAuthenticator{jwt}}, o.oidc.algorithms)
	if err != nil {
		return nil, fmt.Errorf("the --oidc-* flags: %w", err)
	}
	return s, nil
}

func (o *structuredLoader) compile(config *apiserver.AuthenticationConfiguration, algorithms []string) (*structured, error) {
	compiler := authenticationcel.NewDefaultCompiler()
	if errs := validation.ValidateAuthenticationConfiguration(compiler, config, o.accounts.issuers); len(errs) > 0 {
		return nil, errs.ToAggregate()
	}
	s := &structured{providers: map[string]*provider{}, anonymous: apiserver.AnonymousAuthConfig{Enabled: o.Anonymous}}
	if config.Anonymous != nil {
		s.anonymous = *config.Anonymous
	}
	keySets := map[keySource]*keySet{}
	for _, jwt := range config.JWT {
		expressions, errs := validation.CompileAndValidateJWTAuthenticator(compiler, jwt, o.accounts.issuers)
		if len(errs) > 0 {
			return nil, errs.ToAggregate()
		}
		if jwt.Issuer.EgressSelectorType != "" {
			return nil, fmt.Errorf("issuer %s: egressSelectorType is not supported", jwt.Issuer.URL)
		}
		source := keySource{jwt.Issuer.URL, jwt.Issuer.DiscoveryURL, jwt.Issuer.CertificateAuthority}
		if keySets[source] = o.keySets[source]; keySets[source] == nil {
			var err error
			if keySets[source], err = newKeySet(source, o.log); err != nil {
				return nil, err
			}
		}
		s.providers[jwt.Issuer.URL] = &provider{config: jwt, expressions: expressions, algorithms: algorithms, keys: keySets[source]}
	}
	o.keySets = keySets
	return s, nil
}

func (o *oidcOptions) authenticator() (jwt apiserver.JWTAuthenticator, _ error) {
	if o.issuer == "" || o.clientID == "" {
		return jwt, errors.New("OpenID Connect needs both --oidc-issuer-url and --oidc-client-id")
	}
	if i := slices.IndexFunc(o.algorithms, func(name string) bool { return !slices.Contains(oidcAlgorithms, name) }); i >= 0 {
		return jwt, fmt.Errorf("--oidc-signing-algs: %q is none of %q", o.algorithms[i], oidcAlgorithms)
	}
	jwt.Issuer = apiserver.Issuer{URL: o.issuer, Audiences: []string{o.clientID}}
	if o.caFile != "" {
		pem, err := configfile.ReadText(o.caFile)
		if err != nil {
			return jwt, err
		}
		jwt.Issuer.CertificateAuthority = string(pem)
	}
	prefix := o.usernamePrefix
	if prefix == "-" {
		prefix = ""
	} else if prefix == "" && o.usernameClaim != "email" {
		prefix = o.issuer + "#"
	}
	jwt.ClaimMappings.Username = apiserver.PrefixedClaimOrExpression{Claim: o.usernameClaim, Prefix: &prefix}
	if o.groupsClaim != "" {
		jwt.ClaimMappings.Groups = apiserver.PrefixedClaimOrExpression{Claim: o.groupsClaim, Prefix: &o.groupsPrefix}
	}
	for claim, value := range o.requiredClaims {
		jwt.ClaimValidationRules = append(jwt.ClaimValidationRules, apiserver.ClaimValidationRule{Claim: claim, RequiredValue: value})
	}
	return jwt, nil
}
