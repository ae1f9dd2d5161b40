// Package keeper is the daemon: it takes snapshots, defragments, recovers from NOSPACE and compares the members.
//
// One daemon runs beside each member, and the one whose member leads acts. That election needs no write, so it
// also works when etcd is full. Every job follows from the present state, so another daemon can take over at
// any point.
package keeper

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/etcd-ops/internal/bucket"
	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/snapshot"
	"kermo.dev/etcd-ops/internal/space"
	"kermo.dev/staging/kube"
)

// A Keeper looks after one cluster. Set the exported fields, and call Run.
type Keeper struct {
	Options
	Cluster  *cluster.Cluster
	Bucket   *bucket.Bucket // may be nil
	Events   *kube.Recorder // may be nil
	Subject  corev1.ObjectReference
	Registry prometheus.Registerer
	Log      *zap.Logger

	metrics  *metrics
	unready  atomic.Pointer[error]
	lastGood atomic.Pointer[snapshot.Stored]
	problems string // of the members, as last reported
	lastHash time.Time
	outvoted []*cluster.Member // at that comparison
	// While etcd is full of live data, only a deletion or a new quota makes another attempt worth its cost.
	fullAt  [2]int64 // revision and quota
	fullErr error
}

// A job is retried at growing intervals while it fails.
type job struct {
	name, failureReason string
	failures            int
	notBefore           time.Time
}

// Ready returns nil while the cluster answers.
func (k *Keeper) Ready(context.Context) error {
	if err := k.unready.Load(); err != nil {
		return *err
	}
	return errors.New("etcd has not been asked yet")
}

// Run works until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	k.metrics = newMetrics(k.Registry)
	k.findLastGood()
	var running sync.WaitGroup
	defer running.Wait()
	if k.Bucket != nil { // beside the rest, so that slow storage never delays a recovery
		running.Go(func() { k.keepUploading(ctx) })
	}
	jobs := []struct {
		job
		run func(context.Context, *cluster.State) error
	}{
		{job{name: "recover-space", failureReason: "EtcdOutOfSpace"}, k.recoverSpace},
		{job{name: "hash", failureReason: "EtcdHashCheckFailed"}, k.compareHashes}, // it says whom not to take a snapshot from
		{job{name: "snapshot", failureReason: "EtcdSnapshotFailed"}, k.takeSnapshot},
		{job{name: "defrag", failureReason: "EtcdDefragFailed"}, k.defragment}, // last, since it may end our turn
	}
	k.every(ctx, func() {
		state := k.look(ctx)
		if state == nil || !acting(state) {
			// What went wrong in our turn is the next daemon's to report.
			k.metrics.hashes.Set(0)
			k.lastHash, k.outvoted = time.Time{}, nil
			for _, j := range jobs {
				k.metrics.failing.WithLabelValues(j.name).Set(0)
			}
			return
		}
		k.reportMembers(state)
		for i := range jobs {
			k.attempt(ctx, &jobs[i].job, func() error { return jobs[i].run(ctx, state) })
		}
	})
}

func (k *Keeper) every(ctx context.Context, round func()) {
	for ctx.Err() == nil {
		round()
		select {
		case <-ctx.Done():
		case <-time.After(k.CheckInterval):
		}
	}
}

func acting(state *cluster.State) bool {
	leader, err := state.Leader()
	return err == nil && leader.Given
}

func (k *Keeper) look(ctx context.Context) *cluster.State {
	state, err := k.Cluster.Survey(ctx)
	if before := k.unready.Swap(&err); err != nil && ctx.Err() == nil && (before == nil || *before == nil) {
		k.Log.Error("cannot reach etcd", zap.Error(err))
	}
	k.metrics.observe(state)
	return state
}

func (k *Keeper) attempt(ctx context.Context, j *job, run func() error) {
	failures, failing := k.metrics.failures.WithLabelValues(j.name), k.metrics.failing.WithLabelValues(j.name)
	if time.Now().Before(j.notBefore) {
		return
	}
	if err := run(); err == nil {
		j.failures = 0
		failing.Set(0)
	} else if ctx.Err() == nil {
		j.notBefore = time.Now().Add(k.CheckInterval << min(j.failures, 4))
		j.failures++
		failures.Inc()
		failing.Set(1)
		k.warn(j.failureReason, "%v", err)
	}
}

