package cgroup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	sd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const systemdTimeout = 30 * time.Second

// systemd keeps cgroups as transient slices. It must know their limits, or it resets them at its
// next reload.
type systemd struct {
	v2 bool

	mu   sync.Mutex
	conn *sd.Conn
}

// connect uses systemd's private socket, which needs no D-Bus daemon, and replaces a connection
// that a re-execution of systemd has closed.
func (s *systemd) connect(ctx context.Context) (*sd.Conn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil {
		if s.conn.Connected() {
			return s.conn, nil
		}
		s.conn.Close()
	}
	var err error
	if s.conn, err = sd.NewSystemdConnectionContext(context.WithoutCancel(ctx)); err != nil {
		return nil, fmt.Errorf("the systemd cgroup driver needs a running systemd: %w", err)
	}
	return s.conn, nil
}

func (s *systemd) ensure(ctx context.Context, n name, l Limits) error {
	ctx, cancel := context.WithTimeout(ctx, systemdTimeout)
	defer cancel()
	conn, err := s.connect(ctx)
	if err != nil {
		return err
	}
	properties := s.properties(l)
	done := make(chan string, 1)
	// Otherwise systemd would stop the slice at shutdown, and wait for containers that the kubelet starts again.
	loose := sd.Property{Name: "DefaultDependencies", Value: dbus.MakeVariant(false)}
	_, err = conn.StartTransientUnitContext(ctx, n.slice(), "replace", append([]sd.Property{loose}, properties...), done)
	if isBusError(err, "org.freedesktop.systemd1.UnitExists") {
		if err := conn.SetUnitPropertiesContext(ctx, n.slice(), true, properties...); err != nil {
			return err
		}
		_, err = conn.StartUnitContext(ctx, n.slice(), "replace", done)
	}
	if err != nil {
		return err
	}
	return awaitJob(ctx, done)
}

func (s *systemd) stop(ctx context.Context, n name) error {
	ctx, cancel := context.WithTimeout(ctx, systemdTimeout)
	defer cancel()
	conn, err := s.connect(ctx)
	if err != nil {
		return err
	}
	done := make(chan string, 1)
	if _, err := conn.StopUnitContext(ctx, n.slice(), "replace", done); err != nil {
		if isBusError(err, "org.freedesktop.systemd1.NoSuchUnit") {
			return nil
		}
		return fmt.Errorf("stopping %s: %w", n.slice(), err)
	}
	return awaitJob(ctx, done)
}

func (s *systemd) properties(l Limits) []sd.Property {
	limit := func(name string, n int64) sd.Property {
		value := uint64(math.MaxUint64)
		if n > 0 {
			value = uint64(n)
		}
		return sd.Property{Name: name, Value: dbus.MakeVariant(value)}
	}
	var perSecond int64
	if l.CPUQuota > 0 {
		// systemd stores whole percent, so round up: less would be below the containers' quotas.
		const percent = 10_000
		perSecond = (l.CPUQuota*1_000_000/l.CPUPeriod + percent - 1) / percent * percent
	}
	properties := []sd.Property{limit("CPUQuotaPerSecUSec", perSecond), limit("TasksMax", l.PIDs)}
	for _, name := range []string{"CPUAccounting", "MemoryAccounting", "TasksAccounting"} {
		properties = append(properties, sd.Property{Name: name, Value: dbus.MakeVariant(true)})
	}
	if s.v2 {
		return append(properties, limit("CPUWeight", weight(l.CPUShares)), limit("MemoryMax", l.Memory))
	}
	return append(properties, limit("CPUShares", l.CPUShares), limit("MemoryLimit", l.Memory))
}

func awaitJob(ctx context.Context, done <-chan string) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("systemd's job ended as %q", result)
		}
		return nil
	}
}

func isBusError(err error, name string) bool {
	var busErr dbus.Error
	return errors.As(err, &busErr) && busErr.Name == name
}
