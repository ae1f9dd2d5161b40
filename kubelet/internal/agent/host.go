package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/machine"
)

// host is the machine, made ready to run pods.
type host struct {
	dirs                  layout.Dirs
	runtime               *cri.Client
	cgroups               *cgroup.Tree
	capacity, allocatable corev1.ResourceList
	allPods               cgroup.Limits
}

func prepareHost(ctx context.Context, log *zap.Logger, c *config.Config) (h host, err error) {
	if *c.FailSwapOn && machine.ReadMemory().Swap > 0 {
		return h, errors.New("swap is on: turn it off, or set failSwapOn to false")
	}
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(int(*c.OOMScoreAdj))), 0); err != nil {
		log.Warn("cannot apply oomScoreAdj; the kernel may kill the kubelet before it kills pods", zap.Error(err))
	}
	h.dirs = layout.Dirs{Root: c.RootDir, PodLogs: c.PodLogsDir}
	if err := errors.Join(os.MkdirAll(h.dirs.Pods(), 0o750), os.MkdirAll(h.dirs.PodLogs, 0o755), os.MkdirAll(h.dirs.LogLinks(), 0o755)); err != nil {
		return h, err
	}
	if !c.OfflineRestart { // secrets must not linger once it is off
		if err := os.RemoveAll(h.dirs.Own(offlineFolder)); err != nil {
			return h, err
		}
	}
	if h.capacity, err = machine.Capacity(c.RootDir); err != nil {
		return h, err
	}
	maxPods := int64(c.MaxPods)
	if c.PodsPerCore > 0 {
		maxPods = min(maxPods, int64(c.PodsPerCore)*h.capacity.Cpu().Value())
	}
	h.capacity[corev1.ResourcePods] = *resource.NewQuantity(maxPods, resource.DecimalSI)
	if !*c.LocalStorageCapacityIsolation {
		delete(h.capacity, corev1.ResourceEphemeralStorage)
	}
	h.allocatable = c.Allocatable(h.capacity)

	if h.runtime, err = cri.Connect(ctx, log, c.ContainerRuntimeEndpoint, c.ImageServiceEndpoint, c.RuntimeRequestTimeout.Duration); err != nil {
		return h, fmt.Errorf("containerRuntimeEndpoint: %w", err)
	}
	if h.allPods, err = podsLimits(c, h.capacity); err != nil {
		return h, err
	}
	h.cgroups, err = cgroup.Open(ctx, cgroup.Options{
		Root: c.CgroupRoot, Systemd: usesSystemd(ctx, log, c, h.runtime), PerQOS: *c.CgroupsPerQOS,
		CPUQuota: *c.CPUCFSQuota, CPUPeriod: c.CPUCFSQuotaPeriod.Microseconds(), PodPIDs: *c.PodPidsLimit, AllPods: h.allPods,
	})
	if err == nil && *c.FailCgroupV1 && !h.cgroups.V2() {
		err = errors.New("this host uses cgroup v1, and failCgroupV1 is set")
	}
	return h, err
}

// usesSystemd follows the runtime where it tells its driver, since the two must agree.
func usesSystemd(ctx context.Context, log *zap.Logger, c *config.Config, runtime *cri.Client) bool {
	configured := c.CgroupDriver == "systemd"
	reply, err := runtime.RuntimeConfig(ctx, &runtimeapi.RuntimeConfigRequest{})
	if err != nil || reply.Linux == nil {
		return configured
	}
	actual := reply.Linux.CgroupDriver == runtimeapi.CgroupDriver_SYSTEMD
	if actual != configured {
		log.Info("using the runtime's cgroup driver in place of cgroupDriver", zap.Stringer("driver", reply.Linux.CgroupDriver))
	}
	return actual
}

// podsLimits caps all pods together at what is not reserved. The eviction threshold lies inside
// that, so that the kubelet acts before the kernel does.
func podsLimits(c *config.Config, capacity corev1.ResourceList) (cgroup.Limits, error) {
	cpu, memory := capacity.Cpu().MilliValue(), capacity.Memory().Value()
	if !slices.Contains(c.EnforceNodeAllocatable, "pods") {
		return cgroup.Limits{CPUShares: cgroup.Shares(cpu)}, nil
	}
	limits := cgroup.Limits{CPUShares: cgroup.Shares(cpu - c.Reserved.Cpu().MilliValue()), Memory: memory - c.Reserved.Memory().Value()}
	if limits.Memory <= 0 {
		return limits, fmt.Errorf("kubeReserved and systemReserved take all of the node's %s of memory", capacity.Memory())
	}
	if reserved, set := c.Reserved[config.PIDResource]; set {
		_, limit := machine.Tasks()
		limits.PIDs = max(int64(limit)-reserved.Value(), 1)
	}
	return limits, nil
}
