package serve

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	authzv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"kermo.dev/staging/kube"
)

const (
	cachedReviews = 1024
	reviewTimeout = 10 * time.Second
)

// AnonymousUser is the name of a caller without credentials.
const AnonymousUser = "system:anonymous"

// An Authenticator finds out who sent a request.
type Authenticator struct {
	clientCAs func() *x509.CertPool
	conn      *kube.Conn
	ttl       time.Duration
	reviews   *cache.LRUExpireCache
	revoked   *revokedList // nil if revocations are not heeded
}

// NewAuthenticator accepts client certificates under clientCAs, and bearer tokens that the API at
// conn vouches for, which it remembers for ttl. Either may be nil, to accept none of that kind.
func NewAuthenticator(clientCAs func() *x509.CertPool, conn *kube.Conn, ttl time.Duration) *Authenticator {
	return &Authenticator{clientCAs: clientCAs, conn: conn, ttl: ttl, reviews: cache.NewLRUExpireCache(cachedReviews)}
}

// Authenticate returns the caller, AnonymousUser if there are no credentials, and an error (answer
// 401) if there are bad ones.
func (a *Authenticator) Authenticate(r *http.Request) (user authnv1.UserInfo, err error) {
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 && a.clientCAs != nil {
		if user, err = a.byCertificate(r.TLS.PeerCertificates); err == nil {
			return user, nil
		}
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if strings.EqualFold(scheme, "bearer") && token != "" && a.conn != nil {
		return a.byToken(r.Context(), strings.TrimSpace(token))
	}
	if err != nil {
		return user, err
	}
	return authnv1.UserInfo{Username: AnonymousUser, Groups: []string{"system:unauthenticated"}}, nil
}

func (a *Authenticator) byCertificate(chain []*x509.Certificate) (user authnv1.UserInfo, err error) {
	options := x509.VerifyOptions{Roots: a.clientCAs(), Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if options.Roots == nil { // nil would mean the system's roots
		return user, errors.New("no client CA is known yet")
	}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	verified, err := chain[0].Verify(options)
	if err != nil {
		return user, fmt.Errorf("verifying the client certificate: %w", err)
	}
	if err := a.revoked.check(verified); err != nil {
		return user, err
	}
	subject := chain[0].Subject
	if subject.CommonName == "" {
		return user, errors.New("the client certificate has no common name")
	}
	return authnv1.UserInfo{Username: subject.CommonName, Groups: append([]string{"system:authenticated"}, subject.Organization...)}, nil
}

func (a *Authenticator) byToken(ctx context.Context, token string) (authnv1.UserInfo, error) {
	key := sha256.Sum256([]byte(token))
	cached, _ := a.reviews.Get(key)
	status, ok := cached.(authnv1.TokenReviewStatus)
	if !ok {
		ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
		defer cancel()
		review, err := kube.For[authnv1.TokenReview](a.conn).Create(ctx, &authnv1.TokenReview{Spec: authnv1.TokenReviewSpec{Token: token}})
		if err != nil {
			return authnv1.UserInfo{}, fmt.Errorf("having the token reviewed: %w", err)
		}
		status = review.Status
		a.reviews.Add(key, status, a.ttl)
	}
	if !status.Authenticated {
		return authnv1.UserInfo{}, errors.New("the API server does not accept the token")
	}
	return status.User, nil
}

// An Authorizer asks the API whether a user may do something, and remembers the answers.
type Authorizer struct {
	client                authzClient
	allowedTTL, deniedTTL time.Duration
	reviews               *cache.LRUExpireCache
}

type authzClient = kube.Client[authzv1.SubjectAccessReview]

// NewAuthorizer returns an authorizer that sends SubjectAccessReviews to conn.
func NewAuthorizer(conn *kube.Conn, allowedTTL, deniedTTL time.Duration) *Authorizer {
	return &Authorizer{kube.For[authzv1.SubjectAccessReview](conn), allowedTTL, deniedTTL, cache.NewLRUExpireCache(cachedReviews)}
}

// Authorize reports whether user may do what the ResourceAttributes or NonResourceAttributes of
// action describe.
func (a *Authorizer) Authorize(ctx context.Context, user authnv1.UserInfo, action authzv1.SubjectAccessReviewSpec) (bool, error) {
	action.User, action.UID, action.Groups = user.Username, user.UID, user.Groups
	action.Extra = map[string]authzv1.ExtraValue{}
	for key, values := range user.Extra {
		action.Extra[key] = authzv1.ExtraValue(values)
	}
	encoded, err := action.Marshal()
	if err != nil {
		return false, err
	}
	key := sha256.Sum256(encoded)
	if allowed, ok := a.reviews.Get(key); ok {
		return allowed.(bool), nil
	}
	ctx, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	review, err := a.client.Create(ctx, &authzv1.SubjectAccessReview{Spec: action})
	if err != nil {
		return false, fmt.Errorf("having the access of %s reviewed: %w", user.Username, err)
	}
	ttl := a.deniedTTL
	if review.Status.Allowed {
		ttl = a.allowedTTL
	}
	a.reviews.Add(key, review.Status.Allowed, ttl)
	return review.Status.Allowed, nil
}
