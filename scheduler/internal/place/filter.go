package place

import (
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
	corev1helpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"

	"kermo.dev/scheduler/internal/volumes"
)

// A Finding is one rule that one node fails.
type Finding struct {
	Plugin  string `json:"plugin"`
	Summary string `json:"summary"` // the same for all nodes that fail in this way
	Detail  string `json:"detail"`  // with this node's numbers
	Remedy  string `json:"remedy"`  // a change that would satisfy the rule here
	// Shortfall is the share of a request that the node lacks, and 1 for a rule without degrees.
	Shortfall float64 `json:"shortfall"`
}

// findings collects why a node fails. A nil *findings collects nothing.
type findings struct {
	thorough bool // go on after the first rule that fails, and describe each in full
	list     []Finding
}

// fail notes a failure and returns false.
func (f *findings) fail(plugin Plugin, summary string, describe func(*Finding)) bool {
	if f != nil {
		f.list = append(f.list, Finding{Plugin: plugin.String(), Summary: summary, Shortfall: 1})
		if f.thorough {
			describe(&f.list[len(f.list)-1])
		}
	}
	return false
}

// wantsMore reports whether to check further rules, given whether all passed so far.
func (f *findings) wantsMore(ok bool) bool { return ok || f != nil && f.thorough }

// fits runs all filters. Pods nominated to the node that the pod does not outrank count as being
// there; and as they may never come, the pod must also fit without them.
func (a *attempt) fits(n *node, f *findings) bool {
	if !n.exists {
		return false
	}
	var ahead []*Pod
	for _, p := range n.nominees {
		if p != a.pod && p.shape.priority >= a.shape.priority {
			ahead = append(ahead, p)
			a.attach(p, n)
		}
	}
	ok := a.passes(n, f)
	for _, p := range ahead {
		a.detach(p, n)
	}
	return ok && (ahead == nil || a.passes(n, f))
}

func (a *attempt) passes(n *node, f *findings) bool {
	ok := a.welcomes(n, f)
	ok = f.wantsMore(ok) && a.hasRoom(n, f) && ok
	ok = f.wantsMore(ok) && a.checkVolumes(n, f) && ok
	ok = f.wantsMore(ok) && a.checkSpread(n, f) && ok
	return f.wantsMore(ok) && a.checkBonds(n, f) && ok
}

var cordonTaint = corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}

func tolerated(taint *corev1.Taint, tolerations []corev1.Toleration) bool {
	const comparisonOperators = false // Lt and Gt are newer than the API level
	return corev1helpers.TolerationsTolerateTaint(klog.Logger{}, tolerations, taint, comparisonOperators)
}

func repels(taint *corev1.Taint, tolerations []corev1.Toleration) bool {
	return taint.Effect != corev1.TaintEffectPreferNoSchedule && !tolerated(taint, tolerations)
}

// welcomes runs the filters that no pod's coming or going can change.
func (a *attempt) welcomes(n *node, f *findings) bool {
	ok, on, tolerations := true, &a.profile.Filters, a.shape.pod.Spec.Tolerations
	if n.cordoned && on[NodeUnschedulable] && !tolerated(&cordonTaint, tolerations) {
		ok = f.fail(NodeUnschedulable, "node(s) were unschedulable", func(x *Finding) { describeCordon(x, n) })
	}
	for i := range n.taints {
		if taint := &n.taints[i]; on[TaintToleration] && f.wantsMore(ok) && repels(taint, tolerations) {
			if f == nil {
				return false
			}
			ok = f.fail(TaintToleration, "node(s) had untolerated taint {"+taint.Key+": "+taint.Value+"}", func(x *Finding) { describeTaint(x, taint) })
		}
	}
	if !on[NodeAffinity] {
		return ok
	}
	if added := a.profile.AddedRequired; added != nil && f.wantsMore(ok) && !added.Match(n.asObject(&a.probe)) {
		ok = f.fail(NodeAffinity, "node(s) didn't match scheduler-enforced node affinity", func(x *Finding) { describeAddedAffinity(x, a.profile) })
	}
	if a.selective && f.wantsMore(ok) {
		if matches, _ := a.required.Match(n.asObject(&a.probe)); !matches { // a term that cannot be read matches no node
			ok = f.fail(NodeAffinity, "node(s) didn't match Pod's node affinity/selector", func(x *Finding) { describeNodeAffinity(x, a.shape.pod, n) })
		}
	}
	return ok
}

// hasRoom runs the filters that depend on the pods of this node alone.
func (a *attempt) hasRoom(n *node, f *findings) bool {
	ok := true
	for _, port := range a.shape.ports {
		for _, other := range n.pods {
			if a.profile.Filters[NodePorts] && f.wantsMore(ok) && slices.ContainsFunc(other.shape.ports, port.collides) {
				ok = f.fail(NodePorts, "node(s) didn't have free ports for the requested pod ports", func(x *Finding) { describePort(x, port, other) })
			}
		}
	}
	if !a.profile.Filters[NodeResourcesFit] || !f.wantsMore(ok) {
		return ok
	}
	for i := range a.needs {
		if need := &a.needs[i]; need.amount > n.allocatable.of(need.id)-n.requested.of(need.id) {
			ok = f.fail(NodeResourcesFit, need.shortage, func(x *Finding) { a.describeShortage(x, need, n) })
		}
	}
	return ok
}

func (a *attempt) usesVolumes() bool { return a.storage != nil || len(a.shape.disks) > 0 }

func (a *attempt) checkVolumes(n *node, f *findings) bool {
	if !a.usesVolumes() {
		return true
	}
	ok := true
	check := func(plugin Plugin, find func() *volumes.Obstacle) {
		if !a.profile.Filters[plugin] || !f.wantsMore(ok) {
			return
		}
		if o := find(); o != nil {
			ok = f.fail(plugin, o.Summary, func(x *Finding) { x.Detail, x.Remedy = o.Detail, o.Remedy })
		}
	}
	check(VolumeRestrictions, func() *volumes.Obstacle {
		for _, other := range n.pods {
			if o := volumes.Clash(a.shape.disks, other.shape.disks); o != nil {
				return o
			}
		}
		return nil
	})
	if a.storage == nil {
		return ok
	}
	object := n.asObject(&a.probe)
	check(VolumeRestrictions, func() *volumes.Obstacle { return a.storage.Exclusive(a.claimUsers) })
	check(NodeVolumeLimits, func() *volumes.Obstacle { return a.storage.Attachable(n.name, n.claims()) })
	check(VolumeBinding, func() *volumes.Obstacle {
		_, o := a.storage.Bind(object)
		return o
	})
	check(VolumeZone, func() *volumes.Obstacle { return a.storage.InZone(object) })
	return ok
}

func (n *node) claims() iter.Seq[volumes.Claim] {
	return func(yield func(volumes.Claim) bool) {
		for _, p := range n.pods {
			for _, claim := range p.shape.claims {
				if !yield(claim) {
					return
				}
			}
		}
	}
}
