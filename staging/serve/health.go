package serve

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
)

const checkTimeout = 5 * time.Second

// Health answers /livez, /readyz and /healthz, with ?verbose, ?exclude=NAME and /readyz/NAME.
// The zero value is ready for use and has the check "ping".
type Health struct {
	// HealthzIsLivez is for a daemon whose upstream twin leaves readiness out of /healthz, which manifests probe for liveness.
	HealthzIsLivez bool

	mu     sync.RWMutex
	checks []check
	logged map[string]string // by check: the failure that the log has, until the check passes
}

type check struct {
	name      string
	readiness bool
	run       func(context.Context) error
}

// AddReady adds a check to /readyz and /healthz.
func (h *Health) AddReady(name string, run func(context.Context) error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.checks = append(h.checks, check{name, true, run})
}

// Install routes the three paths, and those below them, to h.
func (h *Health) Install(mux *http.ServeMux) {
	for _, path := range []string{"/livez", "/readyz", "/healthz"} {
		mux.Handle(path, h)
		mux.Handle(path+"/", h)
	}
}

func (h *Health) selected(endpoint, name string) []check {
	h.mu.RLock()
	defer h.mu.RUnlock()
	ping := check{name: "ping", run: func(context.Context) error { return nil }}
	return slices.DeleteFunc(append([]check{ping}, h.checks...), func(c check) bool {
		return c.readiness && (endpoint == "livez" || endpoint == "healthz" && h.HealthzIsLivez) || name != "" && name != c.name
	})
}

// isNews notes a check's result, and reports whether it differs from the last one.
func (h *Health) isNews(c check, failure string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.logged[c.name] == failure {
		return false
	}
	if h.logged == nil {
		h.logged = map[string]string{}
	}
	h.logged[c.name] = failure
	return true
}

// ServeHTTP tells the three endpoints apart by the request's path. Anyone may read the summary, so
// the cause of a failure appears only in the log and on the check's own path.
func (h *Health) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	endpoint, name, _ := strings.Cut(strings.Trim(r.URL.Path, "/"), "/")
	checks := h.selected(endpoint, name)
	if len(checks) == 0 {
		http.NotFound(w, r)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
	defer cancel()
	query := r.URL.Query()
	excluded := strings.Split(strings.Join(query["exclude"], ","), ",")
	var report strings.Builder
	failed := false
	for _, c := range checks {
		if slices.Contains(excluded, c.name) {
			fmt.Fprintf(&report, "[+]%s excluded: ok\n", c.name)
		} else if err := c.run(ctx); err == nil {
			h.isNews(c, "")
			fmt.Fprintf(&report, "[+]%s ok\n", c.name)
		} else if name != "" {
			http.Error(w, fmt.Sprintf("%s failed: %v", name, err), http.StatusInternalServerError)
			return
		} else {
			failed = true
			if r.Context().Err() == nil && h.isNews(c, err.Error()) { // a prober that leaves fails the check itself
				zap.L().Info("a health check failed", zap.String("path", "/"+endpoint+"/"+c.name), zap.Error(err))
			}
			fmt.Fprintf(&report, "[-]%s failed: reason withheld\n", c.name)
		}
	}
	for _, name := range excluded {
		if name != "" && !slices.ContainsFunc(checks, func(c check) bool { return c.name == name }) {
			fmt.Fprintf(&report, "warn: there is no check %q to exclude\n", name)
		}
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch {
	case failed:
		http.Error(w, report.String()+endpoint+" check failed", http.StatusInternalServerError)
	case query.Has("verbose"):
		fmt.Fprintf(w, "%s%s check passed\n", report.String(), endpoint)
	default:
		fmt.Fprint(w, "ok")
	}
}
