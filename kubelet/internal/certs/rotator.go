// Package certs gets the kubelet's client and serving certificates by CertificateSigningRequest,
// renews them in time, and keeps them in upstream's files.
package certs

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/staging/kube"
)

// approvalPatience is how long a request may wait before a new one replaces it.
const approvalPatience = 15 * time.Minute

// backdate is how long before its issue a certificate of the cluster's signer is valid.
const backdate = 5 * time.Minute

// rotator keeps one certificate valid.
type rotator struct {
	log     *zap.Logger
	dir     string
	role    string // "client" or "server"
	node    string
	signer  string
	usage   certificatesv1.KeyUsage
	conn    func() *kube.Conn
	hosts   func() []string // the names that a serving certificate must cover
	renewed func() error

	current atomic.Pointer[tls.Certificate]
}

func (r *rotator) file(version string) string {
	return filepath.Join(r.dir, "kubelet-"+r.role+"-"+version+".pem")
}

func (r *rotator) load() {
	path := r.file("current")
	if cert, err := tls.LoadX509KeyPair(path, path); err == nil {
		r.current.Store(&cert)
	} else if !errors.Is(err, os.ErrNotExist) {
		r.log.Warn("ignoring a certificate that cannot be read", zap.String("file", path), zap.Error(err))
	}
}

// usable returns the certificate unless there is none or it has expired.
func (r *rotator) usable() *tls.Certificate {
	if cert := r.current.Load(); cert != nil && time.Now().Before(cert.Leaf.NotAfter) {
		return cert
	}
	return nil
}

// premature reports whether a certificate was issued by a clock that ran ahead.
func premature(cert *tls.Certificate, now time.Time) bool {
	return cert.Leaf.NotBefore.After(now.Add(backdate))
}

// due is when to renew: once share of the life has passed, or at once if the certificate is
// missing or premature, or lacks a name.
func due(cert *tls.Certificate, hosts []string, share float64, now time.Time) time.Time {
	if cert == nil || premature(cert, now) ||
		slices.ContainsFunc(hosts, func(host string) bool { return cert.Leaf.VerifyHostname(host) != nil }) {
		return now
	}
	// Signers backdate, which for a life of minutes would be most of it.
	issued := cert.Leaf.NotBefore
	if cert.Leaf.NotAfter.Sub(issued) > backdate {
		issued = issued.Add(backdate)
	}
	return issued.Add(time.Duration(float64(cert.Leaf.NotAfter.Sub(issued)) * share))
}

// run renews until ctx ends or, with once, until there is a usable certificate.
func (r *rotator) run(ctx context.Context, once bool) {
	share := 0.7 + 0.2*rand.Float64() // nodes that joined together do not renew together
	pause := 250 * time.Millisecond
	for !once || r.usable() == nil {
		// Looking every minute notices a clock that jumps and an address that changes.
		wait := min(time.Until(due(r.current.Load(), r.hosts(), share, time.Now())), time.Minute)
		if wait <= 0 {
			if err := r.renew(ctx); err != nil && ctx.Err() == nil {
				renewErrors[r.role].Inc()
				r.log.Warn("cannot get a "+r.role+" certificate; trying again", zap.Error(err))
			}
			// A success pauses too, or a signer whose certificates are due at once would be flooded.
			wait, pause = pause, min(2*pause, 30*time.Second)
		} else {
			pause = 250 * time.Millisecond
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

func (r *rotator) renew(ctx context.Context) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	if err != nil {
		return err
	}
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + r.node, Organization: []string{"system:nodes"}}}
	for _, host := range r.hosts() {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	request, err := x509.CreateCertificateRequest(cryptorand.Reader, template, key)
	if err != nil {
		return err
	}
	requests := kube.For[certificatesv1.CertificateSigningRequest](r.conn())
	csr, err := requests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "csr-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request:    pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: request}),
			SignerName: r.signer, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, r.usage},
		},
	})
	if err != nil {
		return fmt.Errorf("creating a CertificateSigningRequest: %w", err)
	}
	r.log.Info("waiting for a "+r.role+" certificate to be approved and signed", zap.String("csr", csr.Name))
	certPEM, err := awaitCertificate(ctx, requests, csr.Name)
	if err != nil {
		return fmt.Errorf("CertificateSigningRequest %s: %w", csr.Name, err)
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	if err := r.save(certPEM, keyPEM); err != nil {
		return err
	}
	r.log.Info("got a "+r.role+" certificate", zap.Time("expires", r.current.Load().Leaf.NotAfter))
	return r.renewed()
}

func awaitCertificate(ctx context.Context, requests kube.Client[certificatesv1.CertificateSigningRequest], name string) (cert []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, approvalPatience)
	defer cancel()
	err = errors.New("nobody approved and signed it in time")
	informer := kube.NewInformer(requests, kube.InformerOptions[certificatesv1.CertificateSigningRequest]{FieldSelector: "metadata.name=" + name})
	informer.OnChange(func(_, csr *certificatesv1.CertificateSigningRequest) {
		if ctx.Err() != nil {
			return
		}
		if csr == nil {
			err = errors.New("it was deleted")
			cancel()
			return
		}
		for _, c := range csr.Status.Conditions {
			if (c.Type == certificatesv1.CertificateDenied || c.Type == certificatesv1.CertificateFailed) && c.Status != corev1.ConditionFalse {
				err = fmt.Errorf("%s: %s %s", c.Type, c.Reason, c.Message)
				cancel()
			}
		}
		if len(csr.Status.Certificate) > 0 {
			cert, err = csr.Status.Certificate, nil
			cancel()
		}
	})
	informer.Run(ctx)
	return cert, err
}

// save writes a dated file and then points "current" at it.
func (r *rotator) save(certPEM, keyPEM []byte) error {
	cert, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return fmt.Errorf("the %s certificate does not go with its key: %w", r.role, err)
	}
	path := r.file(time.Now().Format("2006-01-02-15-04-05"))
	if err := layout.WriteFile(path, slices.Concat(certPEM, []byte("\n"), keyPEM), 0o600); err != nil {
		return err
	}
	if err := layout.Link(path, r.file("current")); err != nil {
		return err
	}
	r.current.Store(&cert)
	return nil
}
