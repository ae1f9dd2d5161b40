// Package core is the scheduler as a state machine: observations and the time go in, and what to do
// comes out. It owns the queue, and the life of reservations and nominations. It has no clock, no
// goroutines and no client, and is not safe for concurrent use.
//
// Invariants:
//  1. Room for a pod is reserved from its Decision until the pod is seen bound or gone, or until
//     Unbound says that the binding has certainly not happened. No timer ends a reservation.
//  2. A waiting pod fits on no node: an attempt is atomic, and each later change is put to every
//     waiting pod before the next attempt.
package core

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/internal/volumes"
)

// Timing is how long pods pause between attempts.
type Timing struct {
	InitialBackoff, MaxBackoff time.Duration
	MaxWait                    time.Duration // after which a waiting pod is tried though nothing helped
}

// A Core schedules the pods of one cluster. Change its Cluster only inside Observe.
type Core struct {
	cluster *place.Cluster
	timing  Timing
	pods    map[types.UID]*entry
	queue   queue
	added   uint64
	stale   map[*entry]struct{} // pods whose status may not say what it should
}

type entry struct {
	*place.Pod
	stage stage
	index int // in the stage's line
	crowd crowd

	number            uint64 // in the order of arrival
	attempts          int
	seen, queued, due time.Time
	backoffEnds       time.Time
	volumes           volumes.Plan // reserved, while binding
	status            *status      // nil for a bound pod
}

// New returns a core that knows of nothing yet.
func New(profiles []*place.Profile, timing Timing) *Core {
	return &Core{
		cluster: place.NewCluster(profiles), timing: timing, queue: newQueue(),
		pods: map[types.UID]*entry{}, stale: map[*entry]struct{}{},
	}
}

// Observe applies a change to anything but pods.
func (c *Core) Observe(change func(*place.Cluster)) {
	change(c.cluster)
	c.wake()
}

// wake moves on the waiting pods that the latest changes may help.
func (c *Core) wake() {
	for _, change := range c.cluster.TakeChanges() {
		for _, members := range c.queue.crowds {
			asked := false
			for e := range members {
				if !asked && !c.cluster.Helps(change, e.Pod) {
					break
				}
				asked = true
				c.queue.move(e, backingOff, e.backoffEnds)
			}
		}
	}
}

// SetPod takes in a new pod, or a newer version of a known one.
func (c *Core) SetPod(obj *corev1.Pod, now time.Time) {
	if obj.Status.Phase == corev1.PodSucceeded || obj.Status.Phase == corev1.PodFailed {
		c.RemovePod(obj.UID)
		return
	}
	defer c.wake()
	e, known := c.pods[obj.UID]
	reshaped := !known
	if known {
		reshaped = c.cluster.UpdatePod(e.Pod, obj)
	} else {
		c.added++
		e = &entry{Pod: c.cluster.AddPod(obj), number: c.added, seen: now, queued: obj.CreationTimestamp.Time}
		c.pods[obj.UID] = e
		c.queue.sizes[idle]++
	}
	if obj.Spec.NodeName != "" {
		c.settle(e)
		c.cluster.Place(e.Pod, obj.Spec.NodeName)
		return
	}
	if e.Profile() == nil {
		return
	}
	c.noteStatus(e, obj)
	if !known { // an earlier leader may have made room for it
		c.cluster.Nominate(e.Pod, obj.Status.NominatedNodeName)
	}
	if e.stage == gated {
		e.seen = now
	}
	if reshaped && e.stage != binding {
		c.enqueue(e, active, now)
	}
}

// enqueue puts an unbound pod in a stage, unless it must not be scheduled.
func (c *Core) enqueue(e *entry, to stage, due time.Time) {
	switch {
	case e.Terminating():
		to = idle
		c.cluster.Nominate(e.Pod, "")
	case e.Gated():
		to = gated
	}
	c.queue.move(e, to, due)
}

// settle ends all scheduling of a pod.
func (c *Core) settle(e *entry) {
	c.queue.move(e, idle, time.Time{})
	c.releaseVolumes(e)
	delete(c.stale, e)
	e.status = nil
}

func (c *Core) releaseVolumes(e *entry) {
	if e.volumes != nil {
		c.cluster.Storage.Release(e.volumes)
		c.cluster.StorageChanged("", "")
		e.volumes = nil
	}
}

// RemovePod forgets a pod that is gone.
func (c *Core) RemovePod(uid types.UID) {
	if e := c.pods[uid]; e != nil {
		c.settle(e)
		c.queue.sizes[idle]--
		c.cluster.RemovePod(e.Pod)
		delete(c.pods, uid)
		c.wake()
	}
}

// KeepPods forgets every pod but the given ones.
func (c *Core) KeepPods(listed map[types.UID]bool) {
	for uid := range c.pods {
		if !listed[uid] {
			c.RemovePod(uid)
		}
	}
}

// Pending is how many pods are in each of upstream's queues.
type Pending struct{ Active, Backoff, Unschedulable, Gated int }

// Pending counts the pods that have no node yet.
func (c *Core) Pending() Pending {
	sizes := &c.queue.sizes
	return Pending{sizes[active], sizes[backingOff] + sizes[failing], sizes[waiting], sizes[gated]}
}
