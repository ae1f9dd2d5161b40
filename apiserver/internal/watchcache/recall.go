package watchcache

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
)

// After a start, every client asks to resume from before the load. Refused, all would list at once. So the
// history is extended backwards from etcd's. That has etcd scan all revisions since, of every resource, and
// these bounds keep it cheaper than the lists.
const (
	leastToRecall   = 256 << 10 // bytes in the resource
	recallRevisions = 100_000   // over three minutes of 5,000 nodes' heartbeats
	recallAttempts  = 20        // n clients that come in random order need about ln(n)
	recallTimeout   = 8 * time.Second
)

var errTooMuch = errors.New("the changes do not fit into half of --watch-history-mib")

// past says what may still be put in front of a history. The zero value is nothing.
type past struct {
	beyond   int64 // no revision up to this one
	attempts int
	loaded   time.Time
}

func pastOf(revision int64, size weight, now time.Time) past {
	if size.bytes < leastToRecall {
		return past{}
	}
	return past{beyond: revision - recallRevisions, attempts: recallAttempts, loaded: now}
}

// lacking returns the history's floor, and whether it is worth trying to lower it to a revision.
func (c *Cache) lacking(after int64) (floor int64, worth bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	h := &c.history
	return h.floor, h.past.attempts > 0 && h.past.beyond < after && after < h.floor && c.outage == nil && time.Since(h.past.loaded) < historyAge
}

// recall tries to make the history hold every change after a revision.
func (c *Cache) recall(ctx context.Context, after int64) {
	if _, worth := c.lacking(after); !worth {
		return
	}
	select {
	case c.recalling <- struct{}{}:
		defer func() { <-c.recalling }()
	case <-ctx.Done():
		return
	}
	floor, worth := c.lacking(after)
	if !worth {
		return
	}
	// Others wait for the outcome too.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), recallTimeout)
	defer cancel()
	changes, err := c.changesBetween(ctx, after, floor)

	defer c.Budget.enforce()
	c.mu.Lock()
	defer c.mu.Unlock()
	switch h := &c.history; {
	case h.past.attempts == 0: // it has been shortened or replaced meanwhile
	case err == nil:
		h.past.attempts--
		for _, each := range changes {
			each.at = h.past.loaded
		}
		h.prepend(changes, after, c.Budget)
	default:
		c.Log.Info("cannot resume a watch from before the start; its client will list again", zap.String("prefix", c.Prefix), zap.Error(err))
		if h.past.attempts, h.past.beyond = h.past.attempts-1, after; ctx.Err() != nil {
			h.past = past{} // etcd has other worries
		}
	}
}

// changesBetween reads the changes after one revision and up to another from etcd.
func (c *Cache) changesBetween(ctx context.Context, after, upTo int64) (changes []*change, err error) {
	watch, room := c.Store.Watch(ctx, c.Prefix, after, true), c.Budget.limit/2-c.history.bytes.Load()
	ask := time.NewTicker(progressPeriod)
	defer ask.Stop()
	for complete := after; complete < upTo; {
		batch, revision, err := watch.Next(ask.C)
		if err != nil {
			return nil, err
		}
		if revision == 0 {
			watch.RequestProgress()
		}
		for _, each := range batch {
			if each.Revision > upTo {
				break
			}
			old, entry, err := c.sidesOf(ctx, each)
			if err != nil {
				return nil, err
			}
			changes = append(changes, newChange(old, entry, each.Revision, time.Time{}))
			if room -= changes[len(changes)-1].cost(); room < 0 {
				return nil, errTooMuch
			}
		}
		complete = max(complete, revision)
	}
	return changes, nil
}
