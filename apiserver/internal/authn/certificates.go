package authn

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/http"
	"time"

	"go.uber.org/zap"
	"k8s.io/apiserver/pkg/authentication/user"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/revocation"
)

// uidAttribute is the part of a certificate's subject that holds the user's UID.
var uidAttribute = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 57683, 2}

// An authority verifies client certificates against a CA file.
type authority struct{ bundle *reload.Value[bundle] }

type bundle struct {
	pem  []byte
	pool *x509.CertPool
}

func newAuthority(ctx context.Context, path string, log *zap.Logger) (*authority, error) {
	value, err := reload.Watch(ctx, log, func() (*bundle, error) {
		pem, err := configfile.ReadText(path)
		if err != nil {
			return nil, err
		}
		pool, err := certutil.NewPoolFromBytes(pem)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		return &bundle{pem, pool}, nil
	}, path)
	return &authority{value}, err
}

// A peer is the verdict on a connection's certificate. It holds until the bundle changes, and no
// longer than the chain is valid.
type peer struct {
	identity Identity
	err      error
	bundle   *bundle
	until    time.Time
}

// verify checks the signatures once for each connection, not for each request.
func (a *authority) verify(r *http.Request) *peer {
	current, now := a.bundle.Get(), time.Now()
	connection := request.Connection(r.Context())
	if known, ok := connection.Load(a); ok {
		if p := known.(*peer); p.bundle == current && now.Before(p.until) {
			return p.measured(now)
		}
	}
	p := current.verify(r.TLS.PeerCertificates, now)
	connection.Store(a, p)
	return p.measured(now)
}

func (b *bundle) verify(presented []*x509.Certificate, now time.Time) *peer {
	leaf := presented[0]
	p := &peer{bundle: b, until: now.Add(time.Second)} // a refused certificate may be about to become valid
	options := x509.VerifyOptions{
		Roots: b.pool, Intermediates: x509.NewCertPool(), CurrentTime: now, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	for _, cert := range presented[1:] {
		options.Intermediates.AddCert(cert)
	}
	chains, err := leaf.Verify(options)
	if err == nil {
		p.identity.User, err = userOf(leaf)
	}
	if err != nil {
		p.err = fmt.Errorf("the certificate of %q: %w", leaf.Subject.CommonName, err)
		return p
	}
	p.until = leaf.NotAfter
	for _, chain := range chains {
		for _, cert := range chain {
			p.identity.certificates = append(p.identity.certificates, revocation.Key(cert))
			if cert.NotAfter.Before(p.until) {
				p.until = cert.NotAfter
			}
		}
	}
	return p
}

func userOf(cert *x509.Certificate) (user.Info, error) {
	if cert.Subject.CommonName == "" {
		return nil, errors.New("it has no common name to serve as the user's name")
	}
	u := &user.DefaultInfo{
		Name: cert.Subject.CommonName, Groups: cert.Subject.Organization,
		Extra: map[string][]string{user.CredentialIDKey: {fmt.Sprintf("X509SHA256=%x", sha256.Sum256(cert.Raw))}},
	}
	for _, attribute := range cert.Subject.Names {
		if !attribute.Type.Equal(uidAttribute) {
			continue
		}
		uid, _ := attribute.Value.(string)
		if uid == "" || u.UID != "" {
			return nil, errors.New("its subject may hold only one UID, which must not be empty")
		}
		u.UID = uid
	}
	return authenticated(u), nil
}
