package remote

import (
	"context"
	"sync/atomic"
	"time"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/staging/leader"
)

// longestDrain is how long a clean stop waits for the writes that are under way.
const longestDrain = 15 * time.Second

// Drain ties writes to a leader's term. None is sent without the lease, and those under way are cancelled
// when it is lost. At a clean stop they get their answers: a request that is merely cancelled may still
// land after the next leader has counted, which would then create the same pods again.
type Drain struct {
	term   leader.Term
	writes context.Context
	cut    atomic.Bool
}

// NewDrain takes the context that leader.Run gave to its work.
func NewDrain(leading context.Context) *Drain {
	term := leader.TermOf(leading)
	writes, cancel := context.WithCancel(term.Held)
	context.AfterFunc(leading, func() { time.AfterFunc(longestDrain, cancel) })
	return &Drain{term: term, writes: writes}
}

// Guard returns a server whose writes go through the drain.
func (d *Drain) Guard(server api.Server) api.Server { return drained{server, d} }

// Cut reports whether a write was cancelled before its answer came.
func (d *Drain) Cut() bool { return d.cut.Load() }

type drained struct {
	api.Server
	drain *Drain
}

func (s drained) Do(ctx context.Context, write api.Write) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	if !s.drain.term.Valid() {
		return "", leader.ErrLost
	}
	version, err := s.Server.Do(s.drain.writes, write)
	if err != nil && s.drain.writes.Err() != nil {
		s.drain.cut.Store(true)
	}
	return version, err
}
