package place

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// A spreadRule is a topology spread constraint, a pod's own or a default one.
type spreadRule struct {
	hard                bool
	topology            *topology
	maxSkew, minDomains int32
	target              *matcher
	self                int32 // 1 if the selector matches the pod itself
	scopeKey            scopeKey
	includes            func(*node) bool
}

// A spread is a rule and the pods that it counts.
type spread struct {
	*spreadRule
	counter *counter
}

func (c *Cluster) spreadRules(s *Shape) []spreadRule {
	d, constraints := c.demandsOf(s), s.pod.Spec.TopologySpreadConstraints
	if d.spreadEpoch == c.selectorEpoch || d.spreadEpoch != 0 && len(constraints) > 0 {
		return d.spread
	}
	d.spread, d.spreadEpoch = nil, c.selectorEpoch
	var siblings labels.Selector
	if len(constraints) == 0 {
		if siblings = c.siblingsOf(s.pod); siblings.Empty() {
			return nil
		}
		constraints = s.profile.DefaultSpread
	}
	for _, constraint := range constraints {
		selector := siblings
		if selector == nil {
			var err error
			if selector, err = ownSelector(s.pod, &constraint); err != nil {
				s.invalid = cmp.Or(s.invalid, fmt.Errorf("topology spread constraint for %s: %w", constraint.TopologyKey, err))
				continue
			}
		}
		var keys []string // a node counts only if it has the labels of all constraints of this kind
		for _, other := range constraints {
			if other.WhenUnsatisfiable == constraint.WhenUnsatisfiable && !s.spreadsBySystem() {
				keys = append(keys, other.TopologyKey)
			}
		}
		d.spread = append(d.spread, c.newSpreadRule(s, &constraint, selector, keys))
	}
	return d.spread
}

func (s *Shape) spreadsBySystem() bool {
	return s.profile.SystemSpread && len(s.pod.Spec.TopologySpreadConstraints) == 0
}

// siblingsOf selects the pods that share a pod's Services and its controller.
func (c *Cluster) siblingsOf(pod *corev1.Pod) labels.Selector {
	siblings := labels.NewSelector()
	add := func(selector labels.Selector) {
		requirements, _ := selector.Requirements()
		for _, r := range requirements {
			if have, _ := siblings.Requirements(); !slices.ContainsFunc(have, r.Equal) {
				siblings = siblings.Add(r)
			}
		}
	}
	for w, selector := range c.selectors[pod.Namespace] {
		if w.kind == "Service" && selector.Matches(labels.Set(pod.Labels)) {
			add(selector)
		}
	}
	for _, owner := range pod.OwnerReferences {
		selector := c.selectors[pod.Namespace][workload{owner.Kind, owner.Name}]
		if selector != nil && owner.Kind != "Service" && (owner.APIVersion == "apps/v1" || owner.APIVersion == "v1") {
			add(selector)
		}
	}
	return siblings
}

func ownSelector(pod *corev1.Pod, constraint *corev1.TopologySpreadConstraint) (labels.Selector, error) {
	selector, err := metav1.LabelSelectorAsSelector(constraint.LabelSelector)
	if err != nil {
		return nil, err
	}
	for _, key := range constraint.MatchLabelKeys {
		if value, has := pod.Labels[key]; has {
			same, _ := labels.SelectorFromValidatedSet(labels.Set{key: value}).Requirements()
			selector = selector.Add(same...)
		}
	}
	return selector, nil
}

