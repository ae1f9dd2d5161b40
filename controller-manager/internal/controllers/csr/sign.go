package csr

import (
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"

	"kermo.dev/controller-manager/internal/loop"
)

// backdate makes a new certificate valid for a verifier whose clock is behind.
const backdate = 5 * time.Minute

// Authority returns a CA's certificate and key. It is asked for every request, so that a replaced CA takes effect at once.
type Authority func() (*x509.Certificate, crypto.Signer)

var keyUsages = map[certificatesv1.KeyUsage]x509.KeyUsage{
	certificatesv1.UsageSigning: x509.KeyUsageDigitalSignature, certificatesv1.UsageDigitalSignature: x509.KeyUsageDigitalSignature,
	certificatesv1.UsageContentCommitment: x509.KeyUsageContentCommitment, certificatesv1.UsageKeyEncipherment: x509.KeyUsageKeyEncipherment,
	certificatesv1.UsageKeyAgreement: x509.KeyUsageKeyAgreement, certificatesv1.UsageDataEncipherment: x509.KeyUsageDataEncipherment,
}

var extendedUsages = map[certificatesv1.KeyUsage]x509.ExtKeyUsage{
	certificatesv1.UsageServerAuth: x509.ExtKeyUsageServerAuth, certificatesv1.UsageClientAuth: x509.ExtKeyUsageClientAuth,
}

// SetupSigner makes c the signer for each signer name that has an authority. No certificate lasts longer than longest.
func SetupSigner(c *loop.Controller, authorities map[string]Authority, longest time.Duration) {
	loop.For(c, func(p *loop.Plan, r *request) {
		authority := authorities[r.Spec.SignerName]
		if authority == nil || closed(r) || condition(r, certificatesv1.CertificateApproved) == nil {
			return
		}
		template, err := templateFor(r, p.Now, longest)
		if err != nil {
			p.Status(r, withCondition(p, r, certificatesv1.CertificateFailed, "SignerValidationFailure", err.Error()))
			return
		}
		next := *r
		if next.Status.Certificate, err = issue(template, authority, p.Now); err != nil {
			p.Fail(fmt.Errorf("signing for %s: %w", r.Spec.SignerName, err))
			return
		}
		p.Status(r, &next)
	})
}

// templateFor takes only the subject, key and names from a request: no extension, and so never the right to sign.
func templateFor(r *request, now time.Time, lifetime time.Duration) (*x509.Certificate, error) {
	asked, err := parse(r)
	if err != nil {
		return nil, err
	}
	if r.Spec.ExpirationSeconds != nil {
		lifetime = min(lifetime, max(time.Duration(*r.Spec.ExpirationSeconds)*time.Second, 2*backdate))
	}
	keyID := sha256.Sum256(asked.RawSubjectPublicKeyInfo)
	template := &x509.Certificate{
		Subject: asked.Subject, PublicKey: asked.PublicKey, SubjectKeyId: keyID[:20], BasicConstraintsValid: true,
		DNSNames: asked.DNSNames, IPAddresses: asked.IPAddresses, EmailAddresses: asked.EmailAddresses, URIs: asked.URIs,
		NotBefore: now.Add(-backdate), NotAfter: now.Add(lifetime), KeyUsage: x509.KeyUsageDigitalSignature,
	}
	for _, usage := range r.Spec.Usages {
		if extended, ok := extendedUsages[usage]; ok {
			template.ExtKeyUsage = append(template.ExtKeyUsage, extended)
		} else if template.KeyUsage |= keyUsages[usage]; keyUsages[usage] == 0 {
			return nil, fmt.Errorf("%s does not issue the usage %q", r.Spec.SignerName, usage)
		}
	}
	return template, nil
}

func issue(template *x509.Certificate, authority Authority, now time.Time) ([]byte, error) {
	ca, key := authority()
	if !now.Before(ca.NotAfter) {
		return nil, fmt.Errorf("the CA certificate expired at %s", ca.NotAfter.Format(time.RFC3339))
	}
	if template.NotAfter.After(ca.NotAfter) {
		template.NotAfter = ca.NotAfter
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca, template.PublicKey, key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}
