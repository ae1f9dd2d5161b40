package cli

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"kermo.dev/etcd-ops/internal/bucket"
	"kermo.dev/etcd-ops/internal/cluster"
	"kermo.dev/etcd-ops/internal/keeper"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/serve"
)

type daemonFlags struct {
	access                        cluster.Access
	options                       keeper.Options
	storage                       bucket.Options
	kubeconfig, nodeName, address string
	profiling                     bool
}

// runDaemon hands the command line to the frame that all daemons share.
func runDaemon() *cobra.Command {
	const summary = "Take snapshots, defragment and recover space, whenever a member at --endpoints leads"
	return &cobra.Command{Use: "run", Short: summary, DisableFlagParsing: true, Run: func(_ *cobra.Command, args []string) {
		var f daemonFlags
		os.Args = append(os.Args[:1:1], args...)
		daemon.Main(daemon.Program{Name: "kermo-etcd-ops run", Summary: summary + ".", Flags: f.declare, Run: f.run})
	}}
}

func (f *daemonFlags) declare(flags *pflag.FlagSet) {
	f.access.AddFlags(flags)
	f.options.AddFlags(flags)
	f.storage.AddFlags(flags)
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig that may create and patch Events; without it they go only to the log")
	flags.StringVar(&f.nodeName, "hostname-override", "", "the Node that Events are about, if it is not named as the host")
	flags.StringVar(&f.address, "metrics-bind-address", "127.0.0.1:2383", "address of /metrics, /livez and /readyz")
	flags.BoolVar(&f.profiling, "profiling", false, "serve /debug/pprof and /debug/flags/v on the metrics address, which checks no caller")
}

func (f *daemonFlags) run(ctx context.Context, log *zap.Logger) (err error) {
	if err := f.options.Check(); err != nil {
		return err
	}
	registry := serve.NewRegistry()
	k := &keeper.Keeper{Options: f.options, Registry: registry, Log: log}
	if k.Bucket, err = bucket.Open(f.storage); err != nil {
		return err
	}
	if strings.HasPrefix(f.storage.URL, "http:") {
		log.Warn("--s3-url is not https, and snapshots hold the cluster's Secrets")
	}
	if k.Cluster, err = cluster.Open(f.access, log.Sugar().Infof); err != nil {
		return err
	}
	defer k.Cluster.Close()
	// Backups matter more than Events, and on a new cluster the kubeconfig may come later than etcd.
	if k.Events, k.Subject, err = f.events(log); err != nil {
		log.Warn("Events go only to the log", zap.Error(err))
	}
	listener, err := net.Listen("tcp", f.address)
	if err != nil {
		return fmt.Errorf("--metrics-bind-address: %w", err)
	}
	var checks serve.Health
	checks.AddReady("etcd", k.Ready)
	mux := http.NewServeMux()
	checks.Install(mux)
	mux.Handle("/metrics", serve.Metrics(registry))
	if f.profiling {
		mux.Handle("/debug/", serve.Debug())
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve.HTTP(ctx, listener, mux) })
	group.Go(func() error { k.Run(ctx); return nil })
	if k.Events != nil {
		group.Go(func() error { k.Events.Run(ctx); return nil })
	}
	daemon.Ready()
	return group.Wait()
}
