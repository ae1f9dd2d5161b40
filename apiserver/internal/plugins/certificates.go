package plugins

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authz"
)

type signingRequest = certificatesv1.CertificateSigningRequest

// certificateApproval demands the right to approve for the request's signer.
func certificateApproval(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: on(func(ctx context.Context, r *admission.Request, _, old *signingRequest) error {
		if r.Subresource != "approval" {
			return nil
		}
		return env.mayUseSigner(ctx, r, "approve", old.Spec.SignerName)
	})}, nil
}

// certificateSigning demands the right to sign for the request's signer.
func certificateSigning(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: on(func(ctx context.Context, r *admission.Request, csr, old *signingRequest) error {
		if r.Subresource != "status" || equality.Semantic.DeepEqual(csr.Status, old.Status) {
			return nil
		}
		return env.mayUseSigner(ctx, r, "sign", old.Spec.SignerName)
	})}, nil
}

func (env *environment) mayUseSigner(ctx context.Context, r *admission.Request, verb, signer string) error {
	domain, _, _ := strings.Cut(signer, "/")
	for _, name := range []string{signer, domain + "/*"} {
		question := &authz.Attributes{
			User: r.User, Verb: verb, ResourceRequest: true, APIGroup: certificatesv1.GroupName, APIVersion: "*", Resource: "signers", Name: name,
		}
		if env.authorizer.Allows(ctx, question) {
			return nil
		}
	}
	return forbidden(r, "the user may not %s for the signer %q", verb, signer)
}

// certificateSubject keeps the API from handing out certificates that no role can restrain.
func certificateSubject(*environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: onCreate(func(_ context.Context, r *admission.Request, csr *signingRequest) error {
		if csr.Spec.SignerName != certificatesv1.KubeAPIServerClientSignerName {
			return nil
		}
		parsed, err := parseSigningRequest(csr)
		if err != nil {
			return forbidden(r, "spec.request: %v", err)
		}
		if slices.Contains(parsed.Subject.Organization, user.SystemPrivilegedGroup) {
			return forbidden(r, "the signer %s issues no certificate for the group %s", csr.Spec.SignerName, user.SystemPrivilegedGroup)
		}
		return nil
	})}, nil
}

func parseSigningRequest(csr *signingRequest) (*x509.CertificateRequest, error) {
	block, _ := pem.Decode(csr.Spec.Request)
	if block == nil {
		return nil, errors.New("it is not PEM")
	}
	return x509.ParseCertificateRequest(block.Bytes)
}
