package flowcontrol

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const metricPrefix = "apiserver_flowcontrol_"

var (
	bySchema = []string{"flow_schema", "priority_level"}
	byLevel  = []string{"priority_level"}
	buckets  = []float64{0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30}
)

type metricSet struct {
	dispatched, rejected     *prometheus.CounterVec
	queued, executing, seats *prometheus.GaugeVec
	nominal, lower, upper    *prometheus.GaugeVec
	wait, execution          *prometheus.HistogramVec
}

var metrics = metricSet{
	dispatched: counter("dispatched_requests_total", "Requests that were let in.", bySchema),
	rejected:   counter("rejected_requests_total", "Requests that were turned away with 429.", append(bySchema[:2:2], "reason")),
	queued:     gauge("current_inqueue_requests", "Requests that wait in a queue.", bySchema),
	executing:  gauge("current_executing_requests", "Requests that hold seats.", bySchema),
	seats:      gauge("current_executing_seats", "Seats that requests hold.", bySchema),
	nominal:    gauge("nominal_limit_seats", "A level's share of the seats.", byLevel),
	lower:      gauge("lower_limit_seats", "The seats that a level never lends.", byLevel),
	upper:      gauge("upper_limit_seats", "The seats that a level may have with borrowing.", byLevel),
	wait:       histogram("request_wait_duration_seconds", "Time that requests spent waiting.", append(bySchema[:2:2], "execute")),
	execution:  histogram("request_execution_seconds", "Time for which requests held seats.", append(bySchema[:2:2], "type")),
}

func counter(name, help string, labels []string) *prometheus.CounterVec {
	return prometheus.NewCounterVec(prometheus.CounterOpts{Name: metricPrefix + name, Help: help}, labels)
}

func gauge(name, help string, labels []string) *prometheus.GaugeVec {
	return prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: metricPrefix + name, Help: help}, labels)
}

func histogram(name, help string, labels []string) *prometheus.HistogramVec {
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: metricPrefix + name, Help: help, Buckets: buckets}, labels)
}

// Collectors returns the package's metrics, which have upstream's names.
func Collectors() []prometheus.Collector {
	m := &metrics
	return []prometheus.Collector{m.dispatched, m.rejected, m.queued, m.executing, m.seats, m.nominal, m.lower, m.upper, m.wait, m.execution}
}

func (m *metricSet) resetLimits() {
	m.nominal.Reset()
	m.lower.Reset()
	m.upper.Reset()
}

func (m *metricSet) setLimits(l *level) {
	m.nominal.WithLabelValues(l.name).Set(float64(l.nominal))
	m.lower.WithLabelValues(l.name).Set(float64(l.nominal - l.lendable))
	m.upper.WithLabelValues(l.name).Set(float64(l.nominal + l.mayBorrow))
}

// schemaMetrics saves each request the lookups by label.
type schemaMetrics struct {
	dispatched               prometheus.Counter
	queued, executing, seats prometheus.Gauge
	wait, execution          prometheus.Observer
}

func metricsOf(schema, level string) *schemaMetrics {
	return &schemaMetrics{
		dispatched: metrics.dispatched.WithLabelValues(schema, level),
		queued:     metrics.queued.WithLabelValues(schema, level),
		executing:  metrics.executing.WithLabelValues(schema, level),
		seats:      metrics.seats.WithLabelValues(schema, level),
		wait:       metrics.wait.WithLabelValues(schema, level, "true"),
		execution:  metrics.execution.WithLabelValues(schema, level, "regular"),
	}
}

func (m *schemaMetrics) start(r *ticket) {
	m.dispatched.Inc()
	m.executing.Inc()
	m.seats.Add(float64(r.seats))
	m.wait.Observe(r.started.Sub(r.arrived).Seconds())
}

func (m *schemaMetrics) finish(r *ticket, took time.Duration) {
	m.executing.Dec()
	m.seats.Sub(float64(r.seats))
	m.execution.Observe(took.Seconds())
}