func (k *Keeper) note(reason, format string, args ...any) {
	k.Log.Info(fmt.Sprintf(format, args...))
	k.Events.Eventf(k.Subject, corev1.EventTypeNormal, reason, format, args...)
}

func (k *Keeper) warn(reason, format string, args ...any) {
	k.Log.Warn(fmt.Sprintf(format, args...))
	k.Events.Eventf(k.Subject, corev1.EventTypeWarning, reason, format, args...)
}

func (k *Keeper) reportMembers(state *cluster.State) {
	sick := state.Select(func(m *cluster.Member) bool { return !m.Healthy && !m.Learner })
	names := strings.Trim(fmt.Sprint(sick), "[]")
	if names == k.problems {
		return
	}
	if k.problems = names; len(sick) == 0 {
		k.note("EtcdHealthy", "all members are healthy")
	} else {
		k.warn("EtcdMemberUnhealthy", "the cluster survives %d more failures; %s", state.Spare(), state.Problems())
	}
}

func (k *Keeper) recoverSpace(ctx context.Context, state *cluster.State) error {
	leader, err := state.Leader()
	if err != nil || !state.OutOfSpace() {
		return err
	}
	at := [2]int64{leader.Revision, leader.Quota}
	if at == k.fullAt {
		return k.fullErr
	}
	r, err := space.Recover(ctx, k.Cluster, k.Quota)
	if errors.Is(err, space.ErrFull) {
		k.fullAt, k.fullErr = at, err
	} else if err == nil {
		k.metrics.recoveries.Inc()
		k.note("EtcdSpaceRecovered", "etcd was out of space, and takes writes again after a compaction to revision %d", r.CompactedTo)
	}
	return err
}

func (k *Keeper) compareHashes(ctx context.Context, state *cluster.State) error {
	if slices.ContainsFunc(k.outvoted, func(m *cluster.Member) bool { return state.Member(m.ID) == nil }) {
		k.lastHash, k.outvoted = time.Time{}, nil // one was removed, so the verdict is out of date
		k.metrics.hashes.Set(0)
	}
	if k.HashInterval == 0 || time.Since(k.lastHash) < k.HashInterval || len(state.Voters()) == 1 || state.OutOfSpace() {
		return nil
	}
	byHash, err := k.Cluster.CompareHashes(ctx, state)
	if errors.Is(err, cluster.ErrCompacting) {
		return nil
	} else if err != nil {
		return err
	}
	k.lastHash, k.outvoted = time.Now(), cluster.Outvoted(byHash)
	k.metrics.hashes.Set(float64(len(byHash)))
	if len(byHash) > 1 {
		k.warn("EtcdMembersDiffer", "the members' data differs, between the groups %v: replace the minority, with `member replace ID --name NAME --peer-urls URL`",
			slices.Collect(maps.Values(byHash)))
	}
	return nil
}

// fragmented says whether a member is due. Once the leadership has moved, what is left falls to the next daemon.
func (o *Options) fragmented(state *cluster.State, m *cluster.Member, now time.Time) bool {
	free := m.Size - m.SizeInUse
	return o.DefragPercent > 0 && free >= o.DefragMinBytes && free*100 >= m.Size*int64(o.DefragPercent) &&
		o.DefragWindow.Holds(now) && (len(state.Voters()) > 2 || o.DefragSingleMember) && acting(state) && !state.OutOfSpace()
}

func (k *Keeper) defragment(ctx context.Context, state *cluster.State) error {
	due := func(state *cluster.State, m *cluster.Member) bool { return k.fragmented(state, m, time.Now()) }
	if state.Find(func(m *cluster.Member) bool { return m.Healthy && !m.Learner && due(state, m) }) == nil {
		return nil
	}
	shrinks, err := space.Defragment(ctx, k.Cluster, due)
	for _, s := range shrinks {
		k.metrics.defragmentations.Inc()
		k.note("EtcdDefragmented", "%s shrank from %s to %s", s.Member, space.Size(s.Before), space.Size(s.After))
	}
	return err
}
