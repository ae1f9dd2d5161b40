package harness

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

// A KeyPair is a certificate and its key, in PEM.
type KeyPair struct{ Cert, Key []byte }

// Write saves the pair as base.crt and base.key.
func (p KeyPair) Write(t testing.TB, base string) {
	t.Helper()
	WriteFile(t, base+".crt", p.Cert)
	WriteFile(t, base+".key", p.Key)
}

// TLS returns the pair as crypto/tls wants it.
func (p KeyPair) TLS(t testing.TB) tls.Certificate {
	t.Helper()
	cert, err := tls.X509KeyPair(p.Cert, p.Key)
	Must(t, err)
	return cert
}

// A CA issues certificates.
type CA struct {
	KeyPair
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// NewCA makes a self-signed authority.
func NewCA(t testing.TB, name string) *CA {
	t.Helper()
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	ca := &CA{cert: template}
	ca.KeyPair = ca.Issue(t, template)
	parsed := ca.TLS(t)
	ca.cert, ca.key = parsed.Leaf, parsed.PrivateKey.(*ecdsa.PrivateKey)
	return ca
}

// Issue signs a template for a new key. Without a NotAfter it is valid from an hour ago for a year.
func (ca *CA) Issue(t testing.TB, template *x509.Certificate) KeyPair {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	if template.NotAfter.IsZero() {
		template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(1, 0, 0)
	}
	template.KeyUsage |= x509.KeyUsageDigitalSignature
	signer := ca.key
	if signer == nil {
		signer = key
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, ca.cert, key.Public(), signer)
	Must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	Must(t, err)
	return KeyPair{Cert: encodePEM("CERTIFICATE", cert), Key: encodePEM("EC PRIVATE KEY", der)}
}

// Client issues a client certificate for a user.
func (ca *CA) Client(t testing.TB, user string, groups ...string) KeyPair {
	t.Helper()
	return ca.Issue(t, &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
}

// Server issues a serving certificate for localhost, 127.0.0.1, HostIP and the given names and addresses.
func (ca *CA) Server(t testing.TB, hosts ...string) KeyPair {
	t.Helper()
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "server"},
		// etcd also dials itself with its serving certificate.
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range append([]string{"localhost", "127.0.0.1", HostIP}, hosts...) {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return ca.Issue(t, template)
}

// Pool returns a pool that trusts only this authority.
func (ca *CA) Pool() *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(ca.cert)
	return pool
}

// WriteFile replaces a file in one step, making its folder if need be, and returns its path.
func WriteFile[T string | []byte](t testing.TB, path string, content T) string {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	partial := filepath.Join(filepath.Dir(path), ".partial-"+filepath.Base(path))
	Must(t, os.WriteFile(partial, []byte(content), 0o600))
	Must(t, os.Rename(partial, path))
	return path
}

func encodePEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// An RSA key is slow to make, so a suite's clusters share one.
var serviceAccountKey = sync.OnceValues(func() (*rsa.PrivateKey, error) { return rsa.GenerateKey(rand.Reader, 2048) })

// writePKI lays out kubeadm's /etc/kubernetes/pki.
func (c *Cluster) writePKI(t testing.TB) {
	t.Helper()
	c.CA, c.FrontProxyCA, c.EtcdCA = NewCA(t, "kubernetes"), NewCA(t, "front-proxy-ca"), NewCA(t, "etcd-ca")
	for name, pair := range map[string]KeyPair{
		"ca": c.CA.KeyPair,
		"apiserver": c.CA.Server(t, "10.96.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc",
			"kubernetes.default.svc.cluster.local"),
		"apiserver-kubelet-client": c.CA.Client(t, "kube-apiserver-kubelet-client", "kubeadm:cluster-admins"),
		"front-proxy-ca":           c.FrontProxyCA.KeyPair,
		"front-proxy-client":       c.FrontProxyCA.Client(t, "front-proxy-client"),
		"etcd/ca":                  c.EtcdCA.KeyPair,
		"etcd/server":              c.EtcdCA.Server(t),
		"apiserver-etcd-client":    c.EtcdCA.Client(t, "kube-apiserver-etcd-client"),
	} {
		pair.Write(t, c.PKI(name))
	}
	key, err := serviceAccountKey()
	Must(t, err)
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	Must(t, err)
	WriteFile(t, c.PKI("sa.key"), encodePEM("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(key)))
	WriteFile(t, c.PKI("sa.pub"), encodePEM("PUBLIC KEY", public))
}
