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

const removalTimeout = time.Minute

// Join moves this process into the group CLUSTER/MEMBER of every hierarchy, making it if need be.
func (hs Hierarchies) Join(cluster, member string) error {
	for _, h := range hs {
		group, err := h.base()
		if err != nil {
			return err
		}
		for _, name := range []string{cluster, member} {
			parent := group
			group = filepath.Join(parent, name)
			if err := os.Mkdir(group, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
			switch {
			case hs.unified():
				err = delegate(parent)
			case slices.Contains(h.options, "cpuset"):
				err = inheritCPUs(group, parent)
			}
			if err != nil {
				return err
			}
		}
		if err := enter(group); err != nil {
			return err
		}
	}
	return nil
}

func enter(group string) error {
	return os.WriteFile(filepath.Join(group, "cgroup.procs"), []byte("0"), 0)
}

// delegate makes a v2 group's controllers available to its children.
func delegate(group string) error {
	available, err := os.ReadFile(filepath.Join(group, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for _, controller := range strings.Fields(string(available)) {
		if !slices.Contains([]string{"cpu", "cpuset", "memory", "pids", "io", "hugetlb"}, controller) {
			continue
		}
		if err := os.WriteFile(filepath.Join(group, "cgroup.subtree_control"), []byte("+"+controller), 0); err != nil {
			return fmt.Errorf("enabling the %s controller (inside a container, the root cgroup must hold no process): %w", controller, err)
		}
	}
	return nil
}

// A new v1 cpuset has no CPUs, and takes no process until it is given some.
func inheritCPUs(group, parent string) error {
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(parent, file))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(group, file), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// Remove kills every process in CLUSTER/MEMBER and removes its groups; with no member, the whole cluster's.
func (hs Hierarchies) Remove(cluster, member string) error {
	deadline := time.Now().Add(removalTimeout)
	for {
		groups := hs.find(cluster, member)
		if len(groups) == 0 {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the cgroup %s still holds a process %v after SIGKILL", groups[len(groups)-1], removalTimeout)
		}
		for _, group := range groups {
			killAll(group)
		}
		// A process takes a moment to die, and until then its group is busy: the next round tries again.
		for _, group := range slices.Backward(groups) {
			_ = unix.Rmdir(group)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// find lists the groups at and under CLUSTER/MEMBER, parents first.
func (hs Hierarchies) find(cluster, member string) []string {
	var groups []string
	wanted := "/" + filepath.Join(cluster, member) + "/"
	hs.walk(func(path string) {
		if strings.Contains(path+"/", wanted) {
			groups = append(groups, path)
		}
	})
	return groups
}

// Clusters lists the clusters whose names begin with prefix.
func (hs Hierarchies) Clusters(prefix string) (names []string) {
	hs.walk(func(path string) {
		if name := filepath.Base(path); strings.HasPrefix(name, prefix) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	})
	return names
}

// Processes lists those in CLUSTER/MEMBER, once for each hierarchy.
func (hs Hierarchies) Processes(cluster, member string) (pids []int) {
	for _, group := range hs.find(cluster, member) {
		pids = append(pids, processesIn(group)...)
	}
	return pids
}

func (hs Hierarchies) walk(visit func(group string)) {
	for _, h := range hs {
		// Other programs' groups come and go during the walk, so its errors mean nothing.
		_ = filepath.WalkDir(h.mountpoint, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				visit(path)
			}
			return nil
		})
	}
}

func killAll(group string) {
	// On v1 a frozen process does not die until it is thawed. Other hierarchies lack the file.
	if freezer, err := os.OpenFile(filepath.Join(group, "freezer.state"), os.O_WRONLY, 0); err == nil {
		_, _ = freezer.WriteString("THAWED")
		freezer.Close()
	}
	for _, pid := range processesIn(group) {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
}

func processesIn(group string) (pids []int) {
	listed, _ := os.ReadFile(filepath.Join(group, "cgroup.procs"))
	for _, word := range strings.Fields(string(listed)) {
		// A process outside our PID namespace is listed as 0, which kill would take for our own group.
		if pid, err := strconv.Atoi(word); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}
