package local

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"kermo.dev/bootstrap/internal/control"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/local/cgroup"
	"kermo.dev/bootstrap/internal/local/hub"
	"kermo.dev/bootstrap/internal/local/machine"
	"kermo.dev/bootstrap/internal/service"
)

const bootTimeout = time.Minute

// Start powers a node on, with its cable in. It returns once the node takes commands.
func (c *Cluster) Start(ctx context.Context, name string) error {
	return c.change(name, func(n node) error { return c.boot(ctx, n) })
}

// Stop cuts a node's power: its processes die where they are, and only its disk is left.
func (c *Cluster) Stop(name string) error { return c.change(name, c.powerOff) }

// Cut pulls a node's cable.
func (c *Cluster) Cut(name string) error { return c.changeCable(name, c.hub.Cut) }

// Heal plugs it in again.
func (c *Cluster) Heal(name string) error { return c.changeCable(name, c.hub.Heal) }

func (c *Cluster) changeCable(name string, change func(string) error) error {
	return c.change(name, func(n node) error {
		if _, err := c.initOf(n); err != nil {
			return err
		}
		return change(name)
	})
}

func (c *Cluster) change(name string, change func(node) error) error {
	return c.locked(func() error {
		n, err := c.node(name)
		if err != nil {
			return err
		}
		return change(n)
	})
}

// initOf returns the host's PID of a node's first process.
func (c *Cluster) initOf(n node) (int, error) {
	pid, alive := control.Owner(c.onDisk(n, service.InitSocket))
	if !alive {
		return 0, fmt.Errorf("%s is stopped: run `kermoadm local start %[1]s`", n.name)
	}
	return pid, nil
}

func (c *Cluster) running(n node) bool {
	_, err := c.initOf(n)
	return err == nil
}

func (c *Cluster) powerOff(n node) error {
	// The cable goes first: dying processes would close their connections, which no power cut does.
	if c.hub.Running() {
		if err := c.hub.Unplug(n.name); err != nil {
			return err
		}
	}
	// The end of its first process ends all of a PID namespace at once, so nothing reacts to another's death.
	if pid, err := c.initOf(n); err == nil {
		if err := syscall.Kill(pid, syscall.SIGKILL); err != nil && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return c.killGroup(n.name)
}

func (c *Cluster) killGroup(member string) error {
	groups, err := cgroup.Mounted()
	if err != nil {
		return err
	}
	return groups.Remove(c.state.Cgroup, member)
}

func (c *Cluster) boot(ctx context.Context, n node) error {
	if c.running(n) {
		return nil
	}
	// A node that died by itself has left its groups.
	if err := c.powerOff(n); err != nil {
		return err
	}
	config := machine.Config{
		Cluster: c.state.Cgroup, Name: n.name,
		Disk: c.onDisk(n, "/"), Logs: c.path(logsFolder, n.name), Programs: c.path(programsFolder),
	}
	if err := errors.Join(machine.Format(config.Disk, hub.Gateway), c.writeHosts(n)); err != nil {
		return fmt.Errorf("preparing the disk of %s: %w", n.name, err)
	}
	return c.spawn(ctx, daemon{
		verb: "boot", config: config, cloneFlags: machine.CloneFlags,
		log: c.path(logsFolder, n.name, "init.log"), socket: c.onDisk(n, service.InitSocket),
		prepare: func(pid int) error { return c.hub.Plug(n.name, n.address, pid) },
	})
}

func (c *Cluster) writeHosts(n node) error {
	var hosts strings.Builder
	hosts.WriteString("127.0.0.1 localhost\n::1 localhost\n")
	for _, peer := range c.nodes() {
		fmt.Fprintln(&hosts, peer.address, peer.name)
	}
	return files.Write(c.onDisk(n, "/etc/hosts"), []byte(hosts.String()), 0o644)
}

func (c *Cluster) startHub(ctx context.Context) error {
	if c.hub.Running() {
		return nil
	}
	// Nodes that outlived their switch cannot be plugged into the new one.
	if err := c.killAll(); err != nil {
		return err
	}
	host, err := os.Open("/proc/self/ns/net")
	if err != nil {
		return err
	}
	defer host.Close()
	return c.spawn(ctx, daemon{
		verb: "hub", config: hub.Config{Cluster: c.state.Cgroup, Socket: c.hub.Socket, Offline: c.state.Offline, Floating: c.state.ControlPlanes > 1},
		cloneFlags: syscall.CLONE_NEWNET, inherit: []*os.File{host},
		log: c.path(logsFolder, "hub.log"), socket: c.hub.Socket,
		prepare: func(int) error { return nil },
	})
}

// daemon is a hidden `kermoadm local` command that outlives this one. It waits for its
// configuration on standard input, which gives prepare time to work on its namespaces.
type daemon struct {
	verb       string
	config     any
	cloneFlags uintptr
	inherit    []*os.File
	log        string
	socket     string // it is ready once it listens here
	prepare    func(pid int) error
}

func (c *Cluster) spawn(ctx context.Context, d daemon) error {
	log, err := openLog(d.log)
	if err != nil {
		return err
	}
	defer log.Close()
	command := exec.Command(c.path(programsFolder, "kermoadm"), "local", d.verb)
	command.Dir, command.Env = "/", []string{"PATH=" + machine.Path}
	command.Stdout, command.Stderr, command.ExtraFiles = log, log, d.inherit
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: d.cloneFlags}
	input, err := command.StdinPipe()
	if err != nil {
		return err
	}
	if err := command.Start(); err != nil {
		return fmt.Errorf("making namespaces (in a container, this takes --privileged): %w", err)
	}
	ended := make(chan error, 1)
	go func() { ended <- command.Wait() }()
	if err := d.prepare(command.Process.Pid); err != nil {
		return errors.Join(err, command.Process.Kill())
	}
	if err := errors.Join(json.NewEncoder(input).Encode(d.config), input.Close()); err != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	for {
		if _, alive := control.Owner(d.socket); alive {
			return nil
		}
		select {
		case err := <-ended:
			return errors.Join(fmt.Errorf("the %s process ended; %s says:\n%s", d.verb, d.log, files.Tail(d.log, 5)), err)
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("waiting for the %s process (see %s): %w", d.verb, d.log, ctx.Err()), command.Process.Kill())
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func openLog(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
}
