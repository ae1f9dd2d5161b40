package local

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/local/hub"
)

// Options shape a cluster. One that is nil means the default for a new cluster, and no change for an existing one.
type Options struct {
	ControlPlanes *int
	Workers       *int
	Offline       *bool
	// Overrides is a folder like bin/, whose files are used instead of those there.
	Overrides string
	// Config is a configuration file for init.
	Config string
	// With names optional add-ons.
	With []string
}

// Up makes the cluster, or whatever is missing of it, and returns once it is ready for pods.
func (c *Cluster) Up(ctx context.Context, options Options) error {
	// Checked before the folder is made, so that bad input leaves nothing behind.
	if _, err := c.plan(options); err != nil {
		return err
	}
	if err := makeFolder(c.dir); err != nil {
		return err
	}
	return c.locked(func() error {
		planned, err := c.plan(options)
		if err != nil {
			return err
		}
		c.state = planned
		if err := c.save(); err != nil {
			return err
		}
		if err := c.bringUp(ctx, options); err != nil {
			return fmt.Errorf("%w\n\nEach node's /var/log is under %s.\n`kermoadm local up` carries on from here, and `kermoadm local down` removes the cluster", err, c.path(logsFolder))
		}
		return nil
	})
}

// plan returns the state that the options ask for.
func (c *Cluster) plan(options Options) (state, error) {
	planned := c.state
	if !c.exists() {
		planned.Version, planned.ControlPlanes, planned.Workers = stateVersion, 1, 2
		for _, name := range contents {
			if files.Exists(c.path(name)) {
				return planned, fmt.Errorf("%s is in the way and belongs to no local cluster: choose another --dir", c.path(name))
			}
		}
	}
	if options.ControlPlanes != nil {
		planned.ControlPlanes = *options.ControlPlanes
	}
	if options.Workers != nil {
		planned.Workers = *options.Workers
	}
	if options.Offline != nil {
		planned.Offline = *options.Offline
	}
	switch {
	case planned.ControlPlanes < 1 || planned.ControlPlanes > maxControlPlanes:
		return planned, fmt.Errorf("--control-planes must be from 1 to %d", maxControlPlanes)
	case planned.Workers < 0 || planned.Workers > maxWorkers:
		return planned, fmt.Errorf("--workers must be from 0 to %d", maxWorkers)
	case c.exists() && (planned.Offline != c.state.Offline || planned.ControlPlanes != c.state.ControlPlanes || planned.Workers < c.state.Workers):
		return planned, fmt.Errorf("the cluster in %s has --control-planes=%d --workers=%d --offline=%t, and can only gain workers: run `kermoadm local down` first",
			c.dir, c.state.ControlPlanes, c.state.Workers, c.state.Offline)
	}
	if _, _, err := initSettings(planned, options); err != nil {
		return planned, err
	}
	if err := c.checkAddons(options); err != nil {
		return planned, err
	}
	if files.Exists(c.path(programsFolder)) {
		return planned, nil
	}
	_, err := findPrograms(planned, options)
	return planned, errors.Join(err, checkFileSystem(c.dir))
}

// checkFileSystem refuses those on which containerd could not stack a container's files.
func checkFileSystem(dir string) error {
	for !files.Exists(dir) {
		dir = filepath.Dir(dir)
	}
	var info unix.Statfs_t
	if err := unix.Statfs(dir, &info); err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	kind, unfit := map[uint32]string{
		unix.OVERLAYFS_SUPER_MAGIC: "overlayfs", unix.NFS_SUPER_MAGIC: "NFS", unix.ECRYPTFS_SUPER_MAGIC: "eCryptfs", unix.V9FS_MAGIC: "9p",
	}[uint32(info.Type)]
	if unfit {
		return fmt.Errorf("%s is on %s, which cannot hold containers' files: choose a --dir on ext4, XFS, Btrfs or tmpfs", dir, kind)
	}
	return nil
}

// makeFolder makes a folder and its parents for the user who ran sudo.
func makeFolder(path string) error {
	if files.Exists(path) {
		return nil
	}
	if err := makeFolder(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return giveToCaller(path)
}

func (c *Cluster) bringUp(ctx context.Context, options Options) error {
	if options.Config != "" && c.joined(c.nodes()[0]) {
		fmt.Fprintln(c.out, "warning: --config applies only to a new cluster")
	}
	// The disks hold the cluster's keys, and whatever programs its pods leave there.
	if err := errors.Join(os.MkdirAll(c.path(nodesFolder), 0o700), c.copyPrograms(options)); err != nil {
		return err
	}
	if err := c.startHub(ctx); err != nil {
		return err
	}
	for _, n := range c.nodes() {
		if !c.running(n) {
			fmt.Fprintf(c.out, "starting %s (%s)\n", n.name, n.address)
		}
		if err := c.boot(ctx, n); err != nil {
			return fmt.Errorf("starting %s: %w", n.name, err)
		}
		if err := c.hub.Heal(n.name); err != nil {
			return err
		}
	}
	if err := c.initFirstNode(ctx, options); err != nil {
		return err
	}
	for port := range c.state.Ports {
		if _, err := c.publish(port); err != nil {
			return err
		}
	}
	if err := c.writeKubeconfig(); err != nil {
		return err
	}
	if err := c.joinOtherNodes(ctx); err != nil {
		return err
	}
	if err := c.awaitReady(ctx); err != nil {
		return err
	}
	return c.addAddons(ctx, options)
}

// URL publishes a NodePort on the host's loopback, and returns where it answers.
func (c *Cluster) URL(port int) (url string, err error) {
	err = c.locked(func() error {
		if err := c.mustExist(); err != nil {
			return err
		}
		if !c.hub.Running() {
			return errors.New("the cluster is not running: run `kermoadm local up`")
		}
		hostPort, err := c.publish(port)
		url = fmt.Sprintf("http://127.0.0.1:%d", hostPort)
		return err
	})
	return url, err
}

// publish prefers the port that it had last, and then a NodePort's own number. It leaves the
// apiserver's usual port to any real one on this host.
func (c *Cluster) publish(port int) (int, error) {
	preferred, known := c.state.Ports[port]
	if !known && port != hub.APIPort {
		preferred = port
	}
	hostPort, err := c.hub.Publish(port, preferred)
	if err != nil {
		return 0, err
	}
	c.state.Ports[port] = hostPort
	return hostPort, c.save()
}
