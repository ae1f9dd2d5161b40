package config

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"
)

// Signal names something that the node can run short of.
type Signal string

// The signals of eviction thresholds.
const (
	Memory      Signal = "memory.available"
	NodeDisk    Signal = "nodefs.available"
	NodeInodes  Signal = "nodefs.inodesFree"
	ImageDisk   Signal = "imagefs.available"
	ImageInodes Signal = "imagefs.inodesFree"
	PIDs        Signal = "pid.available"
)

var signals = []Signal{Memory, NodeDisk, NodeInodes, ImageDisk, ImageInodes, PIDs}

// PIDResource is the name under which process IDs are reserved.
const PIDResource corev1.ResourceName = "pid"

// Level is an amount, absolute or as a share of what there is.
type Level struct {
	Amount  uint64
	Percent float64
}

// Of resolves the level.
func (l Level) Of(capacity uint64) uint64 { return l.Amount + uint64(float64(capacity)*l.Percent/100) }

// Threshold is a level below which pods are evicted.
type Threshold struct {
	Signal Signal
	Level  Level
	// Reclaim is how far above Level the signal must climb for the pressure to end.
	Reclaim Level
	// A soft threshold must stay crossed for Grace.
	Soft  bool
	Grace time.Duration
}

// check reports every bad value at once, and fills in the parsed fields.
func (c *Config) check() error {
	errs := []error{c.resolveNode(), c.parseReserved(), c.parseThresholds(), c.parseShutdown()}
	require := func(ok bool, format string, args ...any) {
		if !ok {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	size, err := resource.ParseQuantity(c.ContainerLogMaxSize)
	c.MaxLogBytes = size.Value()
	require(err == nil && c.MaxLogBytes > 0, "containerLogMaxSize %q must be a size such as 10Mi", c.ContainerLogMaxSize)
	require(*c.ContainerLogMaxFiles >= 2, "containerLogMaxFiles must be at least 2")
	require(c.CgroupDriver == "cgroupfs" || c.CgroupDriver == "systemd", "cgroupDriver %q must be cgroupfs or systemd", c.CgroupDriver)
	mode := c.Authorization.Mode
	require(mode == kubeletconfig.KubeletAuthorizationModeWebhook || mode == kubeletconfig.KubeletAuthorizationModeAlwaysAllow,
		"authorization.mode %q must be Webhook or AlwaysAllow", mode)
	require(c.CloudProvider == "" || c.CloudProvider == "external", "--cloud-provider must be empty or external")
	require(c.BootstrapKubeconfig == "" || c.Kubeconfig != "", "--bootstrap-kubeconfig needs --kubeconfig, the file that it is to write")
	require(!c.ServerTLSBootstrap || c.Kubeconfig != "", "serverTLSBootstrap needs --kubeconfig")
	require((c.TLSCertFile == "") == (c.TLSPrivateKeyFile == ""), "tlsCertFile and tlsPrivateKeyFile must be set together")
	require(c.Port > 0 && c.Port < 1<<16 && *c.HealthzPort >= 0 && *c.HealthzPort < 1<<16, "port and healthzPort must be TCP ports")
	high, low := *c.ImageGCHighThresholdPercent, *c.ImageGCLowThresholdPercent
	require(0 <= low && low < high && high <= 100, "imageGCLowThresholdPercent (%d) must be below imageGCHighThresholdPercent (%d), within 0 to 100", low, high)
	require(c.MaxPods > 0 && *c.MaxParallelImagePulls > 0 && c.NodeLeaseDurationSeconds > 0, "maxPods, maxParallelImagePulls and nodeLeaseDurationSeconds must be positive")
	require(c.CPUCFSQuotaPeriod.Duration >= time.Millisecond && c.CPUCFSQuotaPeriod.Duration <= time.Second, "cpuCFSQuotaPeriod must be between 1ms and 1s")
	for name, d := range map[string]time.Duration{
		"nodeStatusUpdateFrequency": c.NodeStatusUpdateFrequency.Duration, "fileCheckFrequency": c.FileCheckFrequency.Duration,
		"runtimeRequestTimeout": c.RuntimeRequestTimeout.Duration, "containerLogMonitorInterval": c.ContainerLogMonitorInterval.Duration,
		"crashLoopBackOff.maxContainerRestartPeriod": c.CrashLoopBackOff.MaxContainerRestartPeriod.Duration,
	} {
		require(d > 0, "%s must be positive", name)
	}
	for _, address := range append([]string{c.Address, c.HealthzBindAddress}, c.ClusterDNS...) {
		require(net.ParseIP(address) != nil, "%q, in address, healthzBindAddress or clusterDNS, is not an IP address", address)
	}
	for _, path := range []*string{&c.RootDir, &c.CertDir, &c.PodLogsDir} {
		*path, err = filepath.Abs(*path)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (c *Config) parseReserved() error {
	c.Reserved = corev1.ResourceList{}
	known := []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage, PIDResource}
	for _, reserved := range []map[string]string{c.KubeReserved, c.SystemReserved} {
		for key, text := range reserved {
			name := corev1.ResourceName(key)
			amount, err := resource.ParseQuantity(text)
			if err != nil || amount.Sign() < 0 || !slices.Contains(known, name) {
				return fmt.Errorf("kubeReserved and systemReserved take quantities of %v, not %s=%s", known, key, text)
			}
			amount.Add(c.Reserved[name])
			c.Reserved[name] = amount
		}
	}
	return nil
}

func (c *Config) parseThresholds() error {
	for i, levels := range []map[string]string{c.EvictionHard, c.EvictionSoft} {
		for _, key := range slices.Sorted(maps.Keys(levels)) {
			t := Threshold{Signal: Signal(key), Soft: i == 1}
			if !slices.Contains(signals, t.Signal) {
				return fmt.Errorf("eviction signal %q is not one of %v", key, signals)
			}
			var err error
			if t.Level, err = parseLevel(levels[key]); err != nil {
				return fmt.Errorf("eviction threshold %s: %w", key, err)
			}
			if text, set := c.EvictionMinimumReclaim[key]; set {
				if t.Reclaim, err = parseLevel(text); err != nil {
					return fmt.Errorf("evictionMinimumReclaim %s: %w", key, err)
				}
			}
			if t.Soft {
				if t.Grace, err = time.ParseDuration(c.EvictionSoftGracePeriod[key]); err != nil {
					return fmt.Errorf("evictionSoft %s needs a duration in evictionSoftGracePeriod: %w", key, err)
				}
			}
			if t.Level != (Level{}) && t.Level.Percent != 100 { // both turn a threshold off
				c.Thresholds = append(c.Thresholds, t)
			}
		}
	}
	return nil
}

// straySignals warns of entries that no threshold can ever use.
func (c *Config) straySignals() (warnings []error) {
	for setting, entries := range map[string]map[string]string{"evictionMinimumReclaim": c.EvictionMinimumReclaim, "evictionSoftGracePeriod": c.EvictionSoftGracePeriod} {
		for key := range entries {
			if !slices.Contains(signals, Signal(key)) {
				warnings = append(warnings, fmt.Errorf("%s: %q has no effect, since it is not one of %v", setting, key, signals))
			}
		}
	}
	return warnings
}

func parseLevel(text string) (Level, error) {
	if number, isPercent := strings.CutSuffix(text, "%"); isPercent {
		if percent, err := strconv.ParseFloat(number, 64); err == nil && percent >= 0 && percent <= 100 {
			return Level{Percent: percent}, nil
		}
	} else if amount, err := resource.ParseQuantity(text); err == nil && amount.Sign() >= 0 {
		if amount.AsApproximateFloat64() > 1<<62 { // Value would overflow
			return Level{}, fmt.Errorf("%q is more than any node has", text)
		}
		return Level{Amount: uint64(amount.Value())}, nil
	}
	return Level{}, fmt.Errorf("%q is neither a quantity nor a percentage", text)
}

// Allocatable is what pods may ask for: the capacity, less what is reserved and what the hard
// thresholds keep free.
func (c *Config) Allocatable(capacity corev1.ResourceList) corev1.ResourceList {
	guarded := map[Signal]corev1.ResourceName{Memory: corev1.ResourceMemory, NodeDisk: corev1.ResourceEphemeralStorage}
	allocatable := corev1.ResourceList{}
	for name, total := range capacity {
		left := total.DeepCopy()
		left.Sub(c.Reserved[name])
		for _, t := range c.Thresholds {
			if !t.Soft && guarded[t.Signal] == name {
				left.Sub(*resource.NewQuantity(int64(t.Level.Of(uint64(total.Value()))), resource.BinarySI))
			}
		}
		if left.Sign() < 0 {
			left.Set(0)
		}
		allocatable[name] = left
	}
	return allocatable
}
