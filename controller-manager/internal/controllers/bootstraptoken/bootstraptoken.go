// Package bootstraptoken signs the public cluster-info ConfigMap with each bootstrap token, so that a
// joining node can trust it, and deletes the tokens that have expired.
package bootstraptoken

import (
	"fmt"
	"maps"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	tokenapi "k8s.io/cluster-bootstrap/token/api"
	"k8s.io/cluster-bootstrap/token/jws"
	"k8s.io/cluster-bootstrap/util/secrets"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
)

func isToken(secret *corev1.Secret) bool {
	return secret.Namespace == metav1.NamespaceSystem && secret.Type == corev1.SecretTypeBootstrapToken
}

// expired plans the key again for when the token will be. A time that cannot be read has passed, as for the apiserver.
func expired(p *loop.Plan, token *corev1.Secret) bool {
	expiration := secrets.GetData(token, tokenapi.BootstrapTokenExpirationKey)
	at, err := time.Parse(time.RFC3339, expiration)
	return expiration != "" && (err != nil || p.Due(at))
}

// SetupSigner makes c the signer of cluster-info.
func SetupSigner(c *loop.Controller) {
	key := api.Named[*corev1.ConfigMap](metav1.NamespacePublic, tokenapi.ConfigMapClusterInfo)
	configMaps, all := loop.Read[*corev1.ConfigMap](c), loop.Read[*corev1.Secret](c)
	configMaps.OnEither(func(cm *corev1.ConfigMap) {
		if api.RefOf(cm) == key {
			c.Enqueue(key)
		}
	})
	all.OnEither(func(secret *corev1.Secret) {
		if isToken(secret) {
			c.Enqueue(key)
		}
	})
	c.Plan = func(p *loop.Plan, _ api.Ref) {
		if info := configMaps.Get(key.Namespace, key.Name); info != nil && info.Data[tokenapi.KubeConfigKey] != "" {
			sign(p, info, all.Filter(metav1.NamespaceSystem, isToken))
		}
	}
}

func sign(p *loop.Plan, info *corev1.ConfigMap, tokens []*corev1.Secret) {
	next := info.DeepCopy()
	maps.DeleteFunc(next.Data, func(key, _ string) bool { return strings.HasPrefix(key, tokenapi.JWSSignatureKeyPrefix) })
	for _, token := range tokens {
		if secrets.GetData(token, tokenapi.BootstrapTokenUsageSigningKey) != "true" || expired(p, token) {
			continue
		}
		id, secret := secrets.GetData(token, tokenapi.BootstrapTokenIDKey), secrets.GetData(token, tokenapi.BootstrapTokenSecretKey)
		if named, ok := secrets.ParseName(token.Name); !ok || named != id || secret == "" {
			p.WarnAbout(token, "InvalidToken", "A token needs a token-secret, and the name bootstrap-token-ID where ID is its token-id")
			continue
		}
		signature, err := jws.ComputeDetachedSignature(info.Data[tokenapi.KubeConfigKey], id, secret)
		if err != nil {
			p.Fail(fmt.Errorf("signing with token %s: %w", id, err))
			continue
		}
		next.Data[tokenapi.JWSSignatureKeyPrefix+id] = signature
	}
	p.Update(info, next)
}

// SetupCleaner makes c the controller that deletes expired tokens.
func SetupCleaner(c *loop.Controller) {
	loop.For(c, func(p *loop.Plan, secret *corev1.Secret) {
		if isToken(secret) && secret.DeletionTimestamp == nil && expired(p, secret) {
			p.Delete(secret, loop.Unchanged)
		}
	})
}
