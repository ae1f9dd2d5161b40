// Command kermo-proxy makes Services reachable on one node.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"kermo.dev/proxy/internal/health"
	"kermo.dev/proxy/internal/proxier"
	"kermo.dev/proxy/internal/settings"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/serve"
)

func main() {
	var flags settings.Flags
	daemon.Main(daemon.Program{
		Name:        "kermo-proxy",
		Summary:     "kermo-proxy writes the packet rules that lead from Services to their endpoints on this node.",
		Flags:       flags.Declare,
		Unsupported: settings.Unsupported,
		Gates:       settings.Gates,
		Run:         func(ctx context.Context, log *zap.Logger) error { return run(ctx, log, &flags) },
	})
}

func run(ctx context.Context, log *zap.Logger, flags *settings.Flags) error {
	s, warnings, err := flags.Load()
	for _, warning := range warnings {
		log.Warn(warning.Error())
	}
	if err != nil {
		return err
	}
	if flags.Cleanup {
		return proxier.RemoveRules(ctx, s)
	}
	daemon.CheckGates(log, s.FeatureGates, settings.Gates)
	if s.Verbosity > 0 {
		if err := daemon.SetVerbosity(s.Verbosity); err != nil {
			return err
		}
	}
	failures := proxier.Tune(s)
	if flags.InitOnly {
		return errors.Join(failures...)
	}
	for _, failure := range failures {
		log.Warn("carrying on without a kernel setting", zap.Error(failure))
	}

	conn, err := kube.Connect(s.Kubeconfig, s.Master)
	if err != nil {
		return err
	}
	status, registry := &health.Status{Patience: 2 * s.SyncPeriod}, serve.NewRegistry()
	proxy, err := proxier.New(ctx, s, conn, status, registry, log)
	if err != nil {
		return err
	}

	public, private := http.NewServeMux(), http.NewServeMux()
	status.Install(public)
	status.Install(private)
	private.Handle("/metrics", serve.Metrics(registry))
	private.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, s.Mode) })
	if s.Profiling {
		private.Handle("/debug/", serve.Debug())
	}

	group, ctx := errgroup.WithContext(ctx)
	go conn.TrackServers(ctx)
	group.Go(func() error { return health.Serve(ctx, log, s.HealthAddress, public, s.HardFail) })
	group.Go(func() error { return health.Serve(ctx, log, s.MetricsAddress, private, s.HardFail) })
	group.Go(func() error { return proxy.Run(ctx) })
	return group.Wait()
}
