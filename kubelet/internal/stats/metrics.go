package stats

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/kubelet/internal/server"
	"kermo.dev/staging/podspec"
	"kermo.dev/staging/serve"
)

// Install adds /stats/summary, /metrics/resource and /metrics/cadvisor to a server.
func (c *Collector) Install(mux *http.ServeMux) {
	mux.HandleFunc("GET /stats/summary", func(w http.ResponseWriter, r *http.Request) {
		if summary, ok := c.summaryFor(w, r, r.URL.Query().Get("only_cpu_and_memory") != "true"); ok {
			server.JSON(w, summary)
		}
	})
	metrics := func(full bool, render func(page, *statsapi.Summary)) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if summary, ok := c.summaryFor(w, r, full); ok {
				registry := prometheus.NewRegistry()
				registry.MustRegister(collector(func(p page) { render(p, summary) }))
				serve.Metrics(registry).ServeHTTP(w, r)
			}
		}
	}
	mux.Handle("GET /metrics/resource", metrics(false, resourceMetrics))
	mux.Handle("GET /metrics/cadvisor", metrics(true, c.containerMetrics))
}

func (c *Collector) summaryFor(w http.ResponseWriter, r *http.Request, full bool) (*statsapi.Summary, bool) {
	summary, err := c.Summary(r.Context(), full)
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	}
	return summary, err == nil
}

// collector declares no metrics beforehand, which Prometheus's client calls unchecked.
type collector func(page)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

type page chan<- prometheus.Metric

type labels = prometheus.Labels

// add writes one sample. A name that ends in _total is a counter, and a zero time is left out.
func (p page) add(name, help string, l labels, value float64, at time.Time) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	m := prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, l), kind, value)
	if !at.IsZero() {
		m = prometheus.NewMetricWithTimestamp(at, m)
	}
	p <- m
}

func (p page) usage(prefix string, l labels, cpu *statsapi.CPUStats, memory *statsapi.MemoryStats) {
	if cpu != nil && memory != nil {
		p.add(prefix+"_cpu_usage_seconds_total", "Processor time used.", l, number(cpu.UsageCoreNanoSeconds)/1e9, cpu.Time.Time)
		p.add(prefix+"_memory_working_set_bytes", "Memory that cannot be reclaimed at once.", l, number(memory.WorkingSetBytes), memory.Time.Time)
	}
}

func (p page) started(l labels, c statsapi.ContainerStats) {
	p.add("container_start_time_seconds", "When the container started, in Unix time.", l, float64(c.StartTime.UnixMilli())/1e3, time.Time{})
}

func number(n *uint64) float64 { return float64(ptr.Deref(n, 0)) }

// resourceMetrics is what metrics-server reads.
func resourceMetrics(p page, s *statsapi.Summary) {
	p.usage("node", nil, s.Node.CPU, s.Node.Memory)
	for _, pod := range s.Pods {
		p.usage("pod", labels{"namespace": pod.PodRef.Namespace, "pod": pod.PodRef.Name}, pod.CPU, pod.Memory)
		for _, c := range pod.Containers {
			l := labels{"namespace": pod.PodRef.Namespace, "pod": pod.PodRef.Name, "container": c.Name}
			p.usage("container", l, c.CPU, c.Memory)
			p.started(l, c)
		}
	}
}

