package why

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// NodeCondition returns a node's condition, or an empty one.
func NodeCondition(node *corev1.Node, kind corev1.NodeConditionType) corev1.NodeCondition {
	return first(node.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind })
}

// NodeReady reports whether a node's kubelet says that it is ready.
func NodeReady(node *corev1.Node) bool {
	return NodeCondition(node, corev1.NodeReady).Status == corev1.ConditionTrue
}

// Silent reports whether a node's kubelet has stopped reporting, or never began.
func Silent(node *corev1.Node) bool {
	return !NodeReady(node) && NodeCondition(node, corev1.NodeReady).Status != corev1.ConditionFalse
}

var pressures = []struct {
	kind          corev1.NodeConditionType
	trouble, next string
}{
	{corev1.NodeMemoryPressure, "is short of memory", "Move pods away, or set memory requests that match their use."},
	{corev1.NodeDiskPressure, "is short of disk space", "Free space under /var/lib/kubelet, /var/lib/containerd and /var/log."},
	{corev1.NodePIDPressure, "is short of process IDs", "Find the pod that forks without end, and set the kubelet's podPidsLimit."},
	{corev1.NodeNetworkUnavailable, "has no route for its pods", "Check the pod network's pod on that node."},
}

// Node returns a node's state, and what keeps it from taking pods.
func (s *Snapshot) Node(node *corev1.Node) (string, []Cause) {
	if node.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("node", node)
	}
	if Silent(node) {
		return "is not ready", s.silent(node)
	}
	state := "is ready"
	var causes []Cause
	if !NodeReady(node) {
		state, causes = "is not ready", s.complaining(node)
	}
	for _, p := range pressures {
		if c := NodeCondition(node, p.kind); c.Status == corev1.ConditionTrue {
			causes = append(causes, cause(string(p.kind), "node "+node.Name+" "+p.trouble, p.next, c.Message+", since "+s.Ago(c.LastTransitionTime.Time))...)
		}
	}
	if node.Spec.Unschedulable {
		causes = append(causes, cause("Cordoned", "node "+node.Name+" is cordoned", "When its maintenance is over, run `kubectl uncordon "+node.Name+"`.")...)
	}
	return state, causes
}

func (s *Snapshot) silent(node *corev1.Node) []Cause {
	heard := "it has never reported"
	if c := NodeCondition(node, corev1.NodeReady); c.Type != "" {
		heard = "it was marked as silent " + s.Ago(c.LastTransitionTime.Time)
	}
	var renewed string
	if lease := s.Leases.Get(corev1.NamespaceNodeLease, node.Name); lease != nil && lease.Spec.RenewTime != nil {
		renewed = "its last heartbeat was " + s.Ago(lease.Spec.RenewTime.Time)
	}
	return Stopped(node.Name, heard, renewed)
}

// Stopped is the cause for a node whose kubelet no longer reports.
func Stopped(node string, evidence ...string) []Cause {
	return cause("NodeSilent", "the kubelet of node "+node+" has stopped reporting",
		"Check that the host is on and can reach the API, then run `kermoadm doctor` on it. If it is gone for good: `kubectl delete node "+node+"`.", evidence...)
}

// complaining explains a node whose kubelet says that it is not ready.
func (s *Snapshot) complaining(node *corev1.Node) []Cause {
	message := NodeCondition(node, corev1.NodeReady).Message
	if lower := strings.ToLower(message); !strings.Contains(lower, "network") && !strings.Contains(lower, "cni") {
		return cause("NodeNotReady", "the kubelet of node "+node.Name+" reports a fault", "Check the container runtime on that host, and read the kubelet's log.", message)
	}
	causes := cause("NodeNetwork", "node "+node.Name+" has no pod network", "Install a pod network, as with `kermoadm init phase addon netd`, or mend its pod on that node.", message)
	// The pod network's agent is a DaemonSet's pod on the host's network.
	agents := s.Pods.Where(func(p *corev1.Pod) bool {
		return p.Spec.NodeName == node.Name && p.Spec.HostNetwork && !Ready(p) &&
			slices.ContainsFunc(p.OwnerReferences, func(o metav1.OwnerReference) bool { return o.Kind == "DaemonSet" })
	})
	for _, agent := range agents {
		_, own := s.Pod(agent)
		for _, c := range own {
			causes[0].Evidence = append(causes[0].Evidence, "pod "+agent.Namespace+"/"+agent.Name+" is not ready there: "+c.Summary)
		}
	}
	return causes
}
