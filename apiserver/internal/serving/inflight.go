package serving

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var born = time.Now()

func uptime() time.Duration { return time.Since(born) }

// inflight counts the requests under way, and remembers the recent peak: most requests are so short
// that a scrape would never meet one.
type inflight struct {
	now atomic.Int64
	// peaks holds, for the even and the odd seconds, the second above countBits and its peak below.
	// So a later second always compares greater, and nothing needs resetting.
	peaks [2]atomic.Int64
}

const countBits = 24

func (f *inflight) enter(at time.Duration) {
	second := int64(at / time.Second)
	mark, peak := second<<countBits|f.now.Add(1), &f.peaks[second&1]
	for seen := peak.Load(); mark > seen && !peak.CompareAndSwap(seen, mark); {
		seen = peak.Load()
	}
}

func (f *inflight) leave() { f.now.Add(-1) }

// highest is the peak of this second and the one before.
func (f *inflight) highest(at time.Duration) int64 {
	highest := f.now.Load()
	for i := range f.peaks {
		if mark := f.peaks[i].Load(); mark>>countBits >= int64(at/time.Second)-1 {
			highest = max(highest, mark&(1<<countBits-1))
		}
	}
	return highest
}

func (f *inflight) gauge(kind string) prometheus.Collector {
	return prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "apiserver_current_inflight_requests", Help: "The most requests that were under way at once in the last second.",
		ConstLabels: prometheus.Labels{"request_kind": kind},
	}, func() float64 { return float64(f.highest(uptime())) })
}
