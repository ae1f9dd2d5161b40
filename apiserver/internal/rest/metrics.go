package rest

import (
	"github.com/prometheus/client_golang/prometheus"

	"kermo.dev/apiserver/internal/request"
)

// Upstream is moving from the first name to the second.
var (
	storedObjects   = prometheus.NewDesc("apiserver_storage_objects", "Objects of each cached resource.", []string{"resource"}, nil)
	resourceObjects = prometheus.NewDesc("apiserver_resource_objects", "Objects of each cached resource.", []string{"group", "resource"}, nil)
)

// Describe makes the registry a prometheus.Collector.
func (r *Registry) Describe(descriptions chan<- *prometheus.Desc) {
	descriptions <- storedObjects
	descriptions <- resourceObjects
}

// Collect makes the registry a prometheus.Collector.
func (r *Registry) Collect(metrics chan<- prometheus.Metric) {
	for _, k := range r.current.Load().all {
		if count := k.Count(); count >= 0 && k.StoredAs == nil {
			metrics <- prometheus.MustNewConstMetric(storedObjects, prometheus.GaugeValue, float64(count), k.resource().String())
			metrics <- prometheus.MustNewConstMetric(resourceObjects, prometheus.GaugeValue, float64(count), k.resource().Group, k.Plural)
		}
	}
}

// Serves reports whether a request names a served resource and one of its endpoints.
func (r *Registry) Serves(info *request.Info) bool {
	k := r.Lookup(info.GroupVersionResource())
	return k != nil && k.endpoint(info.Subresource) != nil
}
