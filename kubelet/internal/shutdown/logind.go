package shutdown

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/godbus/dbus/v5"

	"kermo.dev/kubelet/internal/layout"
)

const (
	logindName    = "org.freedesktop.login1"
	logindPath    = "/org/freedesktop/login1"
	logindManager = logindName + ".Manager"
	// Of logind's drop-ins the last by name wins, and unattended-upgrades has one that sets 30 seconds.
	logindDropIn = "/etc/systemd/logind.conf.d/zz-kubelet.conf"

	callTimeout = 10 * time.Second
)

// logind is a connection to systemd-logind, which lets programs delay a shutdown.
type logind struct {
	conn *dbus.Conn
	// news says that a shutdown may have begun or been called off. Any local user can send us a signal,
	// so only preparing is believed. It is closed when the connection is lost.
	news chan *dbus.Signal
}

func connect() (*logind, error) {
	conn, err := dbus.ConnectSystemBus()
	if err != nil {
		return nil, fmt.Errorf("connecting to the system's D-Bus: %w", err)
	}
	l := &logind{conn, make(chan *dbus.Signal, 8)}
	conn.Signal(l.news)
	if err := conn.AddMatchSignal(dbus.WithMatchObjectPath(logindPath), dbus.WithMatchInterface(logindManager), dbus.WithMatchMember("PrepareForShutdown")); err != nil {
		conn.Close()
		return nil, err
	}
	return l, nil
}

func call[T any](ctx context.Context, l *logind, method string, args ...any) (result T, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err = l.conn.Object(logindName, logindPath).CallWithContext(ctx, method, 0, args...).Store(&result); err != nil {
		err = fmt.Errorf("asking systemd-logind: %w", err)
	}
	return result, err
}

func (l *logind) preparing(ctx context.Context) (bool, error) {
	return call[bool](ctx, l, "org.freedesktop.DBus.Properties.Get", logindManager, "PreparingForShutdown")
}

// patience is how long logind waits for those who delay a shutdown.
func (l *logind) patience(ctx context.Context) (time.Duration, error) {
	micros, err := call[uint64](ctx, l, "org.freedesktop.DBus.Properties.Get", logindManager, "InhibitDelayMaxUSec")
	return time.Duration(min(micros, 1<<52)) * time.Microsecond, err
}

// askPatience has logind wait for at least so long.
func (l *logind) askPatience(ctx context.Context, want time.Duration) error {
	if have, err := l.patience(ctx); err != nil || have >= want {
		return err
	}
	setting := fmt.Appendf(nil, "# Written by kermo-kubelet, for its shutdownGracePeriod.\n[Login]\nInhibitDelayMaxSec=%d\n", (want+time.Second-1)/time.Second)
	if err := errors.Join(os.MkdirAll(filepath.Dir(logindDropIn), 0o755), layout.WriteFile(logindDropIn, setting, 0o644)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	systemd := l.conn.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
	if err := systemd.CallWithContext(ctx, "org.freedesktop.systemd1.Manager.KillUnit", 0, "systemd-logind.service", "main", int32(syscall.SIGHUP)).Err; err != nil {
		return fmt.Errorf("having systemd-logind read %s: %w", logindDropIn, err)
	}
	for {
		if have, err := l.patience(ctx); err == nil && have >= want {
			return nil
		} else if ctx.Err() != nil {
			return fmt.Errorf("InhibitDelayMaxSec in %s has no effect: another file overrides it", logindDropIn)
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// inhibit delays any shutdown until the file is closed, or the kubelet ends.
func (l *logind) inhibit(ctx context.Context) (*os.File, error) {
	fd, err := call[dbus.UnixFD](ctx, l, logindManager+".Inhibit", "shutdown", "kubelet", "Pods need time to stop", "delay")
	if err != nil {
		return nil, err
	}
	syscall.CloseOnExec(int(fd))
	return os.NewFile(uintptr(fd), "logind's lock"), nil
}
