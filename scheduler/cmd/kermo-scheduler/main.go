// Command kermo-scheduler gives pods their nodes. It takes kube-scheduler's flags and configuration.
package main

import (
	"context"
	"sync/atomic"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"kermo.dev/scheduler/internal/live"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
	"kermo.dev/staging/serve"
)

func main() {
	o := newOptions()
	daemon.Main(daemon.Program{
		Name:        "kermo-scheduler",
		Summary:     "kermo-scheduler finds the best node for each pod that has none, and binds the pod to it.",
		Flags:       o.addFlags,
		Unsupported: unsupportedFlags,
		Gates:       featureGates,
		Run:         o.run,
		Commands:    []*cobra.Command{explainCommand()},
	})
}

func (o *options) run(ctx context.Context, log *zap.Logger) error {
	cfg, err := o.load(log)
	if err != nil {
		return err
	}
	client, err := kube.LoadConfig(cfg.Kubeconfig, o.master)
	if err != nil {
		return err
	}
	leaseConn, err := kube.NewConn(client) // of its own, so that no backlog can delay a renewal
	if err != nil {
		return err
	}
	client.QPS, client.Burst = cfg.QPS, cfg.Burst
	conn, err := kube.NewConn(client)
	if err != nil {
		return err
	}
	o.serving.Profiling = cfg.Profiling
	server, err := serve.New(o.serving)
	if err != nil {
		return err
	}
	server.Registry.MustRegister(leader.Status)
	metrics := live.NewMetrics(server.Registry)

	var leading atomic.Pointer[live.Scheduler]
	server.Health.HealthzIsLivez = true
	server.Health.AddReady("sched-handler-sync", func(context.Context) error {
		if s := leading.Load(); s != nil {
			return s.Ready()
		}
		return nil // a standby has nothing to read
	})
	term := func(ctx context.Context) error {
		s := live.New(cfg, conn, metrics, log)
		leading.Store(s)
		defer leading.Store(nil)
		return s.Run(ctx)
	}

	group, ctx := errgroup.WithContext(ctx)
	go conn.TrackServers(ctx)
	group.Go(func() error { return server.Run(ctx) })
	group.Go(func() error { return leader.Serve(ctx, leaseConn, cfg.Leader, term) })
	daemon.Ready()
	return group.Wait()
}
