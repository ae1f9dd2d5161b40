package loop

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"k8s.io/client-go/util/workqueue"

	"kermo.dev/controller-manager/internal/api"
)

// A plan that looks at thousands of objects, such as a DaemonSet's, is wanted again at each change to one of them.
// Its key rests in between, so that the changes gather and it cannot take a whole processor.
const (
	slowPlan    = 3 * time.Millisecond
	restFactor  = 10
	longestRest = 500 * time.Millisecond
)

// WorkQueue is the Queue of a running controller.
type WorkQueue struct {
	workqueue.TypedDelayingInterface[api.Ref]
}

// NewWorkQueue returns a queue that reports to metrics under a name.
func NewWorkQueue(name string, metrics *Metrics) WorkQueue {
	return WorkQueue{workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[api.Ref]{Name: name, MetricsProvider: metrics})}
}

// Run waits for the caches that the controller reads, and then works off its queue until ctx ends.
func (c *Controller) Run(ctx context.Context, queue WorkQueue, workers int) {
	var running sync.WaitGroup
	defer running.Wait()
	defer queue.ShutDown()
	for _, store := range c.reads {
		for !store.IsSynced() {
			select {
			case <-ctx.Done():
				return
			case <-store.Synced():
			case <-time.After(time.Minute):
				c.env.Log.Warn("cannot start until a resource has been listed", zap.Stringer("resource", store.Resource.GroupResource()))
			}
		}
	}
	for range workers {
		running.Go(func() {
			for key, stop := queue.Get(); !stop && ctx.Err() == nil; key, stop = queue.Get() {
				if planning := c.Step(ctx, key); planning < slowPlan {
					queue.Done(key)
				} else {
					time.AfterFunc(min(restFactor*planning, longestRest), func() { queue.Done(key) })
				}
			}
		})
	}
	<-ctx.Done()
}

// Metrics are upstream's work queue metrics.
type Metrics struct {
	depth, unfinished, longest *prometheus.GaugeVec
	adds, retries              *prometheus.CounterVec
	waited, worked             *prometheus.HistogramVec
}

// NewMetrics registers the metrics.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	with, byName := promauto.With(registry), []string{"name"}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, byName)
	}
	counter := func(name, help string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, byName)
	}
	histogram := func(name, help string) *prometheus.HistogramVec {
		return with.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(1e-8, 10, 10)}, byName)
	}
	return &Metrics{
		depth:      gauge("workqueue_depth", "Keys that wait to be planned."),
		unfinished: gauge("workqueue_unfinished_work_seconds", "Time spent so far on the keys that are being worked on."),
		longest:    gauge("workqueue_longest_running_processor_seconds", "Time spent so far on the oldest key that is being worked on."),
		adds:       counter("workqueue_adds_total", "Keys queued."),
		retries:    counter("workqueue_retries_total", "Keys queued with a delay."),
		waited:     histogram("workqueue_queue_duration_seconds", "How long keys waited in the queue."),
		worked:     histogram("workqueue_work_duration_seconds", "How long it took to plan and act on a key."),
	}
}

// ForgetQueues is for the end of a leader's term: the keys that still waited are no backlog of a standby's.
func (m *Metrics) ForgetQueues() {
	m.depth.Reset()
	m.unfinished.Reset()
	m.longest.Reset()
}

// NewDepthMetric and the methods after it implement workqueue.MetricsProvider.
func (m *Metrics) NewDepthMetric(name string) workqueue.GaugeMetric {
	return m.depth.WithLabelValues(name)
}

func (m *Metrics) NewAddsMetric(name string) workqueue.CounterMetric {
	return m.adds.WithLabelValues(name)
}

func (m *Metrics) NewLatencyMetric(name string) workqueue.HistogramMetric {
	return m.waited.WithLabelValues(name)
}

func (m *Metrics) NewWorkDurationMetric(name string) workqueue.HistogramMetric {
	return m.worked.WithLabelValues(name)
}

func (m *Metrics) NewUnfinishedWorkSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return m.unfinished.WithLabelValues(name)
}

func (m *Metrics) NewLongestRunningProcessorSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return m.longest.WithLabelValues(name)
}

func (m *Metrics) NewRetriesMetric(name string) workqueue.CounterMetric {
	return m.retries.WithLabelValues(name)
}
