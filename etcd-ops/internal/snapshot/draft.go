package snapshot

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

const draftPrefix = ".kermo-draft-"

// newDraft makes a private folder in dir for work that is renamed out of it when whole. The process holds a lock
// on it, so a draft without a lock is one whose process was killed, and is removed here.
func newDraft(dir string) (path string, discard func(), err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return "", nil, err
	}
	for _, entry := range entries {
		if old := filepath.Join(dir, entry.Name()); entry.IsDir() && strings.HasPrefix(entry.Name(), draftPrefix) {
			if held, err := lock(old); err == nil {
				_ = os.RemoveAll(old) // it only wastes space
				held.Close()
			}
		}
	}
	if path, err = os.MkdirTemp(dir, draftPrefix); err != nil {
		return "", nil, err
	}
	held, _ := lock(path) // where folders cannot be locked, as on NFS, no draft is ever taken for abandoned
	return path, func() {
		_ = os.RemoveAll(path) // the next draft tries again
		held.Close()
	}, nil
}

func lock(path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// publish renames from to to, and returns once that would survive a power cut.
func publish(from, to string) error {
	err := filepath.WalkDir(from, func(path string, _ os.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return flush(path)
	})
	if err == nil {
		err = os.Rename(from, to)
	}
	if err == nil {
		err = flush(filepath.Dir(to))
	}
	return err
}

func flush(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
