package pki

import (
	"crypto/x509"
	"fmt"
	"time"
)

// RenewIfDue issues the leaf again if half of its life has passed, or if a clock that ran ahead
// issued it. The error of a leaf that is due says why it could not be helped.
func (s Store) RenewIfDue(leaf Leaf) (renewed bool, err error) {
	existing, err := s.Read(leaf)
	if err != nil || !due(existing, s.Now) {
		return false, err
	}
	authority, err := s.Authority(leaf.Authority)
	if err != nil {
		return false, err
	}
	switch err = s.checkIssuer(leaf, existing); {
	case err != nil: // the operator's own, which must not be replaced by one of ours
	case s.Now.Before(authority.NotBefore):
		err = fmt.Errorf("this host's clock says %s, which is before its authority was made", s.Now.UTC().Format(time.RFC3339))
	case existing.NotAfter.Equal(authority.NotAfter) && s.Now.After(existing.NotBefore):
		err = fmt.Errorf("%s ends then too, and must be replaced", s.Path(leaf.Authority+".crt"))
	default:
		err = s.Renew(leaf)
	}
	if err != nil {
		return false, fmt.Errorf("%s expires at %s, and cannot be renewed: %w", leaf.Name, existing.NotAfter.UTC().Format(time.RFC3339), err)
	}
	return true, nil
}

func due(certificate *x509.Certificate, now time.Time) bool {
	issued := certificate.NotBefore.Add(backdate)
	return now.Before(certificate.NotBefore) || now.After(issued.Add(certificate.NotAfter.Sub(issued)/2))
}
