package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
)

// The others wait leaseDuration for a silent leader, which leaves etcd's own election room within ten
// seconds. The kernel takes the address from a dead or frozen agent after addressLifetime.
const (
	leaseName       = "kermo-floating-address"
	leaseDuration   = 5 * time.Second
	renewDeadline   = 4 * time.Second
	addressLifetime = 3 * time.Second
	beat            = 500 * time.Millisecond
)

var errYielding = errors.New("asked to leave the address to another host")

// A candidate takes the floating address when it wins a Lease. It asks only its own host's
// apiserver, so the election never depends on the address, and whoever wins it can serve.
//
// Losing the Lease does not cost it the address; hearing the next winner announce it does. Otherwise an
// etcd too slow for anyone to win would leave a working cluster, or the news of a broken one, out of reach.
type candidate struct {
	server  string
	address address
	log     *zap.Logger
	leading chan bool
	broken  *atomic.Pointer[error]     // why keep last failed
	heard   *atomic.Pointer[time.Time] // when a host, this one too, last announced the address
}

func newCandidate(settings *config.Settings, log *zap.Logger) candidate {
	local, floating := settings.Init.LocalAPIEndpoint, netip.MustParseAddr(settings.Cluster.Kermo.FloatingAddress)
	return candidate{
		server: "https://" + local.HostPort(), address: address{floating, local.AdvertiseAddress},
		log: log.With(zap.Stringer("address", floating)), leading: make(chan bool), broken: new(atomic.Pointer[error]),
		heard: new(atomic.Pointer[time.Time]),
	}
}

func (c candidate) run(ctx context.Context) {
	c.heard.Store(new(time.Now()))
	var keeper sync.WaitGroup
	keeper.Go(c.keep)
	defer keeper.Wait()
	defer close(c.leading)
	for reported := ""; ; {
		if err := c.stand(ctx); err != nil && ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			c.log.Warn("not standing for the floating address", zap.Error(err))
		}
		// Long enough for another to take a lease that we have released.
		select {
		case <-ctx.Done():
			return
		case <-time.After(3 * beat):
		}
	}
}

// stand waits for the lease, and leads until it has reason not to.
func (c candidate) stand(ctx context.Context) error {
	conn, err := kube.Connect(layout.AgentKubeconfig, c.server)
	if err != nil {
		return err
	}
	defer conn.Reconnect()
	if err := c.fit(ctx, conn); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var listener sync.WaitGroup
	listener.Go(func() { c.unseatSilent(ctx, conn) })
	defer listener.Wait()
	defer cancel()
	election := leader.Defaults(leaseName)
	election.LeaseDuration, election.RenewDeadline, election.RetryPeriod = leaseDuration, renewDeadline, beat
	return leader.Run(ctx, conn, election, func(ctx context.Context) error {
		if err := c.fit(ctx, conn); err != nil {
			return err
		}
		c.leading <- true
		defer func() { c.leading <- false }()
		return c.watchFitness(ctx, conn)
	})
}

// keep alone adds and removes the address, until c.leading is closed.
func (c candidate) keep() {
	neighbours := &neighbours{socket: -1}
	defer neighbours.close()
	var leading, held bool
	for running, reported := true, ""; ; {
		taken, err := neighbours.claimed(c.address)
		if taken || leading {
			c.heard.Store(new(time.Now()))
		}
		wanted := running && !files.Locked(layout.YieldLock) && (leading || held && !taken && err == nil)
		if wanted != held {
			c.log.Info(map[bool]string{true: "taking", false: "giving up"}[wanted] + " the floating address")
		}
		if held = wanted; held {
			err = errors.Join(err, c.address.add(addressLifetime))
		} else {
			err = errors.Join(err, c.address.remove()) // also for an earlier agent, which may have been killed
		}
		if held && leading {
			err = errors.Join(err, neighbours.announce(c.address))
		}
		if err != nil && err.Error() != reported {
			reported = err.Error()
			c.log.Error("cannot look after the floating address", zap.Error(err))
		}
		if c.broken.Store(&err); !running {
			return
		}
		select {
		case leading, running = <-c.leading:
		case <-time.After(beat):
		}
	}
}

// watchFitness bears with an apiserver that is unready no longer than etcd takes to elect a leader.
func (c candidate) watchFitness(ctx context.Context, conn *kube.Conn) error {
	for lastFit := time.Now(); ; {
		if err := c.fit(ctx, conn); err == nil {
			lastFit = time.Now()
		} else if errors.Is(err, errYielding) || time.Since(lastFit) > renewDeadline {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(beat):
		}
	}
}

func (c candidate) fit(ctx context.Context, conn *kube.Conn) error {
	if files.Locked(layout.YieldLock) {
		return errYielding
	}
	if err := c.broken.Load(); err != nil && *err != nil {
		return *err
	}
	ctx, cancel := context.WithTimeout(ctx, renewDeadline)
	defer cancel()
	if _, err := conn.GetRaw(ctx, "/readyz"); err != nil {
		return fmt.Errorf("this host's apiserver is not ready: %w", err)
	}
	return nil
}

// Yield makes this host's agent leave the floating address to the others until the result is closed, or
// this process ends. That takes a second, where waiting for the lease of a stopped apiserver takes five.
func Yield(ctx context.Context, settings *config.Settings) (io.Closer, error) {
	var lock io.Closer
	err := retry.Until(ctx, leaseDuration, func(context.Context) (err error) {
		lock, err = files.Lock(layout.YieldLock) // the agent's look at it takes it for an instant
		return err
	})
	if err != nil {
		return nil, err
	}
	floating := newCandidate(settings, zap.NewNop()).address
	err = retry.Until(ctx, 2*leaseDuration, func(context.Context) error {
		if held, err := floating.present(); err != nil || !held {
			return err
		}
		return errors.New("the agent still holds the floating address")
	})
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}
