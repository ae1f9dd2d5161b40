// Package tainteviction deletes the pods that do not tolerate, or no longer tolerate, a NoExecute taint of
// their node. The clock runs from the taint's timeAdded, so a restart does not reset it.
//
// But a taint may have outlived its cause while no controller ran. So after a start no toleration runs out
// until the nodes have had time to report, and the taints to be lifted.
package tainteviction

import (
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// taint is a NoExecute taint, and since when it has been there.
type taint struct {
	corev1.Taint
	since time.Time
}

type controller struct {
	nodes   cache.Of[*corev1.Node]
	started time.Time
	warmUp  time.Duration

	mu     sync.Mutex
	taints map[string][]taint // by node
}

// Setup makes c the controller of eviction by taint. WarmUp is how long it takes to learn which nodes are lost.
func Setup(c *loop.Controller, warmUp time.Duration) {
	pods, nodes := loop.Read[*corev1.Pod](c), loop.Read[*corev1.Node](c)
	ctl := &controller{nodes: nodes, started: c.Now(), warmUp: warmUp, taints: map[string][]taint{}}
	podsOn := workload.ByNode(pods)
	nodes.OnChange(func(before, after *corev1.Node) {
		if after == nil {
			ctl.remember(before.Name, nil, c.Now())
		} else if before == nil || !equality.Semantic.DeepEqual(before.Spec.Taints, after.Spec.Taints) {
			ctl.remember(after.Name, after.Spec.Taints, c.Now())
			loop.EnqueueAll(c, podsOn.Get(after.Name))
		}
	})
	pods.OnChange(func(_, after *corev1.Pod) {
		if after != nil && len(ctl.taintsOf(after.Spec.NodeName)) > 0 {
			c.Enqueue(api.RefOf(after))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if pod := pods.Get(key.Namespace, key.Name); pod != nil && pod.DeletionTimestamp == nil {
			ctl.plan(p, pod)
		}
	}
}

// remember keeps a node's NoExecute taints. One without a timeAdded counts from when it was first seen.
func (c *controller) remember(node string, all []corev1.Taint, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var taints []taint
	for _, t := range workload.Where(all, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoExecute }) {
		since := now
		if t.TimeAdded != nil {
			since = t.TimeAdded.Time
		} else if known := workload.Find(c.taints[node], func(k *taint) bool { return k.Key == t.Key }); known != nil {
			since = known.since
		}
		taints = append(taints, taint{t, since})
	}
	if c.taints[node] = taints; len(taints) == 0 {
		delete(c.taints, node)
	}
}

func (c *controller) taintsOf(node string) []taint {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.taints[node]
}

func (c *controller) plan(p *loop.Plan, pod *corev1.Pod) {
	expired := workload.Find(c.taintsOf(pod.Spec.NodeName), func(t *taint) bool { return !c.tolerated(p, pod, t) })
	if expired == nil {
		return
	}
	if node := c.nodes.Get("", pod.Spec.NodeName); node == nil || workload.Find(node.Spec.Taints, expired.MatchTaint) == nil || !p.Current(node) {
		return
	}
	message := "Node " + pod.Spec.NodeName + " has the taint " + expired.ToString()
	p.Patch(pod, workload.Disrupted(pod, "DeletionByTaintManager", message, p.Time()), "status")
	p.Note("TaintManagerEviction", "Evicting the pod: %s", message)
	p.Then()
	p.Delete(pod)
}

func (c *controller) tolerated(p *loop.Plan, pod *corev1.Pod, t *taint) bool {
	toleration := workload.Toleration(&pod.Spec, &t.Taint)
	if toleration == nil || toleration.TolerationSeconds == nil {
		return toleration != nil
	}
	since, arrived := t.since, pod.CreationTimestamp.Time
	if scheduled := workload.Condition(pod, corev1.PodScheduled); scheduled != nil && scheduled.LastTransitionTime.After(arrived) {
		arrived = scheduled.LastTransitionTime.Time
	}
	if arrived.After(since) {
		since = arrived
	}
	patience := workload.Seconds(*toleration.TolerationSeconds)
	return !p.Due(since.Add(patience)) || !p.Due(c.started.Add(min(patience, c.warmUp)))
}
