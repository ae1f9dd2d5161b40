package nodelifecycle

import "github.com/prometheus/client_golang/prometheus"

var (
	zoneSize   = zoneGauge("zone_size", "Nodes in a zone.")
	zoneLost   = zoneGauge("unhealthy_nodes_in_zone", "Nodes in a zone that are not ready.")
	zoneHealth = zoneGauge("zone_health", "Percentage of a zone's nodes that are ready.")
)

func zoneGauge(name, help string) *prometheus.GaugeVec {
	return prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "node_collector_" + name, Help: help}, []string{"zone"})
}

// Metrics returns this package's collectors, which have upstream's names.
func Metrics() []prometheus.Collector { return []prometheus.Collector{zoneSize, zoneLost, zoneHealth} }

// ForgetZones is for the end of a leader's term, after which the figures would go stale.
func ForgetZones() {
	zoneSize.Reset()
	zoneLost.Reset()
	zoneHealth.Reset()
}

func (m *monitor) measure(zones map[string]zone) {
	for name := range m.measured {
		if _, still := zones[name]; !still {
			zoneSize.DeleteLabelValues(name)
			zoneLost.DeleteLabelValues(name)
			zoneHealth.DeleteLabelValues(name)
		}
	}
	m.measured = zones
	for name, z := range zones {
		zoneSize.WithLabelValues(name).Set(float64(z.ready + z.lost))
		zoneLost.WithLabelValues(name).Set(float64(z.lost))
		zoneHealth.WithLabelValues(name).Set(100 * float64(z.ready) / float64(z.ready+z.lost))
	}
}
