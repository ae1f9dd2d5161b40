// Package revocation defines the cluster's list of revoked client certificates, which kermoadm writes
// and the daemons read.
//
// The list is a ConfigMap. Each key names one certificate by issuer and serial number; its value is an
// Entry in JSON, for people and for pruning. Readers look only at the keys.
package revocation

import (
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"time"
)

// Where the list is kept.
const (
	Namespace = "kube-system"
	ConfigMap = "kermo-revoked-certificates"
)

// Key returns the key under which cert is listed once it is revoked.
func Key(cert *x509.Certificate) string {
	issuer := sha256.Sum256(cert.RawIssuer)
	return fmt.Sprintf("v1.%x.%x", issuer[:16], cert.SerialNumber)
}

// An Entry describes a revoked certificate.
type Entry struct {
	Issuer    string    `json:"issuer"`
	Serial    string    `json:"serial"`
	Subject   string    `json:"subject"`
	NotAfter  time.Time `json:"notAfter"`
	RevokedAt time.Time `json:"revokedAt"`
}
