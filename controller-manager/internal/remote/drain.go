package remote

import (
	"context"
	"sync/atomic"
	"time"

	"kermo.dev/controller-manager/internal/api"
)

// Drain lets the writes that are under way at a clean stop get their answers. A request that is merely
// cancelled may still land after the next leader has counted, which would then create the same pods again.
type Drain struct {
	writes context.Context
	cut    atomic.Bool
}

// NewDrain returns the drain of a term that ends with leading. If stopping has ended by then, writes get
// patience to finish. If not, the lease was lost, and they are cancelled at once.
func NewDrain(leading, stopping context.Context, patience time.Duration) *Drain {
	writes, cancel := context.WithCancel(context.WithoutCancel(leading))
	context.AfterFunc(leading, func() {
		if stopping.Err() == nil {
			patience = 0
		}
		time.AfterFunc(patience, cancel)
	})
	return &Drain{writes: writes}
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
	version, err := s.Server.Do(s.drain.writes, write)
	if err != nil && s.drain.writes.Err() != nil {
		s.drain.cut.Store(true)
	}
	return version, err
}
