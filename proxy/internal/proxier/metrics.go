package proxier

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kermo.dev/proxy/internal/settings"
	"kermo.dev/proxy/internal/sysctl"
)

// metrics has upstream's names, where upstream has the same figure.
type metrics struct {
	duration                        *prometheus.HistogramVec
	lastSync                        *prometheus.GaugeVec
	failures                        *prometheus.CounterVec
	programming                     *prometheus.HistogramVec
	serviceChanges, endpointChanges prometheus.Counter
	staleFlows, repairs             prometheus.Counter
}

func newMetrics(registry prometheus.Registerer, mode settings.Mode) *metrics {
	with, family := promauto.With(registry), []string{"ip_family"}
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	failures := "kubeproxy_sync_proxy_rules_nftables_sync_failures_total"
	if mode == settings.IPTables {
		failures = "kubeproxy_sync_proxy_rules_iptables_restore_failures_total"
	}
	for name, setting := range map[string]string{"entries": "count", "entries_limit": "max"} {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: "kermo_proxy_conntrack_" + name, Help: "The kernel's nf_conntrack_" + setting + "."}, func() float64 {
			value, _ := sysctl.Get("net/netfilter/nf_conntrack_" + setting) // 0 until the kernel tracks connections
			return float64(value)
		})
	}
	return &metrics{
		duration: with.NewHistogramVec(prometheus.HistogramOpts{Name: "kubeproxy_sync_proxy_rules_duration_seconds",
			Help: "Time that a write of rules took.", Buckets: prometheus.ExponentialBuckets(0.001, 2, 15)}, family),
		lastSync: with.NewGaugeVec(prometheus.GaugeOpts{Name: "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
			Help: "When the rules were last known to match the API."}, family),
		failures: with.NewCounterVec(prometheus.CounterOpts{Name: failures, Help: "Writes of rules that failed."}, family),
		programming: with.NewHistogramVec(prometheus.HistogramOpts{Name: "kubeproxy_network_programming_duration_seconds",
			Help: "Time from a change of a pod or Service until the rules reflect it.", Buckets: slices.Concat([]float64{0, 0.25, 0.5},
				prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7))}, family),
		serviceChanges:  counter("kubeproxy_sync_proxy_rules_service_changes_total", "Changes of Services seen."),
		endpointChanges: counter("kubeproxy_sync_proxy_rules_endpoint_changes_total", "Changes of EndpointSlices seen."),
		staleFlows:      counter("kubeproxy_conntrack_reconciler_deleted_entries_total", "Stale UDP flows removed."),
		repairs:         counter("kermo_proxy_rule_repairs_total", "Times that the rules were found tampered with, and written again."),
	}
}

func (s *stack) family() string {
	if s.ipv6 {
		return "IPv6"
	}
	return "IPv4"
}

func (m *metrics) wrote(s *stack, took time.Duration, err error) {
	m.duration.WithLabelValues(s.family()).Observe(took.Seconds())
	if failures := m.failures.WithLabelValues(s.family()); err != nil {
		failures.Inc()
	}
}

func (m *metrics) settled(stacks []*stack, triggers []time.Time) {
	for _, s := range stacks {
		m.lastSync.WithLabelValues(s.family()).SetToCurrentTime()
		// The series is there before the first change, or no rate would show that one.
		programming := m.programming.WithLabelValues(s.family())
		for _, at := range triggers {
			programming.Observe(time.Since(at).Seconds())
		}
	}
}
