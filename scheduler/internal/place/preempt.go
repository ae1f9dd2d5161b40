package place

import (
	"cmp"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// An eviction is the pods that must leave one node, the most important first.
type eviction struct {
	node       *node
	victims    []*Pod
	violations int // victims beyond what their budgets allow
}

// cheaper orders evictions by: budgets broken, the highest priority lost, the sum of priorities, the
// number of victims, and how recently the most important victim started.
func cheaper(x, y *eviction) int {
	sum := func(e *eviction) (total int64) {
		for _, p := range e.victims {
			total += int64(p.shape.priority) - math.MinInt32 // so that no victim lowers the sum
		}
		return total
	}
	return cmp.Or(
		cmp.Compare(x.violations, y.violations),
		cmp.Compare(x.victims[0].shape.priority, y.victims[0].shape.priority),
		cmp.Compare(sum(x), sum(y)),
		cmp.Compare(len(x.victims), len(y.victims)),
		cmp.Compare(y.victims[0].started, x.victims[0].started),
	)
}

func moreImportant(x, y *Pod) int {
	return cmp.Or(cmp.Compare(y.shape.priority, x.shape.priority), cmp.Compare(x.started, y.started), cmp.Compare(x.UID, y.UID))
}

func (a *attempt) mayPreempt() bool {
	if policy := a.shape.pod.Spec.PreemptionPolicy; !a.profile.Preempts || policy != nil && *policy == corev1.PreemptNever {
		return false
	}
	for priority := range a.priorities {
		if priority < a.shape.priority {
			return true
		}
	}
	return false
}

// preempt adds to the verdict of a pod that fits nowhere.
func (a *attempt) preempt(v *Verdict) {
	if !a.mayPreempt() {
		return
	}
	if n := a.pod.nominated; n != nil && a.roomIsComing(n) {
		v.Nominated = n.name
		return
	}
	var best *eviction
	for _, n := range a.nodes {
		if e := a.evictionOn(n); e != nil && (best == nil || cheaper(e, best) < 0) {
			best = e
		}
	}
	if best == nil {
		v.Message += " preemption: evicting pods of lower priority would not make room on any node."
		return
	}
	v.Nominated, v.Victims = best.node.name, best.victims
	for _, p := range best.node.nominees {
		if p.shape.priority < a.shape.priority {
			v.Outranked = append(v.Outranked, p)
		}
	}
}

// roomIsComing reports whether the pod will fit on a node once the pods that are leaving it have left.
func (a *attempt) roomIsComing(n *node) bool {
	leaving := a.detachAll(n, (*Pod).leaving)
	defer a.attachAll(n, leaving)
	return a.fits(n, nil)
}

func (a *attempt) detachAll(n *node, selected func(*Pod) bool) (pods []*Pod) {
	for i := len(n.pods) - 1; i >= 0; i-- {
		if p := n.pods[i]; selected(p) {
			pods = append(pods, p)
			a.detach(p, n)
		}
	}
	return pods
}

func (a *attempt) attachAll(n *node, pods []*Pod) {
	for _, p := range pods {
		a.attach(p, n)
	}
}

// evictionOn takes all pods of lower priority off a node, and puts back as many as leave room: first
// those that a budget protects, and the more important before the less. It returns nil if no
// eviction helps.
func (a *attempt) evictionOn(n *node) *eviction {
	if !n.exists || !a.welcomes(n, nil) {
		return nil
	}
	lower := a.detachAll(n, func(p *Pod) bool { return p.shape.priority < a.shape.priority })
	if len(lower) == 0 || !a.fits(n, nil) {
		a.attachAll(n, lower)
		return nil
	}
	slices.SortFunc(lower, moreImportant)
	protected, others := a.splitByBudget(lower)
	e := &eviction{node: n}
	for i, p := range slices.Concat(protected, others) {
		if a.attach(p, n); a.fits(n, nil) {
			continue
		}
		a.detach(p, n)
		e.victims = append(e.victims, p)
		if i < len(protected) {
			e.violations++
		}
	}
	a.attachAll(n, e.victims)
	if len(e.victims) == 0 {
		return nil
	}
	slices.SortFunc(e.victims, moreImportant)
	return e
}
