package flowcontrol

import (
	"slices"
	"time"

	"k8s.io/apiserver/pkg/util/shufflesharding"
)

// A request is charged this much a seat when it starts, and what it really took when it ends.
const estimatedTime = 3 * time.Millisecond

// A ticket is one request's claim on seats.
type ticket struct {
	schema           *schema
	seats            int
	arrived, started time.Time
	queue            *queue        // nil if it never waited
	granted          chan struct{} // closed when its wait is over
}

type queue struct {
	tickets []*ticket
	seats   int           // that its tickets wait for
	served  time.Duration // seat-time
}

// A level is one priority level's seats and queues. It has no clock and no lock of its own.
//
// Invariants: waiting holds exactly the queues that have tickets, and none of them has been served
// less than floor, so a flow cannot save up service while it is idle.
type level struct {
	name string
	limits

	inUse   int
	queues  map[int]*queue
	waiting []*queue
	floor   time.Duration
}

type limits struct {
	exempt                       bool
	nominal, lendable, mayBorrow int
	maxSeats                     int                     // of one request
	dealer                       *shufflesharding.Dealer // nil if the level does not queue
	queueLength                  int
}

func (l *level) start(r *ticket, now time.Time) {
	l.inUse += r.seats
	r.started = now
}

func (l *level) finish(r *ticket, took time.Duration) {
	l.inUse -= r.seats
	if q := r.queue; q != nil {
		q.served = max(q.served+time.Duration(r.seats)*(took-estimatedTime), l.floor)
	}
}

// enqueue puts r in the shortest queue of its flow's hand, or says why it cannot.
func (l *level) enqueue(r *ticket, flow uint64) (reason string) {
	if l.dealer == nil {
		return "concurrency-limit"
	}
	var shortest *queue
	l.dealer.Deal(flow, func(index int) {
		if l.queues[index] == nil {
			l.queues[index] = &queue{}
		}
		if q := l.queues[index]; shortest == nil || q.seats < shortest.seats {
			shortest = q
		}
	})
	if len(shortest.tickets) >= l.queueLength {
		return "queue-full"
	}
	if len(shortest.tickets) == 0 {
		shortest.served = max(shortest.served, l.floor)
		l.waiting = append(l.waiting, shortest)
	}
	r.queue, r.granted = shortest, make(chan struct{})
	shortest.tickets = append(shortest.tickets, r)
	shortest.seats += r.seats
	return ""
}

// next returns the ticket whose turn it is, or nil.
func (l *level) next() *ticket {
	var least *queue
	for _, q := range l.waiting {
		if least == nil || q.served < least.served {
			least = q
		}
	}
	if least == nil {
		return nil
	}
	return least.tickets[0]
}

// grant starts the ticket that next returned.
func (l *level) grant(r *ticket, now time.Time) {
	l.floor = r.queue.served
	r.queue.served += time.Duration(r.seats) * estimatedTime
	l.withdraw(r)
	l.start(r, now)
	close(r.granted)
}

func (l *level) withdraw(r *ticket) {
	q := r.queue
	q.tickets = slices.DeleteFunc(q.tickets, func(other *ticket) bool { return other == r })
	if q.seats -= r.seats; len(q.tickets) == 0 {
		l.waiting = slices.DeleteFunc(l.waiting, func(other *queue) bool { return other == q })
	}
}
