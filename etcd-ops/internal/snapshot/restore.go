package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"kermo.dev/etcd-ops/internal/space"
)

// DefaultBump is more revisions than a cluster writes in a week at 1,500 writes a second.
const DefaultBump = 1_000_000_000

// logBytes is the room that etcd sets aside for a write-ahead log: a segment and its spare.
const logBytes = 128_000_000

// A Target is one member of the cluster that a restore founds.
type Target struct {
	DataDir, Name  string
	PeerURLs       []string
	InitialCluster string // empty for a cluster of this member alone
	Token          string
	// The new revision is Bump more than the snapshot's, and at least MinRevision.
	Bump, MinRevision uint64
}

// Alone reports whether the member is the only one of its cluster.
func (t Target) Alone() bool {
	for peer := range strings.SplitSeq(t.InitialCluster, ",") {
		if name, _, _ := strings.Cut(peer, "="); peer != "" && name != t.Name {
			return false
		}
	}
	return true
}

// RevisionAt is a MinRevision that is ahead of every earlier restore too, which a jump from the snapshot's own
// revision is not: no cluster makes a million revisions a second.
func RevisionAt(now time.Time) uint64 { return uint64(now.UnixMicro()) }

// Restored describes a new data folder.
type Restored struct {
	Snapshot       Info   `json:"snapshot"`
	DataDir        string `json:"dataDir"`
	Name           string `json:"name"`
	InitialCluster string `json:"initialCluster"`
	Revision       int64  `json:"revision"`
}

// Restore makes a data folder from a snapshot. The revision jumps ahead and is marked compacted: every watcher
// then lists again, instead of trusting a cache that holds what the snapshot does not.
func Restore(path string, to Target) (r Restored, err error) {
	if to.Bump == 0 || to.Bump > 1<<60 {
		return r, errors.New("--bump-revision must be between 1 and 2^60: without a jump, clients keep what the snapshot does not hold")
	}
	if to.MinRevision > 1<<60 {
		return r, errors.New("--min-revision must not be over 2^60")
	}
	if to.MinRevision == 0 && to.Alone() { // several members must agree, and their clocks would not
		to.MinRevision = RevisionAt(time.Now())
	}
	if to.InitialCluster == "" {
		to.InitialCluster = to.Name + "=" + strings.Join(to.PeerURLs, ","+to.Name+"=")
	}
	if err := CheckEmpty(to.DataDir); err != nil {
		return r, err
	}
	info, err := Verify(path)
	if err != nil {
		return r, err
	}
	to.Bump = max(uint64(info.Revision)+to.Bump, to.MinRevision) - uint64(info.Revision)
	r = Restored{info, to.DataDir, to.Name, to.InitialCluster, info.Revision + int64(to.Bump)}
	if _, missing := os.Stat(to.DataDir); missing != nil {
		defer func() {
			if err != nil {
				_ = os.Remove(to.DataDir) // it fails if it was never made
			}
		}()
	}
	if err := build(info, to); err != nil {
		return r, fmt.Errorf("restoring into %s: %w", to.DataDir, err)
	}
	return r, nil
}

// CheckEmpty returns an error unless dir is missing, or holds no more than a fresh file system does.
func CheckEmpty(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "lost+found" && !strings.HasPrefix(name, draftPrefix) {
			return fmt.Errorf("%s is not empty (it holds %s), and a restore overwrites nothing: move it away, or name another folder", dir, name)
		}
	}
	return nil
}

// build works inside the data folder, which may be a mount point, and makes "member" appear there last.
func build(info Info, to Target) (err error) {
	if err := os.MkdirAll(to.DataDir, 0o700); err != nil {
		return err
	}
	draft, discard, err := newDraft(to.DataDir)
	if err != nil {
		return err
	}
	defer discard()
	var disk syscall.Statfs_t
	if err := syscall.Statfs(draft, &disk); err != nil {
		return err
	}
	if free, need := int64(disk.Bavail)*disk.Bsize, info.Bytes+logBytes; free < need {
		return fmt.Errorf("%w: it takes %s, and %s is free", syscall.ENOSPC, space.Size(need), space.Size(free))
	}

	defer func() {
		if cause := recover(); cause != nil { // etcd's storage reports a failed write this way
			err = fmt.Errorf("%v", cause)
		}
	}()
	err = etcdutl.NewV3(zap.NewNop().WithOptions(zap.WithFatalHook(zapcore.WriteThenPanic))).Restore(etcdutl.RestoreConfig{
		SnapshotPath: info.Path, OutputDataDir: draft, Name: to.Name, PeerURLs: to.PeerURLs, InitialCluster: to.InitialCluster,
		// The cluster's ID derives from the token. Members that were restored from different snapshots, or to
		// different revisions, so refuse each other instead of diverging in silence.
		InitialClusterToken: fmt.Sprint(to.Token, "/", info.SHA256, "/", to.Bump),
		RevisionBump:        to.Bump, MarkCompacted: true,
	})
	if err == nil {
		err = dropAlarms(filepath.Join(draft, "member", "snap", "db"))
	}
	if err != nil {
		return err
	}
	return publish(filepath.Join(draft, "member"), filepath.Join(to.DataDir, "member"))
}

// dropAlarms removes those of the old members, for which the new cluster would refuse every write. etcd raises anew
// any that still applies.
func dropAlarms(database string) error {
	db, err := bbolt.Open(database, 0o600, &bbolt.Options{Timeout: 10 * time.Second})
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		name := []byte("alarm")
		if tx.Bucket(name) == nil {
			return nil
		}
		if err := tx.DeleteBucket(name); err != nil {
			return err
		}
		_, err := tx.CreateBucket(name)
		return err
	})
	return errors.Join(err, db.Close())
}
