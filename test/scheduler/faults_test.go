package scheduler

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"kermo.dev/test/internal/harness"
)

// intercept returns a kubeconfig whose requests reach the API server as the scheduler's, unless
// handle reports that it has dealt with them.
func (w *world) intercept(handle func(http.ResponseWriter, *http.Request) bool) string {
	target, err := url.Parse(w.URL)
	harness.Must(w.t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.FlushInterval, proxy.ErrorLog = -1, log.New(io.Discard, "", 0)
	proxy.Transport, err = rest.TransportFor(w.ConfigFor(w.t, "system:kube-scheduler"))
	harness.Must(w.t, err)
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if !handle(out, r) {
			proxy.ServeHTTP(out, r)
		}
	}))
	w.t.Cleanup(server.Close)
	return harness.Kubeconfig(w.t, &rest.Config{Host: server.URL})
}

func atLeast(t testing.TB, what string, counter *atomic.Int32, n int32) {
	t.Helper()
	harness.Eventually(t, what, func() error {
		if got := counter.Load(); got < n {
			return fmt.Errorf("only %d times", got)
		}
		return nil
	})
}

func TestRoomStaysReservedWhileABindingsOutcomeIsUnknown(t *testing.T) {
	w := newWorld(t)
	w.node("only", "2")
	var tries atomic.Int32
	var healed atomic.Bool
	w.schedule("--kubeconfig=" + w.intercept(func(out http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, "/pods/first/") || healed.Load() { // its binding, and its status
			return false
		}
		if tries.Add(1) == 1 {
			panic(http.ErrAbortHandler) // no answer: for all the scheduler knows, it may still land
		}
		http.Error(out, "not now", http.StatusForbidden) // which says nothing about the first try
		return true
	}))
	w.pod("first", "2")
	atLeast(t, "the binding is repeated", &tries, 3)
	w.wantEvent("first", "FailedScheduling", "not now")
	w.pod("second", "2")
	w.wantPending("second", "1 Insufficient cpu")
	healed.Store(true)
	w.wantOn("first", "only")
}

func TestARefusedBindingGivesItsRoomBack(t *testing.T) {
	w := newWorld(t)
	w.node("only", "2")
	w.schedule("--kubeconfig=" + w.intercept(func(out http.ResponseWriter, r *http.Request) bool {
		refused := strings.HasSuffix(r.URL.Path, "/first/binding")
		if refused {
			http.Error(out, "against policy", http.StatusForbidden)
		}
		return refused
	}))
	w.pod("first", "2")
	w.wantEvent("first", "FailedScheduling", "against policy")
	w.pod("second", "2")
	w.wantOn("second", "only")
}

// A late is a binding that the API server has yet to take up.
type late struct {
	path string
	body []byte
}

func readLate(r *http.Request) *late {
	body, _ := io.ReadAll(r.Body) // a short one fails wantRefused
	return &late{r.URL.Path, body}
}

func (w *world) wantRefused(l *late) {
	w.t.Helper()
	err := w.client.RESTClient().Post().AbsPath(l.path).SetHeader("Content-Type", runtime.ContentTypeProtobuf).Body(l.body).Do(w.t.Context()).Error()
	if !apierrors.IsConflict(err) {
		w.t.Errorf("the late binding gives %v", err)
	}
}

func TestABindingThatKeepsFailingIsReportedAndGivesItsRoomBack(t *testing.T) {
	w := newWorld(t)
	w.node("only", "2")
	var first atomic.Pointer[late]
	w.schedule("--kubeconfig=" + w.intercept(func(out http.ResponseWriter, r *http.Request) bool {
		broken := strings.HasSuffix(r.URL.Path, "/first/binding")
		if broken {
			first.CompareAndSwap(nil, readLate(r))
			http.Error(out, "out of order", http.StatusInternalServerError)
		}
		return broken
	}))
	w.pod("first", "2")
	w.wantEvent("first", "FailedScheduling", "out of order")
	w.wantPending("first", "out of order")
	w.pod("second", "2")
	w.wantOn("second", "only")
	w.wantRefused(first.Load())
}

const quickLease = "--leader-elect=true --leader-elect-lease-duration=3s --leader-elect-renew-deadline=2s --leader-elect-retry-period=200ms"

func (w *world) holder() string {
	lease, err := w.client.CoordinationV1().Leases(metav1.NamespaceSystem).Get(w.t.Context(), "kube-scheduler", metav1.GetOptions{})
	harness.Must(w.t, err)
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

func TestALeaderThatCannotRenewStopsBeforeTheNextStarts(t *testing.T) {
	w := newWorld(t)
	w.node("only", "3")
	var cut atomic.Bool
	var bindings atomic.Int32
	first := w.schedule(append(strings.Fields(quickLease), "--kubeconfig="+w.intercept(func(out http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, "/binding") {
			bindings.Add(1)
		}
		lost := cut.Load() && strings.Contains(r.URL.Path, "/leases")
		if lost {
			out.WriteHeader(http.StatusBadGateway)
		}
		return lost
	}))...)
	w.pod("one", "1")
	w.wantOn("one", "only")
	firstHolder := w.holder()
	second := w.schedule(strings.Fields(quickLease)...)

	cut.Store(true)
	harness.Eventually(t, "the lease changes hands", func() error {
		if w.holder() == firstHolder {
			return errors.New("not yet")
		}
		return nil
	})
	w.pod("two", "1")
	w.wantOn("two", "only")
	w.pod("too-large", "2") // the new leader knows of the old one's pod
	w.wantPending("too-large", "Insufficient cpu")
	if got := bindings.Load(); got != 1 {
		t.Errorf("the first leader sent %d bindings, but led for only one", got)
	}

	if code := second.Stop(t); code != 0 || w.holder() != "" {
		t.Errorf("after SIGTERM the exit code is %d and the lease is held by %q", code, w.holder())
	}
	cut.Store(false)
	w.pod("three", "1")
	w.wantOn("three", "only")
	wantText(t, first.Log(), "standing by")
}

func TestASlowBindingDoesNotOutliveItsLeader(t *testing.T) {
	w := newWorld(t)
	w.node("only", "2")
	var slow atomic.Pointer[late]
	var sent, underWay atomic.Int32
	first := w.schedule(append(strings.Fields(quickLease), "--kubeconfig="+w.intercept(func(out http.ResponseWriter, r *http.Request) bool {
		switch {
		case strings.HasSuffix(r.URL.Path, "/binding"):
			slow.Store(readLate(r))
			underWay.Add(1)
			defer underWay.Add(-1)
			sent.Add(1)
			<-r.Context().Done()
		case sent.Load() > 0 && strings.Contains(r.URL.Path, "/leases"):
			out.WriteHeader(http.StatusBadGateway)
		default:
			return false
		}
		return true
	}))...)
	w.pod("slow", "2")
	atLeast(t, "the binding is sent", &sent, 1)
	// The next leader is kept from the pods' list, and so from all but the fence, until the check is done.
	var listing atomic.Int32
	checked := make(chan struct{})
	w.schedule(append(strings.Fields(quickLease), "--kubeconfig="+w.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path == "/api/v1/pods" && !strings.Contains(r.URL.RawQuery, "nodeName") {
			listing.Add(1)
			select {
			case <-checked:
			case <-r.Context().Done():
			}
		}
		return false
	}))...)
	atLeast(t, "the next leader reads the cluster", &listing, 1)
	if underWay.Load() > 0 || !strings.Contains(first.Log(), "standing by") {
		t.Error("the first leader is still binding")
	}
	w.wantRefused(slow.Load())
	close(checked)
	w.wantOn("slow", "only")
}
