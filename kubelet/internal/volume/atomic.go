package volume

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/layout"
)

// A volume's files live in a dated folder. "..data" links to it, and each visible name links into
// "..data", so one rename changes all files at once. Programs that reload watch for that rename.
const dataLink = "..data"

type file struct {
	data  []byte
	mode  fs.FileMode
	owner *int64
}

// payload maps relative paths to files.
type payload map[string]file

func writeAtomically(dir string, files payload, group *int64) error {
	visible, clean := map[string]bool{}, payload{}
	for name, f := range files {
		if !filepath.IsLocal(name) || strings.HasPrefix(name, "..") {
			return fmt.Errorf("path %q must stay inside the volume and not begin with \"..\"", name)
		}
		name = filepath.Clean(name)
		top, _, _ := strings.Cut(name, "/")
		visible[top], clean[name] = true, f
	}
	link := filepath.Join(dir, dataLink)
	current, err := os.Readlink(link)
	if err != nil || !holds(filepath.Join(dir, current), clean) {
		fresh, err := os.MkdirTemp(dir, time.Now().UTC().Format("..2006_01_02_15_04_05."))
		if err != nil {
			return err
		}
		if err := fill(fresh, clean, group); err != nil {
			return errors.Join(err, os.RemoveAll(fresh))
		}
		current = filepath.Base(fresh)
		if err := layout.Link(current, link); err != nil {
			return err
		}
	}
	for name := range visible {
		if err := os.Symlink(filepath.Join(dataLink, name), filepath.Join(dir, name)); err != nil && !os.IsExist(err) {
			return err
		}
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		// Plain folders are mount points of nested volumes, and stay.
		name := entry.Name()
		ours := strings.HasPrefix(name, "..") || entry.Type() == fs.ModeSymlink
		if ours && !visible[name] && name != dataLink && name != current {
			if err := os.RemoveAll(filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

// holds reports whether dir has exactly these files.
func holds(dir string, files payload) bool {
	matched := 0
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		want, wanted := files[strings.TrimPrefix(path, dir+"/")]
		data, err := os.ReadFile(path)
		if err != nil || !wanted || !bytes.Equal(data, want.data) {
			return fs.ErrInvalid
		}
		matched++
		return nil
	})
	return err == nil && matched == len(files)
}

func fill(dir string, files payload, group *int64) error {
	for name, f := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if group != nil {
			f.mode |= 0o440
		}
		err := errors.Join(os.WriteFile(path, f.data, f.mode), os.Chmod(path, f.mode),
			os.Chown(path, int(ptr.Deref(f.owner, -1)), int(ptr.Deref(group, -1))))
		if err != nil {
			return err
		}
	}
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || !entry.IsDir():
			return err
		case group != nil:
			return errors.Join(os.Chown(path, -1, int(*group)), os.Chmod(path, 0o755|fs.ModeSetgid))
		}
		return os.Chmod(path, 0o755)
	})
}
