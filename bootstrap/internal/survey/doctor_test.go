package survey

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"kermo.dev/bootstrap/internal/doctor"
)

// A real cluster cannot be made to lose its quorum between two requests of ours.
func TestAnAPIThatFailsDuringTheSurveyIsAFault(t *testing.T) {
	var served atomic.Bool
	var waitedOut atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch oneNode := r.URL.Query().Get("limit") == "1"; {
		case oneNode && !served.Swap(true):
			fmt.Fprint(w, `{"kind": "NodeList", "apiVersion": "v1", "items": []}`)
		case oneNode:
			w.WriteHeader(http.StatusInternalServerError)
			fmt.Fprint(w, `{"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "InternalError", "code": 500, "message": "etcd has no leader"}`)
		case strings.HasPrefix(r.URL.Path, "/api"):
			select {
			case <-r.Context().Done():
			case <-time.After(listTimeout / 2):
				waitedOut.Add(1)
			}
		}
	}))
	defer server.Close()
	report := doctor.Examine(Cluster(t.Context(), &rest.Config{Host: server.URL}, nil, Options{Window: time.Millisecond}))
	if report.Healthy || len(report.Findings) != 1 || report.Findings[0].Reason != "APIDown" || !strings.Contains(report.Text(), "etcd has no leader") {
		t.Errorf("doctor says:\n%s", report.Text())
	}
	if n := waitedOut.Load(); n > 0 {
		t.Errorf("doctor went on waiting for %d lists", n)
	}
}
