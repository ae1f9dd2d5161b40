package place

import "math"

// Counters and scopes can be rebuilt at any time, and are dropped when there are more than this.
const (
	spareCounters = 1024
	maxScopes     = 256
)

// A census is a number of pods in each domain of a topology.
type census struct {
	topology *topology
	pods     map[*domain]int32 // without zeros
}

func newCensus(t *topology) census { return census{t, map[*domain]int32{}} }

// around returns the number in a node's domain.
func (s *census) around(n *node) int32 {
	if len(s.pods) == 0 {
		return 0
	}
	return s.pods[s.topology.of(n)]
}

// A counter is the census of the placed pods that a matcher matches.
type counter struct {
	census
	matcher *matcher
	scope   *scope          // if not nil, pods on other nodes do not count
	levels  map[int32]int32 // with a scope: how many domains hold each number of pods above zero

	leastLevel int32 // the smallest key of levels, if leastKnown
	leastKnown bool
}

type counterKey struct {
	matcher  string
	topology *topology
	scope    *scope
}

func (c *Cluster) counter(m *matcher, t *topology, within *scope) *counter {
	key := counterKey{m.key, t, within}
	if k := c.counters[key]; k != nil {
		return k
	}
	k := &counter{census: newCensus(t), matcher: m, scope: within}
	if within != nil {
		k.levels = map[int32]int32{}
	}
	anchors := c.anchors(m)
	for _, anchor := range anchors {
		for s := range c.shapesByLabel[anchor] {
			if !c.matches(m, s) {
				continue
			}
			s.counters = append(s.counters, k)
			for n, pods := range s.placed {
				k.add(n, pods)
			}
		}
	}
	c.counters[key] = k
	c.counterIndex.add(anchors, k)
	return k
}

func (k *counter) add(n *node, delta int32) {
	d := k.topology.of(n)
	if d == nil || k.scope != nil && !k.scope.has(n) {
		return
	}
	if k.scope != nil {
		if before := k.pods[d]; before > 0 {
			count(k.levels, before, -1)
		}
		if after := k.pods[d] + delta; after > 0 {
			count(k.levels, after, 1)
		}
	}
	count(k.pods, d, delta)
	k.leastKnown = false
}

// least returns the number of pods in the emptiest domain of the scope.
func (k *counter) least() int32 {
	if len(k.pods) < len(k.scope.domains) {
		return 0
	}
	if !k.leastKnown {
		k.leastLevel, k.leastKnown = math.MaxInt32, true
		for level := range k.levels {
			k.leastLevel = min(k.leastLevel, level)
		}
	}
	return k.leastLevel
}

// tally counts pods of this shape in or out on a node.
func (s *Shape) tally(n *node, delta int32) {
	for _, k := range s.counters {
		k.add(n, delta)
	}
	for _, t := range s.terms {
		if d := t.holders.topology.of(n); d != nil {
			count(t.holders.pods, d, delta)
		}
	}
}

// register enters a new shape in the indexes, and finds the counters that count it.
func (c *Cluster) register(s *Shape) {
	for l := range labelsOf(s) {
		put(c.shapesByLabel, l, s, struct{}{})
	}
	for k := range c.counterIndex.near(s) {
		if c.matches(k.matcher, s) {
			s.counters = append(s.counters, k)
		}
	}
	for _, t := range s.terms {
		c.hold(t)
	}
}

func (c *Cluster) unregister(s *Shape) {
	for l := range labelsOf(s) {
		drop(c.shapesByLabel, l, s)
	}
	for _, t := range s.terms {
		c.letGo(t)
	}
}

// trimCounters must not be called while an attempt is in use.
func (c *Cluster) trimCounters() {
	if len(c.counters) > spareCounters+4*len(c.shapes) || len(c.scopes) > maxScopes {
		c.forgetCounters()
	}
}

func (c *Cluster) forgetCounters() {
	c.counters, c.counterIndex, c.scopes = map[counterKey]*counter{}, matcherIndex[*counter]{}, map[scopeKey]*scope{}
	for _, s := range c.shapes {
		s.counters = nil
	}
}
