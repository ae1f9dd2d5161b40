package serving

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"kermo.dev/apiserver/internal/request"
)

var (
	targetLabels   = []string{"verb", "group", "version", "resource", "subresource", "scope", "component"}
	slowBuckets    = []float64{0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60}
	requestBuckets = append([]float64{0.005, 0.025}, slowBuckets...)

	requests = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apiserver_request_total", Help: "Requests answered, by what they asked for and their HTTP code.",
	}, slices.Concat(targetLabels, []string{"dry_run", "code"}))

	terminations = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "apiserver_request_terminations_total", Help: "Requests that the server ended to protect itself: turned away, or out of time.",
	}, slices.Concat(targetLabels, []string{"code"}))

	durations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "apiserver_request_duration_seconds", Help: "Time from a request's headers to the end of its answer, without long-running requests.",
		Buckets: requestBuckets,
	}, slices.Concat(targetLabels, []string{"dry_run"}))

	ownDurations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "apiserver_request_sli_duration_seconds", Help: "A request's duration, less its time in admission webhooks and in flow control's queues.",
		Buckets: slowBuckets,
	}, targetLabels)

	longRunning = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "apiserver_longrunning_requests", Help: "Open watches and streams.",
	}, targetLabels)

	reading, mutating inflight
	allSeries         memo[outcome, *series]
)

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector {
	return []prometheus.Collector{
		requests, terminations, durations, ownDurations, longRunning, reading.gauge("readOnly"), mutating.gauge("mutating"), pluginDurations, stepDurations,
	}
}

// A memo keeps resolved label sets, so that a request pays one lookup and no allocation for its metrics.
type memo[K comparable, V any] struct {
	mu    sync.RWMutex
	known map[K]V
}

func (m *memo[K, V]) get(key K) (value V, ok bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	value, ok = m.known[key]
	return value, ok
}

func (m *memo[K, V]) put(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.known == nil {
		m.known = map[K]V{}
	}
	m.known[key] = value
}

// A target is the values of targetLabels.
type target [7]string

type outcome struct {
	target       target
	dryRun, long bool
	code         int
}

type series struct {
	count, terminated prometheus.Counter  // terminated is nil for most codes
	duration, own     prometheus.Observer // nil for long-running requests
}

func (o outcome) series() *series {
	if s, ok := allSeries.get(o); ok {
		return s
	}
	for i, label := range o.target {
		o.target[i] = strings.Clone(label) // or it would keep its whole URL alive
	}
	labels, dryRun, code := slices.Clone(o.target[:]), "", strconv.Itoa(o.code)
	if o.dryRun {
		dryRun = "All"
	}
	s := &series{count: requests.WithLabelValues(append(labels, dryRun, code)...)}
	// The 429 of an eviction is a disruption budget's answer.
	if o.code == http.StatusGatewayTimeout || o.code == http.StatusTooManyRequests && labels[4] != "eviction" {
		s.terminated = terminations.WithLabelValues(append(labels, code)...)
	}
	if !o.long {
		s.duration, s.own = durations.WithLabelValues(append(labels, dryRun)...), ownDurations.WithLabelValues(labels...)
	}
	allSeries.put(o, s)
	return s
}

type measurement struct {
	outcome
	info *request.Info
	open prometheus.Gauge // for a long-running request
	load *inflight        // for any other
}

// beginMeasuring takes no label from the request but for a resource that is served: anyone can
// make up paths and methods without end.
func beginMeasuring(info *request.Info, r *http.Request, known bool) measurement {
	m := measurement{info: info, outcome: outcome{target: target{verbLabel(info, r)}, dryRun: info.Query.Has("dryRun"), long: info.LongRunning()}}
	if known {
		m.target = target{m.target[0], info.Group, info.Version, info.Resource, info.Subresource, scopeLabel(info), "apiserver"}
	}
	if m.long {
		m.open = longRunning.WithLabelValues(slices.Clone(m.target[:])...)
		m.open.Inc()
		return m
	}
	if m.load = &mutating; r.Method == http.MethodGet || r.Method == http.MethodHead {
		m.load = &reading
	}
	m.load.enter(uptime())
	return m
}

func (m measurement) end(code int, elapsed time.Duration) {
	m.code = cmp.Or(code, http.StatusOK)
	s := m.series()
	if s.count.Inc(); s.terminated != nil {
		s.terminated.Inc()
	}
	if m.long {
		m.open.Dec()
		return
	}
	m.load.leave()
	s.duration.Observe(elapsed.Seconds())
	s.own.Observe(max(elapsed-m.info.Excused(), 0).Seconds())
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
