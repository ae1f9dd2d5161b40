package local

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/local/machine"
	"kermo.dev/bootstrap/internal/local/namespace"
)

// Streams are a command's standard input, output and error.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// Exec runs a command as root on a node. If it runs and fails, the error is an *exec.ExitError.
func (c *Cluster) Exec(ctx context.Context, name string, streams Streams, args ...string) error {
	n, err := c.node(name)
	if err != nil {
		return err
	}
	pid, err := c.initOf(n)
	if err != nil {
		return err
	}
	namespaces, err := namespace.Of(pid, machine.Namespaces...)
	if err != nil {
		return err
	}
	defer namespaces.Close()
	var command *exec.Cmd
	err = namespaces.Do(func() error {
		program, err := lookPath(args[0])
		if err != nil {
			return err
		}
		command = exec.CommandContext(ctx, program, args[1:]...)
		command.Args[0] = args[0]
		command.Stdin, command.Stdout, command.Stderr = streams.In, streams.Out, streams.Err
		command.Env = []string{"PATH=" + machine.Path, "HOME=/root", "TERM=" + os.Getenv("TERM"), "CONTAINERD_NAMESPACE=k8s.io"}
		if files.Exists(layout.AdminKubeconfig) {
			command.Env = append(command.Env, "KUBECONFIG="+layout.AdminKubeconfig)
		}
		command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
		command.WaitDelay = 10 * time.Second
		return command.Start()
	})
	if err != nil {
		return fmt.Errorf("on %s: %w", name, err)
	}
	return command.Wait()
}

// lookPath searches the node's path, where exec.LookPath would search ours.
func lookPath(program string) (string, error) {
	if strings.Contains(program, "/") {
		return program, nil
	}
	for _, folder := range filepath.SplitList(machine.Path) {
		if path, err := exec.LookPath(filepath.Join(folder, program)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("there is no program %q", program)
}

// output runs a command on a node, and puts what it complained of into the error.
func (c *Cluster) output(ctx context.Context, n node, in io.Reader, args ...string) (string, error) {
	var out, complaints bytes.Buffer
	if err := c.Exec(ctx, n.name, Streams{in, &out, &complaints}, args...); err != nil {
		return "", fmt.Errorf("%s on %s: %w: %s", args[0], n.name, err, bytes.TrimSpace(complaints.Bytes()))
	}
	return strings.TrimSpace(out.String()), nil
}

// Load imports an OCI or Docker image archive on every node.
func (c *Cluster) Load(ctx context.Context, archive string) error {
	failures := []error{c.mustExist()}
	for _, n := range c.nodes() {
		_, err := c.initOf(n)
		failures = append(failures, err)
	}
	if err := errors.Join(failures...); err != nil {
		return err
	}
	var group errgroup.Group
	for _, n := range c.nodes() {
		group.Go(func() error {
			file, err := os.Open(archive)
			if err != nil {
				return err
			}
			defer file.Close()
			report, err := c.output(ctx, n, file, "ctr", "images", "import", "--local", "-")
			if err != nil {
				return fmt.Errorf("loading %s: %w", archive, err)
			}
			if report == "" {
				return fmt.Errorf("%s names no image: save it with a tag", archive)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	fmt.Fprintf(c.out, "loaded %s on every node\n", archive)
	return nil
}
