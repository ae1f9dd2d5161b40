package harness

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

const cgroupMount = "/sys/fs/cgroup"

// Cgroup makes a top-level cgroup that is removed when the suite ends, however it ends. It returns
// the cgroup's name and its folder in each hierarchy.
func Cgroup(t testing.TB, suffix string) (name string, dirs []string) {
	t.Helper()
	name = filepath.Base(os.TempDir()) + "-" + suffix
	for _, hierarchy := range cgroupHierarchies() {
		dirs = append(dirs, filepath.Join(hierarchy, name))
		Must(t, os.Mkdir(dirs[len(dirs)-1], 0o755))
	}
	return name, dirs
}

func cgroupHierarchies() (dirs []string) {
	if _, err := os.Stat(cgroupMount + "/cgroup.controllers"); err == nil {
		return []string{cgroupMount}
	}
	entries, _ := os.ReadDir(cgroupMount) // no folder, no hierarchies
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(cgroupMount, entry.Name()))
		}
	}
	return dirs
}

// RemoveCgroups removes the cgroups that match a pattern, such as "name/*", and all below them, in
// every hierarchy. Those that still hold a process stay.
func RemoveCgroups(pattern string) {
	var dirs []string
	for _, hierarchy := range cgroupHierarchies() {
		tops, _ := filepath.Glob(filepath.Join(hierarchy, pattern))
		for _, top := range tops {
			_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					dirs = append(dirs, path)
				}
				return nil
			})
		}
	}
	for _, dir := range slices.Backward(dirs) {
		_ = os.Remove(dir)
	}
}
