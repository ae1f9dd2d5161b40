package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
)

// The holder gives the address up renewDeadline after its last renewal, and the kernel takes it from
// a dead or frozen agent after addressLifetime. The others wait for leaseDuration, which leaves etcd's
// own election room within ten seconds.
const (
	leaseName       = "kermo-floating-address"
	leaseDuration   = 5 * time.Second
	renewDeadline   = 4 * time.Second
	addressLifetime = 3 * time.Second
	beat            = 500 * time.Millisecond
)

var errYielding = errors.New("asked to leave the address to another host")

// A candidate holds the floating address while it holds a Lease. It asks only its own host's
// apiserver, so the election never depends on the address, and whoever wins it can serve.
type candidate struct {
	server  string
	address address
	log     *zap.Logger
}

func newCandidate(settings *config.Settings, log *zap.Logger) candidate {
	local, floating := settings.Init.LocalAPIEndpoint, netip.MustParseAddr(settings.Cluster.Kermo.FloatingAddress)
	return candidate{
		server: "https://" + local.HostPort(), address: address{floating, local.AdvertiseAddress},
		log: log.With(zap.Stringer("address", floating)),
	}
}

func (c candidate) run(ctx context.Context) {
	for reported := ""; ; {
		if err := c.stand(ctx); err != nil && ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			c.log.Warn("not holding the floating address", zap.Error(err))
		}
		// Long enough for another to take a lease that we have released.
		select {
		case <-ctx.Done():
			return
		case <-time.After(3 * beat):
		}
	}
}

// stand waits for the lease, and holds the address until it has reason not to.
func (c candidate) stand(ctx context.Context) error {
	// An earlier agent may have been killed with it.
	if err := c.address.remove(); err != nil {
		return err
	}
	conn, err := kube.Connect(layout.AgentKubeconfig, c.server)
	if err != nil {
		return err
	}
	defer conn.Reconnect()
	if err := fit(ctx, conn); err != nil {
		return err
	}
	election := leader.Defaults(leaseName)
	election.LeaseDuration, election.RenewDeadline, election.RetryPeriod = leaseDuration, renewDeadline, beat
	return leader.Run(ctx, conn, election, func(ctx context.Context) error {
		if err := fit(ctx, conn); err != nil {
			return err
		}
		ctx, resign := context.WithCancelCause(ctx)
		defer resign(nil)
		go func() { resign(watchFitness(ctx, conn)) }()
		return errors.Join(c.hold(ctx), c.address.remove())
	})
}

// hold goes on announcing, slowly, for a neighbour that missed the first or was told otherwise since.
func (c candidate) hold(ctx context.Context) error {
	c.log.Info("taking the floating address")
	defer c.log.Info("giving up the floating address")
	for beats := 0; ; beats++ {
		if err := c.address.add(addressLifetime); err != nil {
			return err
		}
		if beats < 6 || beats%10 == 0 {
			if err := c.address.announce(); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(beat):
		}
	}
}

// watchFitness bears with an apiserver that is unready no longer than etcd takes to elect a leader.
func watchFitness(ctx context.Context, conn *kube.Conn) error {
	for lastFit := time.Now(); ; {
		if err := fit(ctx, conn); err == nil {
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

func fit(ctx context.Context, conn *kube.Conn) error {
	if files.Locked(layout.YieldLock) {
		return errYielding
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
