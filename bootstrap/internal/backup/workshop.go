package backup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/preflight"
)

const workFolder = "/var/lib/kermo/backup-work"

// A workshop is a private folder for the snapshot while it is not encrypted.
type workshop struct {
	dir  string
	lock *os.File
	out  io.Writer
}

// openWorkshop lets one backup or restore run on the host, and removes what a killed one left.
func openWorkshop(out io.Writer) (*workshop, error) {
	if err := preflight.Root().Run(); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(workFolder), 0o755), os.MkdirAll(workFolder, 0o700)); err != nil {
		return nil, err
	}
	lock, err := os.Open(workFolder)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		lock.Close()
		return nil, fmt.Errorf("another backup or restore is running on this host: %w", err)
	}
	w := &workshop{dir: filepath.Join(workFolder, "run"), lock: lock, out: out}
	if err := errors.Join(os.RemoveAll(w.dir), os.Mkdir(w.dir, 0o700)); err != nil {
		w.close()
		return nil, err
	}
	return w, nil
}

func (w *workshop) close() {
	_ = os.RemoveAll(w.dir) // the next run tries again
	w.lock.Close()
}

func (w *workshop) snapshot() string { return filepath.Join(w.dir, snapshotEntry) }

func (w *workshop) say(format string, args ...any) { fmt.Fprintf(w.out, format+"\n", args...) }

// snapshotInfo is what kermo-etcd-ops says of a snapshot that it has verified.
type snapshotInfo struct {
	Revision int64  `json:"revision"`
	Keys     int    `json:"keys"`
	SHA256   string `json:"sha256"`
}

func etcdOps[Result any](ctx context.Context, args ...string) (result Result, err error) {
	programs, err := layout.Programs()
	if err != nil {
		return result, err
	}
	command := exec.CommandContext(ctx, filepath.Join(programs, "kermo-etcd-ops"), append(args, "--output=json")...)
	var complaints bytes.Buffer
	command.Stderr, command.SysProcAttr = &complaints, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := command.Output()
	if err != nil && complaints.Len() > 0 {
		return result, errors.New(string(bytes.TrimSpace(complaints.Bytes())))
	} else if err != nil {
		return result, fmt.Errorf("running kermo-etcd-ops: %w", err)
	}
	return result, json.Unmarshal(output, &result)
}
