package controllers_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/cluster-bootstrap/token/jws"

	"kermo.dev/test/internal/harness"
)

// kermoOnly ends a scenario for what goes beyond upstream when upstream's controller-manager runs.
func kermoOnly(t *testing.T) {
	if harness.Default.Resolve("controller-manager") == harness.Upstream {
		t.Skip("upstream's controller-manager does not have this feature")
	}
}

func (s *scenario) decoded(what, path string) []byte {
	s.t.Helper()
	s.until(what, path, "is set", func(got string) bool { return got != "" })
	data, err := base64.StdEncoding.DecodeString(s.get(what, path))
	harness.Must(s.t, err)
	return data
}

func TestEveryNamespaceKeepsItsAccountAndCA(t *testing.T) {
	s := start(t)
	s.wantAmong("configmaps/kube-root-ca.crt", `.data.ca\.crt`, "BEGIN CERTIFICATE")
	ca, account := s.get("configmaps/kube-root-ca.crt", `.data.ca\.crt`), s.get("serviceaccounts/default", uids)
	s.patch("configmaps/kube-root-ca.crt", `{data: {ca.crt: spoiled}}`)
	s.delete("serviceaccounts/default")
	s.want("configmaps/kube-root-ca.crt", `.data.ca\.crt`, ca)
	s.until("serviceaccounts/default", uids, "is new", func(got string) bool { return got != "" && got != account })
}

func TestTokenSecretAuthenticatesUntilItsAccountGoes(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: v1, kind: ServiceAccount, metadata: {name: robot}}`,
		`{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {name: robot, annotations: {kubernetes.io/service-account.name: robot}}}`)
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: string(s.decoded("secrets/robot", ".data.token"))}}
	harness.Eventually(t, "the token authenticates", func() error {
		answer, err := s.client.AuthenticationV1().TokenReviews().Create(t.Context(), review, metav1.CreateOptions{})
		if err == nil && answer.Status.User.Username != s.expand("system:serviceaccount:$NS:robot") {
			return fmt.Errorf("got %+v", answer.Status)
		}
		return err
	})
	s.delete("serviceaccounts/robot")
	s.wantGone("secrets/robot")
}

// request files a certificate request for a node, under some identity.
func (s *scenario) request(as *rest.Config, name, signer, node string, hosts ...string) {
	s.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Must(s.t, err)
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}}
	usage := certificatesv1.UsageClientAuth
	for _, host := range hosts {
		if usage = certificatesv1.UsageServerAuth; net.ParseIP(host) != nil {
			template.IPAddresses = append(template.IPAddresses, net.ParseIP(host))
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	harness.Must(s.t, err)
	harness.Eventually(s.t, "the request is taken", func() error { // a new role takes a moment to count
		_, err = harness.Clientset(s.t, as).CertificatesV1().CertificateSigningRequests().Create(s.t.Context(), &certificatesv1.CertificateSigningRequest{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec: certificatesv1.CertificateSigningRequestSpec{
				SignerName: signer, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, usage}, ExpirationSeconds: new(int32(3600)),
				Request: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
			},
		}, metav1.CreateOptions{})
		return err
	})
}

func (s *scenario) issued(name string, usage x509.ExtKeyUsage, host string) *x509.Certificate {
	s.t.Helper()
	chain, err := certutil.ParseCertsPEM(s.decoded("certificatesigningrequests/"+name, ".status.certificate"))
	harness.Must(s.t, err)
	_, err = chain[0].Verify(x509.VerifyOptions{Roots: s.CA.Pool(), KeyUsages: []x509.ExtKeyUsage{usage}, DNSName: host})
	harness.Must(s.t, err)
	return chain[0]
}

func (s *scenario) grant(user, role string) {
	s.create(fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {generateName: test-},
		roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: %q}, subjects: [{kind: User, name: %q}]}`, role, user))
}

// grantKermoRole makes up for the kermo: roles, which upstream's apiserver does not have.
func (s *scenario) grantKermoRole(account string) {
	if s.Impl == harness.Upstream {
		s.grant("system:serviceaccount:kube-system:"+account, "cluster-admin")
	}
}

