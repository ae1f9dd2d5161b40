package rest

import (
	"bytes"

	"kermo.dev/apiserver/internal/managed"
	"kermo.dev/apiserver/internal/store"
	"kermo.dev/apiserver/internal/watchcache"
)

// step is what one attempt at a write has decided. The zero step leaves the object alone.
type step struct {
	// obj is the object to store, or, if remove is set, the one to answer with.
	// It belongs to the cache once it is committed.
	obj    Object
	old    Object
	remove bool
	// keepRevision answers at the old revision, as upstream does when an update releases an object.
	keepRevision bool
}

// result is what a step came to.
type result struct {
	entry   *watchcache.Entry
	created bool
	removed bool
	// committed is false for a dry run and for a write that changes nothing.
	committed bool
}

// lostRace says that the object has changed under an attempt.
type lostRace struct {
	current store.Record
}

func (*lostRace) Error() string { return "the object has changed" }

// transact runs decide on the present version of an object, nil if there is none, and commits
// its step, until it wins the race.
//
// It starts from the cached version. A commit proves that version current, by its compare-and-swap.
// Every other outcome, errors too, counts only once etcd has confirmed the version.
func (w *write) transact(decide func(current *watchcache.Entry) (step, error)) (result, error) {
	ctx, objects, key := w.Context, w.kind.collection, watchcache.Key(w.Namespace, w.Name)
	if err := objects.Tried(ctx); err != nil {
		return result{}, err
	}
	current, cached := objects.Peek(key)
	if !cached {
		var err error
		if current, _, err = objects.Get(ctx, key); err != nil {
			return result{}, err
		}
	}
	for confirmed := !cached; ; confirmed = true {
		next, err := decide(current)
		if err != nil {
			w.finish(Aborted)
		}
		var done result
		if err == nil {
			done, err = w.commit(key, current, next)
		}
		if race, lost := err.(*lostRace); lost { //nolint:errorlint // commit never wraps it
			if current, err = objects.EntryOf(ctx, race.current); err != nil {
				return result{}, err
			}
			continue
		}
		if confirmed || done.committed || w.etcdFailed {
			return done, err
		}
		live, _, readErr := objects.Get(ctx, key)
		if readErr != nil {
			return result{}, readErr
		}
		if revisionOf(live) == revisionOf(current) {
			return done, err
		}
		current = live
	}
}

func revisionOf(entry *watchcache.Entry) int64 {
	if entry == nil {
		return 0
	}
	return entry.Revision
}

// commit carries out a step with one compare-and-swap, and tells the call's hooks how it ended.
func (w *write) commit(key string, current *watchcache.Entry, s step) (done result, err error) {
	defer func() {
		switch {
		case done.committed && done.removed:
			w.finish(Removed)
		case done.committed:
			w.finish(Committed)
		case w.etcdFailed && store.OutcomeUnknown(err):
			w.finish(Unknown)
		default:
			w.finish(Aborted)
		}
	}()
	if s.obj == nil {
		return result{entry: current}, nil
	}
	objects := w.kind.collection
	stored, draft, err := w.draft(key, s.obj, current)
	if err != nil {
		return result{}, err
	}
	if current != nil && !s.remove && !current.Stale {
		same, err := w.unchanged(current, draft, s)
		if same && err == nil {
			same, err = objects.sealedAsToday(w.Context, key)
		}
		if same || err != nil {
			return result{entry: current}, err
		}
	}

	done = result{entry: draft, created: current == nil, removed: s.remove}
	revision := revisionOf(current)
	var expected *watchcache.Expectation
	if !w.DryRun {
		var written int64
		if written, expected, err = w.swap(draft, stored, revision, s.remove); err != nil {
			return result{}, err
		}
		if !s.keepRevision {
			revision = written
		}
		done.committed = true
		if s.remove && w.kind.AfterDelete != nil {
			w.kind.AfterDelete(&w.Call, s.old)
		}
	}
	if expected != nil {
		done.entry, err = expected.At(revision)
	} else if revision > 0 {
		done.entry, err = objects.Restamp(draft, revision)
	}
	return done, err
}

// draft returns obj as it is stored in place of current, and its entry without a revision.
func (w *write) draft(key string, obj Object, current *watchcache.Entry) (Object, *watchcache.Entry, error) {
	objects := w.kind.collection
	stored, err := w.kind.toStored(w.Context, obj)
	if err != nil {
		return nil, nil, err
	}
	if c := w.kind.StoredAs; c != nil && c.Restore != nil && current != nil {
		before, err := objects.Decode(current)
		if err != nil {
			return nil, nil, err
		}
		c.Restore(stored, before)
	}
	// Admission and Prepare may have added parts that lack defaults, which a read would fill in.
	objects.kind.form.setDefaults(stored)
	stored.SetResourceVersion("")
	draft, err := objects.entryOf(key, stored)
	return stored, draft, err
}

// unchanged reports whether a draft differs from the current entry in no more than the times of its
// managed fields.
func (w *write) unchanged(current, draft *watchcache.Entry, s step) (bool, error) {
	if current.Labels != draft.Labels || current.Fields != draft.Fields {
		return false, nil
	}
	stamped, err := w.kind.collection.Restamp(draft, current.Revision)
	if err != nil || len(stamped.Wire) != len(current.Wire) {
		return false, err
	}
	if bytes.Equal(stamped.Wire, current.Wire) {
		return true, nil
	}
	if !managed.SameButForTimes(s.old.GetManagedFields(), s.obj.GetManagedFields()) {
		return false, nil
	}
	retimed := s.obj.DeepCopyObject().(Object)
	retimed.SetManagedFields(s.old.GetManagedFields())
	if _, draft, err = w.draft(draft.Key, retimed, current); err != nil {
		return false, err
	}
	stamped, err = w.kind.collection.Restamp(draft, current.Revision)
	return err == nil && bytes.Equal(stamped.Wire, current.Wire), err
}

// swap writes to etcd in place of the revision old, and returns the new one or a *lostRace. A removal has no expectation.
func (w *write) swap(draft *watchcache.Entry, stored Object, old int64, remove bool) (_ int64, expected *watchcache.Expectation, err error) {
	objects := w.kind.collection
	var outcome store.Result
	if remove {
		outcome, err = objects.Store.Delete(w.Context, objects.Prefix+draft.Key, old)
	} else {
		var value []byte
		if value, err = objects.seal(w.Context, draft, stored); err != nil {
			return 0, nil, err
		}
		expected = objects.Expect(value, draft, stored)
		outcome, err = objects.Store.Put(w.Context, objects.Prefix+draft.Key, value, old, objects.kind.TTL)
		if !outcome.Committed {
			expected.Cancel()
		}
	}
	switch {
	case err != nil:
		w.etcdFailed = true
		return 0, nil, err
	case !outcome.Committed:
		return 0, nil, &lostRace{current: outcome.Current}
	}
	return outcome.Revision, expected, nil
}
