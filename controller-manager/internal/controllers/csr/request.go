// Package csr approves the certificate requests of kubelets, signs the approved requests of the built-in
// signers, and deletes old requests.
package csr

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

type request = certificatesv1.CertificateSigningRequest

// LegacySigner is the signer of requests that were made before signers had names.
const LegacySigner = "kubernetes.io/legacy-unknown"

const nodePrefix, nodesGroup = "system:node:", "system:nodes"

func condition(r *request, kind certificatesv1.RequestConditionType) *certificatesv1.CertificateSigningRequestCondition {
	return workload.Find(r.Status.Conditions, func(c *certificatesv1.CertificateSigningRequestCondition) bool {
		return c.Type == kind && (c.Status == corev1.ConditionTrue || c.Status == "")
	})
}

func withCondition(p *loop.Plan, r *request, kind certificatesv1.RequestConditionType, reason, message string) *request {
	next := r.DeepCopy()
	next.Status.Conditions = append(next.Status.Conditions, certificatesv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastUpdateTime: p.Time(), LastTransitionTime: p.Time(),
	})
	return next
}

// closed reports whether a request has its certificate or will never get one.
func closed(r *request) bool {
	return len(r.Status.Certificate) > 0 || condition(r, certificatesv1.CertificateDenied) != nil || condition(r, certificatesv1.CertificateFailed) != nil
}

// parse returns what a request asks for, if its signer may issue that.
func parse(r *request) (*x509.CertificateRequest, error) {
	block, _ := pem.Decode(r.Spec.Request)
	if block == nil || block.Type != "CERTIFICATE REQUEST" {
		return nil, errors.New("spec.request holds no CERTIFICATE REQUEST")
	}
	asked, err := x509.ParseCertificateRequest(block.Bytes)
	if err == nil {
		err = asked.CheckSignature()
	}
	if err != nil {
		return nil, fmt.Errorf("spec.request: %w", err)
	}
	addresses, others := len(asked.DNSNames)+len(asked.IPAddresses), len(asked.EmailAddresses)+len(asked.URIs)
	switch r.Spec.SignerName {
	case certificatesv1.KubeAPIServerClientSignerName:
		err = checkUsages(r, certificatesv1.UsageClientAuth)
	case certificatesv1.KubeAPIServerClientKubeletSignerName:
		if err = errors.Join(checkNode(asked), checkUsages(r, certificatesv1.UsageClientAuth)); addresses+others > 0 {
			err = errors.New("a kubelet's client certificate has no alternative names")
		}
	case certificatesv1.KubeletServingSignerName:
		if err = errors.Join(checkNode(asked), checkUsages(r, certificatesv1.UsageServerAuth)); addresses == 0 || others > 0 {
			err = errors.New("a kubelet's serving certificate has DNS names or IP addresses, and no other alternative names")
		}
	}
	return asked, err
}

func checkNode(asked *x509.CertificateRequest) error {
	if !slices.Equal(asked.Subject.Organization, []string{nodesGroup}) || !strings.HasPrefix(asked.Subject.CommonName, nodePrefix) {
		return fmt.Errorf("the subject must be O=%s, CN=%sNAME, not %s", nodesGroup, nodePrefix, asked.Subject)
	}
	return nil
}

func checkUsages(r *request, required certificatesv1.KeyUsage) error {
	for _, usage := range r.Spec.Usages {
		if usage != required && usage != certificatesv1.UsageDigitalSignature && usage != certificatesv1.UsageKeyEncipherment {
			return fmt.Errorf("%s does not issue the usage %q", r.Spec.SignerName, usage)
		}
	}
	if !slices.Contains(r.Spec.Usages, required) {
		return fmt.Errorf("%s requires the usage %q", r.Spec.SignerName, required)
	}
	return nil
}

// SetupCleaner makes c the controller that deletes requests an hour after their outcome, or a day after they were made.
func SetupCleaner(c *loop.Controller) {
	loop.For(c, func(p *loop.Plan, r *request) {
		due := p.Due(r.CreationTimestamp.Add(24*time.Hour)) && !closed(r)
		for _, c := range r.Status.Conditions {
			due = due || closed(r) && p.Due(c.LastUpdateTime.Add(time.Hour))
		}
		if chain, err := certutil.ParseCertsPEM(r.Status.Certificate); err == nil {
			due = due || p.Due(chain[0].NotAfter)
		}
		if due && r.DeletionTimestamp == nil {
			p.Delete(r, loop.Unchanged)
		}
	})
}
