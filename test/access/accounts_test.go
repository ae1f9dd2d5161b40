package access

import (
	"crypto/ecdsa"
	"encoding/json"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/test/internal/harness"
)

func requestToken(client *kubernetes.Clientset, namespace string, spec authenticationv1.TokenRequestSpec) outcome[string] {
	reply, err := client.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, "default", &authenticationv1.TokenRequest{Spec: spec}, create)
	return do(reply.Status.Token, err)
}

func boundTo(kind string, obj metav1.Object) authenticationv1.TokenRequestSpec {
	return authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: kind, Name: obj.GetName(), UID: obj.GetUID()}}
}

func TestATokenDiesWithWhatItIsBoundTo(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "bound")
	core := admin.CoreV1()
	pod := do(core.Pods(ns).Create(ctx, newPod("p"), create)).must(t)
	secret := do(core.Secrets(ns).Create(ctx, &corev1.Secret{ObjectMeta: named("s")}, create)).must(t)
	node := do(core.Nodes().Create(ctx, &corev1.Node{ObjectMeta: named("bound")}, create)).must(t)
	for _, test := range []struct {
		spec   authenticationv1.TokenRequestSpec
		delete func() error
	}{
		{boundTo("Pod", pod), func() error { return core.Pods(ns).Delete(ctx, "p", remove) }},
		{boundTo("Secret", secret), func() error { return core.Secrets(ns).Delete(ctx, "s", remove) }},
		{boundTo("Node", node), func() error { return core.Nodes().Delete(ctx, "bound", remove) }},
		{authenticationv1.TokenRequestSpec{}, func() error { return core.ServiceAccounts(ns).Delete(ctx, "default", remove) }},
	} {
		// Two, because a token that has been used is remembered for a while.
		used, unused := requestToken(admin, ns, test.spec).must(t), requestToken(admin, ns, test.spec).must(t)
		user := whoIs(t, withToken(c.APIServer, used)).must(t)
		equal(t, "name", user.Username, "system:serviceaccount:bound:default")
		equal(t, "groups", user.Groups, []string{"system:serviceaccounts", "system:serviceaccounts:bound", "system:authenticated"})
		harness.Must(t, test.delete())
		harness.Eventually(t, "the token is refused", func() error { return whoIs(t, withToken(c.APIServer, unused)).is(401) })
	}
}

func TestATokenIsGoodOnlyForItsAudience(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "audience")
	token := requestToken(admin, ns, authenticationv1.TokenRequestSpec{Audiences: []string{"vault"}}).must(t)
	review := func(audiences ...string) authenticationv1.TokenReviewStatus {
		question := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token, Audiences: audiences}}
		return do(admin.AuthenticationV1().TokenReviews().Create(ctx, question, create)).must(t).Status
	}
	equal(t, "audiences", review("other", "vault").Audiences, []string{"vault"})
	equal(t, "authenticated for another", review("other").Authenticated, false)
	equal(t, "authenticated for the API", review().Authenticated, false)
	whoIs(t, withToken(c.APIServer, token)).fails(t, 401)

	requestToken(admin, ns, authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(60))}).fails(t, 422, "spec.expirationSeconds")
	requestToken(admin, "default-less", authenticationv1.TokenRequestSpec{}).fails(t, 404)
	pod := do(admin.CoreV1().Pods(ns).Create(ctx, newPod("p"), create)).must(t)
	requestToken(admin, ns, boundTo("ConfigMap", pod)).fails(t, 400)
	pod.UID = "earlier"
	requestToken(admin, ns, boundTo("Pod", pod)).fails(t, 409)
}

func TestOthersCanVerifyATokenWithThePublishedKeys(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "published")
	spec := boundTo("Pod", do(admin.CoreV1().Pods(ns).Create(ctx, newPod("p"), create)).must(t))
	spec.ExpirationSeconds = new(int64(3607))
	token := requestToken(admin, ns, spec).must(t)

	var document struct{ Issuer string }
	var keys jose.JSONWebKeySet
	harness.Must(t, json.Unmarshal([]byte(send(t, withToken(c.APIServer, token), "GET", "/.well-known/openid-configuration", "").body), &document))
	harness.Must(t, json.Unmarshal([]byte(send(t, withToken(c.APIServer, token), "GET", "/openid/v1/jwks", "").body), &keys))
	var claims jwt.Claims
	var raw map[string]any
	harness.Must(t, do(jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.RS256})).must(t).Claims(keys, &claims, &raw))
	equal(t, "issuer", claims.Issuer, document.Issuer)
	equal[any](t, "audience", raw["aud"], []any{document.Issuer})
	equal(t, "lifetime of an injected token", claims.Expiry.Time().Sub(claims.IssuedAt.Time()), 365*24*time.Hour)
}

