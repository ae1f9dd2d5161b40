package authn

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"go.uber.org/zap"
	certutil "k8s.io/client-go/util/cert"
)

const (
	providerTimeout = 10 * time.Second
	// keySetLifetime is how long a key that its provider has withdrawn may still be believed.
	keySetLifetime = time.Hour
	// fetchPause keeps forged tokens, each of which makes us fetch the keys anew, from flooding the provider.
	fetchPause = time.Second
	// Old keys serve through the provider's outage, and are tried for this often.
	outageRetry = time.Minute
)

var errSignature = errors.New("none of the issuer's keys has signed it")

// keySource says where an issuer's keys come from.
type keySource struct{ issuer, discoveryURL, authority string }

// A keySet is the public keys of one outside issuer. It fetches them on first use, so an issuer that is
// down delays no start.
//
// Invariants: only a fetch that succeeds replaces the keys, and a token that they verify never waits for one.
type keySet struct {
	keySource
	client *http.Client
	log    *zap.Logger

	mu             sync.Mutex
	keys           []jose.JSONWebKey
	fetched, tried time.Time
	failure        error         // of the last fetch
	fetching       chan struct{} // nil unless a fetch is under way, at whose end it is closed
}

func newKeySet(source keySource, log *zap.Logger) (_ *keySet, err error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{}, IdleConnTimeout: time.Minute}
	if source.authority != "" {
		transport.TLSClientConfig.RootCAs, err = certutil.NewPoolFromBytes([]byte(source.authority))
	}
	return &keySet{keySource: source, client: &http.Client{Timeout: providerTimeout, Transport: onlyHTTPS{transport}}, log: log}, err
}

// onlyHTTPS also binds redirects, and the address of the keys, which the provider gives.
type onlyHTTPS struct{ next http.RoundTripper }

func (o onlyHTTPS) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Scheme != "https" {
		return nil, fmt.Errorf("%s is not an https URL", r.URL.Redacted())
	}
	return o.next.RoundTrip(r)
}

// verify returns the payload of a token that the issuer has signed.
func (s *keySet) verify(ctx context.Context, signed *jose.JSONWebSignature) ([]byte, error) {
	keys, _ := s.current()
	if payload, err := verifyWithAny(signed, keys); err == nil {
		return payload, nil
	}
	s.mu.Lock()
	done := s.refresh() // the issuer may have a new key
	s.mu.Unlock()
	select {
	case <-done:
	case <-ctx.Done():
		return nil, fmt.Errorf("%w: waiting for the issuer's keys: %w", ErrUndecided, ctx.Err())
	}
	keys, failure := s.current()
	payload, err := verifyWithAny(signed, keys)
	id := signed.Signatures[0].Header.KeyID
	if err != nil && failure != nil && !slices.ContainsFunc(keys, func(key jose.JSONWebKey) bool { return key.KeyID == id }) {
		return nil, fmt.Errorf("%w: fetching the issuer's keys: %w", ErrUndecided, failure)
	}
	return payload, err
}

func verifyWithAny(signed *jose.JSONWebSignature, keys []jose.JSONWebKey) ([]byte, error) {
	for _, key := range keys {
		if id := signed.Signatures[0].Header.KeyID; id != "" && id != key.KeyID {
			continue
		}
		if payload, err := signed.Verify(key); err == nil {
			return payload, nil
		}
	}
	return nil, errSignature
}

// current returns the keys at hand and the error of the last fetch. If they are old it has them renewed.
func (s *keySet) current() ([]jose.JSONWebKey, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys != nil && time.Since(s.fetched) > keySetLifetime && time.Since(s.tried) > outageRetry {
		s.refresh()
	}
	return s.keys, s.failure
}

// refresh starts a fetch unless one is under way, and returns the channel that tells of its end. The
// caller holds mu. The fetch serves all who wait, so only its own timeouts end it.
func (s *keySet) refresh() <-chan struct{} {
	if s.fetching != nil {
		return s.fetching
	}
	s.fetching = make(chan struct{})
	pause := time.Until(s.tried.Add(fetchPause))
	go func() {
		time.Sleep(pause)
		keys, err := s.fetch()
		s.mu.Lock()
		defer s.mu.Unlock()
		if err != nil && s.failure == nil {
			s.log.Warn("cannot fetch an issuer's keys; those that are known stay in use", zap.String("issuer", s.issuer), zap.Error(err))
		}
		if s.tried, s.failure = time.Now(), err; err == nil {
			s.keys, s.fetched = keys, s.tried
		}
		close(s.fetching)
		s.fetching = nil
	}()
	return s.fetching
}

func (s *keySet) fetch() (keys []jose.JSONWebKey, _ error) {
	address := s.discoveryURL
	if address == "" {
		address = strings.TrimSuffix(s.issuer, "/") + "/.well-known/openid-configuration"
	}
	document, err := getJSON[issuerDocument](s.client, address)
	if err != nil {
		return nil, err
	}
	if document.Issuer != s.issuer {
		return nil, fmt.Errorf("%s describes the issuer %q", address, document.Issuer)
	}
	set, err := getJSON[struct{ Keys []json.RawMessage }](s.client, document.KeySet)
	if err != nil {
		return nil, err
	}
	for _, raw := range set.Keys {
		var key jose.JSONWebKey
		if key.UnmarshalJSON(raw) == nil && key.IsPublic() && key.Use != "enc" { // a key of an unknown kind must not cost the others
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no public signing key", document.KeySet)
	}
	return keys, nil
}

func getJSON[T any](client *http.Client, address string) (document T, _ error) {
	response, err := client.Get(address)
	if err != nil {
		return document, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return document, fmt.Errorf("%s answered with status %d", address, response.StatusCode)
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&document); err != nil {
		return document, fmt.Errorf("%s: %w", address, err)
	}
	return document, nil
}
