package watchcache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/store"
)

// The snapshots of paged lists are kept for their next pages, which etcd serves otherwise.
const (
	maxSnapshots = 8
	snapshotAge  = time.Minute
)

const storedPageSize = 2000

// Freshness says at which revision a read happens.
type Freshness int

// The kinds of freshness.
const (
	Latest  Freshness = iota // after every acknowledged write
	AtLeast                  // at Query.Revision or later; with 0, whatever is at hand
	Exactly                  // at Query.Revision
)

// Query asks for a list, or for one page of it.
type Query struct {
	Filter
	Freshness Freshness
	Revision  int64
	Start     string // the least key
	Limit     int    // 0 is all
}

// List is objects in key order, as they stood at one revision.
type List struct {
	Entries  []*Entry
	Revision int64
	// More is true if a further page may follow. Remaining then counts its objects and those
	// after it, or is 0 if a selector makes that unknown.
	More      bool
	Remaining int64
}

type snapshot struct {
	objects  *tree
	revision int64
	taken    time.Time
}

// List answers a query from memory, or from etcd if the cache cannot.
// It returns store.ErrCompacted for an exact revision that is gone.
func (c *Cache) List(ctx context.Context, q Query) (List, error) {
	if err := c.Tried(ctx); err != nil {
		return List{}, err
	}
	if c.freshEnough(ctx, q) {
		if list, ok := c.listCached(q); ok {
			return list, nil
		}
	}
	list, err := c.listStored(ctx, q)
	if errors.Is(err, store.ErrFutureRevision) || err == nil && list.Revision < q.Revision {
		return List{}, TooNew(q.Revision)
	}
	return list, err
}

// TooNew is the answer to a read at a revision that etcd has not reached. Clients know it by its cause.
func TooNew(revision int64) error {
	err := apierrors.NewTimeoutError(fmt.Sprintf("Too large resource version: %d has not been reached", revision), 1)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge, Message: "Too large resource version"}}
	return err
}

func (c *Cache) freshEnough(ctx context.Context, q Query) bool {
	c.mu.RLock()
	loaded, following := c.objects != nil, c.outage == nil
	c.mu.RUnlock()
	switch {
	case !loaded || c.Unreadable() != nil:
		return false
	case q.Freshness == Latest:
		return following && c.CatchUp(ctx) == nil
	case q.Freshness == AtLeast:
		return c.reach(ctx, q.Revision)
	}
	return true
}

func (c *Cache) listCached(q Query) (List, bool) {
	if list, ok := c.listIndexed(q); ok {
		return list, true
	}
	view, ok := c.snapshot(q)
	if !ok {
		return List{}, false
	}
	list, scope := List{Revision: view.revision}, q.scope()
	view.objects.AscendGreaterOrEqual(&Entry{Key: max(scope, q.Start)}, func(entry *Entry) bool {
		switch {
		case !strings.HasPrefix(entry.Key, scope):
			return false
		case !q.matches(entry):
		case q.Limit == 0 || len(list.Entries) < q.Limit:
			list.Entries = append(list.Entries, entry)
		case q.selective():
			list.More = true
			return false
		default:
			list.More = true
			list.Remaining++
		}
		return true
	})
	if list.More {
		c.retain(view)
	}
	return list, true
}

// listIndexed answers a query for one name, or one that an index narrows to a single page.
func (c *Cache) listIndexed(q Query) (List, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if q.Start != "" || q.Freshness == Exactly && q.Revision != c.revision {
		return List{}, false
	}
	keys, ok := c.index.narrowest(&q.Filter)
	if name, pinned := q.pinned(NameField); pinned && c.Namespaced == (q.Namespace != "") {
		keys, ok = map[string]struct{}{Key(q.Namespace, name): {}}, true
	}
	// This holds off the feed, and a look-up costs several steps of a scan.
	if !ok || len(keys) > 2000 || q.Limit > 0 && len(keys) > q.Limit {
		return List{}, false
	}
	list, probe := List{Revision: c.revision}, new(Entry)
	for probe.Key = range keys {
		if entry, found := c.objects.Get(probe); found && q.matches(entry) {
			list.Entries = append(list.Entries, entry)
		}
	}
	slices.SortFunc(list.Entries, func(a, b *Entry) int { return strings.Compare(a.Key, b.Key) })
	return list, true
}

func (c *Cache) snapshot(q Query) (snapshot, bool) {
	c.mu.Lock() // cloning marks the tree as shared
	defer c.mu.Unlock()
	if q.Freshness != Exactly || q.Revision == c.revision {
		return snapshot{objects: c.objects.Clone(), revision: c.revision, taken: time.Now()}, true
	}
	for _, kept := range c.paged {
		if kept.revision == q.Revision {
			return kept, true
		}
	}
	return snapshot{}, false
}

func (c *Cache) retain(view snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.ContainsFunc(c.paged, func(kept snapshot) bool { return kept.revision == view.revision }) {
		c.paged = append(slices.Delete(c.paged, 0, max(0, len(c.paged)-maxSnapshots+1)), view)
	}
}

func (c *Cache) listStored(ctx context.Context, q Query) (List, error) {
	var list List
	if q.Freshness == Exactly {
		list.Revision = q.Revision
	}
	pageSize := int64(storedPageSize)
	if q.Limit > 0 && !q.selective() {
		pageSize = min(pageSize, int64(q.Limit))
	}
	for start := c.Prefix + q.Start; ; {
		page, err := c.Store.Range(ctx, c.Prefix+q.scope(), start, pageSize, list.Revision)
		if err != nil {
			return List{}, err
		}
		list.Revision = page.Revision
		for i, record := range page.Records {
			entry, err := c.EntryOf(ctx, record)
			if err != nil {
				return List{}, err
			}
			if !q.matches(entry) {
				continue
			}
			if list.Entries = append(list.Entries, entry); len(list.Entries) == q.Limit {
				remaining := page.Remaining + int64(len(page.Records)-i-1)
				if list.More = remaining > 0; !q.selective() {
					list.Remaining = remaining
				}
				return list, nil
			}
		}
		if page.Remaining == 0 {
			return list, nil
		}
		start = page.Records[len(page.Records)-1].Key + "\x00"
	}
}
