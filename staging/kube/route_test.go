package kube

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
)

func TestARenewedClientCertificateIsUsedWithNoFailedRequest(t *testing.T) {
	var refuseNext atomic.Bool
	begun, finish := make(chan struct{}), make(chan struct{})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			close(begun)
			<-finish
		} else if refuseNext.Swap(false) {
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	}))
	server.EnableHTTP2, server.TLS = true, &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()
	path := filepath.Join(t.TempDir(), "client.pem")
	issue := func(name string) {
		chain, key, err := cert.GenerateSelfSignedCertKey(name, nil, nil)
		must(t, err)
		must(t, os.WriteFile(path, slices.Concat(chain, key), 0o600))
	}
	issue("old")
	conn, err := NewConn(&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true, CertFile: path, KeyFile: path}})
	must(t, err)
	slow := make(chan error)
	go func() {
		_, err := conn.GetRaw(t.Context(), "/slow")
		slow <- err
	}()
	<-begun
	issue("new")
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		name, err := conn.GetRaw(t.Context(), "/")
		if err != nil || time.Now().After(deadline) {
			t.Errorf("it is still %s: %v", name, err)
			break
		} else if strings.HasPrefix(string(name), "new") {
			break
		}
	}
	conn.route.Load().made = time.Now().Add(-time.Hour)
	refuseNext.Store(true)
	if _, err := conn.GetRaw(t.Context(), "/"); err != nil {
		t.Errorf("a 401 on an old connection gives %v", err)
	}
	close(finish)
	must(t, <-slow)
}
