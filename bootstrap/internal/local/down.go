package local

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"kermo.dev/bootstrap/internal/local/cgroup"
)

// Down ends the cluster and deletes what it kept in its folder. Other files there stay.
func (c *Cluster) Down() error {
	return c.locked(func() error {
		if err := c.refuseMounts(); err != nil {
			return err
		}
		if err := c.killAll(); err != nil {
			return err
		}
		if !c.exists() {
			fmt.Fprintln(c.out, "there is no local cluster in", c.dir)
			return nil
		}
		for _, name := range contents {
			if err := os.RemoveAll(c.path(name)); err != nil {
				return err
			}
		}
		_ = os.Remove(c.dir) // which works only if it is empty
		fmt.Fprintln(c.out, "removed the local cluster in", c.dir)
		return nil
	})
}

// A node's own mounts are not visible here, so any that is was made by someone else, and leads to their data.
func (c *Cluster) refuseMounts() error {
	if !c.exists() {
		return nil
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	for _, mount := range mounts {
		if slices.ContainsFunc(contents, func(name string) bool { return strings.HasPrefix(mount.Mountpoint+"/", c.path(name)+"/") }) {
			return fmt.Errorf("something is mounted at %s, and its files would be deleted with the cluster: unmount it first", mount.Mountpoint)
		}
	}
	return nil
}

// killAll ends this cluster, and any earlier one at this path whose folder was deleted under it.
func (c *Cluster) killAll() error {
	groups, err := cgroup.Mounted()
	if err != nil {
		return err
	}
	for _, name := range groups.Clusters(c.groupPrefix()) {
		// A hub runs from its cluster's folder. If that program is still there, the folder was only moved.
		if !slices.ContainsFunc(groups.Processes(name, "hub"), programExists) {
			if err := groups.Remove(name, ""); err != nil {
				return err
			}
		}
	}
	return groups.Remove(c.state.Cgroup, "")
}

func programExists(pid int) bool {
	program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return err == nil && !strings.HasSuffix(program, " (deleted)")
}
