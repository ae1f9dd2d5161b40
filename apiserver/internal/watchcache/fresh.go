package watchcache

import (
	"context"
	"sync"
	"time"

	"kermo.dev/apiserver/internal/store"
)

const (
	// etcd drops a progress request while the watch lags, so it is repeated.
	progressPeriod = 25 * time.Millisecond
	catchUpTimeout = 3 * time.Second
)

// waitable is a revision that can be waited for.
type waitable struct {
	mu       sync.Mutex
	revision int64
	changed  chan struct{} // nil while nobody waits
}

func (w *waitable) set(revision int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.revision = revision
	if w.changed != nil {
		close(w.changed)
		w.changed = nil
	}
}

// until returns nil if the revision is reached, and otherwise a channel that closes on the next change.
func (w *waitable) until(revision int64) <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.revision >= revision {
		return nil
	}
	if w.changed == nil {
		w.changed = make(chan struct{})
	}
	return w.changed
}

// CatchUp waits until the cache and its observers have seen every write acknowledged before the call.
func (c *Cache) CatchUp(ctx context.Context) error {
	if err := c.Loaded(ctx); err != nil {
		return err
	}
	present, err := c.Store.Revision(ctx)
	if err != nil {
		return err
	}
	if !c.reach(ctx, present) {
		return store.Unavailable("this apiserver's cache of " + c.Store.FullKey(c.Prefix) + " lags behind etcd")
	}
	return nil
}

// reach reports whether the cache comes to a revision within a few seconds.
func (c *Cache) reach(ctx context.Context, revision int64) bool {
	changed := c.settled.until(revision)
	if changed == nil {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	ask := time.NewTimer(0)
	defer ask.Stop()
	for ; changed != nil; changed = c.settled.until(revision) {
		select {
		case <-changed:
		case <-ask.C:
			if watch := c.feed.Load(); watch != nil {
				watch.RequestProgress()
			}
			ask.Reset(progressPeriod)
		case <-ctx.Done():
			return false
		}
	}
	return true
}
