package store

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var callDuration = prometheus.NewHistogramVec(prometheus.HistogramOpts{
	Name:    "etcd_request_duration_seconds",
	Help:    "How long calls to etcd take, by operation and resource.",
	Buckets: []float64{0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60},
}, []string{"operation", "group", "resource"})

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector { return []prometheus.Collector{callDuration} }

type call struct{ operation, prefix string }

var (
	labelsMu  sync.RWMutex
	resources = map[string][2]string{} // group and resource, by prefix
	observers = map[call]prometheus.Observer{}
)

// Label says whose keys begin with a prefix of one or two parts, such as "minions/", for the metrics.
func Label(prefix, group, resource string) {
	labelsMu.Lock()
	defer labelsMu.Unlock()
	resources[prefix] = [2]string{group, resource}
}

func observerOf(operation, key string) prometheus.Observer {
	first := strings.IndexByte(key, '/') + 1
	c := call{operation: operation}
	labelsMu.RLock()
	for _, prefix := range [...]string{key[:first], key[:first+strings.IndexByte(key[first:], '/')+1]} {
		if _, ok := resources[prefix]; ok {
			c.prefix = prefix
			break
		}
	}
	observer, labels := observers[c], resources[c.prefix]
	labelsMu.RUnlock()
	if observer == nil {
		observer = callDuration.WithLabelValues(operation, labels[0], labels[1])
		labelsMu.Lock()
		defer labelsMu.Unlock()
		observers[c] = observer
	}
	return observer
}

// begin gives a call its deadline; the function returned ends it and records its duration.
func begin(ctx context.Context, operation, key string) (context.Context, func()) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	return ctx, func() {
		cancel()
		observerOf(operation, key).Observe(time.Since(start).Seconds())
	}
}
