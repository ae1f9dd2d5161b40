// Package eviction protects the node: it reports pressure on memory, disk and process IDs, turns
// new pods away under it, and ends pods, one at a time, until it is relieved.
package eviction

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corehelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/kubelet/internal/node"
	"kermo.dev/kubelet/internal/pods"
	"kermo.dev/kubelet/internal/stats"
)

const (
	// Reading the signals costs a few system calls; walking the pods' folders costs more.
	signalPeriod = 2 * time.Second
	limitPeriod  = 10 * time.Second
	// cleanUpPatience is how long an evicted pod may take, past its grace, to free what it holds.
	cleanUpPatience = 30 * time.Second
	reasonEvicted   = "Evicted"
)

// Guard watches the node.
type Guard struct {
	Config *config.Config
	Pods   *pods.Manager
	Stats  *stats.Collector
	Node   *node.Node
	// PodMemory, if not zero, is the limit of the cgroup of all pods.
	PodMemory uint64

	mu       sync.Mutex
	lastSeen map[corev1.NodeConditionType]time.Time // when a threshold of the kind was last crossed
}

// Run guards the node until ctx ends.
func (g *Guard) Run(ctx context.Context) {
	var crossed crossings
	var limitsChecked time.Time
	for ctx.Err() == nil {
		var acute []config.Threshold
		crossed, acute = judge(g.Config.Thresholds, g.read(ctx), crossed, time.Now())
		g.note(crossed)
		if *g.Config.LocalStorageCapacityIsolation && time.Since(limitsChecked) >= limitPeriod {
			g.enforceLimits(ctx)
			limitsChecked = time.Now()
		}
		if len(acute) > 0 {
			g.relieve(ctx, acute[0], crossed)
		}
		select {
		case <-ctx.Done():
		case <-time.After(signalPeriod):
		}
	}
}

func (g *Guard) read(ctx context.Context) map[config.Signal]reading {
	memory := machine.ReadMemory()
	if g.PodMemory > 0 {
		if all, ok := g.Pods.Cgroups.TotalUsage(); ok {
			memory.Available = min(memory.Available, g.PodMemory-min(all.WorkingSet, g.PodMemory))
		}
	}
	tasks, taskLimit := machine.Tasks()
	readings := map[config.Signal]reading{
		config.Memory: {memory.Available, memory.Total},
		config.PIDs:   {taskLimit - min(tasks, taskLimit), taskLimit},
	}
	addDisk := func(bytes, inodes config.Signal, disk machine.Disk) {
		if readings[bytes] = (reading{disk.Available, disk.Capacity}); disk.Inodes > 0 { // btrfs counts none
			readings[inodes] = reading{disk.InodesFree, disk.Inodes}
		}
	}
	if disk, err := machine.ReadDisk(g.Pods.Dirs.Root); err == nil {
		addDisk(config.NodeDisk, config.NodeInodes, disk)
	}
	if disk, err := g.Pods.Images.Disk(ctx); err == nil {
		addDisk(config.ImageDisk, config.ImageInodes, disk)
	}
	return readings
}

// note keeps a pressure up until it has been absent for the transition period, so that it does not flap.
func (g *Guard) note(crossed crossings) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := map[corev1.NodeConditionType]time.Time{}
	for kind, at := range g.lastSeen {
		if time.Since(at) < g.Config.EvictionPressureTransitionPeriod.Duration {
			now[kind] = at
		}
	}
	for t := range crossed {
		now[conditionOf(t.Signal)] = time.Now()
	}
	if !maps.EqualFunc(now, g.lastSeen, func(time.Time, time.Time) bool { return true }) {
		g.Node.Update()
	}
	g.lastSeen = now
}

func (g *Guard) under(kind corev1.NodeConditionType) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return !g.lastSeen[kind].IsZero()
}

var pressures = []struct {
	kind       corev1.NodeConditionType
	what       string
	calm, high string
}{
	{corev1.NodeMemoryPressure, "memory", "KubeletHasSufficientMemory", "KubeletHasInsufficientMemory"},
	{corev1.NodeDiskPressure, "disk space", "KubeletHasNoDiskPressure", "KubeletHasDiskPressure"},
	{corev1.NodePIDPressure, "process IDs", "KubeletHasSufficientPID", "KubeletHasInsufficientPID"},
}

// Describe sets the Node's pressure conditions.
func (g *Guard) Describe(n *corev1.Node) {
	for _, p := range pressures {
		c := corev1.NodeCondition{Type: p.kind, Status: corev1.ConditionFalse, Reason: p.calm, Message: "the node has enough " + p.what}
		if g.under(p.kind) {
			c.Status, c.Reason, c.Message = corev1.ConditionTrue, p.high, "the node is short of "+p.what
		}
		node.SetCondition(n, c, metav1.Now())
	}
}

