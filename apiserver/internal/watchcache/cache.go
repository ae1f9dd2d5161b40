package watchcache

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/btree"
	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/store"
)

// Config describes one resource.
type Config struct {
	Store *store.Store
	// Prefix precedes every Entry.Key in the store, and ends in a slash.
	Prefix     string
	Namespaced bool
	Codec      Codec
	// IndexField names the one of Entry.Fields that is indexed, if any.
	IndexField string
	// Uncached keeps nothing, and serves every read from etcd.
	Uncached bool
	Budget   *Budget
	Log      *zap.Logger
}

// Observer hears of each change, with a nil object for a deletion. It runs inside the cache's feed,
// so it must not block. It may keep the object, but not change it.
type Observer func(key string, obj Object)

type tree = btree.BTreeG[*Entry]

func newTree() *tree {
	return btree.NewG(32, func(a, b *Entry) bool { return a.Key < b.Key })
}

// Cache serves the reads of one resource.
type Cache struct {
	Config

	// feedMu is held while changes are applied and observers hear of them. It comes before mu.
	feedMu    sync.Mutex
	observers []Observer
	partial   *tree    // as far as the first load has come, while none has succeeded
	expected  sync.Map // key to *Expectation
	feed      atomic.Pointer[store.Watch]

	mu       sync.RWMutex
	objects  *tree // nil until the first load
	index    index
	revision int64
	history  history
	watchers map[term]map[*Watcher]struct{}
	paged    []snapshot
	// outage is why the cache does not follow etcd at present, or nil.
	outage error
	// unreadable is set from the moment that the feed meets an object that it cannot read, until a load succeeds.
	unreadable atomic.Pointer[error]

	// settled is the revision that the observers have heard of too.
	settled  waitable
	tried    chan struct{} // closed when the first load has succeeded or failed
	tryOnce  sync.Once
	watching atomic.Int64
	// recalling holds a token while the history is being extended into the past.
	recalling chan struct{}
}

// New returns a cache that is empty until it runs.
func New(config Config) *Cache {
	c := &Cache{Config: config, watchers: map[term]map[*Watcher]struct{}{}, tried: make(chan struct{}), recalling: make(chan struct{}, 1)}
	if c.Uncached {
		close(c.tried)
	}
	return c
}

// Tried waits until the first load has succeeded or failed.
func (c *Cache) Tried(ctx context.Context) error {
	select {
	case <-c.tried:
		return nil
	default:
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	select {
	case <-c.tried:
		return nil
	case <-ctx.Done():
		return store.Unavailable("this apiserver is still loading " + c.Store.FullKey(c.Prefix) + " from etcd")
	}
}

// Unreadable returns the error of the object that the cache is stuck on, or nil. Unlike an outage of etcd,
// that stops no writes: what the cache and its observers hold falls behind without bound, and must decide nothing.
func (c *Cache) Unreadable() error {
	if err := c.unreadable.Load(); err != nil {
		return *err
	}
	return nil
}

// Loaded returns nil if the cache holds some state of the resource, however old, and is not Unreadable.
func (c *Cache) Loaded(ctx context.Context) error {
	if err := c.Tried(ctx); err != nil {
		return err
	}
	if err := c.Unreadable(); err != nil {
		return err
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.objects == nil {
		return c.outage
	}
	return nil
}

// Peek returns what the cache holds for a key, which may lag behind etcd. It reports false if it
// holds nothing at all, or is Unreadable.
func (c *Cache) Peek(key string) (*Entry, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.objects == nil || c.Unreadable() != nil {
		return nil, false
	}
	entry, _ := c.objects.Get(&Entry{Key: key})
	return entry, true
}

// Get returns the present version of an object, or nil, and etcd's revision.
func (c *Cache) Get(ctx context.Context, key string) (*Entry, int64, error) {
	record, revision, err := c.Store.Get(ctx, c.Prefix+key)
	if err != nil {
		return nil, 0, err
	}
	entry, err := c.EntryOf(ctx, record)
	return entry, revision, err
}

// EntryOf returns the entry for a record, which is nil for an absent key.
func (c *Cache) EntryOf(ctx context.Context, record store.Record) (*Entry, error) {
	if record.Revision == 0 {
		return nil, nil
	}
	key := record.Key[len(c.Prefix):]
	if cached, _ := c.Peek(key); cached != nil && cached.Revision == record.Revision {
		return cached, nil
	}
	entry, _, err := c.Codec.Read(ctx, key, record)
	return entry, err
}

// Observe tells an observer of every object that exists, and from then on of every change.
func (c *Cache) Observe(observer Observer) {
	c.feedMu.Lock()
	defer c.feedMu.Unlock()
	c.observers = append(c.observers, observer)
	if told := c.told(); told != nil {
		told.Ascend(func(entry *Entry) bool {
			c.replay(entry, observer)
			return true
		})
	}
}

func (c *Cache) replay(entry *Entry, observers ...Observer) {
	obj, err := c.Codec.Decode(entry)
	if err != nil {
		c.Log.Error("cannot decode a cached object", zap.String("key", c.Prefix+entry.Key), zap.Error(err))
		return
	}
	for _, observer := range observers {
		observer(entry.Key, obj)
	}
}

// Size returns the number of objects held, or -1 if that is unknown, and the number of watchers.
func (c *Cache) Size() (objects, watchers int) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.objects == nil {
		return -1, int(c.watching.Load())
	}
	return c.objects.Len(), int(c.watching.Load())
}
