package pods

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	corehelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/runconfig"
	"kermo.dev/staging/podspec"
)

// Rules are what the node asks of a new pod.
type Rules struct {
	// Node returns the node as it is known, or as the API has it now. It is nil before the node
	// is registered.
	Node        func(ctx context.Context, live bool) *corev1.Node
	Allocatable func() corev1.ResourceList
	// Refuse, if set, may give a reason why the node takes no such pod at present.
	Refuse        func(*corev1.Pod) *Verdict
	UnsafeSysctls []string
	AppArmor      bool
}

// Critical reports whether the node depends on a pod, which is then neither refused for lack of
// room nor evicted.
func Critical(pod *corev1.Pod) bool {
	return isStatic(pod) || ptr.Deref(pod.Spec.Priority, 0) >= config.CriticalPriority
}

// admit gives a pod its room, or says why it cannot run here. A pod that already runs is adopted
// without question: the node may have changed since, but that is no reason to end it.
func (m *Manager) admit(ctx context.Context, pod *corev1.Pod, adopted bool) *Verdict {
	if adopted {
		m.room.occupy(pod)
		return nil
	}
	verdict := m.Rules.lacks(pod)
	if verdict == nil && m.Rules.Refuse != nil {
		verdict = m.Rules.Refuse(pod)
	}
	if verdict == nil && misplaced(pod, m.Rules.Node(ctx, false)) != nil {
		verdict = misplaced(pod, m.Rules.Node(ctx, true)) // the scheduler may have seen a newer node
	}
	if verdict == nil {
		verdict = m.room.take(pod, m.Rules.Allocatable(), Critical(pod))
	}
	if verdict != nil {
		verdict.Message = "Pod was rejected: " + verdict.Message
		return verdict
	}
	for _, field := range ignored(pod) {
		m.Events.Pod(pod).Warn("UnsupportedField", "kermo-kubelet does not act on %s", field)
	}
	return nil
}

func misplaced(pod *corev1.Pod, node *corev1.Node) *Verdict {
	if node == nil {
		return nil
	}
	if fits, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node); !fits {
		return &Verdict{Reason: "NodeAffinity", Message: "the node's labels do not match the pod's nodeSelector or affinity"}
	}
	evicts := func(t *corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoExecute && !isStatic(pod) }
	if taint, found := corehelpers.FindMatchingUntoleratedTaint(klog.Background(), node.Spec.Taints, pod.Spec.Tolerations, evicts, false); found {
		return &Verdict{Reason: "TaintToleration", Message: "the pod does not tolerate the node's taint " + taint.ToString()}
	}
	return nil
}

// unsupported names a feature that the pod asks for and this kubelet does not have. It is also
// checked before each sandbox and container, since an adopted pod must not restart without it.
func unsupported(pod *corev1.Pod) error {
	var feature string
	for name := range cgroup.Requests(pod) {
		if podspec.IsHugePages(name) {
			feature = "huge pages (" + string(name) + ")"
		}
	}
	for c := range podspec.Containers(&pod.Spec) {
		if len(c.VolumeDevices) > 0 {
			feature = "raw block volumes (volumeDevices)"
		}
	}
	switch {
	case !ptr.Deref(pod.Spec.HostUsers, true):
		feature = "user namespaces (hostUsers: false)"
	case len(pod.Spec.ResourceClaims) > 0:
		feature = "dynamic resource allocation (resourceClaims)"
	case feature == "":
		return nil
	}
	return fmt.Errorf("kermo-kubelet does not support %s", feature)
}

// lacks refuses a pod that asks for something whose absence would break it or weaken its isolation.
func (r Rules) lacks(pod *corev1.Pod) *Verdict {
	if pod.Spec.OS != nil && pod.Spec.OS.Name != corev1.Linux {
		return &Verdict{Reason: "PodOSNotSupported", Message: fmt.Sprintf("the pod is for %s, and this node runs Linux", pod.Spec.OS.Name)}
	}
	if err := unsupported(pod); err != nil {
		return &Verdict{Reason: "Unsupported", Message: err.Error()}
	}
	for c := range podspec.Containers(&pod.Spec) {
		if profile := runconfig.AppArmor(pod, c); !r.AppArmor && profile != nil && profile.Type != corev1.AppArmorProfileTypeUnconfined {
			return &Verdict{Reason: "AppArmor", Message: "container " + c.Name + " asks for an AppArmor profile, and AppArmor is off on this node"}
		}
	}
	for _, sysctl := range ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).Sysctls {
		if why := r.forbids(runconfig.SysctlName(sysctl.Name), pod); why != "" {
			return &Verdict{Reason: "SysctlForbidden", Message: "sysctl " + sysctl.Name + " " + why}
		}
	}
	return nil
}

// safeSysctls cannot affect other pods or the node.
var safeSysctls = []string{
	"kernel.shm_rmid_forced", "net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports", "net.ipv4.ip_unprivileged_port_start",
	"net.ipv4.ping_group_range", "net.ipv4.tcp_fin_timeout", "net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes",
	"net.ipv4.tcp_keepalive_time", "net.ipv4.tcp_rmem", "net.ipv4.tcp_syncookies", "net.ipv4.tcp_wmem",
}

func (r Rules) forbids(name string, pod *corev1.Pod) string {
	matches := func(pattern string) bool {
		prefix, wild := strings.CutSuffix(runconfig.SysctlName(pattern), "*")
		return name == prefix || wild && strings.HasPrefix(name, prefix)
	}
	network := matches("net.*")
	ipc := slices.ContainsFunc([]string{"kernel.shm*", "kernel.msg*", "kernel.sem", "fs.mqueue.*"}, matches)
	switch {
	case !network && !ipc, network && pod.Spec.HostNetwork, ipc && pod.Spec.HostIPC:
		return "would change the node itself"
	case !slices.Contains(safeSysctls, name) && !slices.ContainsFunc(r.UnsafeSysctls, matches):
		return "is not in the kubelet's allowedUnsafeSysctls"
	}
	return ""
}

// ignored names the fields of a pod that have no effect. They are alpha in Kubernetes 1.34.
func ignored(pod *corev1.Pod) []string {
	set := map[string]bool{"hostnameOverride": pod.Spec.HostnameOverride != nil}
	for c := range podspec.Containers(&pod.Spec) {
		set["restartPolicyRules of container "+c.Name] = len(c.RestartPolicyRules) > 0
		set["lifecycle.stopSignal of container "+c.Name] = c.Lifecycle != nil && c.Lifecycle.StopSignal != nil
		set["fileKeyRef in container "+c.Name] = slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool {
			return v.ValueFrom != nil && v.ValueFrom.FileKeyRef != nil
		})
	}
	maps.DeleteFunc(set, func(_ string, used bool) bool { return !used })
	return slices.Sorted(maps.Keys(set))
}
