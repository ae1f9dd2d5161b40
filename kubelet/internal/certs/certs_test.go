package certs

import (
	"crypto/tls"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"kermo.dev/staging/serve"
)

func TestRenewalIsDueAtOnceForANewNameOrAClockThatRanAhead(t *testing.T) {
	cert, err := serve.SelfSigned("node1")
	if err != nil {
		t.Fatal(err)
	}
	today, lastYear := time.Now(), time.Now().AddDate(-1, 0, 0)
	if at := due(cert, []string{"node1"}, 0.5, today); at.Before(today.AddDate(1, 0, 0)) || at.After(cert.Leaf.NotAfter) {
		t.Errorf("a good certificate that ends at %v is due at %v", cert.Leaf.NotAfter, at)
	}
	if at := due(cert, []string{"node1", "192.0.2.7"}, 0.5, today); !at.Equal(today) {
		t.Errorf("one that lacks an address is due at %v", at)
	}
	if at := due(cert, nil, 0.5, lastYear); !at.Equal(lastYear) {
		t.Errorf("one that is not yet valid is due at %v", at)
	}
}

func TestSelfSignedCertificateIsKeptUnlessItIsNotYetValid(t *testing.T) {
	dir := t.TempDir()
	ensure := func(t *testing.T) tls.Certificate {
		certFile, keyFile := filepath.Join(dir, "crt"), filepath.Join(dir, "key")
		if err := ensureSelfSigned(certFile, keyFile, []string{"node1"}); err != nil {
			t.Fatal(err)
		}
		cert, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			t.Fatal(err)
		}
		return cert
	}
	if first, second := ensure(t), ensure(t); !first.Leaf.Equal(second.Leaf) {
		t.Error("a valid certificate was replaced")
	}
	synctest.Test(t, func(t *testing.T) { // whose clock is set back to the year 2000
		if from := ensure(t).Leaf.NotBefore; from.After(time.Now()) {
			t.Errorf("at %v the certificate is one from %v", time.Now(), from)
		}
	})
}
