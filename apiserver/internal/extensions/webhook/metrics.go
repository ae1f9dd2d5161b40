package webhook

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kermo.dev/apiserver/internal/request"
)

// metrics have upstream's names and labels, which dashboards and alerts rely on.
type metrics struct {
	duration             *prometheus.HistogramVec
	rejections, failOpen *prometheus.CounterVec
	lastCall             *prometheus.GaugeVec
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	return &metrics{
		duration: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "apiserver_admission_webhook_admission_duration_seconds", Help: "Time that each admission webhook took.",
			Buckets: []float64{0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 25},
		}, []string{"name", "type", "operation", "rejected"}),
		rejections: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "apiserver_admission_webhook_rejection_count", Help: "Requests that a webhook refused, or that failed with it.",
		}, []string{"name", "type", "operation", "error_type", "rejection_code"}),
		failOpen: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "apiserver_admission_webhook_fail_open_count", Help: "Requests that went on although a webhook failed.",
		}, []string{"name", "type"}),
		lastCall: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "kermo_webhook_last_call_timestamp_seconds", Help: "When a call to an admission webhook last was ok, slow (over a second) or failed.",
		}, []string{"name", "result"}),
	}
}

func (m *metrics) observe(p *phase, h *hook, took time.Duration, failed bool, verdict error) {
	sort, operation := "validating", string(p.request.Operation)
	if p.mutates {
		sort = "admit"
	}
	m.duration.WithLabelValues(h.Name, sort, operation, strconv.FormatBool(verdict != nil)).Observe(took.Seconds())
	result := "ok"
	if failed {
		result = "failed"
	} else if took > time.Second {
		result = "slow"
	}
	m.lastCall.WithLabelValues(h.Name, result).SetToCurrentTime()
	switch {
	case verdict != nil:
		errorType := "no_error"
		if failed {
			errorType = "calling_webhook_error"
		}
		m.rejections.WithLabelValues(h.Name, sort, operation, errorType, strconv.Itoa(int(request.StatusOf(verdict).Code))).Inc()
	case failed:
		m.failOpen.WithLabelValues(h.Name, sort).Inc()
	}
}
