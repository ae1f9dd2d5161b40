// Package agent puts the kubelet's parts together and runs them. Nothing that static pods need
// waits for the API.
package agent

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/certs"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/csi"
	"kermo.dev/kubelet/internal/device"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/eviction"
	"kermo.dev/kubelet/internal/image"
	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/kubelet/internal/node"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/kubelet/internal/pods"
	"kermo.dev/kubelet/internal/report"
	"kermo.dev/kubelet/internal/runconfig"
	"kermo.dev/kubelet/internal/shutdown"
	"kermo.dev/kubelet/internal/stats"
	"kermo.dev/kubelet/internal/volume"
	"kermo.dev/staging/kube"
)

const offlineFolder = "offline"

// agent is the kubelet's parts. Without a cluster, identity, conn and recorder are nil.
type agent struct {
	host
	log      *zap.Logger
	config   *config.Config
	identity *certs.Client
	conn     *kube.Conn
	recorder *kube.Recorder
	node     *node.Node
	drivers  *csi.Drivers
	pods     *pods.Manager
	stats    *stats.Collector
	guard    *eviction.Guard
	warden   *shutdown.Warden
	folders  *volume.Reclaimer
}

func build(ctx context.Context, log *zap.Logger, c *config.Config) (a *agent, err error) {
	a = &agent{log: log, config: c}
	if c.Kubeconfig != "" {
		if a.identity, err = certs.NewClient(log, c); err != nil {
			return nil, err
		}
		a.conn = a.identity.Conn
		a.recorder = kube.NewRecorder(a.conn, "kubelet", c.NodeName)
	}
	if a.host, err = prepareHost(ctx, log, c); err != nil {
		return nil, err
	}
	events, health := event.Sink(a.record), &cri.Health{}
	a.node = node.New(node.Options{
		Log: log, Config: c, Conn: a.conn, Runtime: a.runtime, Health: health, Events: events.Node(c.NodeName),
		Capacity: a.capacity, Allocatable: a.allocatable,
	})
	devices, err := device.Open(log, a.dirs, a.node.Update)
	if err != nil {
		return nil, err
	}
	store := objects.NewStore(ctx, log, a.conn, a.checkpoint("objects"))
	a.drivers = csi.New(log, a.dirs, a.node, store)
	volumes := &volume.Host{Dirs: a.dirs, Objects: store, CSI: a.drivers, Allocatable: a.allocatable}
	a.guard = &eviction.Guard{Config: c, Node: a.node, PodMemory: uint64(a.allPods.Memory)}
	a.warden = &shutdown.Warden{Log: log, Stages: c.ShutdownStages, Node: a.node}
	a.folders = volume.NewReclaimer(a.node)
	a.pods = pods.NewManager(ctx, pods.Options{
		Log: log, Dirs: a.dirs, Runtime: a.runtime, Health: health, Cgroups: a.cgroups, Objects: store, Volumes: volumes, Devices: devices,
		Images: a.images(store, events), Reporter: report.NewWriter(log, a.conn, a.node.Known), Events: events, HostIPs: a.node.IPs,
		Builder: &runconfig.Builder{
			Dirs: a.dirs, Objects: store, Volumes: volumes, Cgroups: a.cgroups, Health: health, Events: events,
			Capacity: a.capacity, Allocatable: a.allocatable, ClusterDNS: c.ClusterDNS, ClusterDomain: c.ClusterDomain, ResolvConf: *c.ResolverConfig,
			SeccompDefault: *c.SeccompDefault, CPUQuota: *c.CPUCFSQuota, CPUPeriod: c.CPUCFSQuotaPeriod.Microseconds(), GroupOOMKill: !*c.SingleProcessOOMKill,
		},
		Rules: pods.Rules{
			Node: a.node.Get, Allocatable: a.offered, Refuse: a.refuse, UnsafeSysctls: c.AllowedUnsafeSysctls, AppArmor: machine.AppArmor(),
		},
		MaxBackOff: c.CrashLoopBackOff.MaxContainerRestartPeriod.Duration, Drain: c.DrainConnections,
	})
	store.Changed = a.pods.Refresh
	a.stats = &stats.Collector{Pods: a.pods, NodeName: c.NodeName, Started: time.Now(), FolderAge: c.VolumeStatsAggPeriod.Duration}
	a.guard.Pods, a.guard.Stats, a.warden.Pods = a.pods, a.stats, a.pods
	a.node.Contributors = []func(*corev1.Node){a.guard.Describe, devices.Describe, a.drivers.Describe, a.folders.Describe}
	return a, nil
}

func (a *agent) refuse(pod *corev1.Pod) *pods.Verdict {
	return cmp.Or(a.warden.Refuse(pod), a.guard.Refuse(pod))
}

func (a *agent) images(store *objects.Store, events event.Sink) *image.Store {
	c := a.config
	logins := []string{filepath.Join(c.RootDir, "config.json"), "/.docker/config.json"}
	if home, err := os.UserHomeDir(); err == nil {
		logins = append(logins, filepath.Join(home, ".docker", "config.json"))
	}
	return &image.Store{
		Runtime: a.runtime, Objects: store, Events: events, Log: a.log, DockerConfigs: logins, Slots: make(chan struct{}, *c.MaxParallelImagePulls),
		Policy: image.Policy{
			HighPercent: *c.ImageGCHighThresholdPercent, LowPercent: *c.ImageGCLowThresholdPercent,
			MinAge: c.ImageMinimumGCAge.Duration, MaxAge: c.ImageMaximumGCAge.Duration,
		},
	}
}

// checkpoint names a file or folder for --offline-restart, or nothing if that is off.
func (a *agent) checkpoint(name string) string {
	if !a.config.OfflineRestart {
		return ""
	}
	return a.dirs.Own(offlineFolder, name)
}

// offered is the node's allocatable with its extended resources. One that stands at zero is left
// out: its plugin may be starting, and the pod's containers will wait for it.
func (a *agent) offered() corev1.ResourceList {
	list := corev1.ResourceList{}
	if known := a.node.Known(); known != nil {
		for name, amount := range known.Status.Allocatable {
			if !amount.IsZero() {
				list[name] = amount
			}
		}
	}
	maps.Copy(list, a.allocatable)
	return list
}

// record sends an event to the API. Warnings go to the log too, for when there is no API to read them in.
func (a *agent) record(about *corev1.ObjectReference, kind, reason, message string) {
	level := zap.DebugLevel
	if kind == corev1.EventTypeWarning {
		level = zap.InfoLevel
	}
	a.log.Log(level, "event", zap.String("about", path.Join(about.Kind, about.Namespace, about.Name)), zap.String("reason", reason), zap.String("message", message))
	a.recorder.Eventf(*about, kind, reason, "%s", message)
}