func (c *Cluster) newSpreadRule(s *Shape, constraint *corev1.TopologySpreadConstraint, selector labels.Selector, keys []string) spreadRule {
	rule := spreadRule{
		hard: constraint.WhenUnsatisfiable == corev1.DoNotSchedule, topology: c.topology(constraint.TopologyKey),
		maxSkew: constraint.MaxSkew, minDomains: ptr.Deref(constraint.MinDomains, 1),
	}
	if selector.Matches(labels.Set(s.pod.Labels)) {
		rule.self = 1
	}
	if selector.Empty() {
		selector = labels.Nothing() // upstream counts no pod for it, though it takes it to match this one
	}
	rule.target = newMatcher(true, podSelector{labels: selector, namespaces: []string{s.pod.Namespace}})

	spec, required := &s.pod.Spec, s.demands.required
	byAffinity := s.demands.selective && ptr.Deref(constraint.NodeAffinityPolicy, corev1.NodeInclusionPolicyHonor) == corev1.NodeInclusionPolicyHonor
	byTaints := ptr.Deref(constraint.NodeTaintsPolicy, corev1.NodeInclusionPolicyIgnore) == corev1.NodeInclusionPolicyHonor
	honoured := corev1.PodSpec{}
	if byAffinity {
		honoured.NodeSelector = spec.NodeSelector
		if spec.Affinity != nil {
			honoured.Affinity = &corev1.Affinity{NodeAffinity: spec.Affinity.NodeAffinity}
		}
	}
	if byTaints {
		// The blank toleration tells "honour taints, tolerating none" from "ignore taints".
		honoured.Tolerations = append(slices.Clone(spec.Tolerations), corev1.Toleration{})
	}
	rule.scopeKey = scopeKey{rule.topology, strings.Join(keys, ","), digestOf(&honoured)}
	tolerations := spec.Tolerations
	rule.includes = func(n *node) bool {
		if !hasLabels(n, keys) || byTaints && slices.ContainsFunc(n.taints, func(t corev1.Taint) bool { return repels(&t, tolerations) }) {
			return false
		}
		if byAffinity {
			matches, _ := required.Match(n.asObject(&c.probe)) // a term that cannot be read matches no node
			return matches
		}
		return true
	}
	return rule
}

func (c *Cluster) spreadsOf(s *Shape, hard bool) (spreads []spread) {
	rules := c.spreadRules(s)
	for i := range rules {
		switch rule := &rules[i]; {
		case rule.hard != hard:
		case !hard && rule.topology.key == corev1.LabelHostname:
			spreads = append(spreads, spread{rule, c.counter(rule.target, c.topology(byNode), nil)})
		default:
			spreads = append(spreads, spread{rule, c.counter(rule.target, rule.topology, c.scope(rule))})
		}
	}
	return spreads
}

// floor is the count that skew is measured from.
func (s spread) floor() int32 {
	if len(s.counter.scope.domains) < int(s.minDomains) {
		return 0
	}
	return s.counter.least()
}

func (a *attempt) checkSpread(n *node, f *findings) bool {
	const summary = "node(s) didn't match pod topology spread constraints"
	ok := true
	for _, s := range a.hardSpread {
		switch {
		case !f.wantsMore(ok):
			return false
		case s.topology.of(n) == nil:
			ok = f.fail(PodTopologySpread, summary+" (missing required label)", func(x *Finding) { describeMissingLabel(x, s.topology) })
		case s.counter.around(n)+s.self-s.floor() > s.maxSkew:
			ok = f.fail(PodTopologySpread, summary, func(x *Finding) { describeSkew(x, s, n) })
		}
	}
	return ok
}

// unspread is the crowding of a node that lacks a label which the constraints need.
const unspread = -1

// setCrowding rates each candidate by the pods already in its domains. A pod counts for more in a
// topology that has more domains to choose from.
func (a *attempt) setCrowding(candidates []candidate) {
	spreads, needsAll := a.softSpread(), !a.shape.spreadsBySystem()
	if len(spreads) == 0 {
		return
	}
	nodes := 0
	for i := range candidates {
		x := &candidates[i]
		if needsAll && slices.ContainsFunc(spreads, func(s spread) bool { return s.topology.of(x.node) == nil }) {
			x.crowding = unspread
		} else {
			nodes += x.standsFor
		}
	}
	weights := make([]float64, len(spreads))
	for i, s := range spreads {
		domains := nodes
		if !s.topology.narrow() {
			domains = distinctDomains(s.topology, candidates)
		}
		weights[i] = math.Log(float64(domains + 2))
	}
	for i := range candidates {
		x := &candidates[i]
		if x.crowding == unspread {
			continue
		}
		sum := 0.0
		for j, s := range spreads {
			if s.topology.of(x.node) != nil {
				sum += float64(s.counter.around(x.node))*weights[j] + float64(s.maxSkew-1)
			}
		}
		x.crowding = int64(math.Round(sum))
	}
}

func distinctDomains(t *topology, candidates []candidate) int {
	seen := set[*domain]{} // the nodes without the label make one domain
	for i := range candidates {
		if d := t.of(candidates[i].node); candidates[i].crowding != unspread && !seen.has(d) {
			seen[d] = struct{}{}
		}
	}
	return len(seen)
}
