package service

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
)

type systemd struct{}

// SystemdPath is where the unit's file goes.
func SystemdPath(name string) string { return "/etc/systemd/system/" + name + ".service" }

// Systemd renders the unit's file.
func (u Unit) Systemd() []byte {
	var text bytes.Buffer
	after := "network-online.target"
	if u.After != "" {
		after += " " + u.After + ".service"
	}
	fmt.Fprintf(&text, "[Unit]\nDescription=%s\nWants=%s\nAfter=%[2]s\nStartLimitIntervalSec=0\n\n[Service]\n", u.Description, after)
	for _, setting := range append([]string{"PATH=" + u.Path}, u.Environment...) {
		fmt.Fprintf(&text, "Environment=%s\n", quote(setting))
	}
	for _, file := range u.EnvironmentFiles {
		fmt.Fprintf(&text, "EnvironmentFile=-%s\n", file)
	}
	words := make([]string, len(u.Command))
	for i, word := range u.Command {
		if !strings.HasPrefix(word, "$") {
			word = strings.ReplaceAll(word, "$", "$$")
		}
		words[i] = quote(word)
	}
	fmt.Fprintf(&text, "ExecStart=%s\nRestart=always\nRestartSec=2\n", strings.Join(words, " \\\n  "))
	if u.Notifies {
		// An etcd member is not ready without its peers, and a restart would not bring them.
		text.WriteString("Type=notify\nTimeoutStartSec=infinity\n")
	}
	if u.Confinement != nil {
		text.WriteString(confinement)
		for _, mount := range u.Confinement.Mounts {
			text.WriteString(mount.systemd())
		}
	}
	if u.KeepsChildren {
		text.WriteString("Delegate=yes\nKillMode=process\nTasksMax=infinity\nOOMScoreAdjust=-999\n")
	}
	text.WriteString("\n[Install]\nWantedBy=multi-user.target\n")
	return text.Bytes()
}

const confinement = `OOMScoreAdjust=-997
UMask=0077
NoNewPrivileges=yes
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
ProtectSystem=strict
ProtectHome=yes
PrivateTmp=yes
PrivateDevices=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
MemoryDenyWriteExecute=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
`

func (m Mount) systemd() string {
	switch {
	case m.Source == m.Target && m.Writable:
		return "ReadWritePaths=" + quote(m.Source) + "\n"
	case m.Source == m.Target:
		return "" // the whole host can be read, and a mount would hide that a file was replaced
	case m.Writable:
		return "BindPaths=" + quote(m.Source) + ":" + quote(m.Target) + "\n"
	}
	return "BindReadOnlyPaths=" + quote(m.Source) + ":" + quote(m.Target) + "\n"
}

func quote(word string) string {
	word = strings.ReplaceAll(word, "%", "%%")
	if strings.ContainsAny(word, " \t\n\"'\\") {
		return fmt.Sprintf("%q", word)
	}
	return word
}

func (systemd) Enable(ctx context.Context, unit Unit) error {
	verb := "start"
	if old, _ := os.ReadFile(SystemdPath(unit.Name)); !bytes.Equal(old, unit.Systemd()) {
		verb = "restart"
	}
	if err := files.Write(SystemdPath(unit.Name), unit.Systemd(), 0o644); err != nil {
		return err
	}
	// Enabling also reloads systemd's configuration.
	if err := systemctl(ctx, "enable", unit.Name); err != nil {
		return err
	}
	return systemctl(ctx, verb, "--no-block", unit.Name)
}

func (systemd) Disable(ctx context.Context, name string) error {
	if !files.Exists(SystemdPath(name)) {
		return nil
	}
	if err := systemctl(ctx, "disable", "--now", name); err != nil {
		return err
	}
	if err := files.Remove(SystemdPath(name)); err != nil {
		return err
	}
	return systemctl(ctx, "daemon-reload")
}

// Stopping is waited for, so that the next process seen is the new one. Getting ready is not: it may never.
func (systemd) Restart(ctx context.Context, name string) error {
	for _, args := range [][]string{{"daemon-reload"}, {"stop", name}, {"start", "--no-block", name}} {
		if err := systemctl(ctx, args...); err != nil {
			return err
		}
	}
	return nil
}

func (systemd) Process(ctx context.Context, name string) (int, error) {
	pid, err := SystemdProperty(ctx, name, "MainPID")
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(pid)
}

// SystemdProperty returns one line of `systemctl show`.
func SystemdProperty(ctx context.Context, name, property string) (string, error) {
	output, err := exec.CommandContext(ctx, "systemctl", "show", "--value", "--property", property, name).Output()
	if err != nil {
		return "", fmt.Errorf("asking systemd for the %s of %s: %w", property, name, err)
	}
	return string(bytes.TrimSpace(output)), nil
}

// SystemdStarts reports whether systemd runs a unit, keeps trying to, or will at the next boot.
func SystemdStarts(ctx context.Context, name string) bool {
	if !HasSystemd() {
		return false
	}
	// A systemd that does not answer fails the first step that needs it, with a better message.
	state, _ := SystemdProperty(ctx, name, "ActiveState")
	file, _ := SystemdProperty(ctx, name, "UnitFileState")
	return state == "active" || state == "activating" || file == "enabled"
}

// A distribution's own unit of that name is elsewhere, and an operator's lacks our search path.
func (systemd) Has(name string) bool {
	unit, _ := os.ReadFile(SystemdPath(name))
	return bytes.Contains(unit, []byte(layout.Bin))
}

func (systemd) Logs(name string) string { return "`journalctl -u " + name + "`" }

func systemctl(ctx context.Context, args ...string) error {
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(output))
	}
	return nil
}