// sign makes a token as a holder of the cluster's signing key could.
func sign(t *testing.T, c *harness.Cluster, claims map[string]any) string {
	key := do(keyutil.PrivateKeyFromFile(c.PKI("sa.key"))).must(t)
	signer := do(jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: key}, nil)).must(t)
	return do(jwt.Signed(signer).Claims(claims).Serialize()).must(t)
}

func TestExpiredAndLegacyTokens(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "legacy")
	account := do(admin.CoreV1().ServiceAccounts(ns).Get(ctx, "default", get)).must(t)
	const issuer, subject = "https://kubernetes.default.svc.cluster.local", "system:serviceaccount:legacy:default"
	expiring := func(in time.Duration) string {
		return sign(t, c, map[string]any{
			"iss": issuer, "aud": issuer, "sub": subject, "exp": time.Now().Add(in).Unix(),
			"kubernetes.io": map[string]any{"namespace": ns, "serviceaccount": map[string]any{"name": "default", "uid": account.UID}},
		})
	}
	whoIs(t, withToken(c.APIServer, expiring(time.Hour))).must(t)
	whoIs(t, withToken(c.APIServer, expiring(-time.Hour))).fails(t, 401)

	const prefix = "kubernetes.io/serviceaccount/"
	legacy := sign(t, c, map[string]any{
		"iss": "kubernetes/serviceaccount", "sub": subject, prefix + "namespace": ns, prefix + "secret.name": "old",
		prefix + "service-account.name": "default", prefix + "service-account.uid": account.UID,
	})
	whoIs(t, withToken(c.APIServer, legacy)).fails(t, 401)
	do(admin.CoreV1().Secrets(ns).Create(ctx, &corev1.Secret{ObjectMeta: named("old"), StringData: map[string]string{"token": legacy}}, create)).must(t)
	harness.Eventually(t, "the token works once its Secret holds it", func() error { return whoIs(t, withToken(c.APIServer, legacy)).err })
	if labels := do(admin.CoreV1().Secrets(ns).Get(ctx, "old", get)).must(t).Labels; labels["kubernetes.io/legacy-token-last-used"] == "" {
		t.Errorf("the use was not noted: %v", labels)
	}
}

func TestTheSigningKeyRotatesWithoutARestart(t *testing.T) {
	t.Parallel()
	c := start(t, harness.Kermo)
	admin := c.Client(t)
	ns := newNamespace(t, admin, "rotation")
	issue := func() string { return requestToken(admin, ns, authenticationv1.TokenRequestSpec{}).must(t) }
	early, unused := issue(), issue()

	next := do(keyutil.MakeEllipticPrivateKeyPEM()).must(t)
	harness.WriteFile(t, c.PKI("sa.pub"), slices.Concat(do(os.ReadFile(c.PKI("sa.pub"))).must(t), next))
	harness.WriteFile(t, c.PKI("sa.key"), next)
	public := &do(keyutil.ParsePrivateKeyPEM(next)).must(t).(*ecdsa.PrivateKey).PublicKey
	harness.Eventually(t, "the new key signs", func() error {
		token, err := jwt.ParseSigned(issue(), []jose.SignatureAlgorithm{jose.ES256})
		if err != nil {
			return err
		}
		return token.Claims(public, &jwt.Claims{})
	})
	whoIs(t, withToken(c.APIServer, early)).must(t)

	harness.WriteFile(t, c.PKI("sa.pub"), next)
	harness.Eventually(t, "the old key is withdrawn", func() error {
		var keys jose.JSONWebKeySet
		harness.Must(t, json.Unmarshal([]byte(send(t, c.Config(), "GET", "/openid/v1/jwks", "").body), &keys))
		return holds(len(keys.Keys) == 1, "%d keys", len(keys.Keys))
	})
	whoIs(t, withToken(c.APIServer, unused)).fails(t, 401)
	whoIs(t, withToken(c.APIServer, issue())).must(t)
}
