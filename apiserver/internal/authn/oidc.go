package authn

import (
	"context"
	"fmt"
	"slices"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/go-jose/go-jose/v4"
	"k8s.io/apiserver/pkg/apis/apiserver"
	authenticationcel "k8s.io/apiserver/pkg/authentication/cel"
)

var oidcAlgorithms = []string{oidc.RS256, oidc.RS384, oidc.RS512, oidc.ES256, oidc.ES384, oidc.ES512, oidc.PS256, oidc.PS384, oidc.PS512}

// A provider accepts the JWTs of one outside issuer.
type provider struct {
	config      apiserver.JWTAuthenticator
	expressions authenticationcel.CELMapper
	algorithms  []string
	keys        *keySet
}

// verifiedPayload stands in for the library's key set, whose errors cannot tell an outage from a forgery.
type verifiedPayload []byte

func (p verifiedPayload) VerifySignature(context.Context, string) ([]byte, error) { return p, nil }

func (p *provider) review(ctx context.Context, token bearer) (none tokenResult, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("a token of %s: %w", p.config.Issuer.URL, err)
		}
	}()
	var algorithms []jose.SignatureAlgorithm
	for _, name := range p.algorithms {
		algorithms = append(algorithms, jose.SignatureAlgorithm(name))
	}
	signed, err := jose.ParseSignedCompact(token.raw, algorithms)
	if err != nil {
		return none, err
	}
	payload, err := p.keys.verify(ctx, signed)
	if err != nil {
		return none, err
	}
	config := &oidc.Config{SkipClientIDCheck: true, SupportedSigningAlgs: p.algorithms}
	verified, err := oidc.NewVerifier(p.config.Issuer.URL, verifiedPayload(payload), config).Verify(ctx, token.raw)
	if err != nil {
		return none, err
	}
	if wanted := p.config.Issuer.Audiences; !slices.ContainsFunc(wanted, func(a string) bool { return slices.Contains(verified.Audience, a) }) {
		return none, fmt.Errorf("it is meant for %q, not for %q", verified.Audience, wanted)
	}
	var content tokenClaims
	if err := verified.Claims(&content); err != nil {
		return none, err
	}
	u, err := p.userOf(ctx, content)
	return tokenResult{user: u, expires: verified.Expiry}, err
}
