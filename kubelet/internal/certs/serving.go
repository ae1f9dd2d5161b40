package certs

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/serve"
)

// Serving is the certificate of the kubelet's own port.
type Serving struct {
	Get     func() *tls.Certificate
	rotator *rotator
}

// NewServing uses the configured files, or a certificate that the cluster signs, or one that the
// kubelet signs itself. That last one also stands in until the cluster has signed.
func NewServing(log *zap.Logger, c *config.Config, conn *kube.Conn, hosts func() []string) (*Serving, error) {
	certFile, keyFile := c.TLSCertFile, c.TLSPrivateKeyFile
	if certFile == "" {
		certFile, keyFile = filepath.Join(c.CertDir, "kubelet.crt"), filepath.Join(c.CertDir, "kubelet.key")
		if err := ensureSelfSigned(certFile, keyFile, hosts()); err != nil {
			return nil, err
		}
	}
	files, err := serve.LoadCertificate(certFile, keyFile)
	if err != nil {
		return nil, err
	}
	if !c.ServerTLSBootstrap || c.TLSCertFile != "" {
		return &Serving{Get: files.Get}, nil
	}
	r := &rotator{
		log: log, dir: c.CertDir, role: "server", node: c.NodeName,
		signer: certificatesv1.KubeletServingSignerName, usage: certificatesv1.UsageServerAuth,
		conn: func() *kube.Conn { return conn }, hosts: hosts, renewed: func() error { return nil },
	}
	r.load()
	return &Serving{rotator: r, Get: func() *tls.Certificate {
		if cert := r.usable(); cert != nil {
			return cert
		}
		return files.Get()
	}}, nil
}

// Run renews a certificate that the cluster signs, until ctx ends.
func (s *Serving) Run(ctx context.Context) {
	if s.rotator != nil {
		s.rotator.run(ctx, false)
	}
}

func ensureSelfSigned(certFile, keyFile string, hosts []string) error {
	if old, err := tls.LoadX509KeyPair(certFile, keyFile); err == nil && time.Now().Before(old.Leaf.NotAfter) && !premature(&old, time.Now()) {
		return nil
	}
	cert, err := serve.SelfSigned(hosts...)
	if err != nil {
		return err
	}
	key, err := keyutil.MarshalPrivateKeyToPEM(cert.PrivateKey)
	if err != nil {
		return err
	}
	return errors.Join(
		layout.WriteFile(keyFile, key, 0o600),
		layout.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert.Certificate[0]}), 0o644))
}
