package watchcache

import (
	"bytes"
	"cmp"
	"context"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"kermo.dev/apiserver/internal/store"
)

// load replaces the content by etcd's present state.
func (c *Cache) load(ctx context.Context) error {
	objects, index := newTree(), newIndex(c.IndexField)
	first := c.told() == nil
	var revision int64
	for page, err := range c.Store.Scan(ctx, c.Prefix) {
		if err != nil {
			return err
		}
		entries, decoded, err := c.readAll(ctx, page.Records)
		if err != nil {
			return c.stuck(err)
		}
		c.feedMu.Lock()
		for i, entry := range entries {
			objects.ReplaceOrInsert(entry)
			index.replace(nil, entry)
			if first { // which spares decoding it again
				c.partial = objects
				c.tell(entry.Key, decoded[i])
			}
		}
		c.feedMu.Unlock()
		revision = page.Revision
	}

	c.feedMu.Lock()
	defer c.feedMu.Unlock()
	c.mu.Lock()
	before := c.told()
	c.history.reset(revision, c.Budget)
	if c.objects == nil {
		c.history.past = pastOf(revision, index.weights.all, time.Now())
	}
	c.objects, c.index, c.revision, c.paged, c.outage, c.partial = objects, index, revision, nil, nil, nil
	c.mu.Unlock()
	c.tellDifference(before, objects)
	c.unreadable.Store(nil)
	c.settled.set(revision)
	c.tryOnce.Do(func() { close(c.tried) })
	return nil
}

// told returns what the observers have heard of, or nil. It is for the feed, and those who hold it off.
func (c *Cache) told() *tree { return cmp.Or(c.objects, c.partial) }

// readAll decodes records on all processors.
func (c *Cache) readAll(ctx context.Context, records []store.Record) ([]*Entry, []Object, error) {
	entries, decoded := make([]*Entry, len(records)), make([]Object, len(records))
	workers := min(runtime.GOMAXPROCS(0), len(records))
	var group errgroup.Group
	for worker := range workers {
		group.Go(func() (err error) {
			for i := worker; i < len(records) && err == nil; i += workers {
				entries[i], decoded[i], err = c.Codec.Read(ctx, records[i].Key[len(c.Prefix):], records[i])
			}
			return err
		})
	}
	return entries, decoded, group.Wait()
}

func (c *Cache) tellDifference(before, after *tree) {
	if len(c.observers) == 0 || before == after {
		return
	}
	if before == nil {
		before = newTree()
	}
	before.Ascend(func(old *Entry) bool {
		if !after.Has(old) {
			c.tell(old.Key, nil)
		}
		return true
	})
	after.Ascend(func(entry *Entry) bool {
		if old, found := before.Get(entry); !found || !bytes.Equal(old.Wire, entry.Wire) {
			c.replay(entry, c.observers...)
		}
		return true
	})
}
