package authn

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/authentication/user"
)

// A good token is believed this long without another look: so long it outlives the pod, Secret or
// service account that it is bound to.
const (
	tokenCacheTTL  = time.Second
	tokenCacheSize = 16384
)

// A bearer is a token under review.
type bearer struct {
	raw       string
	issuer    string   // unverified; empty unless it is a JWT
	audiences []string // it must be meant for one of these
}

type tokenResult struct {
	user *user.DefaultInfo // nil if the token is of another source's kind
	// audiences are those asked for that the token is meant for. A source that knows no audiences
	// leaves them out, and its tokens are good only for the apiserver.
	audiences []string
	expires   time.Time // zero if unknown
}

type tokenSource func(ctx context.Context, token bearer) (tokenResult, error)

// tokenChain asks each source in turn.
type tokenChain struct {
	sources   []tokenSource
	audiences []string // the apiserver's own
	known     *cache.LRUExpireCache
}

func (c *tokenChain) review(ctx context.Context, raw string, audiences []string) (tokenResult, error) {
	if len(audiences) == 0 {
		audiences = c.audiences
	}
	type cacheKey struct {
		token     [sha256.Size]byte
		audiences string
	}
	key := cacheKey{sha256.Sum256([]byte(raw)), strings.Join(audiences, "\x00")}
	if result, ok := c.known.Get(key); ok {
		return result.(tokenResult), nil
	}

	token, failure := bearer{raw: raw, issuer: unverifiedIssuer(raw), audiences: audiences}, error(nil)
	for _, source := range c.sources {
		result, err := source(ctx, token)
		if err != nil || result.user == nil {
			failure = errors.Join(failure, err)
			continue
		}
		if result.audiences == nil {
			if result.audiences = common(audiences, c.audiences); len(result.audiences) == 0 && len(audiences) > 0 {
				failure = errors.Join(failure, errors.New("the token is good only for the apiserver's own audiences"))
				continue
			}
		}
		result.user = authenticated(result.user)
		ttl := tokenCacheTTL
		if !result.expires.IsZero() {
			ttl = min(ttl, time.Until(result.expires))
		}
		c.known.Add(key, result, ttl)
		return result, nil
	}
	if failure == nil {
		failure = errors.New("the bearer token is not known")
	}
	return tokenResult{}, failure
}

// common returns the items of wanted that offered has too.
func common(wanted, offered []string) []string {
	return slices.DeleteFunc(slices.Clone(wanted), func(item string) bool { return !slices.Contains(offered, item) })
}

// unverifiedIssuer serves only to pick the source that will verify the token.
func unverifiedIssuer(token string) string {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 {
		return ""
	}
	var claims struct {
		Issuer string `json:"iss"`
	}
	if payload, err := base64.RawURLEncoding.DecodeString(parts[1]); err != nil || json.Unmarshal(payload, &claims) != nil {
		return ""
	}
	return claims.Issuer
}
