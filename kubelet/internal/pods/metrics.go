package pods

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
)

// Metrics are those that workers update, under upstream's names.
type Metrics struct {
	PodStart          prometheus.Histogram
	containersStarted *prometheus.CounterVec
	rounds            *prometheus.HistogramVec
}

// RegisterMetrics adds the manager's metrics to a registry. Call it before the first pod.
func (m *Manager) RegisterMetrics(registry prometheus.Registerer) {
	with := promauto.With(registry)
	m.Metrics = &Metrics{
		PodStart: with.NewHistogram(prometheus.HistogramOpts{
			Name: "kubelet_pod_start_duration_seconds", Help: "Time from first seeing a pod until it runs.",
			Buckets: []float64{0.5, 1, 2, 3, 4, 5, 6, 8, 10, 20, 30, 45, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600},
		}),
		containersStarted: with.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_started_containers_total", Help: "Containers started."}, []string{"container_type"}),
		rounds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kubelet_pod_worker_duration_seconds", Help: "Time of a worker's round (sync), or until a new pod's containers ran (create).",
		}, []string{"operation_type"}),
	}
	sum := func(count func(*Pod) int) func() float64 {
		return func() float64 {
			total := 0
			for _, pod := range m.Pods() {
				total += count(pod)
			}
			return float64(total)
		}
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "kubelet_running_pods", Help: "Pods that have a live sandbox."}, sum(func(p *Pod) int {
		if p.Seen.Live() == nil {
			return 0
		}
		return 1
	}))
	for state, name := range map[runtimeapi.ContainerState]string{cri.Created: "created", cri.Running: "running", cri.Exited: "exited", cri.Unknown: "unknown"} {
		opts := prometheus.GaugeOpts{Name: "kubelet_running_containers", Help: "Containers by state.", ConstLabels: prometheus.Labels{"container_state": name}}
		with.NewGaugeFunc(opts, sum(func(p *Pod) (n int) {
			for _, c := range p.Seen.Containers {
				if c.State == state {
					n++
				}
			}
			return n
		}))
	}
}

func (m *Metrics) worked(operation string, since time.Time) {
	m.rounds.WithLabelValues(operation).Observe(time.Since(since).Seconds())
}

func (m *Metrics) started(pod *corev1.Pod, name string) {
	kind, named := "ephemeral_container", func(c corev1.Container) bool { return c.Name == name }
	if slices.ContainsFunc(pod.Spec.Containers, named) {
		kind = "container"
	} else if slices.ContainsFunc(pod.Spec.InitContainers, named) {
		kind = "init_container"
	}
	m.containersStarted.WithLabelValues(kind).Inc()
}
