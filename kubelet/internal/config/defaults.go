package config

import (
	"cmp"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

// setDefaults fills in upstream's defaults. It runs last, because kubeadm writes "0s" for "the default".
func setDefaults(c *kubeletconfig.KubeletConfiguration) {
	period := func(d *metav1.Duration, fallback time.Duration) { d.Duration = cmp.Or(d.Duration, fallback) }
	if c.NodeStatusUpdateFrequency.Duration != 0 {
		period(&c.NodeStatusReportFrequency, c.NodeStatusUpdateFrequency.Duration)
	}
	period(&c.NodeStatusReportFrequency, 5*time.Minute)
	period(&c.NodeStatusUpdateFrequency, 10*time.Second)
	period(&c.FileCheckFrequency, 20*time.Second)
	period(&c.Authentication.Webhook.CacheTTL, 2*time.Minute)
	period(&c.Authorization.Webhook.CacheAuthorizedTTL, 5*time.Minute)
	period(&c.Authorization.Webhook.CacheUnauthorizedTTL, 30*time.Second)
	period(&c.ImageMinimumGCAge, 2*time.Minute)
	period(&c.VolumeStatsAggPeriod, time.Minute)
	period(&c.RuntimeRequestTimeout, 2*time.Minute)
	period(&c.EvictionPressureTransitionPeriod, 5*time.Minute)
	unset(&c.CPUCFSQuotaPeriod, metav1.Duration{Duration: 100 * time.Millisecond})
	unset(&c.ContainerLogMonitorInterval, metav1.Duration{Duration: 10 * time.Second})
	unset(&c.CrashLoopBackOff.MaxContainerRestartPeriod, metav1.Duration{Duration: 5 * time.Minute})

	c.Address = cmp.Or(c.Address, "0.0.0.0")
	c.Port = cmp.Or(c.Port, 10250)
	c.HealthzBindAddress = cmp.Or(c.HealthzBindAddress, "127.0.0.1")
	c.PodLogsDir = cmp.Or(c.PodLogsDir, "/var/log/pods")
	c.Authorization.Mode = cmp.Or(c.Authorization.Mode, kubeletconfig.KubeletAuthorizationModeWebhook)
	c.NodeLeaseDurationSeconds = cmp.Or(c.NodeLeaseDurationSeconds, 40)
	c.CgroupDriver = cmp.Or(c.CgroupDriver, "cgroupfs")
	c.MaxPods = cmp.Or(c.MaxPods, 110)
	c.KubeAPIBurst = cmp.Or(c.KubeAPIBurst, 100)
	c.ContainerLogMaxSize = cmp.Or(c.ContainerLogMaxSize, "10Mi")
	c.ContainerRuntimeEndpoint = cmp.Or(c.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")

	for _, on := range []**bool{
		&c.EnableServer, &c.Authentication.Webhook.Enabled, &c.EnableDebuggingHandlers, &c.EnableProfilingHandler, &c.EnableDebugFlagsHandler,
		&c.CgroupsPerQOS, &c.CPUCFSQuota, &c.FailSwapOn, &c.RegisterNode, &c.LocalStorageCapacityIsolation,
	} {
		unset(on, true)
	}
	for _, off := range []**bool{
		&c.Authentication.Anonymous.Enabled, &c.SeccompDefault, &c.FailCgroupV1, &c.SingleProcessOOMKill,
		&c.MergeDefaultEvictionSettings, &c.SerializeImagePulls,
	} {
		unset(off, false)
	}
	unset(&c.HealthzPort, 10248)
	unset(&c.OOMScoreAdj, -999)
	unset(&c.ImageGCHighThresholdPercent, 85)
	unset(&c.ImageGCLowThresholdPercent, 80)
	unset(&c.PodPidsLimit, -1)
	unset(&c.ResolverConfig, "/etc/resolv.conf")
	unset(&c.NodeStatusMaxImages, 50)
	unset(&c.KubeAPIQPS, 0)
	unset(&c.ContainerLogMaxFiles, 5)
	unset(&c.MaxParallelImagePulls, 5)
	if *c.SerializeImagePulls {
		*c.MaxParallelImagePulls = 1
	}
	if c.EnforceNodeAllocatable == nil {
		c.EnforceNodeAllocatable = []string{"pods"}
	}
	if c.EvictionHard == nil {
		c.EvictionHard = map[string]string{}
	} else if !*c.MergeDefaultEvictionSettings {
		return
	}
	for signal, level := range map[Signal]string{Memory: "100Mi", NodeDisk: "10%", NodeInodes: "5%", ImageDisk: "15%", ImageInodes: "5%"} {
		c.EvictionHard[string(signal)] = cmp.Or(c.EvictionHard[string(signal)], level)
	}
}

func unset[T any](setting **T, fallback T) {
	if *setting == nil {
		*setting = &fallback
	}
}
