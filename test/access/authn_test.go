package access

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

const selfReviews = "/apis/authentication.k8s.io/v1/selfsubjectreviews"

func TestACertificateNamesItsUser(t *testing.T) {
	c := shared(t)
	user := whoIs(t, c.ConfigFor(t, "ann", "dev")).must(t)
	equal(t, "name", user.Username, "ann")
	equal(t, "groups", user.Groups, []string{"dev", "system:authenticated"})

	expired := c.CA.Issue(t, &x509.Certificate{
		Subject: pkix.Name{CommonName: "ann"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		NotBefore: time.Now().Add(-2 * time.Hour), NotAfter: time.Now().Add(-time.Hour),
	})
	forServers := c.CA.Issue(t, &x509.Certificate{Subject: pkix.Name{CommonName: "ann"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}})
	forged := harness.NewCA(t, "kubernetes").Client(t, "ann", "system:masters")
	for name, pair := range map[string]harness.KeyPair{"expired": expired, "for servers": forServers, "of another CA": forged} {
		equal(t, "status with a certificate "+name, send(t, c.ConfigWith(pair), "GET", "/version", "").code, http.StatusUnauthorized)
	}
}

func TestAnonymousCallersSeeOnlyHealthAndVersion(t *testing.T) {
	c := shared(t)
	for path, want := range map[string]int{"/livez": 200, "/readyz": 200, "/version": 200, "/api": 403, "/metrics": 403, "/api/v1/pods": 403} {
		equal(t, "status of "+path, send(t, c.Anonymous(), "GET", path, "").code, want)
	}
	equal(t, "status with a bad token", send(t, withToken(c.APIServer, "nonsense"), "GET", "/version", "").code, http.StatusUnauthorized)
	do(clientFor(t, c, "nobody").CoreV1().Pods("default").List(ctx, list)).
		fails(t, 403, `pods is forbidden: User "nobody" cannot list resource "pods" in API group "" in the namespace "default"`)
}

func TestOnlyTheFrontProxyIsBelieved(t *testing.T) {
	c := shared(t)
	claim := func(pair harness.KeyPair) answer {
		return send(t, c.ConfigWith(pair), "POST", selfReviews, "{}", "X-Remote-User", "boss", "X-Remote-Group", "board", "X-Remote-Extra-Acme.com%2fdesk", "7")
	}
	user := parse[authenticationv1.SelfSubjectReview](t, "%s", claim(c.FrontProxyCA.Client(t, "front-proxy-client")).body).Status.UserInfo
	equal(t, "user", user, authenticationv1.UserInfo{
		Username: "boss", Groups: []string{"board", "system:authenticated"}, Extra: map[string]authenticationv1.ExtraValue{"acme.com/desk": {"7"}},
	})
	equal(t, "status for a proxy of another name", claim(c.FrontProxyCA.Client(t, "other")).code, http.StatusUnauthorized)
	if body := claim(c.CA.Client(t, "front-proxy-client")).body; strings.Contains(body, "boss") {
		t.Errorf("an ordinary client's headers were believed: %s", body)
	}
	published := do(c.Client(t).CoreV1().ConfigMaps("kube-system").Get(ctx, "extension-apiserver-authentication", get)).must(t).Data
	equal(t, "published CA", published["requestheader-client-ca-file"], string(c.FrontProxyCA.Cert))
	equal(t, "published names", published["requestheader-allowed-names"], `["front-proxy-client"]`)
}

func TestBootstrapTokens(t *testing.T) {
	c := shared(t)
	for id, extra := range map[string]string{"good00": "auth-extra-groups: system:bootstrappers:nodes", "old000": `expiration: "2020-01-01T00:00:00Z"`, "bad000": "auth-extra-groups: system:masters"} {
		do(c.Client(t).CoreV1().Secrets("kube-system").Create(ctx, parse[corev1.Secret](t, `
metadata: {name: bootstrap-token-%s}
type: bootstrap.kubernetes.io/token
stringData: {token-id: %[1]s, token-secret: 0123456789abcdef, usage-bootstrap-authentication: "true", %s}`, id, extra), create)).must(t)
	}
	good := withToken(c.APIServer, "good00.0123456789abcdef")
	harness.Eventually(t, "the token works", func() error { return whoIs(t, good).err })
	equal(t, "user", whoIs(t, good).must(t), authenticationv1.UserInfo{
		Username: "system:bootstrap:good00", Groups: []string{"system:bootstrappers", "system:bootstrappers:nodes", "system:authenticated"},
	})
	for _, token := range []string{"good00.0123456789abcde0", "old000.0123456789abcdef", "bad000.0123456789abcdef", "none00.0123456789abcdef"} {
		whoIs(t, withToken(c.APIServer, token)).fails(t, 401)
	}
}

func TestImpersonationNeedsTheRightToEachPart(t *testing.T) {
	c := shared(t)
	admin := c.Client(t)
	do(admin.RbacV1().ClusterRoles().Create(ctx, parse[rbacv1.ClusterRole](t, `
metadata: {name: act-as-eve}
rules: [{verbs: [impersonate], apiGroups: [""], resources: [users, groups], resourceNames: [eve, qa]}]`), create)).must(t)
	bind(t, admin, "", "helpdesk", "act-as-eve")
	as := func(config *rest.Config, wanted rest.ImpersonationConfig) outcome[authenticationv1.UserInfo] {
		config.Impersonate = wanted
		return whoIs(t, config)
	}
	helpdesk := c.ConfigFor(t, "helpdesk")
	harness.Eventually(t, "the role works", func() error { return as(helpdesk, rest.ImpersonationConfig{UserName: "eve"}).err })
	equal(t, "user", as(helpdesk, rest.ImpersonationConfig{UserName: "eve", Groups: []string{"qa"}}).must(t),
		authenticationv1.UserInfo{Username: "eve", Groups: []string{"qa", "system:authenticated"}})
	for _, wanted := range []rest.ImpersonationConfig{
		{UserName: "root"}, {UserName: "eve", Groups: []string{"system:masters"}}, {UserName: "eve", UID: "1"},
		{UserName: "eve", Extra: map[string][]string{"scope": {"all"}}}, {UserName: "system:serviceaccount:default:eve"},
	} {
		as(helpdesk, wanted).fails(t, 403, "cannot impersonate")
	}
	equal(t, "an account's groups", as(c.Config(), rest.ImpersonationConfig{UserName: "system:serviceaccount:a:b"}).must(t).Groups,
		[]string{"system:serviceaccounts", "system:serviceaccounts:a", "system:authenticated"})
}

func TestTokenFileAndTokenWebhook(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	server, hook := serveWebhook(t, c, func(review *authenticationv1.TokenReview) {
		if strings.HasPrefix(review.Spec.Token, "sso-") {
			review.Status = authenticationv1.TokenReviewStatus{Authenticated: true, User: authenticationv1.UserInfo{Username: "sam", Groups: []string{"ops"}}}
		}
	})
	tokens := tempFile(t, "tokens.csv", "static-secret,stan,7,\"a,b\"\r\n")
	c.StartAPIServer(t, harness.Default, "--token-auth-file="+tokens, "--authentication-token-webhook-config-file="+hook, "--anonymous-auth=false")

	equal(t, "the file's user", whoIs(t, withToken(c.APIServer, "static-secret")).must(t),
		authenticationv1.UserInfo{Username: "stan", UID: "7", Groups: []string{"a", "b", "system:authenticated"}})
	equal(t, "the webhook's user", whoIs(t, withToken(c.APIServer, "sso-1")).must(t),
		authenticationv1.UserInfo{Username: "sam", Groups: []string{"ops", "system:authenticated"}})
	whoIs(t, withToken(c.APIServer, "wrong-secret")).fails(t, 401)
	equal(t, "anonymous status", send(t, c.Anonymous(), "GET", "/livez", "").code, http.StatusUnauthorized)

	protocol := "base64url.bearer.authorization.k8s.io." + base64.RawURLEncoding.EncodeToString([]byte("static-secret")) + ", binary.k8s.io"
	browser := c.Anonymous()
	browser.NextProtos = []string{"http/1.1"}
	equal(t, "status with the token as a subprotocol",
		send(t, browser, "GET", "/version", "", "Connection", "Upgrade", "Upgrade", "websocket", "Sec-WebSocket-Protocol", protocol).code, http.StatusOK)

	server.Close()
	whoIs(t, withToken(c.APIServer, "sso-1")).must(t) // remembered
	// A 401 would make its holder throw a good token away.
	want := map[harness.Impl]int{harness.Kermo: http.StatusServiceUnavailable, harness.Upstream: http.StatusUnauthorized}[c.Impl]
	equal(t, "status while the webhook is down", send(t, withToken(c.APIServer, "sso-2"), "GET", "/version", "").code, want)
	for _, secret := range []string{"static-secret", "wrong-secret", "sso-2"} {
		if strings.Contains(c.Log(), secret) {
			t.Errorf("the log holds the token %q", secret)
		}
	}
}

func TestATokenThatTheWebhookAnswersWith403IsRefused(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	server := serveTLS(t, c, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) }))
	hook := harness.Kubeconfig(t, &rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: c.CA.Cert}})
	c.StartAPIServer(t, harness.Default, "--authentication-token-webhook-config-file="+hook)
	equal(t, "status", send(t, withToken(c.APIServer, "expired"), "GET", "/version", "").code, http.StatusUnauthorized)
}

func TestTheClientCAReloadsAndABadFileIsIgnored(t *testing.T) {
	t.Parallel()
	c := withEtcd(t)
	other := harness.NewCA(t, "other")
	bundle := harness.WriteFile(t, c.PKI("clients.crt"), c.CA.Cert)
	c.StartAPIServer(t, harness.Kermo, "--client-ca-file="+bundle)
	newcomer := c.ConfigWith(other.Client(t, "newcomer"))
	whoIs(t, newcomer).fails(t, 401)

	harness.WriteFile(t, bundle, slices.Concat(c.CA.Cert, other.Cert))
	harness.Eventually(t, "the new CA is trusted", func() error { return whoIs(t, newcomer).err })

	harness.WriteFile(t, bundle, "half a fi")
	harness.Eventually(t, "the bad file is reported", func() error { return holds(strings.Contains(c.Log(), "cannot reload"), "not logged") })
	whoIs(t, newcomer).must(t)

	harness.WriteFile(t, bundle, c.CA.Cert)
	harness.Eventually(t, "the open connection is refused", func() error { return whoIs(t, newcomer).is(401) })
}
