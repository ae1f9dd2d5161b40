// Package certificates declares certificate signing requests, and their way from approval to a certificate.
package certificates

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type csr = certificatesv1.CertificateSigningRequest

// SigningRequests declares CertificateSigningRequests.
var SigningRequests = rest.Resource[csr]{
	Names:    declare.ClusterWide(certificatesv1.SchemeGroupVersion, "certificatesigningrequests", "csr"),
	Policy:   rest.Policy{ValidateName: declare.AnyName},
	Prepare:  prepare,
	Validate: declare.Rules[csr]{OnCreate: checkSpec}.Validate,
	Status: &rest.Part[*csr]{
		Prepare:  prepareStatus,
		Validate: declare.Rules[csr]{Always: checkStatus, OnUpdate: checkSigning}.Validate,
		Ignored:  [][]string{{"spec"}, {"status", "conditions"}},
	},
	Parts: map[string]rest.Part[*csr]{"approval": {
		Prepare:  prepareApproval,
		Validate: declare.Rules[csr]{Always: checkStatus, OnUpdate: checkProgress}.Validate,
		Ignored:  [][]string{{"spec"}, {"status", "certificate"}},
	}},
	Fields: map[string]func(*csr) string{"spec.signerName": signerName},
	Columns: append(column.Table[*csr](),
		column.Text("SignerName", "Who is asked to sign.", signerName),
		column.Text("Requestor", "Who asks.", func(r *csr) string { return r.Spec.Username }),
		column.Text("RequestedDuration", "How long the certificate should last.", func(r *csr) string {
			if r.Spec.ExpirationSeconds == nil {
				return column.None
			}
			return duration.HumanDuration(time.Duration(*r.Spec.ExpirationSeconds) * time.Second)
		}),
		column.Text("Condition", "How far the request has come.", conditionCell),
	),
}

func signerName(r *csr) string { return r.Spec.SignerName }

// prepare records who asks. Approvers trust that, so a client can neither set nor change it.
func prepare(c *rest.Call, r, old *csr) {
	if old != nil {
		r.Spec = old.Spec
		return
	}
	spec := &r.Spec
	spec.Username, spec.UID, spec.Groups, spec.Extra = "", "", nil, nil
	if c.User == nil {
		return
	}
	spec.Username, spec.UID, spec.Groups = c.User.GetName(), c.User.GetUID(), c.User.GetGroups()
	for key, values := range c.User.GetExtra() {
		if spec.Extra == nil {
			spec.Extra = map[string]certificatesv1.ExtraValue{}
		}
		spec.Extra[key] = values
	}
}

var usages = []certificatesv1.KeyUsage{
	"any", "cert sign", "client auth", "code signing", "content commitment", "crl sign", "data encipherment", "decipher only",
	"digital signature", "email protection", "encipher only", "ipsec end system", "ipsec tunnel", "ipsec user", "key agreement",
	"key encipherment", "microsoft sgc", "netscape sgc", "ocsp signing", "s/mime", "server auth", "signing", "timestamping",
}

func checkSpec(f check.Field, r *csr) {
	f, spec := f.At("spec"), &r.Spec
	if err := verify(spec.Request); err != nil {
		f.At("request").Invalid("<not shown>", err.Error())
	}
	f.At("usages").NeedIf(len(spec.Usages) == 0)
	var seen check.Seen[certificatesv1.KeyUsage]
	for f, usage := range check.Each(f.At("usages"), spec.Usages) {
		check.OneOf(f, *usage, usages...)
		seen.Unique(f, *usage)
	}
	check.MaybeAtLeast(f.At("expirationSeconds"), spec.ExpirationSeconds, 600)

	const longestSigner = 571 // a domain, a slash, a namespace, a dot and a name
	f = f.At("signerName")
	switch domain, path, _ := strings.Cut(spec.SignerName, "/"); {
	case !f.Need(spec.SignerName):
	case spec.SignerName == "kubernetes.io/legacy-unknown":
		f.Invalid(spec.SignerName, "this signer takes no new requests")
	case strings.Count(spec.SignerName, "/") != 1:
		f.Invalid(spec.SignerName, "must be a domain and a name, as in example.com/signer")
	default:
		f.MaxBytes(len(domain), 253)
		f.MaxBytes(len(spec.SignerName), longestSigner)
		faulty := func(text string, format check.Format) bool {
			return slices.ContainsFunc(strings.Split(text, "."), func(part string) bool { return len(format(part)) > 0 })
		}
		if !strings.Contains(domain, ".") || faulty(domain, check.Label) || faulty(path, check.Subdomain) {
			f.Invalid(spec.SignerName, "must be a domain with a dot and a name, both in lower-case letters, digits, dashes and dots")
		}
	}
}

func verify(request []byte) error {
	block, _ := pem.Decode(request)
	if block == nil || block.Type != "CERTIFICATE REQUEST" {
		return errors.New("must be a PEM block of type CERTIFICATE REQUEST")
	}
	parsed, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return err
	}
	return parsed.CheckSignature()
}

func conditionCell(r *csr) string {
	cell := "Pending"
	switch {
	case has(r, certificatesv1.CertificateDenied):
		cell = "Denied"
	case has(r, certificatesv1.CertificateApproved):
		cell = "Approved"
	}
	if has(r, certificatesv1.CertificateFailed) {
		cell += ",Failed"
	}
	if len(r.Status.Certificate) > 0 {
		cell += ",Issued"
	}
	return cell
}
