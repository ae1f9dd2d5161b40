// Package nodelifecycle notices nodes that have fallen silent, and turns the state of nodes into taints.
//
// One key, the monitor, looks at all nodes together: it marks the silent ones and hands out NoExecute
// taints at a rate that depends on how much of their zone is down. Each node is also a key of its own, for
// what follows from that node alone. Both work from the present state, so a restart finishes any half-done work.
package nodelifecycle

import (
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// Config holds the timings and the limits on eviction.
type Config struct {
	MonitorPeriod, GracePeriod, StartupGracePeriod time.Duration
	// The rates are in nodes a second, for each zone. The secondary one applies to a large, unhealthy zone.
	EvictionRate, SecondaryEvictionRate float64
	LargeZone                           int
	UnhealthyZone                       float64
}

// Setup makes c the controller of nodes' health.
func Setup(c *loop.Controller, config Config) {
	nodes, pods := loop.Watch[*corev1.Node](c), loop.Read[*corev1.Pod](c)
	podsOn := workload.ByNode(pods)
	m := &monitor{Config: config, nodes: nodes, leases: loop.Read[*coordinationv1.Lease](c), lastTainted: map[string]time.Time{}}
	nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || workload.NodeReadiness(before) != workload.NodeReadiness(after) {
			c.Enqueue(api.Named[*corev1.Node]("", ""))
		}
	})
	pods.OnChange(func(before, after *corev1.Pod) {
		if after == nil || !workload.Ready(after) || before != nil && workload.Ready(before) {
			return
		}
		// A kubelet that says that it is not ready is still there to speak for its pods.
		if node := nodes.Get("", after.Spec.NodeName); node != nil && workload.NodeReadiness(node) == corev1.ConditionUnknown {
			c.Enqueue(api.RefOf(node))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Name == "" {
			m.plan(p)
		} else if node := nodes.Get("", key.Name); node != nil {
			planNode(p, node, podsOn.Get(node.Name))
		}
	}
}

// conditionTaints says which state of a condition keeps new pods off a node.
var conditionTaints = []struct {
	condition corev1.NodeConditionType
	status    corev1.ConditionStatus
	taint     string
}{
	{corev1.NodeReady, corev1.ConditionFalse, corev1.TaintNodeNotReady},
	{corev1.NodeReady, corev1.ConditionUnknown, corev1.TaintNodeUnreachable},
	{corev1.NodeMemoryPressure, corev1.ConditionTrue, corev1.TaintNodeMemoryPressure},
	{corev1.NodeDiskPressure, corev1.ConditionTrue, corev1.TaintNodeDiskPressure},
	{corev1.NodePIDPressure, corev1.ConditionTrue, corev1.TaintNodePIDPressure},
	{corev1.NodeNetworkUnavailable, corev1.ConditionTrue, corev1.TaintNodeNetworkUnavailable},
}

func planNode(p *loop.Plan, node *corev1.Node, pods []*corev1.Pod) {
	next, readiness := node.DeepCopy(), workload.NodeReadiness(node)
	for _, rule := range conditionTaints {
		c := workload.NodeCondition(node, rule.condition)
		setTaint(next, rule.taint, corev1.TaintEffectNoSchedule, c != nil && c.Status == rule.status, p.Time().Time)
	}
	setTaint(next, corev1.TaintNodeUnschedulable, corev1.TaintEffectNoSchedule, node.Spec.Unschedulable, p.Time().Time)
	for stable, beta := range map[string]string{corev1.LabelOSStable: "beta.kubernetes.io/os", corev1.LabelArchStable: "beta.kubernetes.io/arch"} {
		if value, ok := node.Labels[stable]; ok {
			next.Labels[beta] = value
		}
	}
	p.Patch(node, next)

	if readiness == "" || readiness == corev1.ConditionTrue {
		return
	}
	since := workload.NodeCondition(node, corev1.NodeReady).LastTransitionTime
	for _, pod := range workload.Where(pods, workload.Ready) {
		// Such as the control plane, on a node that waits for its pod network. Both times are the kubelet's.
		if readiness == corev1.ConditionFalse && !since.IsZero() && workload.Condition(pod, corev1.PodReady).LastTransitionTime.After(since.Time) {
			continue
		}
		p.Patch(pod, workload.WithCondition(pod, corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse}, p.Time()), "status")
		p.WarnAbout(pod, "NodeNotReady", "Node %s is not ready", node.Name)
	}
}

func setTaint(node *corev1.Node, key string, effect corev1.TaintEffect, present bool, since time.Time) {
	matches := func(t corev1.Taint) bool { return t.Key == key && t.Effect == effect }
	if !present {
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, matches)
	} else if !slices.ContainsFunc(node.Spec.Taints, matches) {
		node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: key, Effect: effect, TimeAdded: &metav1.Time{Time: since}})
	}
}
