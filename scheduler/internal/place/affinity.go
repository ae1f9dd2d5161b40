package place

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

type termKind uint8

const (
	mustJoin termKind = iota
	mustAvoid
	prefers // with a negative weight for anti-affinity
)

type termKey struct {
	kind    termKind
	weight  int64
	matcher string
	label   string
}

// A term is a pod affinity or anti-affinity term, shared by all shapes that hold it. It binds in
// both directions: its holder to the pods it matches, and those pods to the holders.
type term struct {
	termKey
	target  *matcher
	holders census
	shapes  int // that hold it
	anchors []label
}

func (c *Cluster) termsOf(pod *corev1.Pod) (terms []*term, err error) {
	add := func(kind termKind, weight int32, spec *corev1.PodAffinityTerm) {
		selector, parseErr := parseTerm(pod.Namespace, spec)
		if parseErr != nil {
			err = errors.Join(err, fmt.Errorf("pod affinity term for %s: %w", spec.TopologyKey, parseErr))
			return
		}
		m := newMatcher(false, selector)
		key := termKey{kind, int64(weight), m.key, spec.TopologyKey}
		if c.terms[key] == nil {
			c.terms[key] = &term{termKey: key, target: m, holders: newCensus(c.topology(spec.TopologyKey))}
		}
		terms = append(terms, c.terms[key])
	}
	addAll := func(kind termKind, sign int32, required []corev1.PodAffinityTerm, preferred []corev1.WeightedPodAffinityTerm) {
		for i := range required {
			add(kind, 0, &required[i])
		}
		for i := range preferred {
			add(prefers, sign*preferred[i].Weight, &preferred[i].PodAffinityTerm)
		}
	}
	if a := pod.Spec.Affinity; a != nil && a.PodAffinity != nil {
		addAll(mustJoin, 1, a.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution, a.PodAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	}
	if a := pod.Spec.Affinity; a != nil && a.PodAntiAffinity != nil {
		addAll(mustAvoid, -1, a.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution, a.PodAntiAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
	}
	return terms, err
}

// parseTerm leaves matchLabelKeys alone: the apiserver has merged them into the selector.
func parseTerm(namespace string, spec *corev1.PodAffinityTerm) (s podSelector, err error) {
	s.namespaces = spec.Namespaces
	if spec.NamespaceSelector != nil {
		if s.namespaceLabels, err = metav1.LabelSelectorAsSelector(spec.NamespaceSelector); err != nil {
			return s, err
		}
	} else if len(s.namespaces) == 0 {
		s.namespaces = []string{namespace}
	}
	s.labels, err = metav1.LabelSelectorAsSelector(spec.LabelSelector)
	return s, err
}

func (c *Cluster) hold(t *term) {
	if t.shapes++; t.shapes == 1 {
		t.anchors = c.anchors(t.target)
		c.termIndex.add(t.anchors, t)
	}
}

func (c *Cluster) letGo(t *term) {
	if t.shapes--; t.shapes == 0 {
		delete(c.terms, t.termKey)
		for _, anchor := range t.anchors {
			drop(c.termIndex, anchor, t)
		}
	}
}

// A bond is a term as it applies to the pod being placed, with the pods at its other end.
type bond struct {
	*census
	term   *term
	weight int64
}

// bonds are all the terms that bear on a pod.
type bonds struct {
	join      []bond // its own; each counts the pods that match all of them
	joinsSelf bool
	avoid     []bond // its own
	avoidedBy []bond // other pods'
	weighed   []bond // of either side
}

func (c *Cluster) bondsOf(s *Shape) (b bonds) {
	filters, scores := s.profile.Filters[InterPodAffinity], s.profile.Weights[InterPodAffinity] > 0
	if s.profile.IgnoreOthersPreferences && !slices.ContainsFunc(s.terms, func(t *term) bool { return t.kind == prefers }) {
		scores = false
	}
	to := func(m *matcher, t *term) bond {
		return bond{&c.counter(m, t.holders.topology, nil).census, t, t.weight}
	}
	for _, t := range s.terms {
		switch {
		case t.kind == mustJoin && filters:
			b.join, b.joinsSelf = append(b.join, to(s.demands.partners, t)), c.matches(s.demands.partners, s)
		case t.kind == mustAvoid && filters:
			b.avoid = append(b.avoid, to(t.target, t))
		case t.kind == prefers && scores:
			b.weighed = append(b.weighed, to(t.target, t))
		}
	}
	for t := range c.termIndex.near(s) {
		switch {
		case !c.matches(t.target, s):
		case t.kind == mustAvoid && filters:
			b.avoidedBy = append(b.avoidedBy, bond{&t.holders, t, 0})
		case t.kind == mustJoin && scores:
			b.weighed = append(b.weighed, bond{&t.holders, t, s.profile.HardAffinityWeight})
		case t.kind == prefers && scores:
			b.weighed = append(b.weighed, bond{&t.holders, t, t.weight})
		}
	}
	return b
}

// partnersOf matches the pods that satisfy all required affinity terms at once; nil if there are none.
func partnersOf(terms []*term) *matcher {
	var selectors []podSelector
	for _, t := range terms {
		if t.kind == mustJoin {
			selectors = append(selectors, t.target.selectors...)
		}
	}
	if selectors == nil {
		return nil
	}
	return newMatcher(false, selectors...)
}

// founds reports whether the pod is the first of a group that wants to be together, and so may go anywhere.
func (b *bonds) founds() bool {
	return b.joinsSelf && !slices.ContainsFunc(b.join, func(j bond) bool { return len(j.pods) > 0 })
}

func (a *attempt) checkBonds(n *node, f *findings) bool {
	ok := true
	for _, b := range a.bonds.join {
		if (b.topology.of(n) == nil || b.around(n) == 0 && !a.bonds.founds()) && f.wantsMore(ok) {
			ok = f.fail(InterPodAffinity, "node(s) didn't match pod affinity rules", func(x *Finding) { describeJoin(x, b, n) })
		}
	}
	for _, b := range a.bonds.avoid {
		if b.around(n) > 0 && f.wantsMore(ok) {
			ok = f.fail(InterPodAffinity, "node(s) didn't match pod anti-affinity rules", func(x *Finding) { describeAvoid(x, b, n) })
		}
	}
	for _, b := range a.bonds.avoidedBy {
		if b.around(n) > 0 && f.wantsMore(ok) {
			ok = f.fail(InterPodAffinity, "node(s) didn't satisfy existing pods anti-affinity rules", func(x *Finding) { describeAvoidedBy(x, b, n) })
		}
	}
	return ok
}

func (b *bonds) score(n *node) (sum int64) {
	for _, w := range b.weighed {
		sum += w.weight * int64(w.around(n))
	}
	return sum
}