// Refuse turns away a pod that would add to a pressure.
func (g *Guard) Refuse(pod *corev1.Pod) *pods.Verdict {
	taint := &corev1.Taint{Key: corev1.TaintNodeMemoryPressure, Effect: corev1.TaintEffectNoSchedule}
	for _, p := range pressures {
		if !g.under(p.kind) || pods.Critical(pod) {
			continue
		}
		if p.kind == corev1.NodeMemoryPressure &&
			(cgroup.QOS(pod) != corev1.PodQOSBestEffort || corehelpers.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, taint, false)) {
			continue
		}
		return &pods.Verdict{Reason: reasonEvicted, Message: fmt.Sprintf("the node has the condition %s", p.kind)}
	}
	return nil
}

func (g *Guard) evictable() []*pods.Pod {
	return slices.DeleteFunc(g.Pods.Pods(), func(p *pods.Pod) bool { return p.Ending || p.Seen.Live() == nil || pods.Critical(p.Pod) })
}

func (g *Guard) enforceLimits(ctx context.Context) {
	for _, pod := range g.evictable() {
		if !hasStorageLimit(pod.Pod) {
			continue
		}
		if why := overLimit(candidate{pod: pod.Pod, stats: g.Stats.Pod(ctx, pod, true)}); why != "" {
			Evictions.WithLabelValues("ephemeralpodfs.limit").Inc()
			g.evict(pod.Pod, pods.Verdict{Message: why, Grace: new(time.Duration)})
		}
	}
}

// relieve frees what it can without harm, then ends one pod and waits until that has had its effect.
func (g *Guard) relieve(ctx context.Context, t config.Threshold, crossed crossings) {
	disk := conditionOf(t.Signal) == corev1.NodeDiskPressure
	relieved := func() bool {
		if err := g.Pods.Images.RemoveUnused(ctx); err != nil {
			g.Pods.Log.Warn("removing unused images", zap.Error(err))
		}
		still, _ := judge([]config.Threshold{t}, g.read(ctx), crossed, time.Now())
		return len(still) == 0
	}
	if disk && (relieved() || g.purgeEnded(ctx) && relieved()) {
		return
	}
	var candidates []candidate
	for _, pod := range g.evictable() {
		usage, _ := g.Pods.Cgroups.PodUsage(pod.Pod) // without a cgroup nothing is counted
		candidates = append(candidates, candidate{pod.Pod, g.Stats.Pod(ctx, pod, disk), usage.Tasks})
	}
	if len(candidates) == 0 {
		return
	}
	var grace time.Duration
	if t.Soft {
		grace = time.Duration(max(g.Config.EvictionMaxPodGracePeriod, 0)) * time.Second
	}
	r, pod := g.read(ctx)[t.Signal], victim(candidates, t.Signal).pod
	why := fmt.Sprintf("The node was low on %s: %d left, and the threshold is %d", t.Signal, r.available, t.Level.Of(r.capacity))
	g.Node.Events.Warn("EvictionThresholdMet", "%s", why)
	Evictions.WithLabelValues(string(t.Signal)).Inc()
	g.evict(pod, pods.Verdict{Message: why, Disruption: true, Grace: &grace})
	g.awaitPurged(ctx, pod, time.Now().Add(grace+cleanUpPatience))
}

// purgeEnded removes the containers and logs of the pods that have ended, and reports whether there were any.
// A pod whose end the API does not hold would run again without them.
func (g *Guard) purgeEnded(ctx context.Context) bool {
	ended := slices.DeleteFunc(g.Pods.Pods(), func(p *pods.Pod) bool {
		return !p.Over || len(p.Seen.Sandboxes) == 0 || p.Static() || !g.Pods.Reporter.HasEnded(p.Pod)
	})
	for _, pod := range ended {
		g.Pods.Events.Pod(pod.Pod).Normal("LogsRemoved", "The node is short of disk space; removing the pod's containers and logs")
		g.Pods.Purge(pod.UID)
	}
	deadline := time.Now().Add(cleanUpPatience)
	for _, pod := range ended {
		g.awaitPurged(ctx, pod.Pod, deadline)
	}
	return len(ended) > 0
}

func (g *Guard) awaitPurged(ctx context.Context, pod *corev1.Pod, deadline time.Time) {
	for ; time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		if now := g.Pods.Find(pod.Namespace, pod.Name); now == nil || now.Over && len(now.Seen.Sandboxes) == 0 {
			return
		}
	}
}

func (g *Guard) evict(pod *corev1.Pod, verdict pods.Verdict) {
	verdict.Reason, verdict.Purge = reasonEvicted, true
	g.Pods.Log.Warn("evicting a pod", zap.String("pod", pod.Namespace+"/"+pod.Name), zap.String("why", verdict.Message))
	g.Pods.Events.Pod(pod).Warn(reasonEvicted, "%s", verdict.Message)
	g.Pods.Fail(pod.UID, verdict)
}
