package serviceaccount

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"

	"github.com/go-jose/go-jose/v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// NewSigner returns the signer of long-lived tokens, whose key ID is the one by which apiservers know the key.
func NewSigner(key crypto.Signer) (jose.Signer, error) {
	var algorithm jose.SignatureAlgorithm
	switch key := key.(type) {
	case *rsa.PrivateKey:
		algorithm = jose.RS256
	case *ecdsa.PrivateKey:
		algorithm = map[int]jose.SignatureAlgorithm{256: jose.ES256, 384: jose.ES384, 521: jose.ES512}[key.Params().BitSize]
	default:
		return nil, fmt.Errorf("a key of type %T cannot sign tokens: use RSA or ECDSA", key)
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	id := sha256.Sum256(public)
	return jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: jose.JSONWebKey{Key: key, KeyID: base64.RawURLEncoding.EncodeToString(id[:])}}, nil)
}

type tokens struct {
	accounts cache.Of[*corev1.ServiceAccount]
	signer   jose.Signer
	rootCA   []byte
}

// SetupTokens makes c the controller that fills in token Secrets, and deletes those whose account is gone.
func SetupTokens(c *loop.Controller, signer jose.Signer, rootCA []byte) {
	t := tokens{loop.Read[*corev1.ServiceAccount](c), signer, rootCA}
	secrets := loop.For(c, t.plan)
	t.accounts.OnEither(func(account *corev1.ServiceAccount) {
		loop.EnqueueAll(c, secrets.Filter(account.Namespace, func(s *corev1.Secret) bool { return s.Annotations[corev1.ServiceAccountNameKey] == account.Name }))
	})
}

func (t tokens) plan(p *loop.Plan, secret *corev1.Secret) {
	if secret.Type != corev1.SecretTypeServiceAccountToken || secret.DeletionTimestamp != nil {
		return
	}
	name, uid := secret.Annotations[corev1.ServiceAccountNameKey], secret.Annotations[corev1.ServiceAccountUIDKey]
	isOwner := func(account metav1.Object) bool { return uid == "" || uid == string(account.GetUID()) }
	account := t.accounts.Get(secret.Namespace, name)
	if account == nil || !isOwner(account) {
		if live, ok := p.Lookup(api.Named[*corev1.ServiceAccount](secret.Namespace, name)); ok && (live == nil || !isOwner(live)) {
			p.Delete(secret, loop.Unchanged)
		}
		return
	}

	next := secret.DeepCopy()
	if next.Data == nil {
		next.Data = map[string][]byte{}
	}
	next.Annotations[corev1.ServiceAccountUIDKey] = string(account.UID)
	next.Data[corev1.ServiceAccountNamespaceKey] = []byte(secret.Namespace)
	if len(t.rootCA) > 0 {
		next.Data[corev1.ServiceAccountRootCAKey] = t.rootCA
	}
	if len(next.Data[corev1.ServiceAccountTokenKey]) == 0 {
		token, err := t.sign(account, secret)
		if err != nil {
			p.Fail(fmt.Errorf("signing a token: %w", err))
			return
		}
		next.Data[corev1.ServiceAccountTokenKey] = []byte(token)
	}
	p.Update(secret, next)
}

func (t tokens) sign(account *corev1.ServiceAccount, secret *corev1.Secret) (string, error) {
	const prefix = "kubernetes.io/serviceaccount/"
	claims, err := json.Marshal(map[string]string{
		"iss": "kubernetes/serviceaccount", "sub": "system:serviceaccount:" + account.Namespace + ":" + account.Name,
		prefix + "namespace": account.Namespace, prefix + "secret.name": secret.Name,
		prefix + "service-account.name": account.Name, prefix + "service-account.uid": string(account.UID),
	})
	if err != nil {
		return "", err
	}
	signed, err := t.signer.Sign(claims)
	if err != nil {
		return "", err
	}
	return signed.CompactSerialize()
}
