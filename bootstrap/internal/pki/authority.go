// Package pki makes and renews a control-plane node's keys, certificates and kubeconfigs, with
// kubeadm's names and subjects.
//
// It never replaces an authority or the service-account key. A key is written before its
// certificate, so a run that was interrupted between them is finished by the next.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
)

// A new certificate is valid at once on a host whose clock is this far behind.
const backdate = 5 * time.Minute

// The authorities, by the names of their files.
const (
	ClusterCA    = "ca"
	FrontProxyCA = "front-proxy-ca"
	EtcdCA       = "etcd/ca"
)

var authorityNames = map[string]string{ClusterCA: "kubernetes", FrontProxyCA: "front-proxy-ca", EtcdCA: "etcd-ca"}

// Store is the credentials on one host.
type Store struct {
	Root    layout.Root
	Cluster config.Cluster
	Now     time.Time
}

// Path returns where a file of the certificates' folder is, such as "etcd/ca.crt".
func (s Store) Path(name string) string {
	return s.Root.Path(filepath.Join(s.Cluster.CertificatesDir, name))
}

// Authorities lists those that the cluster has.
func (s Store) Authorities() []string {
	if s.Cluster.Etcd.Local == nil {
		return []string{ClusterCA, FrontProxyCA}
	}
	return []string{ClusterCA, FrontProxyCA, EtcdCA}
}

// Authority reads an authority's certificate: the first, if the file is a bundle.
func (s Store) Authority(name string) (*x509.Certificate, error) {
	certificates, err := certutil.CertsFromFile(s.Path(name + ".crt"))
	if err != nil {
		return nil, err
	}
	if !certificates[0].IsCA {
		return nil, fmt.Errorf("%s is not an authority's certificate", s.Path(name+".crt"))
	}
	return certificates[0], nil
}

// EnsureAuthorities makes those of the authorities, and the service-account key, that are missing.
func (s Store) EnsureAuthorities() error {
	for _, name := range s.Authorities() {
		if err := s.ensureAuthority(name); err != nil {
			return err
		}
	}
	if files.Exists(s.Path("sa.pub")) {
		_, err := readKey(s.Path("sa.key"))
		return err
	}
	key, err := s.ensureKey(s.Path("sa.key"))
	if err != nil {
		return err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return err
	}
	return files.Write(s.Path("sa.pub"), pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public}), 0o644)
}

func (s Store) ensureAuthority(name string) error {
	if files.Exists(s.Path(name + ".crt")) {
		_, err := s.Authority(name)
		return err
	}
	key, err := s.ensureKey(s.Path(name + ".key"))
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: authorityNames[name]},
		NotBefore: s.Now.Add(-backdate), NotAfter: s.Now.Add(s.Cluster.CAValidity.Duration),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		IsCA:     true, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	return files.Write(s.Path(name+".crt"), encodeCertificate(der), 0o644)
}

// sign issues template, as a leaf, from the named authority.
func (s Store) sign(authority string, template x509.Certificate, key crypto.Signer) ([]byte, error) {
	issuer, err := s.Authority(authority)
	if err != nil {
		return nil, err
	}
	if !s.Now.Before(issuer.NotAfter) {
		return nil, fmt.Errorf("%s expired on %s", s.Path(authority+".crt"), issuer.NotAfter.Format(time.DateOnly))
	}
	issuerKey, err := readKey(s.Path(authority + ".key"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is not on this host, so whoever holds it must issue the certificate for %s", s.Path(authority+".key"), template.Subject.CommonName)
	} else if err != nil {
		return nil, err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	id := sha256.Sum256(public)
	template.SubjectKeyId = id[:20]
	template.BasicConstraintsValid = true
	template.NotBefore, template.NotAfter = s.Now.Add(-backdate), s.Now.Add(s.Cluster.CertificateValidity.Duration)
	if template.NotAfter.After(issuer.NotAfter) {
		template.NotAfter = issuer.NotAfter
	}
	template.KeyUsage = x509.KeyUsageDigitalSignature
	if _, isRSA := key.(*rsa.PrivateKey); isRSA {
		template.KeyUsage |= x509.KeyUsageKeyEncipherment
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, issuer, key.Public(), issuerKey)
	if err != nil {
		return nil, fmt.Errorf("signing with %s: %w", s.Path(authority+".key"), err)
	}
	return encodeCertificate(der), nil
}

// Pin is the form in which join's --discovery-token-ca-cert-hash names an authority.
func Pin(authority *x509.Certificate) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(authority.RawSubjectPublicKeyInfo))
}

func encodeCertificate(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

func (s Store) newKey() (key crypto.Signer, encoded []byte, err error) {
	switch s.Cluster.EncryptionAlgorithm {
	case "ECDSA-P256":
		key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case "ECDSA-P384":
		key, err = ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case "RSA-4096":
		key, err = rsa.GenerateKey(rand.Reader, 4096)
	case "RSA-3072":
		key, err = rsa.GenerateKey(rand.Reader, 3072)
	default:
		key, err = rsa.GenerateKey(rand.Reader, 2048)
	}
	if err != nil {
		return nil, nil, err
	}
	encoded, err = keyutil.MarshalPrivateKeyToPEM(key)
	return key, encoded, err
}

func (s Store) ensureKey(path string) (crypto.Signer, error) {
	if files.Exists(path) {
		return readKey(path)
	}
	key, encoded, err := s.newKey()
	if err != nil {
		return nil, err
	}
	return key, files.Write(path, encoded, 0o600)
}

func readKey(path string) (crypto.Signer, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	key, err := keyutil.ParsePrivateKeyPEM(data)
	signer, ok := key.(crypto.Signer)
	if err != nil || !ok {
		return nil, fmt.Errorf("%s holds no RSA or ECDSA private key", path)
	}
	return signer, nil
}
