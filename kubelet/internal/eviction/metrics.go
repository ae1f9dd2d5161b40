package eviction

import "github.com/prometheus/client_golang/prometheus"

// Evictions counts the pods that the guard has ended.
var Evictions = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_evictions", Help: "Pods evicted, by what ran short."}, []string{"eviction_signal"})
