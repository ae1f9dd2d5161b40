// Command kermo-cloud-controller-manager runs the control loops that need to know where the machines stand:
// those for nodes, routes and load balancers.
package main

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/cloud"
	"kermo.dev/controller-manager/internal/cloud/baremetal"
	"kermo.dev/controller-manager/internal/controllers/cloudnode"
	"kermo.dev/controller-manager/internal/controllers/cloudroute"
	"kermo.dev/controller-manager/internal/controllers/loadbalancer"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/remote"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
	"kermo.dev/staging/serve"
)

// providers are the values of --cloud-provider. Each is given the path in --cloud-config.
var providers = map[string]func(path string) (provider cloud.Provider, warnings []error, err error){
	"baremetal": baremetal.New,
}

func providerNames() string { return strings.Join(slices.Sorted(maps.Keys(providers)), ", ") }

// parallelWrites is how many writes of one plan may be under way at once.
const parallelWrites = 8

func main() {
	var o options
	daemon.Main(daemon.Program{
		Name: "kermo-cloud-controller-manager", Summary: "Completes nodes, routes to their pods, and gives LoadBalancer Services their addresses",
		Flags: o.addFlags, Unsupported: unsupportedFlags, Run: o.run,
	})
}

func (o *options) run(ctx context.Context, log *zap.Logger) error {
	if err := o.check(); err != nil {
		return err
	}
	provider, warnings, err := providers[o.provider](o.providerFile)
	for _, warning := range warnings {
		log.Warn(warning.Error())
	}
	if err != nil {
		return err
	}
	restConfig, err := kube.LoadConfig(o.kubeconfig, o.master)
	if err != nil {
		return err
	}
	cluster, err := remote.Connect(restConfig)
	if err != nil {
		return err
	}
	// The lease has a connection to itself, so that no backlog of other requests can cost it.
	leaseConn, err := kube.NewConn(restConfig)
	if err != nil {
		return err
	}
	server, err := serve.New(o.serving)
	if err != nil {
		return err
	}
	server.Registry.MustRegister(leader.Status)
	metrics := loop.NewMetrics(server.Registry)

	group, ctx := errgroup.WithContext(ctx)
	go cluster.Conn.TrackServers(ctx)
	group.Go(func() error { return server.Run(ctx) })
	group.Go(func() error {
		return leader.Serve(ctx, leaseConn, o.election, func(ctx context.Context) error {
			defer metrics.ForgetQueues()
			o.lead(ctx, cluster, provider, metrics, log)
			return nil
		})
	})
	daemon.Ready()
	return group.Wait()
}

// lead runs the controllers until ctx ends.
func (o *options) lead(ctx context.Context, cluster *remote.Cluster, provider cloud.Provider, metrics *loop.Metrics, log *zap.Logger) {
	caches := cache.NewSet()
	parts := []func(){func() { cluster.Feed(ctx, caches, log) }}
	add := func(name, queueName string, workers int, setup func(*loop.Controller)) {
		if !o.runs(name) {
			return
		}
		recorder, queue := kube.NewRecorder(cluster.Conn, name+"-controller", ""), loop.NewWorkQueue(queueName, metrics)
		c := loop.New(loop.Env{
			Caches: caches, Server: cluster.Server("", nil), Queue: queue, Log: log.Named(name), Now: time.Now, Parallel: parallelWrites,
			Record: func(about corev1.ObjectReference, kind, reason, message string) {
				recorder.Eventf(about, kind, reason, "%s", message)
			},
		})
		setup(c)
		parts = append(parts, func() { recorder.Run(ctx) }, func() { c.Run(ctx, queue, workers) })
	}
	add("cloud-node", "nodes", o.nodeWorkers, func(c *loop.Controller) { cloudnode.Setup(c, provider, o.nodePeriods) })
	add("service-lb", "service", 1, func(c *loop.Controller) { loadbalancer.Setup(c, provider) })
	if o.routes {
		add("node-route", "routes", 1, func(c *loop.Controller) { cloudroute.Setup(c, provider, o.routePeriod) })
	}
	var running sync.WaitGroup
	for _, part := range parts {
		running.Go(part)
	}
	running.Wait()
}
