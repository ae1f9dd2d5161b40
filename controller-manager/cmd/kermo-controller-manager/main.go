// Command kermo-controller-manager runs the control loops of a cluster. It can stand in for
// kube-controller-manager, with the same flags, roles and leader Lease.
package main

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/util/flowcontrol"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/controllers"
	"kermo.dev/controller-manager/internal/controllers/nodelifecycle"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/remote"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
	"kermo.dev/staging/serve"
)

// parallelWrites is how many writes of one plan may be under way at once.
const parallelWrites = 32

func main() {
	o := defaultOptions()
	daemon.Main(daemon.Program{
		Name: "kermo-controller-manager", Summary: "Runs the control loops of a Kubernetes cluster",
		Flags: o.addFlags, Unsupported: unsupportedFlags, Run: o.run,
	})
}

func (o *options) run(ctx context.Context, log *zap.Logger) error {
	selected, warnings, err := controllers.Select(o.controllers)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		log.Warn(warning)
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(60) // the caches are most of the heap, and by default garbage would double it
	}
	restConfig, err := kube.LoadConfig(o.kubeconfig, o.master)
	if err != nil {
		return err
	}
	if err := o.complete(restConfig); err != nil {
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
	server.Registry.MustRegister(nodelifecycle.Metrics()...)
	metrics := loop.NewMetrics(server.Registry)

	group, ctx := errgroup.WithContext(ctx)
	go cluster.Conn.TrackServers(ctx)
	group.Go(func() error { return server.Run(ctx) })
	term := func(leading context.Context) error {
		defer metrics.ForgetQueues()
		defer nodelifecycle.ForgetZones()
		drain := remote.NewDrain(leading)
		if o.lead(leading, cluster, drain, selected, metrics, log); drain.Cut() {
			return leader.ErrUnfinished
		}
		return nil
	}
	group.Go(func() error { return leader.Serve(ctx, leaseConn, o.election, term) })
	daemon.Ready()
	return group.Wait()
}

// lead runs the controllers until ctx ends and the writes that are under way have drained.
// The caches start here too, so a standby uses little memory and a new leader never sees an old list.
func (o *options) lead(ctx context.Context, cluster *remote.Cluster, drain *remote.Drain, selected []controllers.Entry, metrics *loop.Metrics, log *zap.Logger) {
	caches := cache.NewSet()
	parts := []func(){func() { cluster.Feed(ctx, caches, log) }}
	var names []string
	for _, entry := range selected {
		name := entry.Name + "-controller"
		if flag := o.config.Lacks(entry); flag != "" {
			log.Info(fmt.Sprintf("%s does not run without %s", name, flag))
			continue
		}
		if entry.Name == "garbage-collector" && !o.collectGarbage {
			continue
		}
		var account string
		if o.useAccounts {
			account = entry.Account
		}
		var limiter flowcontrol.RateLimiter
		if o.qps > 0 {
			limiter = flowcontrol.NewTokenBucketRateLimiter(o.qps, o.burst)
		}
		recorder, queue := kube.NewRecorder(cluster.Conn, name, ""), loop.NewWorkQueue(entry.Queue, metrics)
		c := loop.New(loop.Env{
			Caches: caches, Server: drain.Guard(cluster.Server(account, limiter)), Queue: queue, Log: log.Named(entry.Name),
			Now: time.Now, Suffix: func() string { return rand.String(5) }, Parallel: parallelWrites,
			Record: func(about corev1.ObjectReference, kind, reason, message string) {
				recorder.Eventf(about, kind, reason, "%s", message)
			},
		})
		entry.Setup(c, &o.config)
		parts = append(parts, func() { recorder.Run(ctx) }, func() { c.Run(ctx, queue, *o.workers[entry.Name]) })
		names = append(names, entry.Name)
	}
	log.Info("starting controllers", zap.Strings("controllers", names))
	var running sync.WaitGroup
	for _, part := range parts {
		running.Go(part)
	}
	running.Wait()
}
