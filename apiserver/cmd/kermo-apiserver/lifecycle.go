package main

import (
	"context"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/resources"
	"kermo.dev/apiserver/internal/store"
	"kermo.dev/staging/daemon"
)

type check = func(context.Context) error

// reachable checks that each etcd answers a read that needs its quorum. It is no check of liveness:
// a restart would not bring etcd back, and would cost the caches.
func reachable(stores []*store.Store, timeout time.Duration) check {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		for _, each := range stores {
			if _, err := each.Revision(ctx); err != nil {
				return err
			}
		}
		return nil
	}
}

// promptly makes a wait into a check that answers within a probe's patience.
func promptly(wait check) check {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
		defer cancel()
		return wait(ctx)
	}
}

// announceReady tells the log and systemd when start-up is complete.
func announceReady(ctx context.Context, log *zap.Logger, checks ...check) {
	for _, passes := range checks {
		for passes(ctx) != nil {
			select {
			case <-ctx.Done():
				return
			case <-time.After(20 * time.Millisecond):
			}
		}
	}
	log.Info("ready")
	daemon.Ready()
}

// withdraw turns clients away from this server, while it still serves them.
func withdraw(ctx context.Context, upkeep *resources.Upkeep, delay time.Duration) {
	delayed := time.After(delay)
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	upkeep.Withdraw(ctx)
	<-delayed
}
