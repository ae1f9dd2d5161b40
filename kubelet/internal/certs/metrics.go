package certs

import (
	"math"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var renewErrors = map[string]prometheus.Counter{
	"client": prometheus.NewCounter(prometheus.CounterOpts{Name: "kubelet_certificate_manager_client_expiration_renew_errors", Help: "Failed renewals."}),
	"server": prometheus.NewCounter(prometheus.CounterOpts{Name: "kubelet_server_expiration_renew_errors", Help: "Failed renewals."}),
}

// Metrics describe the client certificate, if the kubelet looks after it.
func (c *Client) Metrics() []prometheus.Collector { return c.rotator.metrics() }

// Metrics describe the serving certificate, if the cluster signs it.
func (s *Serving) Metrics() []prometheus.Collector { return s.rotator.metrics() }

func (r *rotator) metrics() []prometheus.Collector {
	if r == nil {
		return nil
	}
	life := prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "kubelet_certificate_manager_" + r.role + "_ttl_seconds", Help: "Time until the certificate expires; +Inf while there is none.",
	}, func() float64 {
		if cert := r.current.Load(); cert != nil {
			return math.Trunc(time.Until(cert.Leaf.NotAfter).Seconds())
		}
		return math.Inf(1)
	})
	return []prometheus.Collector{life, renewErrors[r.role]}
}
