// Package ledger counts the users of kernel objects and remembers which objects changed since the kernel last
// heard of them. It is what makes the packet rules incremental.
package ledger

import "iter"

// A Ledger holds wanted values by key. All who hold one key at the same time must agree on its value.
// The zero Ledger is empty and ready.
type Ledger[K, V comparable] struct {
	wanted map[K]entry[V]
	before map[K]entry[V] // for each key touched since Settle, its entry at that time
}

type entry[V comparable] struct {
	value V
	users int
}

// A Change is the difference for one key between the last Settle and now.
type Change[K, V comparable] struct {
	Key     K
	Value   V // meaningful if Is
	Was, Is bool
}

// Hold adds a user of key.
func (l *Ledger[K, V]) Hold(key K, value V) {
	if l.wanted == nil {
		l.wanted = map[K]entry[V]{}
	}
	l.wanted[key] = entry[V]{value, l.touch(key).users + 1}
}

// Release undoes one Hold.
func (l *Ledger[K, V]) Release(key K) {
	e := l.touch(key)
	if e.users--; e.users > 0 {
		l.wanted[key] = e
	} else {
		delete(l.wanted, key)
	}
}

func (l *Ledger[K, V]) touch(key K) entry[V] {
	e := l.wanted[key]
	if _, seen := l.before[key]; !seen {
		if l.before == nil {
			l.before = map[K]entry[V]{}
		}
		l.before[key] = e
	}
	return e
}

// Has reports whether anyone holds key.
func (l *Ledger[K, V]) Has(key K) bool {
	_, ok := l.wanted[key]
	return ok
}

// Len returns the number of keys held.
func (l *Ledger[K, V]) Len() int { return len(l.wanted) }

// All yields what is held, in no order.
func (l *Ledger[K, V]) All() iter.Seq2[K, V] {
	return func(yield func(K, V) bool) {
		for key, e := range l.wanted {
			if !yield(key, e.value) {
				return
			}
		}
	}
}

// Changes yields, in no order, what differs from the last Settle, or from nothing if fromNothing is set.
func (l *Ledger[K, V]) Changes(fromNothing bool) iter.Seq[Change[K, V]] {
	return func(yield func(Change[K, V]) bool) {
		if fromNothing {
			for key, e := range l.wanted {
				if !yield(Change[K, V]{Key: key, Value: e.value, Is: true}) {
					return
				}
			}
			return
		}
		for key, old := range l.before {
			now := l.wanted[key]
			c := Change[K, V]{Key: key, Value: now.value, Was: old.users > 0, Is: now.users > 0}
			if (c.Was != c.Is || old.value != now.value) && !yield(c) {
				return
			}
		}
	}
}

// Settle records that the kernel now has what is held.
func (l *Ledger[K, V]) Settle() { l.before = nil }
