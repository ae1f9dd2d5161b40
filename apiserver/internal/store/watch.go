package store

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
)

// Change is one write. For a deletion, Value is nil.
type Change struct {
	Record
	Deleted bool
	Created bool
	// Previous is the record before, if the watch asked for it and there was one.
	Previous *Record
}

// Watch is a stream of the changes under one prefix.
type Watch struct {
	store   *Store
	ctx     context.Context
	replies clientv3.WatchChan
}

var watchStreams atomic.Int64

// Watch follows the keys that begin with prefix, from just after a revision, until ctx ends.
// It fails when its etcd member loses the leader, rather than go quiet.
func (s *Store) Watch(ctx context.Context, prefix string, after int64, withPrevious bool) *Watch {
	// The client gives watches with equal metadata one gRPC stream, and etcd answers a progress
	// request only when all watches of the stream are up to date, and then to all. So each gets its own.
	ctx = metadata.AppendToOutgoingContext(clientv3.WithRequireLeader(ctx), "kermo-watch", strconv.FormatInt(watchStreams.Add(1), 10))
	options := []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithRev(after + 1), clientv3.WithProgressNotify()}
	if withPrevious {
		options = append(options, clientv3.WithPrevKV())
	}
	return &Watch{store: s, ctx: ctx, replies: s.client.Watch(ctx, s.prefix+prefix, options...)}
}

// Next waits for the next changes, and returns the revision up to which the watch is now complete.
// There are no changes when etcd only reports progress, and no revision either when wake fires.
func (w *Watch) Next(wake <-chan time.Time) ([]Change, int64, error) {
	for {
		var reply clientv3.WatchResponse
		var open bool
		select {
		case reply, open = <-w.replies:
		case <-wake:
			return nil, 0, nil
		}
		switch {
		case !open && w.ctx.Err() != nil:
			return nil, 0, w.ctx.Err()
		case !open:
			return nil, 0, readError(errors.New("the watch was closed"))
		case reply.Err() != nil:
			return nil, 0, readError(reply.Err())
		case reply.IsProgressNotify():
			return nil, reply.Header.Revision, nil
		case len(reply.Events) > 0:
			changes := w.changes(reply.Events)
			return changes, changes[len(changes)-1].Revision, nil
		}
	}
}

func (w *Watch) changes(events []*clientv3.Event) []Change {
	changes := make([]Change, len(events))
	for i, event := range events {
		changes[i] = Change{Record: w.store.record(event.Kv), Deleted: event.Type == clientv3.EventTypeDelete, Created: event.IsCreate()}
		if event.PrevKv != nil {
			previous := w.store.record(event.PrevKv)
			changes[i].Previous = &previous
		}
	}
	return changes
}

// RequestProgress asks etcd how far the watch has come. etcd may drop the request.
func (w *Watch) RequestProgress() {
	ctx, cancel := context.WithTimeout(w.ctx, time.Second)
	defer cancel()
	if ctx.Err() == nil {
		_ = w.store.client.RequestProgress(ctx) // whoever waits for the answer asks again
	}
}
