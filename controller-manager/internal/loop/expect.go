package loop

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
)

// patience is how long the shell waits for a cache before it asks the apiserver what to wait for.
const patience = 10 * time.Second

// expectation is a write that a cache has yet to show.
type expectation struct {
	ref   api.Ref
	store *cache.Store
	// shown tests the cache. It is nil while the outcome of the write is unknown.
	shown   func() bool
	since   time.Time
	watched bool
	dropped atomic.Bool
}

// expect returns what to wait for after a write, or nil if it is known to have changed nothing that is cached.
func (c *Controller) expect(o outcome) *expectation {
	store := c.env.Caches.Store(o.Resource.GroupResource())
	if store == nil || !store.IsSynced() || o.Name == "" {
		return nil
	}
	e := &expectation{ref: o.Ref, store: store, since: c.env.Now()}
	moved := func() bool {
		obj := store.Get(o.Namespace, o.Name)
		return obj == nil || obj.GetResourceVersion() != o.Seen.GetResourceVersion()
	}
	switch {
	case o.Seen != nil && (apierrors.IsConflict(o.err) || apierrors.IsNotFound(o.err)):
		e.shown = moved
	case o.err != nil:
		if refused(o.err) && !apierrors.IsAlreadyExists(o.err) {
			return nil
		}
	case o.Verb == api.Delete && o.Seen.GetDeletionTimestamp() != nil:
		// A second deletion may or may not change the object. Ask.
	case o.Verb == api.Delete:
		e.shown = func() bool {
			obj := store.Get(o.Namespace, o.Name)
			return obj == nil || obj.GetUID() != o.Seen.GetUID() || obj.GetDeletionTimestamp() != nil && moved()
		}
	case o.Seen != nil && o.resourceVersion == o.Seen.GetResourceVersion():
		return nil
	default:
		revision := cache.Revision(o.resourceVersion)
		e.shown = func() bool { return store.Reached(revision) }
	}
	return e
}

// refused reports whether an error proves that the write was not made.
func refused(err error) bool {
	var status apierrors.APIStatus
	return errors.As(err, &status) && status.Status().Code >= http.StatusBadRequest &&
		status.Status().Code < http.StatusInternalServerError && status.Status().Code != http.StatusRequestTimeout
}

// catchUp reports whether the caches show the key's last writes. If not, the key is queued once they do.
func (c *Controller) catchUp(ctx context.Context, key api.Ref, state *keyState) (bool, error) {
	for ; len(state.pending) > 0; state.pending = state.pending[1:] {
		e := state.pending[0]
		if c.env.Caches.Store(e.ref.Resource.GroupResource()) != e.store {
			continue // the type is no longer served
		}
		if e.shown == nil || !e.shown() && c.env.Now().Sub(e.since) >= patience {
			fresh, err := c.resolve(ctx, e)
			if err != nil {
				return false, err
			}
			e.dropped.Store(true)
			e, state.pending[0] = fresh, fresh
		}
		if !e.shown() {
			c.enqueueWhenShown(key, state)
			c.env.Queue.AddAfter(key, patience)
			return false, nil
		}
	}
	return true, nil
}

// resolve reads an object live, and expects the cache to be at least as new as that.
func (c *Controller) resolve(ctx context.Context, e *expectation) (*expectation, error) {
	live, err := api.Lookup(ctx, c.env.Server, e.ref)
	if err != nil {
		return nil, fmt.Errorf("finding out what became of a write to %s: %w", e.ref, err)
	}
	fresh := &expectation{ref: e.ref, store: e.store, since: c.env.Now()}
	fresh.shown = func() bool { return e.store.Get(e.ref.Namespace, e.ref.Name) == nil }
	if live != nil {
		revision := cache.Revision(live.ResourceVersion)
		fresh.shown = func() bool { return e.store.Reached(revision) }
	}
	return fresh, nil
}

// enqueueWhenShown queues the key when the last pending write shows, which as a rule is when all do.
func (c *Controller) enqueueWhenShown(key api.Ref, state *keyState) {
	for _, e := range slices.Backward(state.pending) {
		if e.shown == nil {
			c.env.Queue.AddAfter(key, firstRetry)
			return
		}
		if e.shown() {
			continue
		}
		if !e.watched {
			e.watched = true
			e.store.Until(func() bool {
				done := e.dropped.Load() || e.shown()
				if done {
					c.Enqueue(key)
				}
				return done
			})
		}
		return
	}
	c.Enqueue(key)
}
