// Command kermo-netd runs the pod network on one node.
package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"kermo.dev/proxy/internal/health"
	"kermo.dev/proxy/internal/netd"
	"kermo.dev/proxy/internal/nodeinfo"
	"kermo.dev/proxy/internal/routes"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/serve"
)

type flags struct {
	netd.Options
	kubeconfig, master, clusterCIDR, address string
	profiling                                bool
}

func main() {
	var f flags
	daemon.Main(daemon.Program{
		Name:    "kermo-netd",
		Summary: "kermo-netd routes packets between this node's pods and all others, and enforces NetworkPolicy.",
		Flags:   f.declare,
		Run:     f.run,
	})
}

func (f *flags) declare(fs *pflag.FlagSet) {
	fs.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig file; without it, the pod's service account is used")
	fs.StringVar(&f.master, "master", "", "URL of the API server, in place of the kubeconfig's")
	fs.StringVar(&f.NodeName, "hostname-override", "", "name of this node, if it is not the host's name")
	fs.StringVar(&f.clusterCIDR, "cluster-cidr", "", "the pods' address range, or one of each family (required)")
	fs.StringVar((*string)(&f.Tunneling), "vxlan", "auto", "when to tunnel to a node: auto (if it is on another subnet), always or never")
	fs.BoolVar(&f.Masquerade, "masquerade", true, "give packets that leave --cluster-cidr the node's address")
	fs.IntVar(&f.MTU, "mtu", 0, "MTU of new pods; 0 takes that of the node's link, less the tunnel's headers unless --vxlan=never")
	fs.StringVar(&f.CNIDir, "cni-conf-dir", "/etc/cni/net.d", "where the container runtime looks for CNI configuration")
	fs.StringVar(&f.ReadyFile, "ready-file", "", "a file under the host's /run without which no pod starts, so that after a reboot none starts before its policies apply")
	fs.StringVar(&f.address, "metrics-bind-address", "127.0.0.1:10247", "address of /metrics, /livez and /readyz; empty for none")
	fs.BoolVar(&f.profiling, "profiling", false, "serve /debug/pprof and /debug/flags/v on the metrics address, which checks no caller")
}

func (f *flags) check() (err error) {
	if f.ClusterRanges, err = nodeinfo.ParseClusterCIDR(f.clusterCIDR); err != nil {
		return fmt.Errorf("--cluster-cidr: %w", err)
	}
	switch {
	case len(f.ClusterRanges) == 0:
		return errors.New("--cluster-cidr is required: give the controller manager's")
	case f.Tunneling != routes.Auto && f.Tunneling != routes.Always && f.Tunneling != routes.Never:
		return fmt.Errorf("--vxlan: %q is not auto, always or never", f.Tunneling)
	case f.MTU != 0 && (f.MTU < 576 || f.MTU > 65535):
		return fmt.Errorf("--mtu: %d is not between 576 and 65535", f.MTU)
	}
	f.NodeName, err = nodeinfo.Name(f.NodeName)
	return err
}

func (f *flags) run(ctx context.Context, log *zap.Logger) error {
	if err := f.check(); err != nil {
		return err
	}
	conn, err := kube.Connect(f.kubeconfig, f.master)
	if err != nil {
		return err
	}
	registry := serve.NewRegistry()
	network, err := netd.New(f.Options, conn, registry, log)
	if err != nil {
		return err
	}

	var checks serve.Health
	checks.AddReady("pod-network", network.Ready)
	mux := http.NewServeMux()
	checks.Install(mux)
	mux.Handle("/metrics", serve.Metrics(registry))
	if f.profiling {
		mux.Handle("/debug/", serve.Debug())
	}

	group, ctx := errgroup.WithContext(ctx)
	go conn.TrackServers(ctx)
	group.Go(func() error { return health.Serve(ctx, log, f.address, mux, false) })
	group.Go(func() error { return network.Run(ctx) })
	return group.Wait()
}
