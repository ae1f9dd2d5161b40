package keeper

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.uber.org/zap"

	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/snapshot"
	"kermo.dev/etcd-ops/internal/space"
)

const uploadLimit = time.Hour

// findLastGood takes up the schedule where the last run left it.
func (k *Keeper) findLastGood() {
	all, _ := snapshot.List(k.SnapshotDir) // if it cannot be read, the first snapshot will say so
	for _, s := range slices.Backward(snapshot.Series(all, time.Now())) {
		if _, err := snapshot.Verify(s.Location); err != nil {
			k.warn("EtcdSnapshotDamaged", "%v", err)
			continue
		}
		k.setLastGood(s)
		return
	}
}

func (k *Keeper) setLastGood(s snapshot.Stored) {
	k.lastGood.Store(&s)
	k.metrics.lastSnapshot.Set(float64(s.Taken.Unix()))
	k.metrics.snapshotBytes.Set(float64(s.Bytes))
}

// takeSnapshot removes old snapshots only after a new one was verified.
func (k *Keeper) takeSnapshot(ctx context.Context, state *cluster.State) error {
	now := time.Now()
	if last := k.lastGood.Load(); k.SnapshotInterval == 0 || last != nil && now.After(last.Taken) && now.Sub(last.Taken) < k.SnapshotInterval {
		return nil
	}
	source, err := k.soundSource(state)
	if err == nil {
		err = os.MkdirAll(k.SnapshotDir, 0o700)
	}
	if err != nil {
		return err
	}
	name := snapshot.NameAt(now)
	info, err := snapshot.Save(ctx, source, filepath.Join(k.SnapshotDir, name), nil)
	if err != nil {
		return err
	}
	saved, _ := snapshot.Describe(name, info.Path, now, info.Bytes)
	k.setLastGood(saved)
	k.note("EtcdSnapshotSaved", "saved %s: %s, revision %d", info.Path, space.Size(info.Bytes), info.Revision)

	all, err := snapshot.List(k.SnapshotDir)
	for _, old := range snapshot.Expired(all, k.Keep, name, now) {
		err = errors.Join(err, os.Remove(old.Location))
	}
	return err
}

// soundSource passes over members whose data is in doubt. Their snapshots would verify, and push out the good ones.
func (k *Keeper) soundSource(state *cluster.State) (*cluster.Member, error) {
	sound := &cluster.State{Members: state.Select(func(m *cluster.Member) bool {
		return m.Healthy && !state.Corrupt(m.ID) && !slices.ContainsFunc(k.outvoted, func(other *cluster.Member) bool { return other.ID == m.ID })
	})}
	if len(sound.Voters()) == 0 {
		return nil, errors.New("no snapshot is taken, and none removed, while the data of every healthy member is in doubt: replace the corrupt ones")
	}
	source, _, err := snapshot.Source(sound)
	return source, err
}

// keepUploading goes on after the leadership has moved, so that the last snapshot of a turn is not left behind.
func (k *Keeper) keepUploading(ctx context.Context) {
	j, uploaded := job{name: "upload", failureReason: "EtcdUploadFailed"}, ""
	k.every(ctx, func() {
		k.attempt(ctx, &j, func() error {
			last := k.lastGood.Load()
			if last == nil || last.Name == uploaded {
				return nil
			}
			err := k.upload(ctx, *last)
			if err == nil {
				uploaded = last.Name
			}
			return err
		})
	})
}

func (k *Keeper) upload(ctx context.Context, local snapshot.Stored) error {
	ctx, cancel := context.WithTimeout(ctx, uploadLimit)
	defer cancel()
	remote, err := k.Bucket.List(ctx)
	if err != nil {
		return err
	}
	if series := snapshot.Series(remote, time.Now()); len(series) > 0 && series[len(series)-1].Taken.After(local.Taken) {
		return nil // another daemon has had its turn since
	}
	if !slices.ContainsFunc(remote, func(s snapshot.Stored) bool { return s.Name == local.Name && s.Bytes == local.Bytes }) {
		if _, err := snapshot.Verify(local.Location); err != nil { // it may have waited for long
			return err
		}
		if err := k.Bucket.Put(ctx, local); err != nil {
			return err
		}
		k.Log.Info("uploaded a snapshot", zap.String("name", local.Name))
	}
	k.metrics.lastUpload.Set(float64(local.Taken.Unix()))
	for _, old := range snapshot.Expired(remote, k.Keep, local.Name, time.Now()) {
		err = errors.Join(err, k.Bucket.Remove(ctx, old.Name))
	}
	return err
}
