package serve

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	certutil "k8s.io/client-go/util/cert"
)

func get(t *testing.T, handler http.HandlerFunc, path string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	handler(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
	return response
}

func TestHealthAnswersForAllChecksOrOne(t *testing.T) {
	var h Health
	h.AddReady("etcd", func(context.Context) error { return errors.New("no leader") })
	for _, c := range []struct {
		path string
		code int
		body string
	}{
		{"/livez", 200, "ok"},
		{"/readyz", 500, "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n"},
		{"/healthz?exclude=etcd&verbose", 200, "[+]ping ok\n[+]etcd excluded: ok\nhealthz check passed\n"},
		{"/readyz/etcd", 500, "etcd failed: no leader\n"},
		{"/readyz/ping", 200, "ok"},
		{"/livez/etcd", 404, "404 page not found\n"},
	} {
		if got := get(t, h.ServeHTTP, c.path); got.Code != c.code || got.Body.String() != c.body {
			t.Errorf("%s gives %d %q", c.path, got.Code, got.Body)
		}
	}
}

func TestAFailingCheckIsLoggedOnceUntilItPasses(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	defer zap.ReplaceGlobals(zap.New(core))()
	var h Health
	var state error
	h.AddReady("etcd", func(ctx context.Context) error { return cmp.Or(ctx.Err(), state) })
	noLeader := errors.New("no leader")
	for _, state = range []error{noLeader, noLeader, nil, noLeader, noLeader} {
		get(t, h.ServeHTTP, "/readyz")
	}
	left, leave := context.WithCancel(t.Context())
	leave()
	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(left, http.MethodGet, "/readyz", nil))
	if logs.Len() != 2 {
		t.Errorf("the log has %v, want the two outages", logs.All())
	}
}

func TestWithoutAnAPIOnlyTheOpenPathsAnswer(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	s, err := New(Defaults(10259))
	if err != nil {
		t.Fatal(err)
	}
	for path, code := range map[string]int{"/readyz": 200, "/readyz/ping": 403, "/metrics": 403, "/debug/pprof/": 403} {
		if got := get(t, s.guard, path); got.Code != code {
			t.Errorf("%s gives %d, not %d", path, got.Code, code)
		}
	}
}

func TestBadServingOptionsAreRefused(t *testing.T) {
	for want, edit := range map[string]func(*Options){
		"not an IP address":   func(o *Options) { o.BindAddress = "localhost" },
		"given together":      func(o *Options) { o.CertFile = "tls.crt" },
		"unknown TLS version": func(o *Options) { o.MinVersion = "1.3" },
		`suite "ROT13"`:       func(o *Options) { o.CipherSuites = []string{"TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "ROT13"} },
		"--client-ca-file":    func(o *Options) { o.ClientCAFile = os.DevNull },
	} {
		o := Defaults(10259)
		edit(&o)
		if _, err := New(o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, not %q", err, want)
		}
	}
}

func TestACertificateIsReplacedOnlyByAWholeOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		certFile, keyFile := filepath.Join(t.TempDir(), "crt"), filepath.Join(t.TempDir(), "key")
		oldCert, oldKey, oldErr := certutil.GenerateSelfSignedCertKey("old", nil, nil)
		newCert, newKey, newErr := certutil.GenerateSelfSignedCertKey("new", nil, nil)
		write := func(cert, key []byte) {
			if err := errors.Join(oldErr, newErr, os.WriteFile(certFile, cert, 0o600), os.WriteFile(keyFile, key, 0o600)); err != nil {
				t.Fatal(err)
			}
			time.Sleep(reloadInterval)
		}
		write(oldCert, oldKey)
		current, err := LoadCertificate(certFile, keyFile)
		if err != nil {
			t.Fatal(err)
		}
		if write(newCert, oldKey); current.Get().Leaf.DNSNames[0] != "old" {
			t.Error("a certificate without its key is in use")
		}
		if write(newCert, newKey); current.Get().Leaf.DNSNames[0] != "new" {
			t.Error("the new certificate is not in use")
		}
	})
}
