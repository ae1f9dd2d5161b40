// Package cgroup gives a local cluster's parts their own control groups, on cgroup v1 or v2, and
// removes them with every process inside. A cluster's groups are found again by name alone.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const top = "/sys/fs/cgroup"

// Hierarchy is one mounted tree of control groups.
type Hierarchy struct {
	mountpoint string
	root       string   // the group that is mounted there
	options    []string // v1's controllers, or its name
	v2         bool
}

// Hierarchies are all that a host has.
type Hierarchies []Hierarchy

// Mounted reads the hierarchies from the mount table.
func Mounted() (Hierarchies, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	var found Hierarchies
	for _, mount := range mounts {
		if mount.Mountpoint != top && filepath.Dir(mount.Mountpoint) != top {
			continue
		}
		options := slices.DeleteFunc(strings.Split(mount.VFSOptions, ","), func(option string) bool {
			return option == "rw" || option == "ro" || option == "seclabel" || strings.HasPrefix(option, "release_agent=")
		})
		// A later mount hides an earlier one.
		found = slices.DeleteFunc(found, func(h Hierarchy) bool { return h.mountpoint == mount.Mountpoint })
		found = append(found, Hierarchy{mount.Mountpoint, mount.Root, options, mount.FSType == "cgroup2"})
	}
	if len(found) == 0 {
		return nil, errors.New("no cgroup file system is mounted at " + top)
	}
	return found, nil
}

// unified reports whether the host runs cgroup v2 alone.
func (hs Hierarchies) unified() bool { return len(hs) == 1 && hs[0].mountpoint == top }

// base is where new groups go. On v1 that is the caller's own group, so that its limits go on
// applying. On v2 a group with processes cannot hand controllers down, so it is the root.
func (h Hierarchy) base() (string, error) {
	if h.v2 {
		return h.mountpoint, nil
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		first, _, _ := strings.Cut(fields[1], ",")
		if below, inside := strings.CutPrefix(fields[2], h.root); inside && slices.Contains(h.options, first) {
			return filepath.Join(h.mountpoint, below), nil
		}
	}
	return h.mountpoint, nil
}

// MountUnder mounts the hierarchies in a node's root folder. The caller is in a new cgroup
// namespace, so the node sees its own group as the root of each.
func (hs Hierarchies) MountUnder(root string) error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if hs.unified() {
		if err := unix.Mount("cgroup2", root+top, "cgroup2", flags, ""); err != nil {
			return fmt.Errorf("mounting cgroup2: %w", err)
		}
		// The node's root must be empty before it may hand controllers to the kubelet's groups.
		leaf := filepath.Join(root, top, "system")
		if err := errors.Join(os.Mkdir(leaf, 0o755), enter(leaf)); err != nil {
			return err
		}
		return delegate(root + top)
	}
	if err := unix.Mount("tmpfs", root+top, "tmpfs", flags, "mode=755"); err != nil {
		return fmt.Errorf("mounting %s: %w", top, err)
	}
	for _, h := range hs {
		kind, options := "cgroup", strings.Join(h.options, ",")
		if h.v2 {
			kind, options = "cgroup2", ""
		}
		if err := errors.Join(os.Mkdir(root+h.mountpoint, 0o755), unix.Mount(kind, root+h.mountpoint, kind, flags, options)); err != nil {
			return fmt.Errorf("mounting %s: %w", h.mountpoint, err)
		}
		if name := filepath.Base(h.mountpoint); strings.Contains(name, ",") {
			for controller := range strings.SplitSeq(name, ",") {
				if err := os.Symlink(name, filepath.Join(root, top, controller)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
