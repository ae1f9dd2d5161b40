package upgrade

import (
	"context"
	"fmt"
	"time"

	"kermo.dev/bootstrap/internal/retry"
)

// A Gate is what a component must pass after a change.
type Gate struct {
	// Settle is how long one and the same process must have been healthy.
	Settle  time.Duration
	Timeout time.Duration
}

// crashLimit is how many new processes may end before the version is taken to be broken. One may be
// bad luck, such as a port that its predecessor still held.
const crashLimit = 2

// pass calls look until the process that it names has stayed healthy.
func (g Gate) pass(ctx context.Context, look func(context.Context) (process string, err error)) error {
	var watched string
	var since time.Time
	return retry.Until(ctx, g.Timeout+g.Settle, func(ctx context.Context) error {
		process, err := look(ctx)
		if err != nil || since.IsZero() || process != watched {
			watched, since = process, time.Now()
		}
		if err != nil {
			since = time.Time{}
		} else if time.Since(since) < g.Settle {
			err = fmt.Errorf("it has not stayed healthy for %v", g.Settle)
		}
		return err
	})
}
