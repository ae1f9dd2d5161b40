package watchcache

import (
	"bytes"
	"context"
	"strconv"

	"kermo.dev/apiserver/internal/store"
)

// expectation is a write of this apiserver that the feed has yet to bring back.
type expectation struct {
	stored []byte
	draft  *Entry
	obj    Object
}

// Expect spares the feed the decoding of our own write. The draft is the entry that Codec.Read
// would make of stored, but for its revision, and obj is its object, which nobody may change
// from here on. If the write is not committed, call the function returned.
func (c *Cache) Expect(stored []byte, draft *Entry, obj Object) (cancel func()) {
	if c.feed.Load() == nil {
		return func() {}
	}
	expected := &expectation{stored: stored, draft: draft, obj: obj}
	c.expected.Store(draft.Key, expected)
	return func() { c.expected.CompareAndDelete(draft.Key, expected) }
}

// read is Codec.Read, with that short cut.
func (c *Cache) read(ctx context.Context, record store.Record) (*Entry, Object, error) {
	key := record.Key[len(c.Prefix):]
	if found, ok := c.expected.Load(key); ok {
		if expected := found.(*expectation); bytes.Equal(expected.stored, record.Value) {
			c.expected.CompareAndDelete(key, expected)
			expected.obj.SetResourceVersion(strconv.FormatInt(record.Revision, 10))
			entry, err := c.Codec.Restamp(expected.draft, record.Revision)
			return entry, expected.obj, err
		}
	}
	return c.Codec.Read(ctx, key, record)
}
