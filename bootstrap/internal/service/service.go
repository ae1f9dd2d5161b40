// Package service runs a host's long-lived programs, such as the kubelet: through systemd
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
	// Notifies marks a program that tells systemd when it is ready.
	Notifies    bool     `json:"notifies,omitempty"`
	Environment []string `json:"environment,omitempty"` // NAME=VALUE
	// Confinement, if set, takes from the program all that a server does not need. Only systemd applies it.
	Confinement *Confinement `json:"confinement,omitempty"`
}

// Confinement leaves a program the network, a read-only view of the host, and these mounts.
type Confinement struct {
	Mounts []Mount `json:"mounts,omitempty"`
}

// Mount shows a path of the host at Target.
type Mount struct {
	Source   string `json:"source"`
	Target   string `json:"target"`
	Writable bool   `json:"writable,omitempty"`
}

// Supervisor is the host's init system.
type Supervisor interface {
	// Enable installs the unit and starts it, unless it runs already. It does not wait for it to be ready.
	Enable(ctx context.Context, unit Unit) error
	// Disable stops a unit and takes it out of the boot. An unknown one is no error.
	Disable(ctx context.Context, name string) error
	// Restart ends a unit's program and starts it again, as the unit's files now describe it.
	Restart(ctx context.Context, name string) error
	// Process returns the ID of a unit's main process, or 0 while it has none.
	Process(ctx context.Context, name string) (int, error)
	// Has reports whether kermoadm has installed the unit.
	Has(name string) bool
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