// containerMetrics gives, under cAdvisor's names, the series that common dashboards use.
func (c *Collector) containerMetrics(p page, s *statsapi.Summary) {
	var never time.Time
	capacity := c.Pods.Builder.Capacity
	p.add("machine_cpu_cores", "Logical processors.", nil, capacity.Cpu().AsApproximateFloat64(), never)
	p.add("machine_memory_bytes", "Installed memory.", nil, capacity.Memory().AsApproximateFloat64(), never)
	for _, stats := range s.Pods {
		pod := c.Pods.Find(stats.PodRef.Namespace, stats.PodRef.Name)
		if pod == nil {
			continue
		}
		cgroup := c.Pods.Cgroups.Path(pod.Pod)
		own := labels{"namespace": pod.Namespace, "pod": pod.Name, "container": "", "image": "", "name": "", "id": cgroup}
		p.usage("container", own, stats.CPU, stats.Memory)
		for _, link := range ptr.Deref(stats.Network, statsapi.NetworkStats{}).Interfaces {
			l := maps.Clone(own)
			l["interface"] = link.Name
			p.add("container_network_receive_bytes_total", "Bytes received.", l, number(link.RxBytes), never)
			p.add("container_network_receive_errors_total", "Errors while receiving.", l, number(link.RxErrors), never)
			p.add("container_network_transmit_bytes_total", "Bytes sent.", l, number(link.TxBytes), never)
			p.add("container_network_transmit_errors_total", "Errors while sending.", l, number(link.TxErrors), never)
		}
		for spec := range podspec.Containers(&pod.Spec) {
			i, run := slices.IndexFunc(stats.Containers, func(c statsapi.ContainerStats) bool { return c.Name == spec.Name }), pod.Seen.Latest(spec.Name)
			if i < 0 || run == nil {
				continue
			}
			l, container := maps.Clone(own), stats.Containers[i]
			l["container"], l["image"], l["name"], l["id"] = spec.Name, run.Image, run.ID, cgroup+"/"+run.ID
			p.usage("container", l, container.CPU, container.Memory)
			p.started(l, container)
			p.add("container_memory_usage_bytes", "Memory used, caches included.", l, number(container.Memory.UsageBytes), never)
			p.add("container_memory_rss", "Anonymous memory.", l, number(container.Memory.RSSBytes), never)
			p.add("container_fs_usage_bytes", "Size of the writable layer.", l, number(container.Rootfs.UsedBytes), never)
			p.add("container_spec_memory_limit_bytes", "Memory limit; 0 for none.", l, float64(run.Resources.GetMemoryLimitInBytes()), never)
			p.add("container_spec_cpu_shares", "Processor shares.", l, float64(run.Resources.GetCpuShares()), never)
			detail, found := c.Pods.Cgroups.ContainerDetail(pod.Pod, run.ID)
			if found {
				p.add("container_memory_cache", "Page cache.", l, float64(detail.Cache), never)
				p.add("container_memory_swap", "Swap used.", l, float64(detail.Swap), never)
			}
			if found && run.Resources.GetCpuQuota() > 0 {
				p.add("container_cpu_cfs_periods_total", "Periods of the quota in which it ran.", l, float64(detail.Periods), never)
				p.add("container_cpu_cfs_throttled_periods_total", "Periods in which it used up the quota.", l, float64(detail.ThrottledPeriods), never)
				p.add("container_cpu_cfs_throttled_seconds_total", "Time spent waiting for more quota.", l, float64(detail.ThrottledNanos)/1e9, never)
			}
			if quota := run.Resources.GetCpuQuota(); quota > 0 {
				p.add("container_spec_cpu_quota", "Processor quota in microseconds.", l, float64(quota), never)
				p.add("container_spec_cpu_period", "Period of the quota in microseconds.", l, float64(run.Resources.CpuPeriod), never)
			}
		}
	}
}

// VolumeMetrics says how full the mounted claims are.
func (c *Collector) VolumeMetrics() prometheus.Collector {
	return collector(func(p page) {
		done := map[corev1.ObjectReference]bool{}
		for _, pod := range c.Pods.Pods() {
			for _, v := range pod.Volumes {
				claim := corev1.ObjectReference{Namespace: pod.Namespace, Name: v.Claim}
				if v.Claim == "" || pod.Ending || done[claim] {
					continue
				}
				disk, err := machine.ReadDisk(v.Path)
				if done[claim] = true; err != nil {
					continue
				}
				for name, value := range map[string]uint64{
					"capacity_bytes": disk.Capacity, "available_bytes": disk.Available, "used_bytes": disk.Used,
					"inodes": disk.Inodes, "inodes_free": disk.InodesFree, "inodes_used": disk.Inodes - disk.InodesFree,
				} {
					l := labels{"namespace": claim.Namespace, "persistentvolumeclaim": claim.Name}
					p.add("kubelet_volume_stats_"+name, "Of the filesystem behind a claim.", l, float64(value), time.Time{})
				}
			}
		}
	})
}
