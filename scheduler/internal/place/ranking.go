package place

import (
	"container/heap"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"
)

const (
	maxRankings  = 64
	maxSightings = 4096
)

// A ranking holds the nodes that welcome a pod and have room for it, divided into cells. It serves
// every pod with the same demands, images and topologies, whatever its labels and selectors.
//
// Invariants:
//  1. The nodes of a cell have the same soft taints, node preference and images, are in the same
//     domain of every wide topology, and all have or all lack a hostname.
//  2. A node is special to an attempt if it has nominees, or if a narrow census of that attempt
//     counts a pod there.
//
// So the nodes of a cell that are not special pass and fail the remaining filters together, and
// their scores differ only by load. The least loaded of them stands for the rest.
type ranking struct {
	cells  map[string]*cell
	seats  []seat // by slot
	synced uint64 // the generation that it has caught up with
	used   uint64 // the last round in which it served
}

type seat struct {
	cell  *cell // nil for a node that is left out
	rank  int64
	index int // in the cell's heap
}

// A cell is a heap of slots, the best first.
type cell struct {
	ranking *ranking
	key     string
	slots   []int32
	special int // how many of them are special in this round
}

func (c *cell) seat(i int) *seat   { return &c.ranking.seats[c.slots[i]] }
func (c *cell) Len() int           { return len(c.slots) }
func (c *cell) Less(i, j int) bool { return c.seat(i).rank > c.seat(j).rank }

func (c *cell) Swap(i, j int) {
	c.slots[i], c.slots[j] = c.slots[j], c.slots[i]
	c.seat(i).index, c.seat(j).index = i, j
}

func (c *cell) Push(n any) {
	c.slots = append(c.slots, int32(n.(*node).slot))
	c.seat(len(c.slots) - 1).index = len(c.slots) - 1
}

func (c *cell) Pop() any {
	c.slots = c.slots[:len(c.slots)-1]
	return nil
}

// censuses returns every count of other pods that the attempt reads.
func (a *attempt) censuses() (all []*census) {
	for _, b := range slices.Concat(a.bonds.join, a.bonds.avoid, a.bonds.avoidedBy, a.bonds.weighed) {
		all = append(all, b.census)
	}
	for _, s := range slices.Concat(a.hardSpread, a.softSpread()) {
		all = append(all, &s.counter.census)
	}
	return all
}

// ranking returns the attempt's ranking, repaired. It returns nil where looking at every node is
// needed (volumes tell any two nodes apart) or cheaper (for demands that were never seen before).
func (a *attempt) ranking() *ranking {
	if a.usesVolumes() {
		return nil
	}
	var wide []*topology
	for _, s := range a.censuses() {
		if !s.topology.narrow() && !slices.Contains(wide, s.topology) {
			wide = append(wide, s.topology)
		}
	}
	slices.SortFunc(wide, func(x, y *topology) int { return strings.Compare(x.key, y.key) })
	key := slices.Clone(a.key[:])
	for _, t := range wide {
		key = strconv.AppendQuote(key, t.key)
	}
	for _, i := range a.present {
		key = strconv.AppendQuote(append(key, '@'), i.name)
	}
	a.round++
	r := a.rankings[string(key)]
	if r == nil {
		if r = a.newRanking(string(key)); r == nil {
			return nil
		}
	}
	r.used = a.round
	grow(&r.seats, len(a.nodes)-1)
	for n := a.newest; n != nil && n.changed > r.synced; n = n.older {
		a.reseat(r, n, wide)
	}
	r.synced = a.generation
	return r
}

// newRanking returns nil if the ranking is unlikely to repay its making, which costs a few passes over
// all nodes: when it is wanted for the first time, or is not wanted far more often than the one that
// it would displace. Otherwise more kinds of pod than there are rankings, taking turns, would each
// throw out a ranking just before its next use.
func (c *Cluster) newRanking(key string) *ranking {
	last, wantedBefore := c.sighted[key]
	if len(c.sighted) == maxSightings {
		clear(c.sighted)
	}
	if c.sighted[key] = c.round; !wantedBefore {
		return nil
	}
	if len(c.rankings) == maxRankings {
		stalest := ""
		for k, r := range c.rankings {
			if stalest == "" || r.used < c.rankings[stalest].used {
				stalest = k
			}
		}
		if c.round-c.rankings[stalest].used < (c.round-last)*maxRankings {
			return nil
		}
		delete(c.rankings, stalest)
	}
	delete(c.sighted, key)
	c.rankings[key] = &ranking{cells: map[string]*cell{}}
	return c.rankings[key]
}

func (a *attempt) reseat(r *ranking, n *node, wide []*topology) {
	s := &r.seats[n.slot]
	if old := s.cell; old != nil {
		if heap.Remove(old, s.index); old.Len() == 0 {
			delete(r.cells, old.key)
		}
		s.cell = nil
	}
	if !n.exists || !a.welcomes(n, nil) || !a.hasRoom(n, nil) {
		return
	}
	key := a.appendCellKey(make([]byte, 0, 128), n, wide)
	if s.cell = r.cells[string(key)]; s.cell == nil {
		s.cell = &cell{ranking: r, key: string(key)}
		r.cells[s.cell.key] = s.cell
	}
	fit, balance := a.loadScores(n)
	s.rank = rank(fit+balance, n)
	heap.Push(s.cell, n)
}

func (a *attempt) appendCellKey(key []byte, n *node, wide []*topology) []byte {
	key = binary.AppendVarint(binary.AppendVarint(key, a.softTaints(n)), a.preference(n))
	key = strconv.AppendBool(key, a.hostnames.of(n) != nil)
	for _, i := range a.present {
		_, has := n.images[i]
		key = strconv.AppendBool(key, has)
	}
	for _, t := range wide {
		if d := t.of(n); d != nil {
			key = append(append(key, '='), d.value...)
		}
		key = append(key, 0)
	}
	return key
}

// considerRanked considers each special node, and the best of the others in each cell.
func (a *attempt) considerRanked(r *ranking) {
	setApart := func(n *node) {
		if cell := r.seats[n.slot].cell; cell != nil && n.specialIn != a.round {
			n.specialIn = a.round
			cell.special++
			a.special = append(a.special, n)
		}
	}
	a.special = a.special[:0]
	for n := range a.nominated {
		setApart(n)
	}
	for _, s := range a.censuses() {
		if !s.topology.narrow() {
			continue
		}
		for d := range s.pods {
			for _, n := range d.nodes {
				setApart(n)
			}
		}
	}
	for _, n := range a.special {
		a.consider(n, 1)
	}
	for _, cell := range r.cells {
		if others := cell.Len() - cell.special; others > 0 {
			a.consider(a.nodes[cell.slots[a.bestOrdinary(cell, 0)]], others)
		}
		cell.special = 0
	}
}

// bestOrdinary returns the index of the best node that is not special at or below index i, or -1.
func (a *attempt) bestOrdinary(c *cell, i int) int {
	if i >= c.Len() {
		return -1
	}
	if a.nodes[c.slots[i]].specialIn != a.round {
		return i
	}
	left, right := a.bestOrdinary(c, 2*i+1), a.bestOrdinary(c, 2*i+2)
	if left < 0 || right >= 0 && c.Less(right, left) {
		return right
	}
	return left
}
