package place

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A Pod is a pod that a Cluster knows, on a node or not.
type Pod struct {
	Namespace, Name string
	UID             types.UID

	shape     *Shape
	node      *node
	nominated *node
	started   int64 // Unix time; the far future if it has not started
	ready     bool
	evicting  bool
}

// Shape returns what the pod has in common with its like.
func (p *Pod) Shape() *Shape { return p.shape }

// Priority returns the pod's priority.
func (p *Pod) Priority() int32 { return p.shape.priority }

// Profile returns the profile that schedules the pod, or nil if none does.
func (p *Pod) Profile() *Profile { return p.shape.profile }

// Gated reports whether scheduling gates hold the pod back.
func (p *Pod) Gated() bool { return len(p.shape.pod.Spec.SchedulingGates) > 0 }

// Terminating reports whether the pod is being deleted.
func (p *Pod) Terminating() bool { return p.shape.terminating() }

// Evicting reports whether the pod is a victim of preemption that is not yet seen to terminate.
func (p *Pod) Evicting() bool { return p.evicting }

// SetEvicting marks or unmarks a victim of preemption.
func (p *Pod) SetEvicting(evicting bool) {
	p.countHealth(-1)
	p.evicting = evicting && !p.Terminating()
	p.countHealth(1)
}

func (p *Pod) leaving() bool { return p.evicting || p.Terminating() }

// countHealth counts the pod in or out of the healthy ones of its shape, if it is one.
func (p *Pod) countHealth(delta int32) {
	if p.ready && !p.leaving() {
		p.shape.healthy += delta
	}
}

func isReady(obj *corev1.Pod) bool {
	return slices.ContainsFunc(obj.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// Node returns the node that the pod is on or has room reserved on, or "".
func (p *Pod) Node() string { return nameOf(p.node) }

// Nominated returns the node on which room is being made for the pod, or "".
func (p *Pod) Nominated() string { return nameOf(p.nominated) }

func nameOf(n *node) string {
	if n == nil {
		return ""
	}
	return n.name
}

// AddPod makes a pod known, without placing it.
func (c *Cluster) AddPod(obj *corev1.Pod) *Pod {
	p := &Pod{Namespace: obj.Namespace, Name: obj.Name, UID: obj.UID, shape: c.shapeOf(obj), started: startOf(obj), ready: isReady(obj)}
	p.countHealth(1)
	return p
}

func startOf(obj *corev1.Pod) int64 {
	if obj.Status.StartTime == nil {
		return math.MaxInt64
	}
	return obj.Status.StartTime.Unix()
}

// UpdatePod takes in a newer version of a pod, which stays where it is, and reports whether its shape changed.
func (c *Cluster) UpdatePod(p *Pod, obj *corev1.Pod) bool {
	old, shape := p.shape, c.shapeOf(obj)
	defer c.release(old)
	p.countHealth(-1)
	defer p.countHealth(1)
	p.started, p.ready, p.evicting = startOf(obj), isReady(obj), p.evicting && !shape.terminating()
	if shape == old {
		return false
	}
	if n := p.node; n != nil {
		c.detach(p, n)
		p.shape = shape
		c.attach(p, n)
		c.touch(n)
		c.record(Change{node: n, left: old, came: shape})
		return true
	}
	p.shape = shape
	if p.nominated != nil {
		c.record(Change{node: p.nominated, left: old})
	}
	return true
}

// RemovePod forgets a pod.
func (c *Cluster) RemovePod(p *Pod) {
	c.Place(p, "")
	c.Nominate(p, "")
	p.countHealth(-1)
	c.release(p.shape)
}

// Place puts a pod on a node, which ends its nomination, or takes it off if the name is empty.
func (c *Cluster) Place(p *Pod, name string) {
	if p.Node() == name {
		return
	}
	if n := p.node; n != nil {
		c.detach(p, n)
		p.node = nil
		c.touch(n)
		c.record(Change{node: n, left: p.shape})
		c.vacateIfUnused(n)
	}
	if name != "" {
		p.node = c.nodeNamed(name)
		c.attach(p, p.node)
		c.touch(p.node)
		c.record(Change{came: p.shape})
		c.Nominate(p, "")
	}
}

// Nominate keeps room for a pod on a node against pods that do not outrank it. An empty name ends that.
func (c *Cluster) Nominate(p *Pod, name string) {
	if p.Nominated() == name {
		return
	}
	if n := p.nominated; n != nil {
		p.nominated, n.nominees = nil, without(n.nominees, p)
		if len(n.nominees) == 0 {
			delete(c.nominated, n)
		}
		c.record(Change{node: n})
		c.vacateIfUnused(n)
	}
	if name != "" {
		n := c.nodeNamed(name)
		p.nominated, n.nominees = n, append(n.nominees, p)
		c.nominated[n] = struct{}{}
		c.generation++
	}
}

// attach and detach do the accounting for a pod on a node. By themselves they leave no trace in
// rankings or changes, so a pair of them can try out what would be if a pod came or went.
func (c *Cluster) attach(p *Pod, n *node) {
	n.pods = append(n.pods, p)
	c.account(p.shape, n, 1)
}

func (c *Cluster) detach(p *Pod, n *node) {
	n.pods = without(n.pods, p)
	c.account(p.shape, n, -1)
}

func (c *Cluster) account(s *Shape, n *node, delta int32) {
	for id, amount := range s.requests {
		n.requested.add(resourceID(id), amount*int64(delta))
	}
	for _, claim := range s.claims {
		count(c.claimUsers, claim.NamespacedName, int(delta))
	}
	count(c.priorities, s.priority, int(delta))
	count(s.placed, n, delta)
	s.tally(n, delta)
}

func without[T comparable](list []T, item T) []T {
	i := slices.Index(list, item)
	return slices.Delete(list, i, i+1)
}
