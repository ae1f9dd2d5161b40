package place

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// A podSelector selects pods by their labels and their namespace.
type podSelector struct {
	labels          labels.Selector
	namespaces      []string
	namespaceLabels labels.Selector // nil selects no further namespaces
}

// A matcher matches the pods that all of its selectors select.
type matcher struct {
	key       string // equal for equal matchers
	selectors []podSelector
	liveOnly  bool // terminating pods do not match
}

func newMatcher(liveOnly bool, selectors ...podSelector) *matcher {
	m := &matcher{key: fmt.Sprint(liveOnly), selectors: selectors, liveOnly: liveOnly}
	for _, s := range selectors {
		m.key += fmt.Sprintf(" %q%q%q", selectorText(s.labels), s.namespaces, selectorText(s.namespaceLabels))
	}
	return m
}

// selectorText tells the selectors of everything and of nothing apart, which String does not.
func selectorText(s labels.Selector) string {
	switch {
	case s == nil || labels.MatchesNothing(s):
		return "<nothing>"
	case s.Empty():
		return "<any labels>"
	}
	return s.String()
}

func (c *Cluster) matches(m *matcher, s *Shape) bool {
	if m.liveOnly && s.terminating() {
		return false
	}
	for _, selector := range m.selectors {
		inNamespace := slices.Contains(selector.namespaces, s.pod.Namespace) ||
			selector.namespaceLabels != nil && selector.namespaceLabels.Matches(c.namespaces[s.pod.Namespace])
		if !inNamespace || !selector.labels.Matches(labels.Set(s.pod.Labels)) {
			return false
		}
	}
	return true
}

func (m *matcher) readsNamespaceLabels() bool {
	return slices.ContainsFunc(m.selectors, func(s podSelector) bool { return s.namespaceLabels != nil && !s.namespaceLabels.Empty() })
}

// A label is a key and its value. The zero label is on every pod.
type label struct{ key, value string }

func labelsOf(s *Shape) iter.Seq[label] {
	return func(yield func(label) bool) {
		if !yield(label{}) {
			return
		}
		for key, value := range s.pod.Labels {
			if !yield(label{key, value}) {
				return
			}
		}
	}
}

// anchors returns labels of which every matching pod has exactly one, as rare ones as it can find.
// They spare comparing every matcher with every shape.
func (c *Cluster) anchors(m *matcher) []label {
	best, fewest := []label{{}}, len(c.shapes)+1
	requirements, _ := m.selectors[0].labels.Requirements()
	for _, r := range requirements {
		if op := r.Operator(); op != selection.Equals && op != selection.DoubleEquals && op != selection.In {
			continue
		}
		var anchors []label
		shapes := 0
		for value := range maps.Keys(r.Values()) {
			anchors = append(anchors, label{r.Key(), value})
			shapes += len(c.shapesByLabel[label{r.Key(), value}])
		}
		if shapes < fewest {
			best, fewest = anchors, shapes
		}
	}
	return best
}

// A matcherIndex files things that have a matcher under its anchors.
type matcherIndex[T comparable] map[label]set[T]

func (x matcherIndex[T]) add(anchors []label, item T) {
	for _, anchor := range anchors {
		put(x, anchor, item, struct{}{})
	}
}

// near yields, once each, the items whose matcher may match a shape.
func (x matcherIndex[T]) near(s *Shape) iter.Seq[T] {
	return func(yield func(T) bool) {
		for l := range labelsOf(s) {
			for item := range x[l] {
				if !yield(item) {
					return
				}
			}
		}
	}
}
