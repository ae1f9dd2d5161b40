package leader

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/staging/kube"
)

var quick = Options{
	Enabled: true, LeaseDuration: 4 * time.Second, RenewDeadline: 3 * time.Second, RetryPeriod: 50 * time.Millisecond,
	ResourceLock: "leases", Namespace: "kube-system", Name: "test",
}

// serveLease shows a lease that has expired, and accepts each write after onWrite has returned true.
// Elections on a real server are tested in test/scheduler.
func serveLease(t *testing.T, holder string, onWrite func(*http.Request) bool) *kube.Conn {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Method != http.MethodGet && !onWrite(r) {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		lease := coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: &holder}}
		lease.Name, lease.ResourceVersion = quick.Name, "1"
		_ = json.NewEncoder(w).Encode(lease)
	}))
	server.EnableHTTP2 = true // under which a request that times out leaves its connection open
	server.StartTLS()
	t.Cleanup(server.Close)
	conn, err := kube.NewConn(&rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}})
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func TestASilentConnectionDoesNotCostTheLease(t *testing.T) {
	var mu sync.Mutex
	var first string
	renewed := make(chan struct{})
	markRenewed := sync.OnceFunc(func() { close(renewed) })
	conn := serveLease(t, "", func(r *http.Request) bool {
		mu.Lock()
		silent := first == r.RemoteAddr
		if first == "" {
			first = r.RemoteAddr
		} else if !silent {
			markRenewed()
		}
		mu.Unlock()
		if silent {
			<-r.Context().Done()
		}
		return true
	})
	err := Run(t.Context(), conn, quick, func(ctx context.Context) error {
		if TermOf(ctx).Usurped {
			t.Error("the lease was free, but counts as usurped")
		}
		select {
		case <-renewed:
		case <-ctx.Done():
		}
		return nil
	})
	if err != nil {
		t.Error(err)
	}
}

func TestATermOutlastsAStopButNotTheLease(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	conn := serveLease(t, "another", func(*http.Request) bool { return ctx.Err() == nil })
	err := Run(ctx, conn, quick, func(ctx context.Context) error {
		term := TermOf(ctx)
		if stop(); !term.Valid() || !term.Usurped {
			t.Errorf("after a stop the term is valid: %t, usurped: %t", term.Valid(), term.Usurped)
		}
		if <-term.Held.Done(); term.Valid() {
			t.Error("the term is valid without the lease")
		}
		return nil
	})
	if !errors.Is(err, ErrLost) {
		t.Errorf("it ends with %v", err)
	}
}
