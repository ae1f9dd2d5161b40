package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"kermo.dev/staging/daemon"
)

// flagFields maps each flag that stands for a setting of the file to that setting.
var flagFields = map[string]string{
	"address": "address", "allowed-unsafe-sysctls": "allowedUnsafeSysctls", "anonymous-auth": "authentication.anonymous.enabled",
	"authentication-token-webhook":                 "authentication.webhook.enabled",
	"authentication-token-webhook-cache-ttl":       "authentication.webhook.cacheTTL",
	"authorization-mode":                           "authorization.mode",
	"authorization-webhook-cache-authorized-ttl":   "authorization.webhook.cacheAuthorizedTTL",
	"authorization-webhook-cache-unauthorized-ttl": "authorization.webhook.cacheUnauthorizedTTL",

	"cgroup-driver": "cgroupDriver", "cgroup-root": "cgroupRoot", "cgroups-per-qos": "cgroupsPerQOS",
	"client-ca-file": "authentication.x509.clientCAFile", "cluster-dns": "clusterDNS", "cluster-domain": "clusterDomain",
	"container-log-max-files": "containerLogMaxFiles", "container-log-max-size": "containerLogMaxSize",
	"container-runtime-endpoint": "containerRuntimeEndpoint", "contention-profiling": "enableContentionProfiling",
	"cpu-cfs-quota": "cpuCFSQuota", "cpu-cfs-quota-period": "cpuCFSQuotaPeriod", "cpu-manager-policy": "cpuManagerPolicy",
	"cpu-manager-policy-options": "cpuManagerPolicyOptions", "cpu-manager-reconcile-period": "cpuManagerReconcilePeriod",
	"enable-controller-attach-detach": "enableControllerAttachDetach", "enable-debugging-handlers": "enableDebuggingHandlers",
	"enable-server": "enableServer", "enforce-node-allocatable": "enforceNodeAllocatable", "event-burst": "eventBurst",
	"event-qps": "eventRecordQPS", "eviction-hard": "evictionHard", "eviction-max-pod-grace-period": "evictionMaxPodGracePeriod",
	"eviction-minimum-reclaim": "evictionMinimumReclaim", "eviction-pressure-transition-period": "evictionPressureTransitionPeriod",
	"eviction-soft": "evictionSoft", "eviction-soft-grace-period": "evictionSoftGracePeriod", "fail-cgroupv1": "failCgroupV1",
	"fail-swap-on": "failSwapOn", "file-check-frequency": "fileCheckFrequency", "hairpin-mode": "hairpinMode",
	"healthz-bind-address": "healthzBindAddress", "healthz-port": "healthzPort", "http-check-frequency": "httpCheckFrequency",
	"image-gc-high-threshold": "imageGCHighThresholdPercent", "image-gc-low-threshold": "imageGCLowThresholdPercent",
	"image-service-endpoint": "imageServiceEndpoint", "kernel-memcg-notification": "kernelMemcgNotification",
	"kube-api-burst": "kubeAPIBurst", "kube-api-content-type": "contentType", "kube-api-qps": "kubeAPIQPS",
	"kube-reserved": "kubeReserved", "kube-reserved-cgroup": "kubeReservedCgroup", "kubelet-cgroups": "kubeletCgroups",
	"local-storage-capacity-isolation": "localStorageCapacityIsolation", "make-iptables-util-chains": "makeIPTablesUtilChains",
	"manifest-url": "staticPodURL", "max-open-files": "maxOpenFiles", "max-pods": "maxPods", "memory-manager-policy": "memoryManagerPolicy",
	"minimum-image-ttl-duration": "imageMinimumGCAge", "node-status-max-images": "nodeStatusMaxImages",
	"node-status-update-frequency": "nodeStatusUpdateFrequency", "oom-score-adj": "oomScoreAdj", "pod-cidr": "podCIDR",
	"pod-manifest-path": "staticPodPath", "pod-max-pids": "podPidsLimit", "pods-per-core": "podsPerCore", "port": "port",
	"protect-kernel-defaults": "protectKernelDefaults", "provider-id": "providerID", "qos-reserved": "qosReserved",
	"read-only-port": "readOnlyPort", "register-node": "registerNode", "register-with-taints": "registerWithTaints",
	"registry-burst": "registryBurst", "registry-qps": "registryPullQPS", "reserved-cpus": "reservedSystemCPUs", "resolv-conf": "resolvConf",
	"rotate-certificates": "rotateCertificates", "rotate-server-certificates": "serverTLSBootstrap", "runonce": "runOnce",
	"runtime-request-timeout": "runtimeRequestTimeout", "seccomp-default": "seccompDefault", "serialize-image-pulls": "serializeImagePulls",
	"streaming-connection-idle-timeout": "streamingConnectionIdleTimeout", "sync-frequency": "syncFrequency",
	"system-cgroups": "systemCgroups", "system-reserved": "systemReserved", "system-reserved-cgroup": "systemReservedCgroup",
	"tls-cert-file": "tlsCertFile", "tls-cipher-suites": "tlsCipherSuites", "tls-min-version": "tlsMinVersion",
	"tls-private-key-file": "tlsPrivateKeyFile", "topology-manager-policy": "topologyManagerPolicy",
	"topology-manager-policy-options": "topologyManagerPolicyOptions", "topology-manager-scope": "topologyManagerScope",
	"volume-plugin-dir": "volumePluginDir", "volume-stats-agg-period": "volumeStatsAggPeriod",
}

