package kube

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"
)

// A Conn uses one server at a time, the configured one if it can. Trouble with a request only raises
// a doubt, since a webhook or an aggregated API may be the cause. /readyz settles it: the Conn moves
// if its server does not say that it is ready, and another does.
const (
	slowAfter    = time.Second             // without an answer raises a doubt
	headStart    = 1500 * time.Millisecond // that the server in use has on the others
	probeTimeout = 4 * time.Second
	roundPause   = 500 * time.Millisecond // the least time between two rounds of probes
	homeInterval = time.Minute            // between two looks at the configured server, while on another
	maxMoves     = 2                      // of one request

	// Pings find the silence on a connection that carries only watches.
	eagerPingAfter, eagerPingTimeout = 2 * time.Second, 3 * time.Second
)

type failover struct {
	servers *serverList

	mu         sync.Mutex
	round      chan struct{} // closed when the round under way is over; nil if none is
	lastRound  time.Time
	lookedHome time.Time
}

// sendFailingOver sends a request again after a move, unless it is a write that may have arrived.
func (c *Conn) sendFailingOver(ctx context.Context, r Request) (*http.Response, error) {
	for moves := 0; ; moves++ {
		via := c.route.Load()
		if via.address != "" {
			c.lookHome(ctx, via)
		}
		var connected atomic.Bool
		trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
		slow := time.AfterFunc(slowAfter, func() { c.doubt(ctx, via) })
		resp, err := c.sendVia(httptrace.WithClientTrace(ctx, trace), via, r)
		slow.Stop()
		if err == nil && resp.StatusCode < http.StatusInternalServerError || errors.Is(ctx.Err(), context.Canceled) {
			return resp, err
		}
		settled := c.doubt(ctx, via)
		if err == nil || r.Method != http.MethodGet && connected.Load() || moves == maxMoves {
			return resp, err
		}
		if settled != nil {
			select {
			case <-settled:
			case <-ctx.Done():
			}
		}
		if ctx.Err() != nil || c.route.Load() == via {
			return nil, err
		}
	}
}

// doubt starts a round of probes, or joins the one under way, and returns a channel that is closed
// at its end. It returns nil if the Conn has left that route already.
func (c *Conn) doubt(ctx context.Context, via *route) <-chan struct{} {
	f := c.failover
	f.mu.Lock()
	defer f.mu.Unlock()
	if c.route.Load() != via {
		return nil
	}
	if f.round == nil {
		f.round = make(chan struct{})
		notBefore := f.lastRound.Add(roundPause)
		go func() {
			// The context's values may hold the identity to send.
			c.reconsider(context.WithoutCancel(ctx), via, notBefore)
			f.mu.Lock()
			defer f.mu.Unlock()
			close(f.round)
			f.round, f.lastRound = nil, time.Now()
		}()
	}
	return f.round
}

// alternatives returns the addresses of all servers but that of a route.
func (c *Conn) alternatives(to *route) (addresses []string) {
	if to.address != "" {
		addresses = append(addresses, "")
	}
	for _, address := range c.failover.servers.all() {
		if address != to.address && address != c.server.Host {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// reconsider moves to the first other server that is ready, unless the one in use says so before it.
func (c *Conn) reconsider(ctx context.Context, inUse *route, notBefore time.Time) {
	others := c.alternatives(inUse)
	if len(others) == 0 {
		return
	}
	time.Sleep(time.Until(notBefore))
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	type answer struct {
		from   *route
		health health
	}
	answers, awaited := make(chan answer, len(others)+1), 0
	ask := func(r *route) {
		awaited++
		go func() { answers <- answer{r, c.probe(ctx, r)} }()
	}
	ask(inUse)
	select {
	case a := <-answers:
		if a.health == ready {
			return
		}
		answers <- a
	case <-time.After(headStart):
	}
	for _, address := range others {
		r, err := c.newRoute(address)
		if err != nil {
			zap.L().Warn("cannot try another API server", zap.Error(err))
			continue
		}
		ask(r)
		defer c.abandonUnlessInUse(r)
	}
	for left := silent; awaited > 0; awaited-- {
		switch a := <-answers; {
		case a.health == ready:
			if a.from != inUse {
				c.move(inUse, a.from, left)
			}
			return
		case a.from == inUse:
			left = a.health
		}
	}
}

// lookHome returns to the configured server, in the background, if it is time to look and it is ready.
func (c *Conn) lookHome(ctx context.Context, inUse *route) {
	f := c.failover
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.lookedHome) < homeInterval {
		return
	}
	f.lookedHome = time.Now()
	go func() {
		home, err := c.newRoute("")
		if err != nil {
			zap.L().Warn("cannot try the configured API server", zap.Error(err))
			return
		}
		defer c.abandonUnlessInUse(home)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeTimeout)
		defer cancel()
		if c.probe(ctx, home) == ready {
			c.move(inUse, home, ready)
		}
	}()
}

func (c *Conn) abandonUnlessInUse(r *route) {
	if c.route.Load() != r {
		r.abandon()
	}
}

func (c *Conn) move(from, to *route, left health) {
	f := c.failover
	f.mu.Lock()
	defer f.mu.Unlock()
	if !c.route.CompareAndSwap(from, to) {
		return
	}
	f.lookedHome = time.Now()
	zap.L().Info("turned to another API server", zap.String("from", from.base), zap.String("state", string(left)), zap.String("to", to.base))
	if left == silent {
		from.abandon()
	} else {
		from.retire()
	}
}

type health string

const (
	ready   health = "ready"
	unready health = "not ready" // or not listening; it may still finish what it has begun
	silent  health = "silent"
)

func (c *Conn) probe(ctx context.Context, r *route) health {
	resp, err := c.sendVia(ctx, r, Request{Method: http.MethodGet, Path: "/readyz", Accept: "*/*"})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return unready
	} else if err != nil {
		return silent
	}
	defer resp.Body.Close()
	_, _ = io.Copy(io.Discard, resp.Body) // the status code has told the outcome
	// A server that refuses the question is at least answering.
	if resp.StatusCode >= http.StatusInternalServerError || resp.StatusCode == http.StatusTooManyRequests {
		return unready
	}
	return ready
}
