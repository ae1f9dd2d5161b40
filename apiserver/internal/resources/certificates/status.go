package certificates

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/rest"
)

type condition = certificatesv1.CertificateSigningRequestCondition

const (
	approved = certificatesv1.CertificateApproved
	denied   = certificatesv1.CertificateDenied
	failed   = certificatesv1.CertificateFailed
)

func has(r *csr, kind certificatesv1.RequestConditionType) bool {
	return slices.ContainsFunc(r.Status.Conditions, func(c condition) bool { return c.Type == kind })
}

func isVerdict(c condition) bool { return c.Type == approved || c.Type == denied }

func verdicts(r *csr) []condition {
	return slices.DeleteFunc(slices.Clone(r.Status.Conditions), func(c condition) bool { return !isVerdict(c) })
}

// prepareStatus and checkSigning keep a signer from approving: that is a right of its own.
func prepareStatus(_ *rest.Call, r, old *csr) {
	for _, was := range verdicts(old) {
		if i := slices.IndexFunc(r.Status.Conditions, func(c condition) bool { return c.Type == was.Type }); i >= 0 {
			r.Status.Conditions[i] = was
		}
	}
	stamp(r, old)
}

func checkSigning(f check.Field, r, old *csr) {
	checkProgress(f, r, old)
	f.At("status.conditions").ForbidIf(len(verdicts(r)) > len(verdicts(old)), "Approved and Denied can be added only through the approval subresource")
}

// prepareApproval keeps an approver from signing.
func prepareApproval(_ *rest.Call, r, old *csr) {
	r.Spec, r.Status.Certificate = old.Spec, old.Status.Certificate
	stamp(r, old)
}

func stamp(r, old *csr) {
	now := metav1.Now()
	for i := range r.Status.Conditions {
		c := &r.Status.Conditions[i]
		check.Default(&c.LastUpdateTime, now)
		for _, was := range old.Status.Conditions {
			if was.Type == c.Type && was.Status == c.Status {
				check.Default(&c.LastTransitionTime, was.LastTransitionTime)
			}
		}
		check.Default(&c.LastTransitionTime, now)
	}
}

func checkStatus(f check.Field, r *csr) {
	var types check.Seen[certificatesv1.RequestConditionType]
	for f, c := range check.Each(f.At("status.conditions"), r.Status.Conditions) {
		f.At("type").Need(string(c.Type))
		if isVerdict(*c) || c.Type == failed {
			check.NeedOneOf(f.At("status"), c.Status, corev1.ConditionTrue)
		} else {
			check.NeedOneOf(f.At("status"), c.Status, corev1.ConditionFalse, corev1.ConditionTrue, corev1.ConditionUnknown)
		}
		if types.Unique(f.At("type"), c.Type); isVerdict(*c) && types.Has(approved) && types.Has(denied) {
			f.At("type").Invalid(c.Type, "a request cannot be both approved and denied")
		}
	}
	if err := verifyChain(r.Status.Certificate); err != nil {
		f.At("status.certificate").Invalid("<not shown>", err.Error())
	}
}

func verifyChain(chain []byte) error {
	block, rest := pem.Decode(chain)
	if block == nil && len(chain) > 0 {
		return errors.New("has no PEM block")
	}
	for ; block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" || len(block.Headers) > 0 {
			return fmt.Errorf("can hold only CERTIFICATE blocks without headers, but has a %s", block.Type)
		}
		if _, err := x509.ParseCertificate(block.Bytes); err != nil {
			return err
		}
	}
	return nil
}

// checkProgress lets a request move only forward.
func checkProgress(f check.Field, r, old *csr) {
	for _, kind := range [...]certificatesv1.RequestConditionType{approved, denied, failed} {
		f.At("status.conditions").ForbidIf(has(old, kind) && !has(r, kind), "the condition "+string(kind)+" cannot be taken back")
	}
	f.At("status.certificate").ForbidIf(len(old.Status.Certificate) > 0 && !bytes.Equal(r.Status.Certificate, old.Status.Certificate),
		"cannot change once it is issued")
}
