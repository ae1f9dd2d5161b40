package rest

import (
	"context"

	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/request"
)

// Call is what a hook knows of the request that it runs for.
type Call struct {
	Context  context.Context
	Registry *Registry
	// User is nil when the server writes on its own account.
	User        user.Info
	Namespace   string
	Name        string
	Subresource string
	DryRun      bool

	done []func(Outcome)
}

// Outcome is how an attempt at a write ended.
type Outcome int

// The outcomes.
const (
	Aborted   Outcome = iota // nothing was stored: refused, a lost race, no change, a dry run
	Committed                // it was stored
	Removed                  // it took the last finalizer off a deleted object, which is gone
	Unknown                  // etcd did not answer, and may have stored it
)

// Warn sends a warning to the client.
func (c *Call) Warn(text string) { request.Warn(c.Context, text) }

// OnDone runs f when this attempt at the write has ended. Context may have expired by then.
func (c *Call) OnDone(f func(Outcome)) { c.done = append(c.done, f) }

// OnAbort runs f if this attempt at the write ends with nothing stored.
func (c *Call) OnAbort(f func()) {
	c.OnDone(func(outcome Outcome) {
		if outcome == Aborted {
			f()
		}
	})
}

func (c *Call) finish(outcome Outcome) {
	for _, f := range c.done {
		f(outcome)
	}
	c.done = nil
}
