package live

import (
	"strconv"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kermo.dev/scheduler/internal/core"
)

// Metrics have upstream's names, labels and buckets. They outlive a term as the leader.
type Metrics struct {
	current atomic.Pointer[Scheduler]

	attempts                        *prometheus.CounterVec
	attemptDuration, podDuration    *prometheus.HistogramVec
	algorithm, podAttempts, victims prometheus.Histogram
	preemptions                     prometheus.Counter
}

// NewMetrics registers the scheduler's metrics.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	with := promauto.With(prometheus.WrapRegistererWithPrefix("scheduler_", registry))
	histogram := func(name, help string, first float64, buckets int) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(first, 2, buckets)}
	}
	outcome := []string{"profile", "result"}
	m := &Metrics{
		attempts:        with.NewCounterVec(prometheus.CounterOpts{Name: "schedule_attempts_total", Help: "Attempts by result: scheduled, unschedulable or error."}, outcome),
		attemptDuration: with.NewHistogramVec(histogram("scheduling_attempt_duration_seconds", "Time of one attempt, its binding included.", 0.001, 15), outcome),
		podDuration:     with.NewHistogramVec(histogram("pod_scheduling_sli_duration_seconds", "Time from a pod's being ready to schedule to its binding.", 0.01, 20), []string{"attempts"}),
		algorithm:       with.NewHistogram(histogram("scheduling_algorithm_duration_seconds", "Time to decide on a node.", 0.001, 15)),
		podAttempts:     with.NewHistogram(histogram("pod_scheduling_attempts", "Attempts that a pod took to be bound.", 1, 5)),
		victims:         with.NewHistogram(histogram("preemption_victims", "Pods evicted by one preemption.", 1, 7)),
		preemptions:     with.NewCounter(prometheus.CounterOpts{Name: "preemption_attempts_total", Help: "Preemptions begun."}),
	}
	for queue, size := range map[string]func(core.Pending) int{
		"active":        func(p core.Pending) int { return p.Active },
		"backoff":       func(p core.Pending) int { return p.Backoff },
		"unschedulable": func(p core.Pending) int { return p.Unschedulable },
		"gated":         func(p core.Pending) int { return p.Gated },
	} {
		opts := prometheus.GaugeOpts{Name: "pending_pods", Help: "Pods without a node, by queue.", ConstLabels: prometheus.Labels{"queue": queue}}
		with.NewGaugeFunc(opts, func() float64 { return float64(size(m.pending())) })
	}
	return m
}

func (m *Metrics) pending() (p core.Pending) {
	if s := m.current.Load(); s != nil {
		s.with(func(c *core.Core) { p = c.Pending() })
	}
	return p
}

func (m *Metrics) attempted(profile, result string, started time.Time) {
	m.attempts.WithLabelValues(profile, result).Inc()
	m.attemptDuration.WithLabelValues(profile, result).Observe(time.Since(started).Seconds())
}

func (m *Metrics) scheduled(d core.Decision, started time.Time) {
	m.attempted(d.Profile, "scheduled", started)
	m.podAttempts.Observe(float64(d.Attempts))
	attempts := "15+"
	if d.Attempts < 15 {
		attempts = strconv.Itoa(d.Attempts)
	}
	m.podDuration.WithLabelValues(attempts).Observe(time.Since(d.Seen).Seconds())
}
