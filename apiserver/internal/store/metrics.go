package store

import (
	"context"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var callDuration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
	Name:    "etcd_request_duration_seconds",
	Help:    "How long calls to etcd take, by operation and by the first part of the key.",
	Buckets: []float64{0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 1, 2, 4, 10},
}, []string{"operation", "resource"})

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector { return []prometheus.Collector{callDuration} }

// begin gives a call its deadline; the function returned ends it and records its duration.
func begin(ctx context.Context, operation, key string) (context.Context, func()) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	return ctx, func() {
		cancel()
		resource, _, _ := strings.Cut(key, "/")
		callDuration.WithLabelValues(operation, resource).Observe(time.Since(start).Seconds())
	}
}
