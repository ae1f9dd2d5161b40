// Package core is the scheduler as a state machine: observations and the time go in, and what to do
// comes out. It owns the queue, and the life of reservations and nominations. It has no clock, no
// goroutines and no client, and is not safe for concurrent use.
//
// Invariants:
//  1. Room for a pod is reserved from its Decision until the pod is seen bound or gone, or until
//     Unbound says that the binding has certainly not happened, or a list shows that it was undone.
//     No timer ends a reservation.
//  2. A waiting pod fits on no node: an attempt is atomic, and each later change is put to every
//     waiting pod before the next attempt.
//  3. A binding names the version of the pod, so any write to the pod fences off the bindings that
//     are under way. A new leader does that to the last one's before it lists: see NeedsFence.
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
	decided uint64
	stale   map[*entry]struct{} // pods whose status may not say what it should
}

type entry struct {
	*place.Pod
	stage stage
	index int // in the stage's line
	crowd crowd

	number            uint64 // in the order of arrival
	attempts          int
	decision          uint64    // the serial of the last Decision that reserved room for it
	bound, evicted    time.Time // when the calls that should do so were over; zero before that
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
		for _, members := range c.queue.crowds[change.Audience()] {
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
	if e.Node() != "" && e.stage != binding { // it was seen bound, and then etcd was restored
		c.cluster.Place(e.Pod, "")
		e.SetEvicting(false)
		reshaped = true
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

// Relisted follows a consistent list of the pods, begun at the given time and passed to SetPod. It
// forgets the pods that were not in it. It also forgets the bindings and evictions that were over by
// then and that the list does not show: a restore of etcd undid them before the watch brought them.
func (c *Core) Relisted(listed map[types.UID]bool, begun, now time.Time) {
	over := func(t time.Time) bool { return !t.IsZero() && t.Before(begun) }
	spared := false
	for uid, e := range c.pods {
		if !listed[uid] {
			c.RemovePod(uid)
			continue
		}
		if e.stage == binding && over(e.bound) {
			c.releaseVolumes(e)
			c.cluster.Place(e.Pod, "")
			c.enqueue(e, active, now)
		}
		if e.Evicting() && over(e.evicted) {
			e.SetEvicting(false)
			spared = true
		}
	}
	if spared {
		c.retryNominees()
	}
	c.wake()
}

// NeedsFence reports whether an earlier leader may have sent a binding for a pod that has yet to land.
func (c *Core) NeedsFence(obj *corev1.Pod) bool {
	return obj.Spec.NodeName == "" && obj.DeletionTimestamp == nil && len(obj.Spec.SchedulingGates) == 0 && c.cluster.Schedules(obj)
}

// Pending is how many pods are in each of upstream's queues.
type Pending struct{ Active, Backoff, Unschedulable, Gated int }

// Pending counts the pods that have no node yet.
func (c *Core) Pending() Pending {
	sizes := &c.queue.sizes
	return Pending{sizes[active], sizes[backingOff] + sizes[failing], sizes[waiting], sizes[gated]}
}