func TestJoiningNodeGetsItsCertificate(t *testing.T) {
	s := start(t)
	s.grant("joiner", "system:certificates.k8s.io:certificatesigningrequests:nodeclient")
	s.grant("joiner", "system:node-bootstrapper")
	s.grant("stranger", "system:node-bootstrapper")
	s.request(s.ConfigFor(t, "stranger"), "stranger", certificatesv1.KubeAPIServerClientKubeletSignerName, "new")
	s.request(s.ConfigFor(t, "joiner"), "joiner", certificatesv1.KubeAPIServerClientKubeletSignerName, "new")
	cert := s.issued("joiner", x509.ExtKeyUsageClientAuth, "")
	if cert.Subject.CommonName != "system:node:new" || cert.IsCA || time.Until(cert.NotAfter) > time.Hour || time.Since(cert.NotBefore) < time.Minute {
		t.Errorf("got a certificate for %s from %s to %s, CA: %t", cert.Subject, cert.NotBefore, cert.NotAfter, cert.IsCA)
	}
	s.is("certificatesigningrequests/stranger", ".status.conditions", "")

	s.request(s.Config(), "mismatch", certificatesv1.KubeAPIServerClientKubeletSignerName, "new", "a-client-has-no-host")
	s.kubectl("certificate", "approve", "mismatch")
	s.want("certificatesigningrequests/mismatch", condition("Failed", "reason"), "SignerValidationFailure")
}

func TestKubeletGetsAServingCertificateForItsOwnNamesOnly(t *testing.T) {
	kermoOnly(t)
	s := start(t)
	s.grantKermoRole("certificate-controller")
	s.nodes.add(t, "serving", s.ns, s.ns)
	s.patch("nodes/serving", `{status: {addresses: [{type: InternalIP, address: 192.0.2.77}, {type: InternalIP, address: 10.96.0.1}]}}`, "status")
	kubelet := s.ConfigFor(t, "system:node:serving", "system:nodes")
	s.request(kubelet, "service-address", certificatesv1.KubeletServingSignerName, "serving", "10.96.0.1")
	s.request(kubelet, "own-names", certificatesv1.KubeletServingSignerName, "serving", "serving", "192.0.2.77")
	if cert := s.issued("own-names", x509.ExtKeyUsageServerAuth, "192.0.2.77"); len(cert.SubjectKeyId) == 0 || len(cert.AuthorityKeyId) == 0 {
		t.Error("the certificate lacks key identifiers")
	}
	s.in("default").wantAmong("events", ".message", "10.96.0.1 cannot be the address of a node")
	s.is("certificatesigningrequests/service-address", ".status.conditions", "")
}

func TestBootstrapTokenSignsClusterInfoUntilItExpires(t *testing.T) {
	s := start(t)
	public, system := s.in("kube-public"), s.in("kube-system")
	public.create(`{apiVersion: v1, kind: ConfigMap, metadata: {name: cluster-info}, data: {kubeconfig: content}}`)
	system.create(`{apiVersion: v1, kind: Secret, type: bootstrap.kubernetes.io/token, metadata: {name: bootstrap-token-abcdef},
		stringData: {token-id: abcdef, token-secret: 0123456789abcdef, usage-bootstrap-signing: "true"}}`)
	public.until("configmaps/cluster-info", ".data.jws-kubeconfig-abcdef", "is a valid signature", func(got string) bool {
		return jws.DetachedTokenIsValid(got, "content", "abcdef", "0123456789abcdef")
	})
	system.patch("secrets/bootstrap-token-abcdef", fmt.Sprintf(`{stringData: {expiration: %q}}`, time.Now().Add(2*time.Second).Format(time.RFC3339)))
	system.wantGone("secrets/bootstrap-token-abcdef")
	public.want("configmaps/cluster-info", ".data.*", "content")
}

func TestClusterRolesAggregate(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: widgets, labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}},
		rules: [{apiGroups: [example.com], resources: [widgets], verbs: [get]}]}`)
	const widgets = `.rules[?(@.apiGroups[0]=="example.com")].resources[*]`
	s.want("clusterroles/admin", widgets, "widgets")
	s.delete("clusterroles/widgets")
	s.want("clusterroles/admin", widgets, "")
}
