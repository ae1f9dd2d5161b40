package watchcache

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/apiserver/internal/store"
)

// storedStream is a watch on an uncached resource: one etcd watch of its own.
type storedStream struct {
	cache    *Cache
	filter   Filter
	watch    *store.Watch
	complete int64
	cancel   context.CancelFunc
}

func (c *Cache) watchStored(ctx context.Context, filter Filter, after int64) Stream {
	ctx, cancel := context.WithCancel(ctx)
	c.watching.Add(1)
	return &storedStream{
		cache: c, filter: filter, complete: after, cancel: cancel,
		watch: c.Store.Watch(ctx, c.Prefix+filter.scope(), after, true),
	}
}

func (s *storedStream) Next(ctx context.Context, tick <-chan time.Time) ([]Event, int64, error) {
	for {
		changes, revision, err := s.watch.Next(tick)
		switch {
		case errors.Is(err, store.ErrCompacted):
			return nil, 0, s.expired()
		case err != nil:
			return nil, 0, errors.Join(ErrInterrupted, ctx.Err())
		case revision == 0:
			s.watch.RequestProgress() // for the next bookmark
			return nil, s.complete, nil
		}
		var events []Event
		for _, change := range changes {
			event, err := s.eventOf(ctx, change)
			if err != nil {
				return nil, 0, err
			}
			if event.Type != "" {
				events = append(events, event)
			}
		}
		s.complete = max(s.complete, revision)
		if len(events) > 0 {
			return events, 0, nil
		}
	}
}

func (s *storedStream) expired() error {
	return apierrors.NewResourceExpired(fmt.Sprintf("too old resource version: %d (etcd has compacted it)", s.complete))
}

func (s *storedStream) eventOf(ctx context.Context, change store.Change) (event Event, err error) {
	var old *Entry
	if old, event.Entry, err = s.cache.sidesOf(ctx, change); errors.Is(err, store.ErrCompacted) {
		return event, s.expired()
	} else if err != nil {
		return event, err
	}
	if event.Type = s.filter.eventType(old, event.Entry); event.Type == watch.Deleted {
		event.Entry, err = s.cache.Codec.Restamp(old, change.Revision)
	}
	return event, err
}

// sidesOf returns the entries before and after a change that came with its previous record. Either may be nil.
func (c *Cache) sidesOf(ctx context.Context, change store.Change) (old, entry *Entry, err error) {
	if !change.Created {
		if change.Previous == nil {
			return nil, nil, store.ErrCompacted
		}
		if old, err = c.EntryOf(ctx, *change.Previous); err != nil {
			return nil, nil, err
		}
	}
	if !change.Deleted {
		entry, err = c.EntryOf(ctx, change.Record)
	}
	return old, entry, err
}

func (s *storedStream) Stop() {
	s.cancel()
	s.cache.watching.Add(-1)
}
