// Package service runs a host's long-lived programs, containerd and the kubelet: through systemd
// on a real host, and through the node's own first process in a local cluster.
package service

import (
	"context"
	"errors"

	"kermo.dev/bootstrap/internal/control"
	"kermo.dev/bootstrap/internal/files"
)

// Unit is a program that starts at boot, and again whenever it ends.
type Unit struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	// Command's words of the form $NAME are replaced by the words of that variable.
	Command          []string `json:"command"`
	Path             string   `json:"path"`
	EnvironmentFiles []string `json:"environmentFiles,omitempty"` // missing ones are skipped
	After            string   `json:"after,omitempty"`
	// KeepsChildren marks a unit whose children, the containers, outlive it.
	KeepsChildren bool `json:"keepsChildren,omitempty"`
}

// Supervisor is the host's init system.
type Supervisor interface {
	// Enable installs the unit and starts it, unless it runs already.
	Enable(ctx context.Context, unit Unit) error
	// Disable stops a unit and takes it out of the boot. An unknown one is no error.
	Disable(ctx context.Context, name string) error
	// Logs says where to read a unit's output.
	Logs(name string) string
}

// Detect returns the supervisor that runs this host.
func Detect() (Supervisor, error) {
	if _, alive := control.Owner(InitSocket); alive {
		return nodeInit{}, nil
	}
	if HasSystemd() {
		return systemd{}, nil
	}
	return nil, errors.New("systemd is not running, and kermoadm needs it to keep the kubelet alive; for a cluster on this one machine use `kermoadm local up`")
}

// HasSystemd reports whether the host was booted with systemd.
func HasSystemd() bool { return files.Exists("/run/systemd/system") }
