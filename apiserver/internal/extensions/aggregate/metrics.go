package aggregate

import (
	"github.com/prometheus/client_golang/prometheus"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"
)

var (
	unavailableNow = prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "aggregator_unavailable_apiservice", Help: "1 if the APIService is not available.",
	}, []string{"name"})
	outages = prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "aggregator_unavailable_apiservice_total", Help: "Times that an APIService became unavailable.",
	}, []string{"name", "reason"})
)

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector { return []prometheus.Collector{unavailableNow, outages} }

// measure follows an APIService from one version to the next. Either may be nil.
func measure(name string, before, after *apiService) {
	switch {
	case after == nil:
		unavailableNow.DeleteLabelValues(name)
		outages.DeletePartialMatch(prometheus.Labels{"name": name})
	case !down(after):
		unavailableNow.WithLabelValues(name).Set(0)
	case before == nil || !down(before):
		unavailableNow.WithLabelValues(name).Set(1)
		outages.WithLabelValues(name, helper.GetAPIServiceConditionByType(after, registration.Available).Reason).Inc()
	}
}

func down(s *apiService) bool {
	c := helper.GetAPIServiceConditionByType(s, registration.Available)
	return c != nil && c.Status == registration.ConditionFalse
}
