package core

import (
	"cmp"
	"container/heap"
	"time"

	"kermo.dev/scheduler/internal/place"
)

// A stage is where a pod is on its way to a node.
type stage uint8

const (
	idle       stage = iota // bound, terminating, or another scheduler's
	gated                   // held back by scheduling gates
	active                  // to be tried, by priority
	backingOff              // to be tried when its back-off is over, or when no pod is active
	failing                 // to be tried when its back-off is over: a call to the API failed
	waiting                 // fits nowhere; to be tried when something helps, or after a long time
	binding                 // has room reserved, until the outcome of its binding is known
	stageCount
)

// A line is a heap of the pods in one stage.
type line struct {
	entries []*entry
	before  func(a, b *entry) bool
}

func byPriority(a, b *entry) bool {
	return cmp.Or(cmp.Compare(b.Priority(), a.Priority()), a.queued.Compare(b.queued), cmp.Compare(a.number, b.number)) < 0
}

func byDue(a, b *entry) bool { return a.due.Before(b.due) }

func (l *line) Len() int           { return len(l.entries) }
func (l *line) Less(i, j int) bool { return l.before(l.entries[i], l.entries[j]) }

func (l *line) Swap(i, j int) {
	l.entries[i], l.entries[j] = l.entries[j], l.entries[i]
	l.entries[i].index, l.entries[j].index = i, j
}

func (l *line) Push(e any) {
	e.(*entry).index = len(l.entries)
	l.entries = append(l.entries, e.(*entry))
}

func (l *line) Pop() any {
	last := len(l.entries) - 1
	l.entries[last], l.entries = nil, l.entries[:last]
	return nil
}

// A crowd is waiting pods for which every change has the same meaning.
type crowd struct {
	shape   *place.Shape
	nominee *entry // a nominated pod is a crowd of its own
}

type members map[*entry]struct{}

type queue struct {
	lines  [stageCount]*line // nil for the stages that have no order
	sizes  [stageCount]int
	crowds [place.AudienceCount]map[crowd]members // a crowd has the same members in each of its audiences
}

func newQueue() queue {
	q := queue{lines: [stageCount]*line{active: {before: byPriority}, backingOff: {before: byDue}, failing: {before: byDue}, waiting: {before: byDue}}}
	for audience := range q.crowds {
		q.crowds[audience] = map[crowd]members{}
	}
	return q
}

// move puts a pod in a stage. due is when it leaves that stage at the latest, if time can end it.
func (q *queue) move(e *entry, to stage, due time.Time) {
	if l := q.lines[e.stage]; l != nil {
		heap.Remove(l, e.index)
	}
	if e.stage == waiting {
		q.leaveCrowd(e)
	}
	q.sizes[e.stage]--
	e.stage, e.due, e.crowd = to, due, crowd{}
	q.sizes[to]++
	if l := q.lines[to]; l != nil {
		heap.Push(l, e)
	}
	if to == waiting {
		q.joinCrowd(e)
	}
}

func (q *queue) joinCrowd(e *entry) {
	if e.crowd.shape = e.Shape(); e.Nominated() != "" {
		e.crowd.nominee = e
	}
	others := q.crowds[place.Everyone][e.crowd]
	if others == nil {
		others = members{}
		for audience := range place.AudienceCount {
			if e.Shape().In(audience) {
				q.crowds[audience][e.crowd] = others
			}
		}
	}
	others[e] = struct{}{}
}

func (q *queue) leaveCrowd(e *entry) {
	others := q.crowds[place.Everyone][e.crowd]
	if delete(others, e); len(others) == 0 {
		for _, crowds := range q.crowds {
			delete(crowds, e.crowd)
		}
	}
}

func (q *queue) first(s stage) *entry {
	if l := q.lines[s]; l.Len() > 0 {
		return l.entries[0]
	}
	return nil
}

var timedStages = []stage{backingOff, failing, waiting}

// next returns the pod to try now, or nil.
func (q *queue) next(now time.Time) *entry {
	for _, s := range timedStages {
		for e := q.first(s); e != nil && !e.due.After(now); e = q.first(s) {
			q.move(e, active, time.Time{})
		}
	}
	// Back-off keeps hopeless pods from starving others. With nobody to starve, all that back off
	// become active together, so that the room they were woken for goes by priority.
	if q.first(active) == nil {
		for e := q.first(backingOff); e != nil; e = q.first(backingOff) {
			q.move(e, active, time.Time{})
		}
	}
	return q.first(active)
}

// nextDue returns when time alone will next make a pod active, or the zero time.
func (q *queue) nextDue() (due time.Time) {
	for _, s := range timedStages {
		if e := q.first(s); e != nil && (due.IsZero() || e.due.Before(due)) {
			due = e.due
		}
	}
	return due
}
