package watchcache

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/store"
)

const (
	upkeepPeriod = 30 * time.Second
	minRetry     = 50 * time.Millisecond
	maxRetry     = 2 * time.Second
)

var (
	errRewound = errors.New("etcd is at an older revision than the cache: it has been restored")
	errStopped = store.Unavailable("this apiserver has stopped serving the resource")
)

// Run keeps the cache following etcd until ctx ends.
func (c *Cache) Run(ctx context.Context) {
	if c.Uncached {
		return
	}
	c.Budget.join(c)
	defer c.Budget.leave(c)
	defer c.suspend(errStopped)

	reload, retry := true, minRetry
	for {
		var err error
		if reload {
			err = c.load(ctx)
			reload = err != nil
		} else {
			err = c.resume(ctx)
		}
		if err == nil {
			retry = minRetry
			err = c.follow(ctx)
		}
		if ctx.Err() != nil {
			return
		}
		if errors.Is(err, store.ErrCompacted) || errors.Is(err, errRewound) {
			reload, err = true, store.Unavailable("this apiserver is loading the resource again: "+err.Error())
		}
		if retry == minRetry {
			c.Log.Warn("the cache does not follow etcd; trying again", zap.String("prefix", c.Prefix), zap.Error(err))
		}
		c.suspend(err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(retry):
			retry = min(2*retry, maxRetry)
		}
	}
}

// suspend ends all watches, so that their clients turn to an apiserver that is better off.
func (c *Cache) suspend(cause error) {
	c.mu.Lock()
	c.outage = cause
	c.endWatchers(ErrInterrupted)
	c.mu.Unlock()
	c.tryOnce.Do(func() { close(c.tried) })
}

// stuck makes the cache Unreadable, and returns the cause.
func (c *Cache) stuck(cause error) error {
	c.unreadable.Store(&cause)
	return cause
}

// resume ends an outage that has cost no history.
func (c *Cache) resume(ctx context.Context) error {
	present, err := c.Store.Revision(ctx)
	if err != nil {
		return err
	}
	if present < c.revision {
		return errRewound
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outage = nil
	return nil
}

func (c *Cache) tell(key string, obj Object) {
	for _, observer := range c.observers {
		observer(key, obj)
	}
}

// follow applies etcd's changes until the watch fails.
func (c *Cache) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch := c.Store.Watch(ctx, c.Prefix, c.revision, false)
	c.feed.Store(watch)
	defer c.feed.Store(nil)
	ticker := time.NewTicker(upkeepPeriod)
	defer ticker.Stop()
	for {
		changes, revision, err := watch.Next(ticker.C)
		switch {
		case err != nil:
		case revision == 0:
			// A client that cannot reach any member waits in silence, so look for ourselves.
			err = c.resume(ctx)
			watch.RequestProgress() // keeps bookmarks ahead of compaction
			c.expire(time.Now())
		default:
			err = c.apply(ctx, changes, revision)
		}
		if err != nil {
			return err
		}
	}
}

// apply takes a batch of changes, all of it or none.
func (c *Cache) apply(ctx context.Context, changes []store.Change, revision int64) error {
	if revision <= c.revision {
		return nil
	}
	entries, objects := make([]*Entry, len(changes)), make([]Object, len(changes))
	for i, change := range changes {
		if change.Deleted {
			continue
		}
		var err error
		if entries[i], objects[i], err = c.read(ctx, change.Record); err != nil {
			// The record may be replaced or deleted by now, so resuming could fail on it forever.
			return errors.Join(c.stuck(err), store.ErrCompacted)
		}
	}

	c.feedMu.Lock()
	c.mu.Lock()
	now := time.Now()
	for i, change := range changes {
		c.record(change.Key[len(c.Prefix):], entries[i], change.Revision, now)
	}
	c.revision = revision
	c.mu.Unlock()
	for i, change := range changes {
		c.tell(change.Key[len(c.Prefix):], objects[i])
	}
	c.feedMu.Unlock()
	c.settled.set(revision)
	c.Budget.enforce()
	return nil
}

// record applies one change, in which entry is nil for a deletion.
func (c *Cache) record(key string, entry *Entry, revision int64, now time.Time) {
	var old *Entry
	if entry != nil {
		old, _ = c.objects.ReplaceOrInsert(entry)
	} else if old, _ = c.objects.Delete(&Entry{Key: key}); old == nil {
		return
	}
	c.index.replace(old, entry)
	change := newChange(old, entry, revision, now)
	c.wakeWatchers(change, c.history.add(change, c.Budget))
}
