package authn

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/time/rate"
	"k8s.io/apiserver/pkg/apis/apiserver"
	authenticationcel "k8s.io/apiserver/pkg/authentication/cel"
	certutil "k8s.io/client-go/util/cert"
)

const (
	providerTimeout = 10 * time.Second
	// keySetLifetime is how long a key that its provider has withdrawn may still be believed.
	keySetLifetime = time.Hour
)

var oidcAlgorithms = []string{oidc.RS256, oidc.RS384, oidc.RS512, oidc.ES256, oidc.ES384, oidc.ES512, oidc.PS256, oidc.PS384, oidc.PS512}

// A provider accepts the JWTs of one outside issuer. It looks the issuer up on first use, so one that
// is down delays no start and holds up nobody else's tokens.
type provider struct {
	config      apiserver.JWTAuthenticator
	expressions authenticationcel.CELMapper
	algorithms  []string
	client      *http.Client

	mu        sync.Mutex
	verifier  *oidc.IDTokenVerifier
	failure   error
	nextTry   time.Time
	refreshed time.Time
}

func newProvider(config apiserver.JWTAuthenticator, expressions authenticationcel.CELMapper, algorithms []string) (*provider, error) {
	if config.Issuer.EgressSelectorType != "" {
		return nil, fmt.Errorf("issuer %s: egressSelectorType is not supported", config.Issuer.URL)
	}
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{}, IdleConnTimeout: time.Minute}
	if pem := config.Issuer.CertificateAuthority; pem != "" {
		var err error
		if transport.TLSClientConfig.RootCAs, err = certutil.NewPoolFromBytes([]byte(pem)); err != nil {
			return nil, err
		}
	}
	client := &http.Client{Timeout: providerTimeout, Transport: paced{transport, rate.NewLimiter(1, 5)}}
	return &provider{config: config, expressions: expressions, algorithms: algorithms, client: client}, nil
}

// paced keeps forged tokens, each of which makes us fetch the keys anew, from flooding the provider.
type paced struct {
	next    http.RoundTripper
	limiter *rate.Limiter
}

func (p paced) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" {
		return nil, fmt.Errorf("%s is not an https URL", r.URL.Redacted())
	}
	if err := p.limiter.Wait(r.Context()); err != nil {
		return nil, err
	}
	return p.next.RoundTrip(r)
}

func (p *provider) review(ctx context.Context, token bearer) (none tokenResult, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("a token of %s: %w", p.config.Issuer.URL, err)
		}
	}()
	verifier, err := p.currentVerifier()
	if err != nil {
		return none, err
	}
	verified, err := verifier.Verify(ctx, token.raw)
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

func (p *provider) currentVerifier() (*oidc.IDTokenVerifier, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.refreshed) > keySetLifetime && time.Now().After(p.nextTry) {
		var keySetURL string
		if keySetURL, p.failure = p.discover(); p.failure == nil {
			keys := oidc.NewRemoteKeySet(oidc.ClientContext(context.Background(), p.client), keySetURL)
			p.verifier = oidc.NewVerifier(p.config.Issuer.URL, keys, &oidc.Config{SkipClientIDCheck: true, SupportedSigningAlgs: p.algorithms})
			p.refreshed = time.Now()
		} else if p.verifier != nil { // the keys that we have serve through the provider's outage
			p.nextTry = time.Now().Add(5 * time.Minute)
		} else {
			p.nextTry = time.Now().Add(time.Second)
		}
	}
	if p.verifier == nil {
		return nil, fmt.Errorf("looking up the issuer: %w", p.failure)
	}
	return p.verifier, nil
}

// discover returns the address of the provider's keys. The library can do so only at the standard path.
func (p *provider) discover() (string, error) {
	address := p.config.Issuer.DiscoveryURL
	if address == "" {
		address = strings.TrimSuffix(p.config.Issuer.URL, "/") + "/.well-known/openid-configuration"
	}
	response, err := p.client.Get(address)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s answered with status %d", address, response.StatusCode)
	}
	var document issuerDocument
	if err := json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&document); err != nil {
		return "", fmt.Errorf("%s: %w", address, err)
	}
	if document.Issuer != p.config.Issuer.URL {
		return "", fmt.Errorf("%s describes the issuer %q", address, document.Issuer)
	}
	_, err = url.ParseRequestURI(document.KeySet)
	return document.KeySet, err
}
