package access

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	authenticationv1 "k8s.io/api/authentication/v1"

	"kermo.dev/test/internal/harness"
)

type claims = map[string]any

// An issuer is an OpenID provider on loopback.
type issuer struct {
	url  string
	stop func()
	key  atomic.Pointer[jose.JSONWebKey]
}

func newSigningKey(t *testing.T, id string) *jose.JSONWebKey {
	return &jose.JSONWebKey{Key: do(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)).must(t), KeyID: id, Algorithm: "ES256", Use: "sig"}
}

func startIssuer(t *testing.T, c *harness.Cluster) *issuer {
	i := new(issuer)
	i.key.Store(newSigningKey(t, "first"))
	mux := http.NewServeMux()
	mux.HandleFunc("/.well-known/openid-configuration", func(w http.ResponseWriter, r *http.Request) {
		writeJSON(w, claims{"issuer": "https://" + r.Host, "jwks_uri": "https://" + r.Host + "/keys"})
	})
	mux.HandleFunc("/keys", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, jose.JSONWebKeySet{Keys: []jose.JSONWebKey{i.key.Load().Public()}})
	})
	server := serveTLS(t, c, mux)
	i.url, i.stop = server.URL, server.Close
	return i
}

func (i *issuer) token(t *testing.T, key *jose.JSONWebKey, changes claims) string {
	all := claims{"iss": i.url, "aud": "cluster", "sub": "u1", "exp": time.Now().Add(time.Hour).Unix(), "tenant": "acme", "roles": []string{"dev", "ops"}}
	maps.Copy(all, changes)
	signer := do(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil)).must(t)
	return do(jwt.Signed(signer).Claims(all).Serialize()).must(t)
}

func TestOIDCByFlags(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	idp := startIssuer(t, c)
	c.StartAPIServer(t, harness.Default, "--oidc-issuer-url="+idp.url, "--oidc-client-id=cluster", "--oidc-ca-file="+c.PKI("ca.crt"),
		"--oidc-signing-algs=ES256", "--oidc-groups-claim=roles", "--oidc-groups-prefix=sso:", "--oidc-required-claim=tenant=acme")
	login := func(key *jose.JSONWebKey, changes claims) outcome[authenticationv1.UserInfo] {
		return whoIs(t, withToken(c.APIServer, idp.token(t, key, changes)))
	}
	key := idp.key.Load()
	harness.Eventually(t, "a token works", func() error { return login(key, nil).err })
	equal(t, "user", login(key, nil).must(t), authenticationv1.UserInfo{Username: idp.url + "#u1", Groups: []string{"sso:dev", "sso:ops", "system:authenticated"}})
	for _, changes := range []claims{{"aud": "other"}, {"exp": 1000}, {"tenant": "evil"}, {"tenant": []string{"acme"}}, {"iss": idp.url + "/x"}, {"roles": 7}} {
		login(key, changes).fails(t, 401)
	}
	login(newSigningKey(t, "first"), nil).fails(t, 401)

	idp.key.Store(newSigningKey(t, "second"))
	harness.Eventually(t, "the provider's new key works", func() error { return login(idp.key.Load(), nil).err })
}

func TestOIDCByConfigurationFile(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	idp := startIssuer(t, c)
	config := fmt.Sprintf(`
apiVersion: apiserver.config.k8s.io/v1
kind: AuthenticationConfiguration
anonymous: {enabled: true, conditions: [{path: /livez}]}
jwt:
- issuer: {url: %q, audiences: [cluster, cli], audienceMatchPolicy: MatchAny, certificateAuthority: %q}
  claimValidationRules: [{expression: "claims.tenant == 'acme'", message: wrong tenant}]
  claimMappings:
    username: {expression: claims.sub}
    groups: {expression: "dyn(claims.roles).map(r, 'sso:' + r)"}
    uid: {claim: sub}
    extra: [{key: acme.com/tenant, valueExpression: claims.tenant}]
  userValidationRules: [{expression: "!user.username.startsWith('system:')", message: reserved name}]
`, idp.url, c.CA.Cert)
	file := tempFile(t, "authn.yaml", "%s", config)
	c.StartAPIServer(t, harness.Default, "--authentication-config="+file)
	login := func(changes claims) outcome[authenticationv1.UserInfo] {
		return whoIs(t, withToken(c.APIServer, idp.token(t, idp.key.Load(), changes)))
	}
	harness.Eventually(t, "a token works", func() error { return login(nil).err })
	equal(t, "user", login(claims{"aud": "cli"}).must(t), authenticationv1.UserInfo{
		Username: "u1", UID: "u1", Groups: []string{"sso:dev", "sso:ops", "system:authenticated"},
		Extra: map[string]authenticationv1.ExtraValue{"acme.com/tenant": {"acme"}},
	})
	login(claims{"tenant": "evil"}).fails(t, 401)
	login(claims{"sub": "system:admin"}).fails(t, 401)
	equal(t, "anonymous /livez", send(t, c.Anonymous(), "GET", "/livez", "").code, http.StatusOK)
	equal(t, "anonymous /version", send(t, c.Anonymous(), "GET", "/version", "").code, http.StatusUnauthorized)

	harness.WriteFile(t, file, strings.Replace(config, "== 'acme'", "== 'merged'", 1))
	harness.Eventually(t, "the changed rule applies", func() error { return login(claims{"tenant": "merged"}).err })
	if c.Impl == harness.Upstream {
		return // it needs the issuer for a reload
	}

	idp.stop()
	harness.WriteFile(t, file, config)
	harness.Eventually(t, "the known key serves after a reload without the issuer", func() error { return login(claims{"sub": "u2"}).err })
	unknown := idp.token(t, newSigningKey(t, "second"), nil)
	equal(t, "status for a key that cannot be looked up", send(t, withToken(c.APIServer, unknown), "GET", "/version", "").code, http.StatusServiceUnavailable)
	login(claims{"sub": "u3"}).must(t)
}
