// Package watchcache holds each object once, as the immutable bytes that clients get, and serves
// lists and watches from them.
//
// Invariants:
//  1. An Entry never changes once it is made.
//  2. The tree, the indexes and the history all stand at one revision, under one lock. So a list's
//     rows and its revision come from one snapshot.
//  3. The history holds every change after its floor, in order. A watcher gets each of those that
//     it selects exactly once, or else an error that makes it list again. It is never waited for.
package watchcache

import (
	"context"
	"encoding/binary"
	"iter"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"kermo.dev/apiserver/internal/store"
)

// Entry is one version of one object.
type Entry struct {
	// Key is "NAMESPACE/NAME", or "NAME" for an object in no namespace.
	Key      string
	Revision int64
	// Wire is the object as clients get it: decrypted, defaulted, with its resourceVersion.
	// It is a protobuf message, or JSON for a type without protobuf.
	Wire           []byte
	Labels, Fields Pairs
	// Stale means that etcd's copy would be stored in another way today, as under a new key,
	// so that a write must go through even if it changes nothing.
	Stale bool
}

// Object is an API object with metadata.
type Object interface {
	runtime.Object
	metav1.Object
}

// Codec makes entries from what etcd holds.
type Codec interface {
	// Read also returns the decoded object, for observers.
	Read(ctx context.Context, key string, record store.Record) (*Entry, Object, error)
	// Decode returns a new copy of an entry's object.
	Decode(entry *Entry) (Object, error)
	// Restamp returns the entry at another revision, as an event that tells of its removal needs it.
	Restamp(entry *Entry, revision int64) (*Entry, error)
}

// Key returns the key of an object.
func Key(namespace, name string) string {
	if namespace == "" {
		return name
	}
	return namespace + "/" + name
}

// SplitKey is the reverse of Key.
func SplitKey(key string) (namespace, name string) {
	if namespace, name, found := strings.Cut(key, "/"); found {
		return namespace, name
	}
	return "", key
}

// Pairs is a map of strings packed into one string, which is small and holds no pointers for the
// garbage collector to follow. Equal maps give equal Pairs.
type Pairs string

// Pack packs a map.
func Pack(pairs map[string]string) Pairs {
	var room [256]byte
	packed := room[:0]
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		packed = append(binary.AppendUvarint(packed, uint64(len(key))), key...)
		packed = append(binary.AppendUvarint(packed, uint64(len(pairs[key]))), pairs[key]...)
	}
	return Pairs(packed)
}

func (p Pairs) cut() (string, Pairs) {
	length := 0
	for i := 0; ; i++ {
		length |= int(p[i]&0x7f) << (7 * i)
		if p[i] < 0x80 {
			return string(p[i+1 : i+1+length]), p[i+1+length:]
		}
	}
}

// All yields each key with its value.
func (p Pairs) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for rest := p; rest != ""; {
			var key, value string
			key, rest = rest.cut()
			value, rest = rest.cut()
			if !yield(key, value) {
				return
			}
		}
	}
}

// Lookup returns the value of key, and whether it is there.
func (p Pairs) Lookup(key string) (string, bool) {
	for k, value := range p.All() {
		if k == key {
			return value, true
		}
	}
	return "", false
}

// Get returns the value of key, or "".
func (p Pairs) Get(key string) string {
	value, _ := p.Lookup(key)
	return value
}

// Has reports whether key is there.
func (p Pairs) Has(key string) bool {
	_, found := p.Lookup(key)
	return found
}
