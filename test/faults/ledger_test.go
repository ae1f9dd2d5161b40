package faults

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"kermo.dev/test/internal/harness"
)

// A change is one write as etcd reports it.
type change struct {
	revision int64
	key      string        // without "/registry/"
	object   metav1.Object // nil for a deletion
	heard    time.Duration // the write took effect no later than this
}

// The ledger is the truth: every change, read from etcd with no apiserver in between.
type ledger struct {
	record[change]
	etcd     *clientv3.Client
	revision atomic.Int64 // it is complete up to here
}

const registry = "/registry/"

// checked are the resources that the checks look at.
var checked = []string{"configmaps/", "pods/", "minions/", "services/specs/", "deployments/", "replicasets/", "statefulsets/", "daemonsets/"}

func openLedger(t testing.TB, config clientv3.Config) *ledger {
	config.Logger = zap.NewNop()
	client, err := clientv3.New(config)
	harness.Must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	l := &ledger{etcd: client}
	start, err := client.Get(t.Context(), registry, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByModRevision, clientv3.SortAscend))
	harness.Must(t, err)
	for _, kv := range start.Kvs {
		harness.Must(t, l.note(kv))
	}
	l.revision.Store(start.Header.Revision)
	followers := newCrew(t)
	followers.repeat(10*time.Millisecond, func(ctx context.Context) {
		if err := l.follow(ctx); err != nil {
			t.Errorf("the ledger is incomplete: %v", err)
			followers.cancel()
		}
	})
	return l
}

// follow watches for a short while only, so that a member that is stopped or cut off holds it up no longer.
func (l *ledger) follow(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	watcher := clientv3.NewWatcher(l.etcd)
	defer watcher.Close()
	for reply := range watcher.Watch(ctx, registry, clientv3.WithPrefix(), clientv3.WithRev(l.revision.Load()+1)) {
		if reply.CompactRevision != 0 {
			return reply.Err()
		}
		for _, event := range reply.Events {
			if err := l.note(event.Kv); err != nil {
				return err
			}
		}
		if n := len(reply.Events); n > 0 {
			l.revision.Store(reply.Events[n-1].Kv.ModRevision)
		}
	}
	return nil
}

func (l *ledger) note(kv *mvccpb.KeyValue) error {
	c := change{revision: kv.ModRevision, key: strings.TrimPrefix(string(kv.Key), registry), heard: now()}
	for _, prefix := range checked {
		if !strings.HasPrefix(c.key, prefix) {
			continue
		}
		if len(kv.Value) > 0 {
			object, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), kv.Value)
			if err != nil {
				return fmt.Errorf("decoding %s: %w", kv.Key, err)
			}
			c.object = object.(metav1.Object)
			c.object.SetManagedFields(nil)
		}
		l.add(c)
	}
	return nil
}

// catchUp returns every change made before the call.
func (l *ledger) catchUp(t testing.TB) []change {
	var mark int64
	harness.Eventually(t, "the ledger has caught up", func() error {
		if mark == 0 {
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			put, err := l.etcd.Put(ctx, registry+"fault-suite-mark", "")
			if err != nil {
				return err
			}
			mark = put.Header.Revision
		}
		if l.revision.Load() < mark {
			return errors.New("it lags")
		}
		return nil
	})
	return l.all()
}
