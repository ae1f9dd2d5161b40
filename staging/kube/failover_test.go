package kube

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
)

// A standIn answers every request with a pod that has its name. Failover between real API servers
// is tested in test/scheduler.
type standIn struct {
	*httptest.Server
	ca            []byte
	hung, unready atomic.Bool
	failing       atomic.Bool // all but /readyz
	writes        atomic.Int32
}

func newStandIn(t *testing.T, name string, certified ...string) *standIn {
	s := &standIn{}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			s.writes.Add(1)
		}
		switch {
		case s.hung.Load():
			<-r.Context().Done()
		case s.unready.Load(), s.failing.Load() && r.URL.Path != "/readyz":
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			_ = json.NewEncoder(w).Encode(corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}})
		}
	}))
	chain, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", []net.IP{net.IPv4(127, 0, 0, 1)}, certified)
	must(t, err)
	pair, err := tls.X509KeyPair(chain, key)
	must(t, err)
	s.ca, s.TLS, s.EnableHTTP2 = chain, &tls.Config{Certificates: []tls.Certificate{pair}}, true
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.StartTLS()
	t.Cleanup(s.stop)
	return s
}

func (s *standIn) stop() {
	s.CloseClientConnections()
	s.Close()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failingOver(t *testing.T, home *standIn, others ...*standIn) Client[corev1.Pod] {
	path, list, authorities := filepath.Join(t.TempDir(), "apiservers"), "", slices.Clone(home.ca)
	for _, s := range others {
		list, authorities = list+s.Listener.Addr().String()+"\n", append(authorities, s.ca...)
	}
	must(t, os.WriteFile(path, []byte(list), 0o600))
	t.Setenv(ServersFileVariable, path)
	conn, err := NewConn(&rest.Config{Host: home.URL, TLSClientConfig: rest.TLSClientConfig{CAData: authorities}})
	must(t, err)
	return For[corev1.Pod](conn).In("default")
}

func reaches(t *testing.T, pods Client[corev1.Pod], name string) {
	t.Helper()
	must(t, wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		pod, err := pods.Get(ctx, "any")
		return err == nil && pod.Name == name, nil
	}))
}

func TestFailover(t *testing.T) {
	home, other := newStandIn(t, "home"), newStandIn(t, "other", serviceName)

	t.Run("a ready server is kept, whatever it answers", func(t *testing.T) {
		pods := failingOver(t, home, other)
		home.failing.Store(true)
		defer home.failing.Store(false)
		if _, err := pods.Get(t.Context(), "any"); err == nil {
			t.Fatal("the server's failure was hidden")
		}
		<-pods.conn.doubt(t.Context(), pods.conn.route.Load())
		if address := pods.conn.route.Load().address; address != "" {
			t.Errorf("it moved to %s", address)
		}
	})
	t.Run("an unready server is left, and returned to", func(t *testing.T) {
		pods := failingOver(t, home, other)
		home.unready.Store(true)
		reaches(t, pods, "other")
		home.unready.Store(false)
		pods.conn.failover.mu.Lock()
		pods.conn.failover.lookedHome = time.Now().Add(-homeInterval)
		pods.conn.failover.mu.Unlock()
		reaches(t, pods, "home")
	})
	t.Run("a write to a silent server fails and is not repeated, but a read is", func(t *testing.T) {
		pods := failingOver(t, home, other)
		reaches(t, pods, "home")
		home.hung.Store(true)
		defer home.hung.Store(false)
		failed := make(chan error)
		go func() {
			_, err := pods.Create(t.Context(), &corev1.Pod{})
			failed <- err
		}()
		if pod, err := pods.Get(t.Context(), "any"); err != nil || pod.Name != "other" {
			t.Errorf("the read gave %v, %v", pod, err)
		}
		if err := <-failed; err == nil || other.writes.Load() != 0 {
			t.Errorf("the write gave %v, and reached the other server %d times", err, other.writes.Load())
		}
	})
	home.stop()
	t.Run("a write that was never sent goes to another server", func(t *testing.T) {
		if pod, err := failingOver(t, home, other).Create(t.Context(), &corev1.Pod{}); err != nil || pod.Name != "other" {
			t.Errorf("the write gave %v, %v", pod, err)
		}
	})
	t.Run("a certificate for the address alone is not an API server's", func(t *testing.T) {
		if pod, err := failingOver(t, home, newStandIn(t, "kubelet")).Get(t.Context(), "any"); err == nil {
			t.Errorf("%s answered", pod.Name)
		}
	})
}

func TestServersThatLeftAreRememberedUpToALimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "apiservers")
	var want []string
	for i := range maxDeparted + 5 {
		address := fmt.Sprintf("192.0.2.%d:6443", i)
		(&serverList{path: path}).learn([]string{address})
		want = slices.Insert(want, 0, address)
	}
	if got := (&serverList{path: path}).all(); !slices.Equal(got, want[:1+maxDeparted]) {
		t.Errorf("it remembers %v", got)
	}
}

func TestADamagedServerListYieldsItsGoodLinesAndNamesABadOne(t *testing.T) {
	l := &serverList{path: filepath.Join(t.TempDir(), "apiservers")}
	must(t, os.WriteFile(l.path, []byte("\uFEFF192.0.2.1:6443\r\n# cp2\r\nhttps://192.0.2.2\r\n192.0.2.3\n\n[2001:db8::4]:6443 # cp4"), 0o600))
	if got := l.all(); !slices.Equal(got, []string{"192.0.2.1:6443", "[2001:db8::4]:6443"}) || !strings.Contains(l.complaint, "apiservers:3:") {
		t.Errorf("it yields %v, and says %q", got, l.complaint)
	}
}
