package watchcache

import (
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"
)

// historyAge is how long a change is kept while there is room.
const historyAge = 5 * time.Minute

// change is one write, as the history keeps it.
type change struct {
	revision int64
	at       time.Time
	entry    *Entry // nil for a deletion
	// old is nil for a creation. If no filter can tell it from entry it is entry, which lets the
	// real one go.
	old *Entry

	// gone is old at this revision, made for the first watcher that needs it.
	gone atomic.Pointer[Entry]
}

func newChange(old, entry *Entry, revision int64, now time.Time) *change {
	if old != nil && entry != nil && old.Labels == entry.Labels && old.Fields == entry.Fields {
		old = entry
	}
	return &change{revision: revision, at: now, entry: entry, old: old}
}

func (c *change) cost() int64 {
	cost := 256
	if c.entry != nil {
		cost += len(c.entry.Wire)
	}
	if c.old != nil && c.old != c.entry {
		cost += len(c.old.Wire)
	}
	return int64(cost)
}

// history is the recent changes of one resource. Each has a position, which never changes.
type history struct {
	changes []*change
	first   int64 // the position of changes[0]
	floor   int64 // every change after this revision is here
	bytes   atomic.Int64
	past    past
}

func (h *history) end() int64 { return h.first + int64(len(h.changes)) }

// after returns the position of the first change after a revision.
func (h *history) after(revision int64) int64 {
	return h.first + int64(sort.Search(len(h.changes), func(i int) bool { return h.changes[i].revision > revision }))
}

func (h *history) add(c *change, budget *Budget) (position int64) {
	h.changes = append(h.changes, c)
	h.bytes.Add(c.cost())
	budget.used.Add(c.cost())
	return h.end() - 1
}

// drop forgets the n oldest changes.
func (h *history) drop(n int, budget *Budget) {
	if n == 0 {
		return
	}
	var freed int64
	for _, c := range h.changes[:n] {
		freed += c.cost()
	}
	h.bytes.Add(-freed)
	budget.used.Add(-freed)
	h.floor, h.past = h.changes[n-1].revision, past{}
	h.first += int64(n)
	h.changes = slices.Clone(h.changes[n:]) // watchers may be reading the old slice
}

func (h *history) reset(floor int64, budget *Budget) {
	h.drop(len(h.changes), budget)
	h.floor, h.past = floor, past{}
}

// prepend adds all changes between an earlier floor and the present one.
func (h *history) prepend(changes []*change, floor int64, budget *Budget) {
	for _, c := range changes {
		h.bytes.Add(c.cost())
		budget.used.Add(c.cost())
	}
	h.changes, h.first, h.floor = slices.Concat(changes, h.changes), h.first-int64(len(changes)), floor
}

// expire drops old changes, and the snapshots of paged lists that nobody has continued.
func (c *Cache) expire(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes := c.history.changes
	c.history.drop(sort.Search(len(changes), func(i int) bool { return now.Sub(changes[i].at) < historyAge }), c.Budget)
	c.paged = slices.DeleteFunc(c.paged, func(s snapshot) bool { return now.Sub(s.taken) > snapshotAge })
	c.expected.Clear() // writes that the feed missed during an outage
}

// Budget bounds the bytes that the histories of all resources hold together.
type Budget struct {
	limit int64
	used  atomic.Int64

	mu     sync.Mutex
	caches []*Cache
}

// NewBudget returns a budget of limit bytes.
func NewBudget(limit int64) *Budget { return &Budget{limit: limit} }

func (b *Budget) join(c *Cache) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.caches = append(b.caches, c)
}

func (b *Budget) leave(c *Cache) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.caches = slices.DeleteFunc(b.caches, func(other *Cache) bool { return other == c })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.history.reset(c.revision, b)
}

// enforce shortens the largest history until all fit, so that a busy resource cannot crowd out a quiet one.
func (b *Budget) enforce() {
	if b.used.Load() <= b.limit {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.used.Load() > b.limit {
		largest := slices.MaxFunc(b.caches, func(x, y *Cache) int { return int(x.history.bytes.Load() - y.history.bytes.Load()) })
		largest.mu.Lock()
		largest.history.drop((len(largest.history.changes)+15)/16, b)
		largest.mu.Unlock()
	}
}
