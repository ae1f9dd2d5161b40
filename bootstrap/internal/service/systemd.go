package service

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"kermo.dev/bootstrap/internal/files"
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
	fmt.Fprintf(&text, "Environment=%s\n", quote("PATH="+u.Path))
	for _, file := range u.EnvironmentFiles {
		fmt.Fprintf(&text, "EnvironmentFile=-%s\n", file)
	}
	words := make([]string, len(u.Command))
	for i, word := range u.Command {
		words[i] = quote(word)
	}
	fmt.Fprintf(&text, "ExecStart=%s\nRestart=always\nRestartSec=2\n", strings.Join(words, " "))
	if u.KeepsChildren {
		text.WriteString("Type=notify\nDelegate=yes\nKillMode=process\nTasksMax=infinity\nOOMScoreAdjust=-999\n")
	}
	text.WriteString("\n[Install]\nWantedBy=multi-user.target\n")
	return text.Bytes()
}

func quote(word string) string {
	word = strings.ReplaceAll(word, "%", "%%")
	if strings.ContainsAny(word, " \t\"'\\") {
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
	return systemctl(ctx, verb, unit.Name)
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

func (systemd) Logs(name string) string { return "`journalctl -u " + name + "`" }

func systemctl(ctx context.Context, args ...string) error {
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(output))
	}
	return nil
}
