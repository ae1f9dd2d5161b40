package watchcache

import (
	"bytes"
	"context"
	"strconv"
	"sync/atomic"

	"kermo.dev/apiserver/internal/store"
)

// Expectation is a write of this apiserver that the feed has yet to bring back.
type Expectation struct {
	cache   *Cache
	stored  []byte
	draft   *Entry
	obj     Object
	stamped atomic.Pointer[Entry]
}

// Expect spares the feed the decoding of our own write. The draft is the entry that Codec.Read
// would make of stored, but for its revision, and obj is its object, which nobody may change
// from here on.
func (c *Cache) Expect(stored []byte, draft *Entry, obj Object) *Expectation {
	e := &Expectation{cache: c, stored: stored, draft: draft, obj: obj}
	if c.feed.Load() != nil {
		c.expected.Store(draft.Key, e)
	}
	return e
}

// Cancel is for a write that was not committed.
func (e *Expectation) Cancel() { e.cache.expected.CompareAndDelete(e.draft.Key, e) }

// At returns the draft at a revision. The writer and the feed share one copy.
func (e *Expectation) At(revision int64) (*Entry, error) {
	if entry := e.stamped.Load(); entry != nil && entry.Revision == revision {
		return entry, nil
	}
	entry, err := e.cache.Codec.Restamp(e.draft, revision)
	if err == nil {
		e.stamped.Store(entry)
	}
	return entry, err
}

// read is Codec.Read, with that short cut.
func (c *Cache) read(ctx context.Context, record store.Record) (*Entry, Object, error) {
	key := record.Key[len(c.Prefix):]
	if found, ok := c.expected.Load(key); ok {
		if expected := found.(*Expectation); bytes.Equal(expected.stored, record.Value) {
			c.expected.CompareAndDelete(key, expected)
			expected.obj.SetResourceVersion(strconv.FormatInt(record.Revision, 10))
			entry, err := expected.At(record.Revision)
			return entry, expected.obj, err
		}
	}
	return c.Codec.Read(ctx, key, record)
}
