package discovery

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/cluster-bootstrap/token/jws"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/pki"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type identity struct {
	authority []byte
	pin       string
	serving   tls.Certificate
}

func newIdentity(t *testing.T) identity {
	store := pki.Store{Root: layout.Root(t.TempDir()), Cluster: config.Default().Cluster, Now: time.Now()}
	store.Cluster.EncryptionAlgorithm = "ECDSA-P256"
	must(t, store.EnsureAuthorities())
	must(t, store.Ensure(store.Leaves("cp1", config.Endpoint{AdvertiseAddress: "127.0.0.1"})[0]))
	serving, err := tls.LoadX509KeyPair(store.Path("apiserver.crt"), store.Path("apiserver.key"))
	must(t, err)
	authority, err := store.Authority(pki.ClusterCA)
	must(t, err)
	encoded, err := os.ReadFile(store.Path("ca.crt"))
	must(t, err)
	return identity{encoded, pki.Pin(authority), serving}
}

func serveClusterInfo(t *testing.T, serving tls.Certificate, authority []byte) (endpoint string) {
	kubeconfig, err := clientcmd.Write(clientcmdapi.Config{Clusters: map[string]*clientcmdapi.Cluster{"": {Server: "https://api.example", CertificateAuthorityData: authority}}})
	must(t, err)
	signature, err := jws.ComputeDetachedSignature(string(kubeconfig), "abcdef", "0123456789abcdef")
	must(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			t.Error("discovery sent a credential")
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(corev1.ConfigMap{Data: map[string]string{"kubeconfig": string(kubeconfig), "jws-kubeconfig-abcdef": signature}})
	}))
	server.TLS, server.Config.ErrorLog = &tls.Config{Certificates: []tls.Certificate{serving}}, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func TestOnlyThePinnedClusterIsTrusted(t *testing.T) {
	const token = "abcdef.0123456789abcdef"
	genuine, other := newIdentity(t), newIdentity(t)
	for _, c := range []struct {
		name      string
		serving   tls.Certificate
		authority []byte
		token     string
		complaint string
	}{
		{"the real cluster", genuine.serving, genuine.authority, token, ""},
		{"the real cluster while it rotates its CA", genuine.serving, slices.Concat(other.authority, genuine.authority), token, ""},
		{"a mistyped token", genuine.serving, genuine.authority, "abcdef.aaaaaaaaaaaaaaaa", "not signed with this token"},
		{"an unknown token", genuine.serving, genuine.authority, "zzzzzz.0123456789abcdef", "knows no token zzzzzz"},
		{"another cluster", other.serving, other.authority, token, "its CA is " + other.pin},
		{"another server with a copy of cluster-info", other.serving, genuine.authority, token, "unknown authority"},
		{"another server that lists both CAs", other.serving, slices.Concat(genuine.authority, other.authority), token, "unknown authority"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var settings config.Discovery
			settings.BootstrapToken.APIServerEndpoint = serveClusterInfo(t, c.serving, c.authority)
			settings.BootstrapToken.Token, settings.BootstrapToken.CACertHashes = c.token, []string{genuine.pin}
			found, err := Discover(context.Background(), settings, time.Second)
			if c.complaint == "" && (err != nil || found.Server != "https://api.example") {
				t.Errorf("found %q, with the error %v", found.Server, err)
			} else if c.complaint != "" && (err == nil || !strings.Contains(err.Error(), c.complaint)) {
				t.Errorf("the error is %v, want one that says %q", err, c.complaint)
			}
		})
	}
}
