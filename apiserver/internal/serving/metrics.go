package serving

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"kermo.dev/apiserver/internal/request"
)

var (
	targetLabels = []string{"verb", "group", "version", "resource", "subresource", "scope", "component"}

	requests = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apiserver_request_total", Help: "Requests answered, by what they asked for and their HTTP code.",
	}, append(targetLabels[:len(targetLabels):len(targetLabels)], "dry_run", "code"))

	durations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "apiserver_request_duration_seconds", Help: "Time from a request's headers to the end of its answer, without long-running requests.",
		Buckets: []float64{0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60},
	}, append(targetLabels[:len(targetLabels):len(targetLabels)], "dry_run"))

	longRunning = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "apiserver_longrunning_requests", Help: "Open watches and streams.",
	}, targetLabels)
)

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector {
	return []prometheus.Collector{requests, durations, longRunning}
}

type measurement struct {
	labels []string // the target's, then dry_run
	open   prometheus.Gauge
}

// beginMeasuring takes no label from the request but for a resource that is served: anyone can
// make up paths and methods without end.
func beginMeasuring(info *request.Info, r *http.Request, known bool) measurement {
	labels := append(make([]string, 0, 9), verbLabel(info, r), "", "", "", "", "", "", "")
	if known {
		copy(labels[1:], []string{info.Group, info.Version, info.Resource, info.Subresource, scopeLabel(info), "apiserver"})
	}
	if info.Query.Has("dryRun") {
		labels[7] = "All"
	}
	m := measurement{labels: labels}
	if info.LongRunning() {
		m.open = longRunning.WithLabelValues(labels[:7]...)
		m.open.Inc()
	}
	return m
}

func (m measurement) end(code int, elapsed time.Duration) {
	requests.WithLabelValues(append(m.labels, strconv.Itoa(cmp.Or(code, http.StatusOK)))...).Inc()
	if m.open != nil {
		m.open.Dec()
		return
	}
	durations.WithLabelValues(m.labels...).Observe(elapsed.Seconds())
}

func verbLabel(info *request.Info, r *http.Request) string {
	switch {
	case info.IsResource && info.Verb == "list":
		return "LIST"
	case info.IsResource && info.Verb == "watch":
		return "WATCH"
	case info.IsResource && info.LongRunning():
		return "CONNECT"
	case r.Method == http.MethodPatch && strings.HasPrefix(r.Header.Get("Content-Type"), "application/apply-patch"):
		return "APPLY"
	}
	switch r.Method {
	case http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete:
		return r.Method
	}
	return "other"
}

func scopeLabel(info *request.Info) string {
	switch {
	case info.Name != "" || info.Verb == "create":
		return "resource"
	case info.Namespace != "":
		return "namespace"
	}
	return "cluster"
}
