// Package snapshot saves, verifies and restores etcd's snapshots, in etcd's own format: the database file
// followed by its SHA-256.
//
// Whatever it writes appears whole and verified or not at all, and only its owner can read it.
package snapshot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"

	"kermo.dev/etcd-ops/internal/cluster"
)

const saveLimit = time.Hour

// Info describes a verified snapshot.
type Info struct {
	Path           string `json:"path"`
	Bytes          int64  `json:"bytes"`
	Revision       int64  `json:"revision"`
	Keys           int    `json:"keys"`
	StorageVersion string `json:"storageVersion,omitempty"` // etcd 3.5 records none
	SHA256         string `json:"sha256"`                   // of the database, without the trailer
}

// Verify checks a snapshot's checksum, and then the structure of its database.
func Verify(path string) (Info, error) {
	info, err := checksum(path)
	if err != nil {
		return info, err
	}
	status, err := etcdutl.NewV3(zap.NewNop()).Status(path)
	if err != nil {
		return info, fmt.Errorf("%s is damaged: %w", path, err)
	}
	info.Revision, info.Keys, info.StorageVersion = status.Revision, status.TotalKey, status.Version
	return info, nil
}

// checksum must come first: the database library may crash on damaged pages.
func checksum(path string) (Info, error) {
	f, err := os.Open(path)
	if err != nil {
		return Info{}, err
	}
	defer f.Close()
	stat, err := f.Stat()
	if err != nil {
		return Info{}, err
	}
	if !stat.Mode().IsRegular() {
		return Info{}, fmt.Errorf("%s is not a file", path)
	}
	if stat.Size() < 512 || stat.Size()%512 != sha256.Size {
		return Info{}, fmt.Errorf("%s does not end in a checksum: it is cut short, compressed, or not a snapshot", path)
	}
	hash, trailer := sha256.New(), make([]byte, sha256.Size)
	if _, err = io.CopyN(hash, f, stat.Size()-sha256.Size); err == nil {
		_, err = io.ReadFull(f, trailer)
	}
	if err != nil {
		return Info{}, fmt.Errorf("reading %s: %w", path, err)
	}
	if !bytes.Equal(hash.Sum(nil), trailer) {
		return Info{}, fmt.Errorf("%s is damaged: its content does not match its checksum", path)
	}
	return Info{Path: path, Bytes: stat.Size(), SHA256: hex.EncodeToString(trailer)}, nil
}

// Source picks the member to take a snapshot from: a healthy one, whose copy is current, and if possible one of the
// given endpoints. If none is healthy it picks the one that got furthest, and current is false. A member with
// a CORRUPT alarm is the last resort.
func Source(state *cluster.State) (source *cluster.Member, current bool, err error) {
	anySound := state.Find(func(m *cluster.Member) bool { return m.Healthy && !m.Learner && !state.Corrupt(m.ID) }) != nil
	for _, m := range state.Select(func(m *cluster.Member) bool {
		return m.Conn != nil && !m.Learner && (!anySound || !state.Corrupt(m.ID))
	}) {
		switch {
		case source == nil, m.Healthy && !source.Healthy, m.Healthy && m.Given && !source.Given,
			!source.Healthy && m.AppliedIndex > source.AppliedIndex:
			source = m
		}
	}
	if source == nil {
		return nil, false, fmt.Errorf("no voting member answers: %s", state.Problems())
	}
	return source, source.Healthy, nil
}

// Save writes a member's snapshot to path. A file that is there is replaced only by a verified one.
func Save(ctx context.Context, from *cluster.Member, path string, progress func(done, total int64)) (info Info, err error) {
	if stat, err := os.Stat(path); err == nil && !stat.Mode().IsRegular() {
		return info, fmt.Errorf("%s is not a file: name the file to write", path)
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("saving a snapshot of %s as %s: %w", from, path, err)
		}
	}()
	dir, discard, err := newDraft(filepath.Dir(path))
	if err != nil {
		return info, err
	}
	defer discard()
	draft := filepath.Join(dir, "snapshot")
	if err := download(ctx, from, draft, progress); err != nil {
		return info, err
	}
	if info, err = Verify(draft); err != nil {
		return info, err
	}
	info.Path = path
	return info, publish(draft, path)
}

func download(ctx context.Context, from *cluster.Member, path string, progress func(done, total int64)) (err error) {
	ctx, cancel := context.WithTimeout(ctx, saveLimit)
	defer cancel()
	stream, err := from.Conn.Snapshot(ctx, &pb.SnapshotRequest{})
	if err != nil {
		return cluster.Plain(err)
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	for done := int64(0); ; {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return cluster.Plain(err)
		}
		if _, err := f.Write(chunk.Blob); err != nil {
			return err
		}
		if done += int64(len(chunk.Blob)); progress != nil {
			progress(done, done+int64(chunk.RemainingBytes))
		}
	}
}
