package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// filesystem reads and writes cgroups as files.
type filesystem struct {
	v2          bool
	hierarchies []string
}

func findFilesystem() (filesystem, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(mountPoint, &stat); err != nil {
		return filesystem{}, fmt.Errorf("cgroups must be mounted at %s: %w", mountPoint, err)
	}
	if stat.Type == unix.CGROUP2_SUPER_MAGIC {
		return filesystem{v2: true, hierarchies: []string{mountPoint}}, nil
	}
	entries, err := os.ReadDir(mountPoint)
	if err != nil {
		return filesystem{}, err
	}
	var f filesystem
	for _, entry := range entries {
		if entry.IsDir() { // the links, such as cpu to cpu,cpuacct, lead to the same folders
			f.hierarchies = append(f.hierarchies, filepath.Join(mountPoint, entry.Name()))
		}
	}
	return f, nil
}

func (f filesystem) dir(controller string) string {
	if f.v2 {
		return mountPoint
	}
	return filepath.Join(mountPoint, controller)
}

func (f filesystem) exists(path string) bool {
	_, err := os.Stat(filepath.Join(f.dir("memory"), path))
	return err == nil
}

func (f filesystem) ensure(path string, l Limits) error {
	if err := f.create(path); err != nil {
		return err
	}
	number := func(n int64, none string) string {
		if n == 0 {
			return none
		}
		return strconv.FormatInt(n, 10)
	}
	type setting struct{ file, value string }
	settings := []setting{{"pids.max", number(l.PIDs, "max")}}
	if f.v2 {
		settings = append(settings,
			setting{"cpu.weight", number(weight(l.CPUShares), "")},
			setting{"cpu.max", number(l.CPUQuota, "max") + " " + number(l.CPUPeriod, "100000")},
			setting{"memory.max", number(l.Memory, "max")})
	} else {
		// A longer period under the old quota would be less than the containers have, which the kernel refuses.
		period := number(l.CPUPeriod, "100000")
		if !slices.Contains(words(filepath.Join(f.dir("cpu"), path, "cpu.cfs_period_us")), period) {
			settings = append(settings, setting{"cpu.cfs_quota_us", "-1"}, setting{"cpu.cfs_period_us", period})
		}
		settings = append(settings,
			setting{"cpu.shares", number(l.CPUShares, "")},
			setting{"cpu.cfs_quota_us", number(l.CPUQuota, "-1")},
			setting{"memory.limit_in_bytes", number(l.Memory, "-1")})
	}
	for _, s := range settings {
		controller, _, _ := strings.Cut(s.file, ".")
		if err := write(filepath.Join(f.dir(controller), path, s.file), s.value); err != nil {
			return fmt.Errorf("setting %s to %s (the %s controller must be enabled): %w", s.file, s.value, controller, err)
		}
	}
	return nil
}

func (f filesystem) create(path string) error {
	if !f.v2 {
		// The runtime makes the same path in the other hierarchies when it needs them.
		for _, controller := range []string{"cpu", "cpuacct", "memory", "pids"} {
			if err := os.MkdirAll(filepath.Join(f.dir(controller), path), 0o755); err != nil {
				return err
			}
		}
		return nil
	}
	dir := mountPoint
	for part := range strings.SplitSeq(strings.Trim(path, "/"), "/") {
		if err := delegate(dir); err != nil {
			return err
		}
		dir = filepath.Join(dir, part)
		if err := os.Mkdir(dir, 0o755); err != nil && !os.IsExist(err) {
			return err
		}
	}
	return nil
}

// delegate hands a v2 cgroup's controllers down to its children.
func delegate(dir string) error {
	control := filepath.Join(dir, "cgroup.subtree_control")
	have, handed := words(filepath.Join(dir, "cgroup.controllers")), words(control)
	for _, controller := range []string{"cpu", "cpuset", "memory", "pids", "io", "hugetlb"} {
		if slices.Contains(have, controller) && !slices.Contains(handed, controller) {
			if err := write(control, "+"+controller); err != nil {
				return fmt.Errorf("enabling the %s controller below %s, which must hold no process itself: %w", controller, dir, err)
			}
		}
	}
	return nil
}

func (f filesystem) remove(path string) error {
	var errs []error
	for _, hierarchy := range f.hierarchies {
		errs = append(errs, removeTree(filepath.Join(hierarchy, path)))
	}
	return errors.Join(errs...)
}

func removeTree(dir string) error {
	err := unix.Rmdir(dir)
	for attempt := 0; errors.Is(err, unix.EBUSY) && attempt < 20; attempt++ {
		time.Sleep(time.Duration(attempt) * 5 * time.Millisecond)
		entries, _ := os.ReadDir(dir) // Rmdir below reports what matters
		for _, entry := range entries {
			if entry.IsDir() {
				if err := removeTree(filepath.Join(dir, entry.Name())); err != nil {
					return err
				}
			}
		}
		for _, word := range words(filepath.Join(dir, "cgroup.procs")) {
			// A process of another PID namespace reads as 0, which would mean our own group.
			if pid, _ := strconv.Atoi(word); pid > 1 {
				_ = unix.Kill(pid, unix.SIGKILL) // it may have ended by now
			}
		}
		err = unix.Rmdir(dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EROFS) {
		return fmt.Errorf("removing cgroup %s: %w", dir, err)
	}
	return nil
}

func write(file, value string) error {
	f, err := os.OpenFile(file, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(value)
	return err
}

// words returns a file's fields; a file that cannot be read has none.
func words(file string) []string {
	data, _ := os.ReadFile(file)
	return strings.Fields(string(data))
}
