// Package podgc deletes the pods that no kubelet will ever remove: those on a node that is gone or out of
// service, those deleted before they were scheduled, and the oldest finished ones when there are too many.
package podgc

import (
	"cmp"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// quarantine is how long a node may be missing, as while it registers again, before its pods are deleted.
const quarantine = 40 * time.Second

type controller struct {
	nodes            cache.Of[*corev1.Node]
	podsOn, finished cache.Index[*corev1.Pod]
	threshold        int
	missingSince     sync.Map // node name to time.Time
}

// Setup makes c the collector of pods. It keeps threshold finished pods, or all if that is not positive.
// Its keys are nodes, single pods, and the collection of all pods.
func Setup(c *loop.Controller, threshold int) {
	pods := loop.Read[*corev1.Pod](c)
	ctl := &controller{nodes: loop.Read[*corev1.Node](c), podsOn: workload.ByNode(pods), threshold: threshold}
	ctl.finished = pods.Index("finished", func(pod *corev1.Pod) []string {
		if workload.Finished(pod) && pod.DeletionTimestamp == nil {
			return []string{""}
		}
		return nil
	})
	ctl.nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || workload.OutOfService(after) {
			c.Enqueue(api.RefOf(cmp.Or(after, before)))
		}
	})
	pods.OnChange(func(before, after *corev1.Pod) {
		pod := cmp.Or(after, before)
		if node := ctl.nodes.Get("", pod.Spec.NodeName); pod.Spec.NodeName != "" && (node == nil || workload.OutOfService(node)) {
			c.Enqueue(api.Named[*corev1.Node]("", pod.Spec.NodeName))
		} else if pod.Spec.NodeName == "" && pod.DeletionTimestamp != nil {
			c.Enqueue(api.RefOf(pod))
		}
		if workload.Finished(pod) {
			c.Enqueue(api.Named[*corev1.Pod]("", ""))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Resource != pods.Store.Resource {
			ctl.planNode(p, key)
		} else if key.Name == "" {
			ctl.planFinished(p)
		} else if pod := pods.Get(key.Namespace, key.Name); pod != nil && pod.Spec.NodeName == "" && pod.DeletionTimestamp != nil {
			remove(p, []*corev1.Pod{pod}, "")
		}
	}
}

func (c *controller) planNode(p *loop.Plan, key api.Ref) {
	node, pods := c.nodes.Get("", key.Name), c.podsOn.Get(key.Name)
	if node != nil || len(pods) == 0 {
		c.missingSince.Delete(key.Name)
		if node != nil && workload.OutOfService(node) && workload.NodeReadiness(node) != corev1.ConditionTrue {
			if deleted := workload.Where(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }); len(deleted) > 0 && p.Current(node) {
				remove(p, deleted, "")
			}
		}
		return
	}
	if since, _ := c.missingSince.LoadOrStore(key.Name, p.Now); p.Due(since.(time.Time).Add(quarantine)) {
		if live, ok := p.Lookup(key); ok && live == nil {
			remove(p, pods, "Node "+key.Name+" no longer exists")
		}
	}
}

func (c *controller) planFinished(p *loop.Plan) {
	if c.threshold <= 0 || c.finished.Count("") <= c.threshold {
		return
	}
	pods := c.finished.Get("")
	evictedFirst := func(pod *corev1.Pod) int {
		if pod.Status.Reason == "Evicted" {
			return 0
		}
		return 1
	}
	slices.SortStableFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(evictedFirst(a), evictedFirst(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	remove(p, pods[:min(max(len(pods)-c.threshold, 0), workload.Burst)], "")
}

// remove takes each pod one step on: to a final phase, which its Job needs in order to count it, and then away.
func remove(p *loop.Plan, pods []*corev1.Pod, disruption string) {
	for _, pod := range pods {
		if !workload.Finished(pod) {
			next := pod.DeepCopy()
			if disruption != "" {
				next = workload.Disrupted(pod, "DeletionByPodGC", disruption, p.Time())
			}
			next.Status.Phase = corev1.PodFailed
			p.Patch(pod, next, "status")
		} else if grace := pod.DeletionGracePeriodSeconds; grace == nil || *grace > 0 {
			p.Delete(pod, loop.AtOnce)
		}
	}
}
