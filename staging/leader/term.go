package leader

import (
	"context"
	"sync/atomic"
	"time"
)

// A Term is one unbroken time as the leader.
type Term struct {
	// Held ends when the lease is lost, but not when the daemon is told to stop. Work that is allowed
	// to finish after a stop runs under it.
	Held context.Context
	// Usurped is set if the previous leader did not release the lease. It has stopped sending by now,
	// but what it sent may still be under way in an API server.
	Usurped bool

	validUntil *atomic.Pointer[time.Time]
}

type termKey struct{}

// TermOf returns the term of the context that Run gave to work. Without an election it never ends.
func TermOf(ctx context.Context) Term {
	if term, ok := ctx.Value(termKey{}).(Term); ok {
		return term
	}
	return Term{Held: context.WithoutCancel(ctx)}
}

// Valid reports whether the lease is held at this instant. Unlike Held it reads the clock, so it is
// right also in a process that has just woken from a long pause and whose timers have yet to fire.
func (t Term) Valid() bool {
	return t.Held.Err() == nil && (t.validUntil == nil || time.Now().Before(*t.validUntil.Load()))
}
