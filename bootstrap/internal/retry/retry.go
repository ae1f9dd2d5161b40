// Package retry waits for a condition, and on giving up says what was still wrong.
package retry

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	interval       = 200 * time.Millisecond
	attemptTimeout = 15 * time.Second
)

type final struct{ error }

// Final marks a failure that waiting will not cure.
func Final(err error) error { return final{err} }

// Until calls attempt until it succeeds, fails for good, or the time is up.
func Until(ctx context.Context, timeout time.Duration, attempt func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var last error
	for {
		one, cancelOne := context.WithTimeout(limited, attemptTimeout)
		err := attempt(one)
		cancelOne()
		var stop final
		if err == nil {
			return nil
		} else if errors.As(err, &stop) {
			return stop.error
		}
		// An attempt that the deadline cut short says less than the one before it.
		if last == nil || limited.Err() == nil {
			last = err
		}
		select {
		case <-limited.Done():
			if ctx.Err() != nil {
				return fmt.Errorf("interrupted: %w", last)
			}
			return fmt.Errorf("gave up after %v: %w", timeout, last)
		case <-time.After(interval):
		}
	}
}
