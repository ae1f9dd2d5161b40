package nodelifecycle

import (
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/node/topology"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// monitor belongs to one key, so its state needs no lock. Losing the state only delays evictions.
type monitor struct {
	Config
	nodes  cache.Of[*corev1.Node]
	leases cache.Of[*coordinationv1.Lease]

	pulses      map[types.UID]*pulse
	lastTainted map[string]time.Time // by zone
	allLost     bool
	measured    map[string]zone
}

// pulse is a node's last sign of life. The node's own times are only compared for change, since its clock may be wrong.
type pulse struct {
	renewed, reported time.Time
	heard             time.Time
	// doomed is set once the node has had its turn under the zone's rate, and outlasts a write that fails.
	doomed bool
}

type zone struct{ ready, lost int }

func (m *monitor) plan(p *loop.Plan) {
	p.After(m.MonitorPeriod)
	nodes := m.nodes.All()
	m.listen(nodes, p.Now)

	zones, anyReady := map[string]zone{}, false
	var steady []*corev1.Node
	for _, node := range nodes {
		ready := workload.NodeReadiness(node) == corev1.ConditionTrue
		if m.markIfSilent(p, node) {
			ready = false
		} else {
			steady = append(steady, node)
		}
		if _, excluded := node.Labels["node.kubernetes.io/exclude-disruption"]; excluded {
			continue
		}
		z := zones[topology.GetZoneKey(node)]
		if ready {
			z.ready, anyReady = z.ready+1, true
		} else {
			z.lost++
		}
		zones[topology.GetZoneKey(node)] = z
	}
	m.measure(zones)

	// When every node looks lost, the fault is more likely ours, and evicting would have nowhere to go.
	allLost := len(zones) > 0 && !anyReady
	if m.allLost && !allLost {
		m.lastTainted = map[string]time.Time{}
		for name := range zones {
			m.lastTainted[name] = p.Now.Add(m.GracePeriod) // the others get time to come back too
		}
	}
	m.allLost = allLost
	for _, node := range steady {
		m.taint(p, node, zones[topology.GetZoneKey(node)])
	}
}

func (m *monitor) listen(nodes []*corev1.Node, now time.Time) {
	pulses := make(map[types.UID]*pulse, len(nodes))
	for _, node := range nodes {
		var renewed, reported time.Time
		if lease := m.leases.Get(corev1.NamespaceNodeLease, node.Name); lease != nil && lease.Spec.RenewTime != nil {
			renewed = lease.Spec.RenewTime.Time
		}
		if ready := workload.NodeCondition(node, corev1.NodeReady); ready != nil {
			reported = ready.LastHeartbeatTime.Time
		}
		last := m.pulses[node.UID]
		if last == nil {
			last = &pulse{heard: now}
		}
		if !renewed.Equal(last.renewed) || !reported.Equal(last.reported) {
			last.renewed, last.reported, last.heard = renewed, reported, now
		}
		pulses[node.UID] = last
	}
	m.pulses = pulses
}

// markIfSilent sets the conditions of a silent node to Unknown, and reports whether it does.
func (m *monitor) markIfSilent(p *loop.Plan, node *corev1.Node) bool {
	readiness, grace := workload.NodeReadiness(node), m.GracePeriod
	reason, message := "NodeStatusUnknown", "The kubelet has stopped reporting."
	if readiness == "" {
		grace, reason, message = m.StartupGracePeriod, "NodeStatusNeverUpdated", "The kubelet has never reported."
	}
	if readiness == corev1.ConditionUnknown || !p.Due(m.pulses[node.UID].heard.Add(grace)) {
		return false
	}
	// The silence may be that of our own watch.
	live, ok := p.Lookup(api.Named[*coordinationv1.Lease](corev1.NamespaceNodeLease, node.Name))
	if !ok { // nor could the kubelets reach the API, so they all get a new grace period
		for _, last := range m.pulses {
			last.heard = p.Now
		}
		return false
	}
	if cached := m.leases.Get(corev1.NamespaceNodeLease, node.Name); live != nil && (cached == nil || cached.ResourceVersion != live.ResourceVersion) {
		return false
	}
	next := node.DeepCopy()
	for _, kind := range []corev1.NodeConditionType{corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		if workload.NodeCondition(next, kind) == nil {
			next.Status.Conditions = append(next.Status.Conditions, corev1.NodeCondition{Type: kind, LastHeartbeatTime: node.CreationTimestamp})
		}
		c := workload.NodeCondition(next, kind)
		c.Status, c.Reason, c.Message, c.LastTransitionTime = corev1.ConditionUnknown, reason, message, p.Time()
	}
	p.Patch(node, next, "status")
	p.WarnAbout(node, "NodeNotReady", "Nothing has been heard of node %s for %s", node.Name, grace)
	return true
}

// taint keeps a node's NoExecute taints, which start the clocks of its pods' tolerations.
func (m *monitor) taint(p *loop.Plan, node *corev1.Node, z zone) {
	readiness, last, since := workload.NodeReadiness(node), m.pulses[node.UID], p.Time().Time
	existing := workload.Find(node.Spec.Taints, func(t *corev1.Taint) bool {
		return t.Effect == corev1.TaintEffectNoExecute && (t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable)
	})
	switch name, rate := topology.GetZoneKey(node), m.rate(z); {
	case readiness == corev1.ConditionTrue || readiness == "" || m.allLost:
		last.doomed = false
	case existing != nil:
		if last.doomed = true; existing.TimeAdded != nil {
			since = existing.TimeAdded.Time
		}
	case !last.doomed && rate > 0 && p.Due(m.lastTainted[name].Add(time.Duration(float64(time.Second)/rate))):
		last.doomed, m.lastTainted[name] = true, p.Now
	}
	if !last.doomed && existing == nil {
		return
	}
	next := node.DeepCopy()
	setTaint(next, corev1.TaintNodeNotReady, corev1.TaintEffectNoExecute, last.doomed && readiness == corev1.ConditionFalse, since)
	setTaint(next, corev1.TaintNodeUnreachable, corev1.TaintEffectNoExecute, last.doomed && readiness == corev1.ConditionUnknown, since)
	p.Patch(node, next)
}

// rate slows eviction in a large zone that is mostly down, and stops it in a small one. A zone that is
// wholly down is evacuated at the normal rate, since other zones are up.
func (m *monitor) rate(z zone) float64 {
	switch size := z.ready + z.lost; {
	case z.ready == 0 || z.lost <= 2 || float64(z.lost)/float64(size) < m.UnhealthyZone:
		return m.EvictionRate
	case size > m.LargeZone:
		return m.SecondaryEvictionRate
	}
	return 0
}
