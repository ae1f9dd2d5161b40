// Package machine turns a process in fresh namespaces into a node of a local cluster: a root
// folder of its own with the host's /usr read-only inside it, its own /proc, /sys, /dev and
// control groups, and an init as its first process.
package machine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/local/cgroup"
)

const (
	// Programs is where a node finds Kermo's programs and images.
	Programs = layout.LocalPrograms
	// Path is the node's search path.
	Path = Programs + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// CloneFlags make the namespaces that Boot expects. It makes the cgroup namespace itself.
	CloneFlags = unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC
)

// Namespaces are those that make up a node, as /proc names them.
var Namespaces = []string{"net", "uts", "ipc", "pid", "cgroup", "mnt"}

// Config describes a node. Its paths are the host's.
type Config struct {
	Cluster  string // the name of the cluster's cgroup
	Name     string
	Disk     string
	Logs     string
	Programs string
}

// Boot sets the node up and replaces this process with the command init. It returns only on failure.
func Boot(config Config, init []string) error {
	if os.Getpid() != 1 {
		return errors.New("a node can only boot in the namespaces that `kermoadm local` makes for it")
	}
	// A new cgroup namespace holds only the calling thread, which must therefore do the rest.
	runtime.LockOSThread()
	groups, err := cgroup.Mounted()
	if err != nil {
		return err
	}
	if err := groups.Join(config.Cluster, config.Name); err != nil {
		return err
	}
	if err := errors.Join(unix.Unshare(unix.CLONE_NEWCGROUP), unix.Sethostname([]byte(config.Name))); err != nil {
		return err
	}

	root := &rootFolder{path: config.Disk}
	root.prepare()
	root.bind(config.Programs, Programs, unix.MS_RDONLY)
	root.bind(config.Logs, "/var/log", 0)
	root.mountSystem()
	root.mountKernel()
	root.mountDevices()
	if root.err != nil {
		return root.err
	}
	if err := groups.MountUnder(root.path); err != nil {
		return err
	}
	if err := pivot(root.path); err != nil {
		return fmt.Errorf("entering %s: %w", root.path, err)
	}
	return syscall.Exec(filepath.Join(Programs, init[0]), init, []string{"PATH=" + Path})
}

// pivot leaves the host's mounts behind, so that a node keeps none of them busy.
func pivot(root string) error {
	if err := errors.Join(os.Chdir(root), unix.PivotRoot(".", ".")); err != nil {
		return err
	}
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/")); err != nil {
		return err
	}
	// As under systemd, mounts are shared, which pods with mount propagation need.
	return unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "")
}