// UnsupportedFlags are upstream's flags that have no setting in the file, and no effect.
var UnsupportedFlags = []daemon.Unsupported{{
	Flags: []string{
		"application-metrics-count-limit", "boot-id-file", "container-hints", "containerd", "containerd-namespace",
		"event-storage-age-limit", "event-storage-event-limit", "global-housekeeping-interval", "housekeeping-interval", "machine-id-file",
		"storage-driver-buffer-duration", "storage-driver-db", "storage-driver-host", "storage-driver-password",
		"storage-driver-table", "storage-driver-user",
	},
	Switches: []string{"enable-load-reader", "log-cadvisor-usage", "storage-driver-secure"},
	Reason:   "there is no cAdvisor; statistics come from the runtime and the cgroups",
}, {
	Flags:  []string{"maximum-dead-containers", "maximum-dead-containers-per-container", "minimum-container-ttl-duration"},
	Reason: "the last two runs of each container are kept",
}, {
	Flags: []string{"pod-infra-container-image"}, Reason: "the runtime chooses and pins the pause image",
}, {
	Flags:  []string{"image-credential-provider-bin-dir", "image-credential-provider-config"},
	Reason: "registry credentials come from pull secrets and Docker configuration files only",
}, {
	Flags:    []string{"experimental-mounter-path", "lock-file", "manifest-url-header", "reserved-memory", "runtime-cgroups"},
	Switches: []string{"exit-on-lock-contention", "experimental-allocatable-ignore-eviction"},
	Reason:   "kermo-kubelet lacks this feature", Harmless: []string{"", "false"},
}}

// override is a flag's text, kept until the files have been read.
type override struct {
	flag, path, kind string
	texts            []string
}

func (c *Config) addOverrides(fs *pflag.FlagSet) {
	for flag, path := range flagFields {
		t := field(&c.KubeletConfiguration, path).Type()
		if t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		kinds := map[reflect.Kind]string{reflect.Slice: "list", reflect.Map: "pairs", reflect.Struct: "duration"}
		o := &override{flag: flag, path: path, kind: cmp.Or(kinds[t.Kind()], t.Kind().String())}
		c.overrides = append(c.overrides, o)
		f := fs.VarPF(o, flag, "", "overrides "+path+" of --config")
		if _, f.Hidden = inert[path]; t.Kind() == reflect.Bool {
			f.NoOptDefVal = "true"
		}
	}
}

func (o *override) String() string { return strings.Join(o.texts, ",") }
func (o *override) Type() string   { return o.kind }

// Set lets a repeated list add up, and otherwise the last value count.
func (o *override) Set(text string) error {
	if o.kind != "list" && o.kind != "pairs" {
		o.texts = nil
	}
	o.texts = append(o.texts, text)
	return nil
}

func (o *override) apply(c *kubeletconfig.KubeletConfiguration) error {
	if o.texts == nil {
		return nil
	}
	value, text := field(c, o.path), o.String()
	if value.Kind() == reflect.Pointer {
		value.Set(reflect.New(value.Type().Elem()))
		value = value.Elem()
	}
	var err error
	switch into := value.Addr().Interface().(type) {
	case *bool:
		*into, err = strconv.ParseBool(text)
	case *int32, *int64:
		var n int64
		n, err = strconv.ParseInt(text, 10, value.Type().Bits())
		value.SetInt(n)
	case *metav1.Duration:
		into.Duration, err = time.ParseDuration(text)
	case *[]string:
		*into = list(text)
	case *map[string]string:
		*into, err = pairs(text)
	case *[]corev1.Taint:
		*into, err = taints(text)
	default:
		value.SetString(text)
	}
	if err != nil {
		return fmt.Errorf("--%s: %w", o.flag, err)
	}
	return nil
}

func list(text string) []string {
	items := []string{}
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// pairs reads "a=1,b=2", and the "a<1" of eviction thresholds.
func pairs(text string) (map[string]string, error) {
	m := map[string]string{}
	for _, item := range list(text) {
		i := strings.IndexAny(item, "=<")
		if i < 0 {
			return nil, fmt.Errorf("%q is not of the form key=value", item)
		}
		m[strings.TrimSpace(item[:i])] = strings.TrimSpace(item[i+1:])
	}
	return m, nil
}

func taints(text string) (all []corev1.Taint, err error) {
	effects := []corev1.TaintEffect{corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute}
	for _, item := range list(text) {
		pair, effect, _ := strings.Cut(item, ":")
		key, value, _ := strings.Cut(pair, "=")
		if key == "" || !slices.Contains(effects, corev1.TaintEffect(effect)) {
			return nil, fmt.Errorf("%q is not of the form key=value:effect, with an effect among %v", item, effects)
		}
		all = append(all, corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)})
	}
	return all, nil
}
