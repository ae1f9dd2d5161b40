// Package setup turns a host into a node, and back: init, join and reset.
//
// Each step looks at what is there and adds what is missing, so a command that was interrupted is
// finished by running it again. Only reset deletes anything.
package setup

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/service"
)

// host is one run of a command on this machine. On a dry run it has a scratch root and no supervisor.
type host struct {
	config.Run
	settings   *config.Settings
	out        io.Writer
	root       layout.Root
	programs   string
	supervisor service.Supervisor
}

func newHost(settings *config.Settings, run config.Run, out io.Writer) (*host, error) {
	programs, err := layout.Programs()
	if err != nil {
		return nil, err
	}
	h := &host{Run: run, settings: settings, out: out, programs: programs}
	if run.DryRun {
		scratch, err := os.MkdirTemp("", "kermoadm-dry-run-")
		h.root = layout.Root(scratch)
		h.say("dry-run", "nothing on this host is changed; any certificate shown is a throwaway")
		return h, err
	}
	if err := preflight.Root().Run(); err != nil {
		return nil, err
	}
	h.supervisor, err = service.Detect()
	return h, err
}

func (h *host) close() {
	if h.root != "" {
		os.RemoveAll(string(h.root))
	}
}

func (h *host) say(phase, format string, args ...any) {
	fmt.Fprintf(h.out, "[%s] %s\n", phase, fmt.Sprintf(format, args...))
}

func (h *host) warn(warnings ...error) {
	for _, warning := range warnings {
		fmt.Fprintln(h.out, "warning:", warning)
	}
}

func (h *host) store() pki.Store {
	return pki.Store{Root: h.root, Cluster: h.settings.Cluster, Now: time.Now()}
}

func (h *host) has(path string) bool { return files.Exists(h.root.Path(path)) }

// create writes a file that holds no secret. One that is there with other content was edited, or
// made from other settings, and either way is not ours to replace.
func (h *host) create(path string, data []byte) error {
	if h.DryRun {
		fmt.Fprintf(h.out, "---\n# would write %s\n%s", path, data)
	}
	if old, err := os.ReadFile(h.root.Path(path)); err == nil && !bytes.Equal(old, data) {
		h.warn(fmt.Errorf("%s differs from what these settings give, and is kept; delete it to have it written again", path))
		return nil
	}
	return files.Write(h.root.Path(path), data, 0o600)
}

// enable starts a unit, on the host's own copies of its programs. A copy that is there may have been upgraded, and stays.
func (h *host) enable(ctx context.Context, unit service.Unit, programs ...string) error {
	for _, program := range programs {
		target, source := filepath.Join(layout.Bin, program), filepath.Join(h.programs, program)
		var err error
		switch {
		case files.Exists(target):
		case h.programs == layout.LocalPrograms && !service.HasSystemd():
			err = errors.Join(os.MkdirAll(layout.Bin, 0o755), os.Symlink(source, target))
		default:
			err = files.CopyDurably(target, source)
		}
		if err != nil {
			return err
		}
	}
	return h.supervisor.Enable(ctx, unit)
}

func (h *host) preflight(ctx context.Context, checks []preflight.Check) error {
	if h.Skips(config.PhasePreflight) {
		return nil
	}
	h.say("preflight", "checking this host")
	checks = append(checks, preflight.Program(h.programs+"/kermo-kubelet"), preflight.NoOtherKubelet(ctx))
	// On a second run the port is our own kubelet's.
	if !files.Exists(layout.KubeletConfig) {
		checks = append(checks, preflight.Port(10250))
	}
	warnings, err := preflight.Run(checks, h.Node.IgnorePreflightErrors)
	h.warn(warnings...)
	return err
}

func hostname() string {
	name, _ := os.Hostname() // an empty name fails validation, which says what to do
	return strings.ToLower(name)
}

// CompleteEndpoint fills in the address of the default route's interface, and the usual port.
func CompleteEndpoint(endpoint *config.Endpoint) error {
	endpoint.BindPort = cmp.Or(endpoint.BindPort, config.DefaultAPIPort)
	if endpoint.AdvertiseAddress != "" && endpoint.AdvertiseAddress != "0.0.0.0" {
		return nil
	}
	address, err := utilnet.ChooseHostInterface()
	if err != nil {
		return fmt.Errorf("finding this host's address (set --apiserver-advertise-address): %w", err)
	}
	endpoint.AdvertiseAddress = address.String()
	return nil
}
