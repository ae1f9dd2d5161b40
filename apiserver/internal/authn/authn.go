// Package authn finds out who makes a request: from a client certificate, a front proxy's headers or
// a bearer token. It also issues the tokens of service accounts.
//
// Credentials that are presented and fail are never treated as absent, and no error or log line of
// this package holds a token.
package authn

import (
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/reload"
)

// ErrUndecided marks a failure of the server, not of the credentials: the client should try again.
var ErrUndecided = errors.New("the credentials cannot be checked at present")

// An Identity is the outcome of authentication.
type Identity struct {
	User user.Info
	// certificates are the revocation keys of the chain that vouched for User, if one did.
	certificates []string
}

// Authenticator is all the configured ways to authenticate.
type Authenticator struct {
	clientCA    *authority // nil if not configured
	frontProxy  *frontProxy
	revocations *revocations
	tokens      *tokenChain
	structured  *reload.Value[structured]
}

var anonymous = &user.DefaultInfo{Name: user.Anonymous, Groups: []string{user.AllUnauthenticated}}

// Authenticate identifies the caller of r, and removes the headers that carry or claim an identity,
// so that they never reach a pod or an aggregated server.
func (a *Authenticator) Authenticate(r *http.Request) (Identity, error) {
	defer a.frontProxy.removeHeaders(r.Header)
	token, tokenErr := takeToken(r.Header)

	identity, err := a.byCertificate(r)
	if identity.User != nil || errors.Is(err, errRevoked) {
		return identity, err
	}
	if token != "" {
		var result tokenResult
		if result, tokenErr = a.tokens.review(r.Context(), token, nil); tokenErr == nil {
			return Identity{User: result.user}, nil
		}
	}
	if err := errors.Join(err, tokenErr); err != nil {
		return Identity{}, err
	}
	if !admitsAnonymous(a.structured.Get().anonymous, r.URL.Path) {
		return Identity{}, errors.New("the request has no credentials")
	}
	return Identity{User: anonymous}, nil
}

// ReviewToken authenticates a token that is meant for one of the audiences, or for the apiserver if
// there are none. It returns those of them that the token is good for.
func (a *Authenticator) ReviewToken(ctx context.Context, token string, audiences []string) (user.Info, []string, error) {
	result, err := a.tokens.review(ctx, token, audiences)
	return result.user, result.audiences, err
}

func (a *Authenticator) byCertificate(r *http.Request) (Identity, error) {
	if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
		return Identity{}, nil
	}
	identity, proxyErr := a.frontProxy.authenticate(r)
	if identity.User == nil && a.clientCA != nil {
		peer := a.clientCA.verify(r)
		if peer.err != nil {
			return Identity{}, errors.Join(proxyErr, peer.err)
		}
		identity = peer.identity
	}
	if identity.User == nil {
		return Identity{}, proxyErr
	}
	if err := a.revocations.check(r, identity.certificates); err != nil {
		return Identity{}, err
	}
	return identity, nil
}

func admitsAnonymous(config apiserver.AnonymousAuthConfig, path string) bool {
	return config.Enabled && (len(config.Conditions) == 0 || slices.Contains(config.Conditions, apiserver.AnonymousAuthCondition{Path: path}))
}

// A browser cannot set headers on a WebSocket, so it sends its token as a subprotocol.
const (
	protocolHeader = "Sec-Websocket-Protocol"
	tokenProtocol  = "base64url.bearer.authorization.k8s.io."
)

// takeToken removes the bearer token from the headers and returns it.
func takeToken(header http.Header) (token string, _ error) {
	if values := header["Authorization"]; len(values) > 0 {
		delete(header, "Authorization")
		if scheme, rest, _ := strings.Cut(strings.TrimSpace(values[0]), " "); strings.EqualFold(scheme, "bearer") {
			token = strings.TrimSpace(rest)
		}
	}
	if len(header[protocolHeader]) == 0 {
		return token, nil
	}
	var others []string
	var err error
	for protocol := range strings.SplitSeq(strings.Join(header[protocolHeader], ","), ",") {
		protocol = strings.TrimSpace(protocol)
		encoded, isToken := strings.CutPrefix(protocol, tokenProtocol)
		if !isToken {
			others = append(others, protocol)
		} else if decoded, decodeErr := base64.RawURLEncoding.DecodeString(encoded); decodeErr != nil {
			err = errors.New("the token in the WebSocket subprotocol is not base64url")
		} else if token == "" {
			token = string(decoded)
		}
	}
	header.Set(protocolHeader, strings.Join(others, ","))
	return token, err
}

// authenticated adds the group that every known user is in.
func authenticated(u *user.DefaultInfo) *user.DefaultInfo {
	if u.Name != user.Anonymous && !slices.Contains(u.Groups, user.AllAuthenticated) && !slices.Contains(u.Groups, user.AllUnauthenticated) {
		u.Groups = append(slices.Clip(u.Groups), user.AllAuthenticated)
	}
	return u
}

// Describe returns a user as the API shows one.
func Describe(u user.Info) authenticationv1.UserInfo {
	info := authenticationv1.UserInfo{Username: u.GetName(), UID: u.GetUID(), Groups: u.GetGroups(), Extra: map[string]authenticationv1.ExtraValue{}}
	for key, values := range u.GetExtra() {
		info.Extra[key] = values
	}
	return info
}
