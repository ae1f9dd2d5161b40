package keeper

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kermo.dev/etcd-ops/internal/cluster"
)

type metrics struct {
	acting, spare, alarms, hashes           prometheus.Gauge
	lastSnapshot, snapshotBytes, lastUpload prometheus.Gauge
	recoveries, defragmentations            prometheus.Counter
	failures                                *prometheus.CounterVec
	failing                                 *prometheus.GaugeVec
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(prometheus.WrapRegistererWithPrefix("kermo_etcd_ops_", registry))
	gauge := func(name, help string) prometheus.Gauge {
		return with.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	}
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &metrics{
		acting:           gauge("acting", "1 if this daemon's member leads, so that it does the jobs."),
		spare:            gauge("failures_survivable", "How many more members may fail. Negative without a quorum or an answer."),
		alarms:           gauge("alarms", "Alarms that are raised."),
		hashes:           gauge("distinct_hashes", "Different hashes among the members at this daemon's last comparison. More than 1 is corruption."),
		lastSnapshot:     gauge("last_snapshot_timestamp_seconds", "When the last verified snapshot in this daemon's folder was taken."),
		snapshotBytes:    gauge("last_snapshot_bytes", "Its size."),
		lastUpload:       gauge("last_upload_timestamp_seconds", "When the last snapshot that this daemon uploaded was taken."),
		recoveries:       counter("space_recoveries_total", "NOSPACE alarms that were cleared."),
		defragmentations: counter("defragmentations_total", "Members that were defragmented for being over the threshold."),
		failures:         with.NewCounterVec(prometheus.CounterOpts{Name: "task_failures_total", Help: "Failed attempts."}, []string{"task"}),
		failing:          with.NewGaugeVec(prometheus.GaugeOpts{Name: "task_failing", Help: "1 if this daemon's last attempt failed."}, []string{"task"}),
	}
}

func (m *metrics) observe(state *cluster.State) {
	if state != nil && acting(state) {
		m.acting.Set(1)
	} else {
		m.acting.Set(0)
	}
	if state == nil {
		m.spare.Set(-1)
		return
	}
	m.spare.Set(float64(state.Spare()))
	m.alarms.Set(float64(len(state.Alarms)))
}
