// Package flowcontrol is API Priority and Fairness: it bounds how much work is under way, and decides
// whose request waits.
//
// A FlowSchema sends a request to a priority level, which has its share of the server's seats. Within a
// level each flow (a user or a namespace) is dealt a few of the queues, and the queue that has had the
// least service goes next. So a flood fills only its own queues in its own level.
package flowcontrol

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	flowcontrolv1 "k8s.io/api/flowcontrol/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/rest"
)

const (
	bytesPerSeat = 100_000
	longestWait  = 15 * time.Second
	// longestStart ends the hold of a watch whose client does not read, before those who wait for its seats give up.
	longestStart = 10 * time.Second
)

var (
	schemaHeader = http.CanonicalHeaderKey(flowcontrolv1.ResponseHeaderMatchedFlowSchemaUID)
	levelHeader  = http.CanonicalHeaderKey(flowcontrolv1.ResponseHeaderMatchedPriorityLevelConfigurationUID)
)

// Options are the flags that bound concurrency.
type Options struct {
	fair              bool
	reading, mutating int
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.BoolVar(&o.fair, "enable-priority-and-fairness", true, "queue requests by FlowSchemas; if false, only refuse those beyond the two limits")
	flags.IntVar(&o.reading, "max-requests-inflight", 400, "seats for requests; with fairness, added to --max-mutating-requests-inflight")
	flags.IntVar(&o.mutating, "max-mutating-requests-inflight", 200, "seats for writes; with fairness, added to --max-requests-inflight")
}

// Controller lets requests in.
type Controller struct {
	options  Options
	registry *rest.Registry
	weigh    func(*request.Info) (bytes int64, local bool)
	schemas  atomic.Pointer[[]*schema] // by precedence; the last one matches everything

	mu     sync.Mutex // guards levels and everything in them
	levels map[string]*level
}

// New returns a controller that works by the given defaults until Run has read the cluster's own objects.
func New(o Options, reg *rest.Registry, schemas []*flowcontrolv1.FlowSchema, levels []*flowcontrolv1.PriorityLevelConfiguration) (*Controller, error) {
	if o.reading < 0 || o.mutating < 0 || o.fair && o.reading+o.mutating == 0 {
		return nil, errors.New("--max-requests-inflight and --max-mutating-requests-inflight must not be negative, nor both zero")
	}
	c := &Controller{options: o, registry: reg, weigh: reg.Weigh}
	if o.fair {
		c.configure(schemas, levels)
	} else {
		c.configureLimitsOnly()
	}
	return c, nil
}

// Admit waits for the request's turn. Unless it returns an error, the caller must call done afterwards.
// A watch holds its seats until it has sent its initial events. Any other request that stays open
// waits for its turn too, but holds no seat.
func (c *Controller) Admit(ctx context.Context, info *request.Info, header http.Header) (done func(), err error) {
	s := classify(*c.schemas.Load(), info)
	if s.uid != nil {
		header[schemaHeader], header[levelHeader] = s.uid, s.levelUID
	}
	seats, local := c.seatsFor(info)
	r := &ticket{schema: s, seats: seats, arrived: time.Now()}
	if reason := c.enter(ctx, r, info); reason != "" {
		metrics.rejected.WithLabelValues(s.name, s.level.name, reason).Inc()
		metrics.wait.WithLabelValues(s.name, s.level.name, "false").Observe(time.Since(r.arrived).Seconds())
		return nil, apierrors.NewTooManyRequests(fmt.Sprintf("too many requests at the priority level %q (%s): try again later", s.level.name, reason), 1)
	}
	m := s.metrics()
	m.start(r)
	info.Excuse(r.started.Sub(r.arrived))
	done = func() {
		took := time.Since(r.started)
		m.finish(r, took)
		c.mu.Lock()
		defer c.mu.Unlock()
		s.level.finish(r, took)
		c.dispatch()
	}
	if info.Verb == "watch" && local {
		release := sync.OnceFunc(done)
		stalled := time.AfterFunc(longestStart, release)
		info.Following = func() { stalled.Stop(); release() }
		return info.Following, nil
	}
	if info.LongRunning() {
		done()
		return func() {}, nil
	}
	return done, nil
}

// enter returns once r has its seats, or with the reason why it gets none.
func (c *Controller) enter(ctx context.Context, r *ticket, info *request.Info) (reason string) {
	l := r.schema.level
	c.mu.Lock()
	r.seats = min(r.seats, l.maxSeats)
	if len(l.waiting) == 0 && c.hasRoom(l, r.seats) {
		l.start(r, r.arrived)
		c.mu.Unlock()
		return ""
	}
	reason = l.enqueue(r, r.schema.flowOf(info))
	c.dispatch()
	c.mu.Unlock()
	if reason != "" {
		return reason
	}

	m := r.schema.metrics()
	m.queued.Inc()
	defer m.queued.Dec()
	limit := longestWait
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/4)
	}
	select {
	case <-r.granted:
	case <-time.After(limit):
		reason = "time-out"
	case <-ctx.Done():
		reason = "cancelled"
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !r.started.IsZero() {
		return ""
	}
	l.withdraw(r)
	c.dispatch() // it may have stood in the way of a narrower one
	return reason
}

// hasRoom reports whether a level can seat a request, on its own seats or on those that others have
// idle and may lend. A lender never waits to get its seats back: the server overshoots for that moment.
func (c *Controller) hasRoom(l *level, seats int) bool {
	if l.exempt || l.inUse+seats <= l.nominal || l.inUse == 0 && l.nominal > 0 {
		return true
	}
	if l.inUse+seats > l.nominal+l.mayBorrow {
		return false
	}
	spare := l.nominal - l.inUse
	for _, other := range c.levels {
		if other != l {
			spare += min(other.lendable, other.nominal-other.inUse)
		}
	}
	return seats <= spare
}

// dispatch starts every waiting request whose turn it is and for which there is room.
func (c *Controller) dispatch() {
	for _, l := range c.levels {
		for r := l.next(); r != nil && c.hasRoom(l, r.seats); r = l.next() {
			l.grant(r, time.Now())
		}
	}
}

// seatsFor charges a list, and the start of a watch, by its bytes. Only for those, and only of a resource
// that this server stores, does it report true.
func (c *Controller) seatsFor(info *request.Info) (seats int, local bool) {
	if !info.IsResource || info.Verb != "list" && info.Verb != "watch" {
		return 1, false
	}
	bytes, local := c.weigh(info)
	return 1 + int(min(bytes/bytesPerSeat, mostSeats)), local
}
