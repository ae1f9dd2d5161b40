package logs

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Rotate moves a log aside once it has maxSize bytes, and calls reopen to have the runtime start a
// new one. At most maxFiles remain; all but the newest two are compressed, since log shippers may
// still be reading those.
func Rotate(path string, maxSize int64, maxFiles int, reopen func() error) error {
	info, err := os.Stat(path)
	if os.IsNotExist(err) {
		return reopen() // an earlier rotation was cut short
	} else if err != nil || info.Size() < maxSize {
		return err
	}
	aside := path + time.Now().Format(".20060102-150405")
	if _, err := os.Stat(aside); err == nil {
		return nil // once a second is enough
	}
	old := rotated(path)
	excess := max(len(old)-(maxFiles-2), 0)
	for i, file := range old {
		if i < excess {
			err = os.Remove(file)
		} else if !strings.HasSuffix(file, ".gz") {
			err = compress(file)
		}
		if err != nil {
			return err
		}
	}
	if err := os.Rename(path, aside); err != nil {
		return err
	}
	if err := reopen(); err != nil {
		return errors.Join(fmt.Errorf("reopening %s: %w", path, err), os.Rename(aside, path))
	}
	return nil
}

// Remove deletes a log with its rotated parts.
func Remove(path string) error {
	var errs []error
	for _, file := range append(rotated(path), path) {
		if err := os.Remove(file); !os.IsNotExist(err) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// rotated lists a log's older parts, oldest first.
func rotated(path string) []string {
	files, _ := filepath.Glob(path + ".*") // names of pods and containers hold no pattern characters
	slices.Sort(files)
	return files
}

func compress(file string) error {
	in, err := os.Open(file)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(file+".gz", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o640)
	if err != nil {
		return err
	}
	zipper := gzip.NewWriter(out)
	_, err = io.Copy(zipper, in)
	if err = errors.Join(err, zipper.Close(), out.Close()); err != nil {
		return errors.Join(fmt.Errorf("compressing %s: %w", file, err), os.Remove(out.Name()))
	}
	return os.Remove(file)
}
