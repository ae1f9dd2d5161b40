// Package health answers load balancers and probes: for the proxy as a whole, and for each Service that keeps
// external traffic on the node.
package health

import (
	"encoding/json"
	"net/http"
	"sync"
	"time"
)

// Status knows whether the rules keep up with the API.
type Status struct {
	// Patience is how long a change may wait before the proxy counts as stuck.
	Patience time.Duration

	mu           sync.Mutex
	lastUpdated  time.Time
	waitingSince time.Time // zero while nothing waits
	leaving      bool
}

// Working notes that a change is about to be applied.
func (s *Status) Working() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waitingSince.IsZero() {
		s.waitingSince = time.Now()
	}
}

// Updated notes that the kernel has all changes.
func (s *Status) Updated() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastUpdated, s.waitingSince = time.Now(), time.Time{}
}

// SetLeaving notes whether the node is about to be removed, so that load balancers drain it.
func (s *Status) SetLeaving(leaving bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaving = leaving
}

// A report is the body of an answer, with upstream's field names.
type report struct {
	LastUpdated  time.Time `json:"lastUpdated"`
	CurrentTime  time.Time `json:"currentTime"`
	Healthy      bool      `json:"healthy"`
	NodeEligible bool      `json:"nodeEligible"`
}

func (s *Status) report() report {
	s.mu.Lock()
	defer s.mu.Unlock()
	return report{s.lastUpdated, time.Now(), s.waitingSince.IsZero() || time.Since(s.waitingSince) < s.Patience, !s.leaving}
}

// Install adds /livez (not stuck), /readyz (also: rules were written) and /healthz (also: the node stays).
// A proxy that waits for the API is live, because a restart would not help.
func (s *Status) Install(mux *http.ServeMux) {
	for path, good := range map[string]func(report) bool{
		"/livez":   func(r report) bool { return r.Healthy },
		"/readyz":  func(r report) bool { return r.Healthy && !r.LastUpdated.IsZero() },
		"/healthz": func(r report) bool { return r.Healthy && !r.LastUpdated.IsZero() && r.NodeEligible },
	} {
		mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			r := s.report()
			answer(w, good(r), r)
		})
	}
}

func answer[T any](w http.ResponseWriter, good bool, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if !good {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(body) // the prober hung up
}
