package pods

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/runconfig"
)

// room is the ledger of which pods hold the node's resources and ports.
type room struct {
	mu   sync.Mutex
	pods map[types.UID]*corev1.Pod
}

func (r *room) occupy(pod *corev1.Pod) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pods[pod.UID] = pod
}

// take books a pod's requests in place of its earlier ones, if they fit or it is forced.
func (r *room) take(pod *corev1.Pod, allocatable corev1.ResourceList, force bool) *Verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !force {
		others := slices.DeleteFunc(slices.Collect(maps.Values(r.pods)), func(p *corev1.Pod) bool { return p.UID == pod.UID })
		if verdict := misfit(pod, others, allocatable); verdict != nil {
			return verdict
		}
	}
	r.pods[pod.UID] = pod
	return nil
}

func (m *Manager) vacate(uid types.UID) {
	m.room.mu.Lock()
	delete(m.room.pods, uid)
	m.room.mu.Unlock()
	m.WakeWaiting()
}

func misfit(pod *corev1.Pod, others []*corev1.Pod, allocatable corev1.ResourceList) *Verdict {
	ports := runconfig.HostPorts(pod)
	asked := cgroup.Requests(pod)
	asked[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	used := corev1.ResourceList{corev1.ResourcePods: *resource.NewQuantity(int64(len(others)), resource.DecimalSI)}
	for _, other := range others {
		for name, amount := range cgroup.Requests(other) {
			total := used[name]
			total.Add(amount)
			used[name] = total
		}
		for _, theirs := range runconfig.HostPorts(other) {
			if slices.ContainsFunc(ports, func(ours corev1.ContainerPort) bool { return clash(ours, theirs) }) {
				return &Verdict{Reason: "NodePorts", Message: fmt.Sprintf("pod %s/%s holds host port %d", other.Namespace, other.Name, theirs.HostPort)}
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(asked)) {
		amount, inUse := asked[name], used[name]
		limit, offered := allocatable[name]
		if amount.IsZero() || !offered && strings.Contains(string(name), "/") {
			continue // an extended resource that the node does not list is managed elsewhere
		}
		total := amount.DeepCopy()
		if total.Add(inUse); total.Cmp(limit) > 0 {
			return &Verdict{Reason: "OutOf" + string(name), Message: fmt.Sprintf("it asks for %s %s, and %s of the node's %s are taken", &amount, name, &inUse, &limit)}
		}
	}
	return nil
}

func clash(a, b corev1.ContainerPort) bool {
	everywhere := func(ip string) bool { return ip == "" || ip == "0.0.0.0" }
	return a.HostPort == b.HostPort && a.Protocol == b.Protocol && (a.HostIP == b.HostIP || everywhere(a.HostIP) || everywhere(b.HostIP))
}

// grant returns the wanted pod if any change to its resources fits. Otherwise it returns the pod
// with the resources that it has, and the condition that says why.
func (m *Manager) grant(granted, wanted *corev1.Pod) (*corev1.Pod, *corev1.PodCondition) {
	if granted == wanted {
		return wanted, nil
	}
	kept := withResources(wanted, func(c *corev1.Container) corev1.ResourceRequirements {
		if old, _ := member(granted, c.Name); old != nil {
			return old.Resources
		}
		return c.Resources
	})
	if kept == wanted {
		return wanted, nil
	}
	allocatable := m.Rules.Allocatable()
	reason, verdict := corev1.PodReasonInfeasible, misfit(wanted, nil, allocatable)
	if verdict == nil {
		reason, verdict = corev1.PodReasonDeferred, m.room.take(wanted, allocatable, false)
	}
	if verdict == nil {
		return wanted, nil
	}
	return kept, &corev1.PodCondition{Type: corev1.PodResizePending, Status: corev1.ConditionTrue, Reason: reason, Message: "The resize does not fit: " + verdict.Message}
}

// asGranted recovers from a pod's status what an earlier kubelet had granted it.
func asGranted(pod *corev1.Pod) *corev1.Pod {
	return withResources(pod, func(c *corev1.Container) corev1.ResourceRequirements {
		s := findStatus(&pod.Status, c.Name)
		if s.Resources == nil || equality.Semantic.DeepEqual(s.AllocatedResources, c.Resources.Requests) {
			return c.Resources
		}
		return corev1.ResourceRequirements{Requests: s.AllocatedResources, Limits: s.Resources.Limits}
	})
}

// withResources returns a copy of pod with other resources, or pod itself if they are the same.
func withResources(pod *corev1.Pod, of func(*corev1.Container) corev1.ResourceRequirements) *corev1.Pod {
	same := true
	for c := range members(pod) {
		same = same && equality.Semantic.DeepEqual(c.Resources, of(c))
	}
	if same {
		return pod
	}
	pod = pod.DeepCopy()
	for c := range members(pod) {
		c.Resources = of(c)
	}
	return pod
}
