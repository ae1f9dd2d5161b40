package serving

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/request"
)

func TestMeasuringARequestAllocatesNothing(t *testing.T) {
	r := httptest.NewRequest(http.MethodPost, "/api/v1/namespaces/default/pods", nil)
	info, write := request.Parse(r), &admission.Request{Operation: admission.Create}
	ctx := request.With(t.Context(), info)
	chain := Timed(admission.Chain{{Name: "MutatingAdmissionWebhook", Mutate: func(context.Context, *admission.Request) error { return nil }}})
	var clients Clients
	allocations := testing.AllocsPerRun(100, func() {
		m := beginMeasuring(info, r, true)
		if err := chain.Mutate(ctx, write); err != nil {
			t.Fatal(err)
		}
		m.end(http.StatusCreated, time.Millisecond)
		clients.count(0, info, r, http.StatusCreated)
	})
	if allocations != 0 {
		t.Errorf("a request costs %v allocations", allocations)
	}
}

func TestThePeakInFlightLastsOneMoreSecond(t *testing.T) {
	var f inflight
	for range 3 {
		f.enter(10 * time.Second)
	}
	f.leave()
	f.leave()
	if soon, later := f.highest(11*time.Second), f.highest(12*time.Second); soon != 3 || later != 1 {
		t.Errorf("the peak is %d, then %d", soon, later)
	}
}

func TestTheBusiestClientStandsOutFromAnyNumberOfOthers(t *testing.T) {
	r := httptest.NewRequest(http.MethodGet, "/api/v1/pods", nil)
	var clients Clients
	send := func(at time.Duration, name string, code int) {
		info := request.Parse(r)
		info.User = &user.DefaultInfo{Name: name}
		clients.count(at, info, r, code)
	}
	for i := range 10000 {
		at := time.Duration(i) * 5 * time.Millisecond
		if send(at, fmt.Sprint("node-", i), http.StatusOK); i%10 == 0 {
			send(at, "flood", http.StatusTooManyRequests)
		}
	}
	report := clients.report(50 * time.Second)
	if top := report.Clients[0]; top.User != "flood" || top.Requests < 950 || top.Rejected < 950 || report.Seconds != 50 || len(clients.current) > maxClients {
		t.Errorf("the report is %+v, of %d clients", report, len(clients.current))
	}
	if later := clients.report(2 * time.Minute); len(later.Clients) != 0 {
		t.Errorf("a minute later it is %+v", later)
	}
}
