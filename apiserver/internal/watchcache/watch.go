package watchcache

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"
)

// maxBatch bounds the changes that a watcher holds on to while its client reads.
const maxBatch = 256

// ErrInterrupted ends a watch that has missed nothing so far: its client can resume it.
var ErrInterrupted = errors.New("the cache has lost contact with etcd")

// Event is one change as a watcher sees it.
type Event struct {
	Type  watch.EventType
	Entry *Entry
}

// Stream is an open watch.
type Stream interface {
	// Next waits for events. When tick fires it returns none, and a revision up to which the
	// stream is complete, for a bookmark. The events are good until the next call.
	Next(ctx context.Context, tick <-chan time.Time) (events []Event, complete int64, err error)
	Stop()
}

// Watcher is a cursor on the history.
type Watcher struct {
	cache  *Cache
	filter Filter
	term   term  // what all objects that it selects have in common; the zero term if nothing
	after  int64 // changes up to this revision are not for it
	wake   chan struct{}
	events []Event

	// next is the position of the first change to look at, or idle: none that concerns it has come
	// since it last looked. So a watcher is not left behind by changes that are not for it.
	// The feed writes these under the cache's lock, the watcher under the read lock.
	next  int64
	crowd int // how many watchers the same change woke
	ended error
}

const idle = math.MinInt64

// Watch opens a stream of the changes after a revision.
func (c *Cache) Watch(ctx context.Context, filter Filter, after int64) (Stream, error) {
	if c.Uncached {
		return c.watchStored(ctx, filter, after), nil
	}
	if err := c.Tried(ctx); err != nil {
		return nil, err
	}
	c.recall(ctx, after)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.outage != nil {
		return nil, c.outage
	}
	w := &Watcher{cache: c, filter: filter, term: c.termOf(&filter), after: after, wake: make(chan struct{}, 1), next: c.history.after(after)}
	if after < c.history.floor {
		w.ended = expired(after, c.history.floor)
	}
	if c.watchers[w.term] == nil {
		c.watchers[w.term] = map[*Watcher]struct{}{}
	}
	c.watchers[w.term][w] = struct{}{}
	c.watching.Add(1)
	return w, nil
}

// Revision returns the revision that the cache stands at, or 0 if it holds nothing.
func (c *Cache) Revision() int64 {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.revision
}

func expired(asked, oldest int64) error {
	return apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %d (%d)", asked, oldest))
}

func (c *Cache) termOf(filter *Filter) term {
	for _, field := range []string{NameField, c.IndexField} {
		if value, ok := filter.pinned(field); ok {
			return term{key: field, value: value}
		}
	}
	if filter.Namespace != "" {
		return term{key: NamespaceField, value: filter.Namespace}
	}
	return term{}
}

// wakeWatchers wakes those whom a change concerns.
func (c *Cache) wakeWatchers(change *change, position int64) {
	if len(c.watchers) == 0 {
		return
	}
	wake := func(t term) {
		group := c.watchers[t]
		for w := range group {
			if w.next == idle && w.filter.eventType(change.old, change.entry) != "" {
				w.next, w.crowd = position, len(group)
				w.signal()
			}
		}
	}
	wake(term{})
	for i, entry := range []*Entry{change.entry, change.old} {
		if entry == nil || i == 1 && entry == change.entry {
			continue
		}
		for _, field := range []string{NameField, NamespaceField, c.IndexField} {
			if field != "" {
				wake(term{key: field, value: entry.field(field)})
			}
		}
	}
}

func (c *Cache) endWatchers(cause error) {
	for _, group := range c.watchers {
		for w := range group {
			w.ended = cause
			w.signal()
		}
	}
}

func (w *Watcher) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// eventType says what a change from old to entry looks like through the filter: "" if nothing.
func (f *Filter) eventType(old, entry *Entry) watch.EventType {
	is := entry != nil && f.matches(entry)
	was := is
	if old != entry {
		was = old != nil && f.matches(old)
	}
	switch {
	case is && was:
		return watch.Modified
	case is:
		return watch.Added
	case was:
		return watch.Deleted
	}
	return ""
}

// Next implements Stream.
func (w *Watcher) Next(ctx context.Context, tick <-chan time.Time) ([]Event, int64, error) {
	clear(w.events)
	for ticked := false; ; {
		changes, complete, crowd, err := w.take()
		if err != nil {
			return nil, 0, err
		}
		if len(changes) > 0 {
			if err := w.filterChanges(changes); err != nil || len(w.events) > 0 {
				return w.events, 0, err
			}
			continue
		}
		if ticked {
			return nil, complete, nil
		}
		pause(ctx, crowd)
		select {
		case <-w.wake:
		case <-tick:
			ticked = true
		case <-ctx.Done():
			return nil, 0, ctx.Err()
		}
	}
}

// pause lets changes gather after a delivery to many watchers. A flush costs far more than an
// event in it, so this bounds the processor time of a fan-out. A lone change is not delayed.
func pause(ctx context.Context, crowd int) {
	if crowd < 50 {
		return
	}
	select {
	case <-time.After(min(time.Duration(crowd)*100*time.Microsecond, 100*time.Millisecond)):
	case <-ctx.Done():
	}
}

// take moves the cursor over the next changes. If there are none, the watcher is complete up to
// the revision returned.
func (w *Watcher) take() (changes []*change, complete int64, crowd int, err error) {
	c := w.cache
	c.mu.RLock()
	defer c.mu.RUnlock()
	h := &c.history
	switch {
	case w.ended != nil:
		return nil, 0, 0, w.ended
	case w.next != idle && w.next < h.first:
		return nil, 0, 0, expired(w.after, h.floor)
	case w.next == idle || w.next == h.end():
		crowd, w.crowd, w.next = w.crowd, 0, idle
		return nil, max(c.revision, w.after), crowd, nil
	}
	changes = h.changes[w.next-h.first:]
	changes = changes[:min(len(changes), maxBatch)]
	w.next += int64(len(changes))
	if w.next == h.end() && w.crowd < 50 {
		w.next = idle
	}
	return changes, 0, 0, nil
}

func (w *Watcher) filterChanges(changes []*change) error {
	w.events = w.events[:0]
	for _, change := range changes {
		event := Event{Type: w.filter.eventType(change.old, change.entry), Entry: change.entry}
		if event.Type == "" || change.revision <= w.after {
			continue
		}
		if event.Type == watch.Deleted {
			if event.Entry = change.gone.Load(); event.Entry == nil {
				var err error
				if event.Entry, err = w.cache.Codec.Restamp(change.old, change.revision); err != nil {
					return err
				}
				change.gone.Store(event.Entry)
			}
		}
		w.events = append(w.events, event)
	}
	return nil
}

// Stop implements Stream.
func (w *Watcher) Stop() {
	c := w.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if delete(c.watchers[w.term], w); len(c.watchers[w.term]) == 0 {
		delete(c.watchers, w.term)
	}
	c.watching.Add(-1)
}
