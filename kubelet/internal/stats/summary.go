// Package stats measures what the node, its pods and their containers use. It measures when it is
// asked and at no other time, so an idle node pays nothing for it.
package stats

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/kubelet/internal/pods"
)

// Collector is safe for concurrent use.
type Collector struct {
	Pods     *pods.Manager
	NodeName string
	Started  time.Time
	// FolderAge is how old the measure of a folder may be in a summary.
	FolderAge time.Duration

	mu      sync.Mutex
	cpu     map[string]cpuSample
	folders map[string]statsapi.FsStats
}

type cpuSample struct {
	at    time.Time
	nanos uint64
	rate  *uint64
}

// Summary returns /stats/summary. Without full it has only processors and memory, which are cheap.
func (c *Collector) Summary(ctx context.Context, full bool) (*statsapi.Summary, error) {
	reply, err := c.Pods.Runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{})
	if err != nil {
		return nil, fmt.Errorf("asking the runtime for statistics: %w", err)
	}
	c.forget()
	now, memory := metav1.Now(), machine.ReadMemory()
	node := statsapi.NodeStats{
		NodeName: c.NodeName, StartTime: metav1.NewTime(c.Started), CPU: c.cpuStats("node", machine.CPUNanos(), now),
		Memory: &statsapi.MemoryStats{
			Time: now, AvailableBytes: &memory.Available, RSSBytes: &memory.Anonymous,
			UsageBytes: ptr.To(memory.Total - memory.Free), WorkingSetBytes: ptr.To(memory.Total - memory.Available),
		},
	}
	if all, ok := c.Pods.Cgroups.TotalUsage(); ok {
		node.SystemContainers = []statsapi.ContainerStats{{
			Name: statsapi.SystemContainerPods, StartTime: node.StartTime, CPU: c.cpuStats("pods", all.CPUNanos, now), Memory: memoryStats(all, now),
		}}
	}
	if full {
		c.addNodeStorage(ctx, &node, now)
	}
	summary := &statsapi.Summary{Node: node, Pods: []statsapi.PodStats{}}
	for _, pod := range c.Pods.Pods() {
		if pod.Seen.Live() == nil {
			continue
		}
		s := c.pod(pod, reply.Stats)
		if full {
			c.addStorage(&s, pod, c.FolderAge)
			s.Network = c.network(ctx, pod, now)
		}
		summary.Pods = append(summary.Pods, s)
	}
	return summary, nil
}

// Pod measures one pod afresh, all but its network.
func (c *Collector) Pod(ctx context.Context, pod *pods.Pod, storage bool) statsapi.PodStats {
	if !storage {
		return c.pod(pod, nil)
	}
	c.forget()
	// If the runtime is away, the containers' writable layers go uncounted.
	reply, _ := c.Pods.Runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{
		Filter: &runtimeapi.ContainerStatsFilter{LabelSelector: map[string]string{cri.LabelPodUID: string(pod.UID)}},
	})
	s := c.pod(pod, reply.GetStats())
	c.addStorage(&s, pod, 0)
	return s
}

func (c *Collector) pod(pod *pods.Pod, containers []*runtimeapi.ContainerStats) statsapi.PodStats {
	now := metav1.Now()
	s := statsapi.PodStats{
		PodRef:    statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)},
		StartTime: ptr.Deref(pod.Status.StartTime, now), Containers: []statsapi.ContainerStats{},
	}
	if usage, ok := c.Pods.Cgroups.PodUsage(pod.Pod); ok {
		s.CPU, s.Memory = c.cpuStats(string(pod.UID), usage.CPUNanos, now), memoryStats(usage, now)
		var processes uint64
		for _, run := range pod.Seen.Containers {
			if run.State == cri.Running {
				processes += c.Pods.Cgroups.Processes(pod.Pod, run.ID)
			}
		}
		s.ProcessStats = &statsapi.ProcessStats{ProcessCount: &processes}
	}
	for _, from := range containers {
		run := pod.Seen.Latest(from.GetAttributes().GetMetadata().GetName())
		if run == nil || run.ID != from.Attributes.Id || run.State != cri.Running || from.Cpu == nil || from.Memory == nil {
			continue
		}
		m := from.Memory
		s.Containers = append(s.Containers, statsapi.ContainerStats{
			Name: run.Name, StartTime: metav1.NewTime(run.Started),
			CPU: c.cpuStats(run.ID, from.Cpu.GetUsageCoreNanoSeconds().GetValue(), metav1.NewTime(time.Unix(0, from.Cpu.Timestamp))),
			Memory: &statsapi.MemoryStats{
				Time: metav1.NewTime(time.Unix(0, m.Timestamp)), UsageBytes: value(m.UsageBytes), WorkingSetBytes: value(m.WorkingSetBytes),
				RSSBytes: value(m.RssBytes), PageFaults: value(m.PageFaults), MajorPageFaults: value(m.MajorPageFaults),
			},
			Rootfs: &statsapi.FsStats{Time: now, UsedBytes: value(from.WritableLayer.GetUsedBytes()), InodesUsed: value(from.WritableLayer.GetInodesUsed())},
		})
	}
	return s
}

// cpuStats derives a rate from the sample before, if that is at least a second old.
func (c *Collector) cpuStats(key string, nanos uint64, at metav1.Time) *statsapi.CPUStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cpu == nil {
		c.cpu = map[string]cpuSample{}
	}
	last, known := c.cpu[key]
	if elapsed := at.Sub(last.at); !known || nanos < last.nanos {
		c.cpu[key] = cpuSample{at.Time, nanos, nil}
	} else if elapsed >= time.Second {
		c.cpu[key] = cpuSample{at.Time, nanos, ptr.To(uint64(float64(nanos-last.nanos) / elapsed.Seconds()))}
	}
	return &statsapi.CPUStats{Time: at, UsageCoreNanoSeconds: &nanos, UsageNanoCores: c.cpu[key].rate}
}

// forget drops the samples of what is gone.
func (c *Collector) forget() {
	const keep = 10 * time.Minute
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.cpu, func(_ string, s cpuSample) bool { return time.Since(s.at) > keep })
	maps.DeleteFunc(c.folders, func(_ string, s statsapi.FsStats) bool { return time.Since(s.Time.Time) > keep })
}

func memoryStats(u cgroup.Usage, now metav1.Time) *statsapi.MemoryStats {
	return &statsapi.MemoryStats{Time: now, UsageBytes: &u.Memory, WorkingSetBytes: &u.WorkingSet, RSSBytes: &u.RSS}
}

func value(v *runtimeapi.UInt64Value) *uint64 { return ptr.To(v.GetValue()) }
