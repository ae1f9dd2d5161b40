// Package store keeps bytes in etcd under upstream's keys. It knows nothing of their content.
//
// Every write is one compare-and-swap, and so one etcd revision. Every call has a deadline, and its
// error tells a write that was refused from one whose outcome is unknown.
package store

import (
	"context"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// callTimeout bounds one call to etcd. It is longer than etcd's own limit for a proposal, so that
// etcd's more telling error comes first.
const callTimeout = 10 * time.Second

// Store is one etcd cluster. Keys are relative to its prefix: "pods/default/web".
type Store struct {
	client   *clientv3.Client
	rotation *rotation // nil with a single member
	prefix   string    // ends in a slash
	log      *zap.Logger

	leaseMu sync.Mutex
	leases  map[time.Duration]*sharedLease
}

// Record is one key at one revision. The zero Revision stands for an absent key.
type Record struct {
	Key      string
	Value    []byte
	Revision int64
}

// Transformer encrypts values at rest. The key it gets is the whole etcd key.
type Transformer interface {
	Seal(ctx context.Context, key string, plain []byte) ([]byte, error)
	// Open reports as stale a value that Seal would protect in another way.
	Open(ctx context.Context, key string, stored []byte) (plain []byte, stale bool, err error)
}

// FullKey returns key as etcd knows it.
func (s *Store) FullKey(key string) string { return s.prefix + key }

func (s *Store) record(kv *mvccpb.KeyValue) Record {
	return Record{Key: strings.TrimPrefix(string(kv.Key), s.prefix), Value: kv.Value, Revision: kv.ModRevision}
}

// Get reads a key, linearizably. It also returns the revision of the store.
func (s *Store) Get(ctx context.Context, key string) (Record, int64, error) {
	ctx, done := begin(ctx, "get", key)
	defer done()
	resp, err := s.client.Get(ctx, s.prefix+key)
	if err != nil {
		return Record{}, 0, readError(err)
	}
	if len(resp.Kvs) == 0 {
		return Record{Key: key}, resp.Header.Revision, nil
	}
	return s.record(resp.Kvs[0]), resp.Header.Revision, nil
}

// Revision returns a revision that includes every write acknowledged before the call.
func (s *Store) Revision(ctx context.Context) (int64, error) {
	_, revision, err := s.Get(ctx, "health")
	return revision, err
}

// Page is a run of keys at one revision.
type Page struct {
	Records  []Record
	Revision int64
	// Remaining counts the keys of the range after this page.
	Remaining int64
}

// Range reads up to limit keys (0 is all) that begin with prefix, from the key start on.
// Revision 0 is the present.
func (s *Store) Range(ctx context.Context, prefix, start string, limit, revision int64) (Page, error) {
	ctx, done := begin(ctx, "list", prefix)
	defer done()
	resp, err := s.client.Get(ctx, s.prefix+max(prefix, start),
		clientv3.WithRange(clientv3.GetPrefixRangeEnd(s.prefix+prefix)), clientv3.WithLimit(limit), clientv3.WithRev(revision))
	if err != nil {
		return Page{}, readError(err)
	}
	page := Page{Records: make([]Record, len(resp.Kvs)), Revision: revision, Remaining: resp.Count - int64(len(resp.Kvs))}
	if revision == 0 {
		page.Revision = resp.Header.Revision
	}
	for i, kv := range resp.Kvs {
		page.Records[i] = s.record(kv)
	}
	return page, nil
}

// Result is the outcome of a compare-and-swap.
type Result struct {
	Committed bool
	Revision  int64  // of the write, if it was committed
	Current   Record // what stands there instead, if it was not
}

// Put stores value if key is still at the revision expected (0: absent). A ttl of 0 is forever.
func (s *Store) Put(ctx context.Context, key string, value []byte, expected int64, ttl time.Duration) (Result, error) {
	operation := "update"
	if expected == 0 {
		operation = "create"
	}
	ctx, done := begin(ctx, operation, key)
	defer done()
	lease, err := s.lease(ctx, ttl)
	if err != nil {
		return Result{}, readError(err)
	}
	put := clientv3.OpPut(s.prefix+key, "", clientv3.WithLease(lease))
	put.WithValueBytes(value) // as a string it would be copied twice
	result, err := s.swap(ctx, key, expected, put)
	if err != nil {
		s.forgetLease(ttl) // it may be gone, as after a restore
	}
	return result, err
}

// Delete removes key if it is still at the revision expected.
func (s *Store) Delete(ctx context.Context, key string, expected int64) (Result, error) {
	ctx, done := begin(ctx, "delete", key)
	defer done()
	return s.swap(ctx, key, expected, clientv3.OpDelete(s.prefix+key))
}

func (s *Store) swap(ctx context.Context, key string, expected int64, write clientv3.Op) (Result, error) {
	full := s.prefix + key
	resp, err := s.client.Txn(ctx).
		If(clientv3.Compare(clientv3.ModRevision(full), "=", expected)).
		Then(write).
		Else(clientv3.OpGet(full)).
		Commit()
	if err != nil {
		return Result{}, writeError(err)
	}
	if resp.Succeeded {
		return Result{Committed: true, Revision: resp.Header.Revision}, nil
	}
	if kvs := resp.Responses[0].GetResponseRange().Kvs; len(kvs) > 0 {
		return Result{Current: s.record(kvs[0])}, nil
	}
	return Result{Current: Record{Key: key}}, nil
}
