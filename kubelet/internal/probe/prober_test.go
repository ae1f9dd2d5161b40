package probe

import (
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/kubelet/internal/event"
)

// prober probes a handler at /startup, /live and /ready, each with the given period in seconds or not at all.
func prober(t *testing.T, handler http.HandlerFunc, startup, live, ready int32) (p *Prober, await func(State)) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	probe := func(path string, period int32) *corev1.Probe {
		if period == 0 {
			return nil
		}
		get := &corev1.HTTPGetAction{Path: path, Port: intstr.FromInt(server.Listener.Addr().(*net.TCPAddr).Port)}
		return &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: get}, PeriodSeconds: period, TimeoutSeconds: 60, SuccessThreshold: 1, FailureThreshold: 2}
	}
	changed := make(chan struct{}, 100)
	p = &Prober{
		Target: Target{IP: "127.0.0.1"}, Since: time.Now(), Changed: func() { changed <- struct{}{} },
		Spec:   &corev1.Container{StartupProbe: probe("/startup", startup), LivenessProbe: probe("/live", live), ReadinessProbe: probe("/ready", ready)},
		Events: event.Sink(func(*corev1.ObjectReference, string, string, string) {}).Node("n"),
	}
	t.Cleanup(p.Stop)
	return p, func(want State) {
		t.Helper()
		for p.State() != want {
			select {
			case <-changed:
			case <-time.After(time.Minute):
				t.Fatalf("the state is %+v, want %+v", p.State(), want)
			}
		}
	}
}

func TestTriesBetweenPeriodsCanPassButNotCondemn(t *testing.T) {
	var tries atomic.Int32
	p, await := prober(t, func(w http.ResponseWriter, _ *http.Request) {
		if tries.Add(1) <= 3 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}, 3600, 0, 0)
	p.Start(t.Context(), State{})
	await(State{Started: true, Ready: true})
}

func TestEndingStopsLivenessAndNotReadiness(t *testing.T) {
	p, await := prober(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/live" {
			t.Error("a container that is ending was asked whether it lives")
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	}, 0, 1, 1)
	p.Ending()
	p.Start(t.Context(), State{Started: true, Ready: true})
	await(State{Started: true})
}
