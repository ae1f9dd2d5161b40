package place

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// byNode stands for a label that every node has, with its name as the value.
const byNode = "\x00node"

// A topology divides nodes into domains by their value for one label.
type topology struct {
	key     string
	domains map[string]*domain
	bySlot  []*domain
}

type domain struct {
	value string
	nodes []*node
}

func (c *Cluster) topology(key string) *topology {
	t := c.topologies[key]
	if t == nil {
		t = &topology{key: key, domains: map[string]*domain{}}
		for _, n := range c.nodes {
			if n.exists {
				t.add(n)
			}
		}
		c.topologies[key] = t
	}
	return t
}

// narrow reports whether the domains are single nodes, as a rule.
func (t *topology) narrow() bool { return t.key == byNode || t.key == corev1.LabelHostname }

// of returns a node's domain, nil if it lacks the label.
func (t *topology) of(n *node) *domain {
	if n.slot < len(t.bySlot) {
		return t.bySlot[n.slot]
	}
	return nil
}

func (t *topology) add(n *node) {
	value, labelled := n.labels[t.key]
	if t.key == byNode {
		value, labelled = n.name, true
	}
	if !labelled {
		return
	}
	d := t.domains[value]
	if d == nil {
		d = &domain{value: value}
		t.domains[value] = d
	}
	d.nodes = append(d.nodes, n)
	grow(&t.bySlot, n.slot)
	t.bySlot[n.slot] = d
}

func (t *topology) remove(n *node) {
	if d := t.of(n); d != nil {
		t.bySlot[n.slot] = nil
		if d.nodes = without(d.nodes, n); len(d.nodes) == 0 {
			delete(t.domains, d.value)
		}
	}
}

// A scope is the nodes that a spread constraint takes into account.
type scope struct {
	topology *topology
	includes func(*node) bool // reads only the node's name, labels and taints
	bySlot   []bool
	domains  map[*domain]int32 // how many of its nodes each domain has
}

type scopeKey struct {
	topology *topology
	keys     string // the labels that a node must have
	policy   digest // of the node affinity and tolerations that are honoured
}

func (c *Cluster) scope(rule *spreadRule) *scope {
	s := c.scopes[rule.scopeKey]
	if s == nil {
		s = &scope{topology: rule.topology, includes: rule.includes, domains: map[*domain]int32{}}
		for _, n := range c.nodes {
			s.add(n)
		}
		c.scopes[rule.scopeKey] = s
	}
	return s
}

func (s *scope) has(n *node) bool { return n.slot < len(s.bySlot) && s.bySlot[n.slot] }

func (s *scope) add(n *node) {
	if d := s.topology.of(n); d != nil && s.includes(n) {
		grow(&s.bySlot, n.slot)
		s.bySlot[n.slot] = true
		count(s.domains, d, 1)
	}
}

func (s *scope) remove(n *node) {
	if s.has(n) {
		s.bySlot[n.slot] = false
		count(s.domains, s.topology.of(n), -1)
	}
}

func hasLabels(n *node, keys []string) bool {
	return !slices.ContainsFunc(keys, func(key string) bool {
		_, has := n.labels[key]
		return !has
	})
}
