package core

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/place"
	"kermo.dev/scheduler/internal/volumes"
)

// A Ref names a pod.
type Ref struct {
	Namespace, Name string
	UID             types.UID
}

func (e *entry) ref() Ref { return Ref{e.Namespace, e.Name, e.UID} }

// A Decision is the outcome of one attempt.
type Decision struct {
	Pod      Ref
	Profile  string
	Attempts int       // this one included
	Seen     time.Time // when the pod could first be scheduled

	// Node, if set, is reserved: bind Volumes and then the pod, provided that it is still at
	// ResourceVersion. Call Unbound if that certainly failed, and otherwise Concluded.
	Node            string
	Volumes         volumes.Plan
	ResourceVersion string
	serial          uint64

	// Message says why the pod fits nowhere. Repeated is set if it said the same not long ago.
	Message  string
	Repeated bool
	// Victims are to be evicted from Nominated. Call Spared for those that could not be, and
	// Concluded in the end.
	Nominated string
	Victims   []Ref
}

// Next tries the pod whose turn it is. If there is none, ok is false until the next observation or
// until NextDue.
func (c *Core) Next(now time.Time) (d Decision, ok bool) {
	e := c.queue.next(now)
	if e == nil {
		return d, false
	}
	defer c.wake()
	e.attempts++
	v := c.cluster.Choose(e.Pod)
	d = Decision{
		Pod: e.ref(), Profile: e.Profile().Name, Attempts: e.attempts, Seen: e.seen,
		Node: v.Node, Volumes: v.Volumes, Message: v.Message, Nominated: v.Nominated,
	}
	if v.Node != "" {
		c.queue.move(e, binding, time.Time{})
		c.cluster.Place(e.Pod, v.Node)
		c.cluster.Storage.Reserve(v.Volumes)
		c.decided++
		e.volumes, e.decision, e.bound = v.Volumes, c.decided, time.Time{}
		d.ResourceVersion, d.serial = e.status.version, c.decided
		return d, true
	}
	for _, victim := range v.Victims {
		victim.SetEvicting(true)
		c.pods[victim.UID].evicted = time.Time{}
		d.Victims = append(d.Victims, c.pods[victim.UID].ref())
	}
	for _, p := range v.Outranked {
		c.cluster.Nominate(p, "")
		c.enqueue(c.pods[p.UID], active, now)
	}
	c.cluster.Nominate(e.Pod, v.Nominated)
	c.wake() // before it waits itself: its own nomination is no news to it
	c.backOff(e, now)
	c.queue.move(e, waiting, now.Add(c.timing.MaxWait))
	d.Repeated = !c.explain(e, corev1.PodReasonUnschedulable, v.Message, now)
	return d, true
}

// NextDue returns when Next has work even if nothing is observed, or the zero time.
func (c *Core) NextDue() time.Time { return c.queue.nextDue() }

func (c *Core) backOff(e *entry, now time.Time) {
	pause := c.timing.InitialBackoff
	for i := 1; i < e.attempts && pause < c.timing.MaxBackoff; i++ {
		pause *= 2
	}
	e.queued, e.backoffEnds = now, now.Add(min(pause, c.timing.MaxBackoff))
}

// Binding reports whether a decision's room is still reserved and its binding not yet seen.
func (c *Core) Binding(d Decision) bool {
	e := c.pods[d.Pod.UID]
	return e != nil && e.stage == binding && e.decision == d.serial
}

// Concluded says that the calls for a decision are over, and that the watch is to show their result.
func (c *Core) Concluded(d Decision, now time.Time) {
	if d.Node != "" && c.Binding(d) {
		c.pods[d.Pod.UID].bound = now
	}
	for _, victim := range d.Victims {
		if e := c.pods[victim.UID]; e != nil {
			e.evicted = now
		}
	}
}

// Unbound gives up a decision's reservation. The caller must be sure that no binding it sent can still succeed.
func (c *Core) Unbound(d Decision, cause string, now time.Time) {
	if !c.Binding(d) {
		return
	}
	e := c.pods[d.Pod.UID]
	c.releaseVolumes(e)
	c.cluster.Place(e.Pod, "")
	c.fail(e, cause, now)
}

// Spared says that victims of a pod's preemption could not be evicted.
func (c *Core) Spared(uid types.UID, victims []Ref, cause string, now time.Time) {
	for _, victim := range victims {
		if e := c.pods[victim.UID]; e != nil {
			e.SetEvicting(false)
		}
	}
	c.retryNominees()
	if e := c.pods[uid]; e != nil && e.status != nil && e.stage != binding {
		c.fail(e, cause, now)
	}
}

// retryNominees follows the sparing of victims, on whom any nominee may have counted.
func (c *Core) retryNominees() {
	for crowd := range c.queue.crowds[place.Everyone] {
		if crowd.nominee != nil {
			c.queue.move(crowd.nominee, failing, crowd.nominee.backoffEnds)
		}
	}
}

func (c *Core) fail(e *entry, cause string, now time.Time) {
	c.backOff(e, now)
	c.enqueue(e, failing, e.backoffEnds)
	c.explain(e, corev1.PodReasonSchedulerError, cause, now)
	c.wake()
}
