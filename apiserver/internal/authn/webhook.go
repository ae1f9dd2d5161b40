package authn

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/callout"
)

const webhookTimeout = 30 * time.Second

// tokenWebhook asks a remote service with a TokenReview, whose two versions look alike, and remembers
// either answer for ttl.
func tokenWebhook(kubeconfig, version string, ttl time.Duration) (tokenSource, error) {
	if version != "v1" && version != "v1beta1" {
		return nil, fmt.Errorf("--authentication-token-webhook-version is %q, and must be v1 or v1beta1", version)
	}
	remote, err := callout.New(kubeconfig, webhookTimeout)
	if err != nil {
		return nil, err
	}
	answers := cache.NewLRUExpireCache(tokenCacheSize)
	return func(ctx context.Context, token bearer) (tokenResult, error) {
		key := [2][sha256.Size]byte{sha256.Sum256([]byte(token.raw)), sha256.Sum256([]byte(strings.Join(token.audiences, "\x00")))}
		if status, ok := answers.Get(key); ok {
			return resultOfReview(status.(authenticationv1.TokenReviewStatus), token, ttl)
		}
		question := &authenticationv1.TokenReview{
			TypeMeta: metav1.TypeMeta{APIVersion: authenticationv1.GroupName + "/" + version, Kind: "TokenReview"},
			Spec:     authenticationv1.TokenReviewSpec{Token: token.raw, Audiences: token.audiences},
		}
		var answer authenticationv1.TokenReview
		switch err := remote.Post(ctx, question, &answer); {
		case errors.Is(err, callout.ErrRefused): // some answer a bad token with 401 or 403, and its holder must fetch a new one
			return tokenResult{}, fmt.Errorf("asking the token webhook: %w", err)
		case err != nil:
			return tokenResult{}, fmt.Errorf("%w: asking the token webhook: %w", ErrUndecided, err)
		}
		answers.Add(key, answer.Status, ttl)
		return resultOfReview(answer.Status, token, ttl)
	}, nil
}

func resultOfReview(status authenticationv1.TokenReviewStatus, token bearer, ttl time.Duration) (tokenResult, error) {
	if !status.Authenticated || status.User.Username == "" {
		return tokenResult{}, nil
	}
	result := tokenResult{
		user:    &user.DefaultInfo{Name: status.User.Username, UID: status.User.UID, Groups: status.User.Groups, Extra: map[string][]string{}},
		expires: time.Now().Add(ttl),
	}
	for key, values := range status.User.Extra {
		result.user.Extra[key] = values
	}
	if len(status.Audiences) > 0 && len(token.audiences) > 0 {
		if result.audiences = common(token.audiences, status.Audiences); len(result.audiences) == 0 {
			return tokenResult{}, errors.New("the token webhook says that the token is meant for another audience")
		}
	}
	return result, nil
}
