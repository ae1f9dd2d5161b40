package authn

import (
	"context"
	"crypto/subtle"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	"k8s.io/cluster-bootstrap/util/secrets"
	"k8s.io/cluster-bootstrap/util/tokens"

	"kermo.dev/apiserver/internal/rest"
)

// bootstrapTokens accepts the tokens with which nodes join. Each has a Secret in kube-system.
func bootstrapTokens(reg *rest.Registry) tokenSource {
	client := rest.ClientFor[corev1.Secret](reg)
	// Anyone can make up tokens, so only a few a second are worth a read of etcd.
	misses := rate.NewLimiter(10, 20)
	return func(ctx context.Context, token bearer) (none tokenResult, _ error) {
		id, password, err := tokens.ParseToken(token.raw)
		if err != nil {
			return none, nil
		}
		name := bootstrapapi.BootstrapTokenSecretPrefix + id
		secret, err := client.Cached(ctx, metav1.NamespaceSystem, name)
		if err != nil && (!apierrors.IsNotFound(err) || misses.Allow()) {
			secret, err = lookUpLive(ctx, client, metav1.NamespaceSystem, name)
		}
		if apierrors.IsNotFound(err) {
			return none, nil
		} else if err != nil {
			return none, err
		}
		if secret.Type != bootstrapapi.SecretTypeBootstrapToken || secret.DeletionTimestamp != nil ||
			string(secret.Data[bootstrapapi.BootstrapTokenIDKey]) != id ||
			subtle.ConstantTimeCompare(secret.Data[bootstrapapi.BootstrapTokenSecretKey], []byte(password)) != 1 {
			return none, nil
		}
		left, expired := secrets.GetExpiration(secret, time.Now())
		if expired {
			return none, fmt.Errorf("the bootstrap token %s has expired", id)
		}
		if string(secret.Data[bootstrapapi.BootstrapTokenUsageAuthentication]) != "true" {
			return none, fmt.Errorf("the bootstrap token %s is not meant for authentication", id)
		}
		groups, err := secrets.GetGroups(secret)
		if err != nil {
			return none, fmt.Errorf("the bootstrap token %s: %w", id, err)
		}
		result := tokenResult{user: &user.DefaultInfo{Name: bootstrapapi.BootstrapUserPrefix + id, Groups: groups}}
		if left > 0 {
			result.expires = time.Now().Add(left)
		}
		return result, nil
	}
}

// lookUp reads the cache, and makes sure of an absence: a token may be used the moment that it exists.
// Its error is NotFound or ErrUndecided.
func lookUp[P any](ctx context.Context, client rest.Client[P], namespace, name string) (P, error) {
	if obj, err := client.Cached(ctx, namespace, name); err == nil {
		return obj, nil
	}
	return lookUpLive(ctx, client, namespace, name)
}

func lookUpLive[P any](ctx context.Context, client rest.Client[P], namespace, name string) (P, error) {
	obj, err := client.Get(ctx, namespace, name)
	if err != nil && !apierrors.IsNotFound(err) {
		err = fmt.Errorf("%w: %w", ErrUndecided, err)
	}
	return obj, err
}
