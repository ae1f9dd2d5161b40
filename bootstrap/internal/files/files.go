// Package files writes files so that an interruption leaves either the old content or the new.
package files

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Write replaces the file at path, making its folders. A file that is already right is not touched.
func Write(path string, data []byte, mode fs.FileMode) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	return replace(path, mode, func(file *os.File) error {
		_, err := file.Write(data)
		return errors.Join(err, file.Sync())
	})
}

// Copy puts a copy of the file source at path, with the same permissions.
func Copy(path, source string) error {
	return copyFile(path, source, func(*os.File) error { return nil })
}

func copyFile(path, source string, finish func(*os.File) error) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	info, err := from.Stat()
	if err != nil {
		return err
	}
	return replace(path, info.Mode().Perm(), func(file *os.File) error {
		_, err := io.Copy(file, from)
		return errors.Join(err, finish(file))
	})
}

// CopyDurably is Copy for a file that must be whole after a power cut.
func CopyDurably(path, source string) error { return copyFile(path, source, (*os.File).Sync) }

// The temporary name starts with a dot, which a kubelet that watches the folder skips.
func replace(path string, mode fs.FileMode, fill func(*os.File) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".kermoadm-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err := errors.Join(fill(file), file.Chmod(mode), file.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return os.Rename(file.Name(), path)
}

// Exists reports whether anything is at path.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Remove deletes a file that may be gone already.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Tail returns the last lines of a log, indented for an error message.
func Tail(path string, count int) string {
	data, err := os.ReadFile(path)
	if err != nil {
		return "    " + err.Error()
	}
	lines := strings.Split(strings.TrimSpace(string(data)), "\n")
	return "    " + strings.Join(lines[max(0, len(lines)-count):], "\n    ")
}
