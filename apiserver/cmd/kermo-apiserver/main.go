// Command kermo-apiserver serves the Kubernetes API from etcd.
package main

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"kermo.dev/apiserver/internal/access"
	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/discovery"
	"kermo.dev/apiserver/internal/extensions"
	"kermo.dev/apiserver/internal/openapi"
	"kermo.dev/apiserver/internal/request"
	"kermo.dev/apiserver/internal/resources"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/serving"
	"kermo.dev/apiserver/internal/store"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/serve"
)

func main() {
	var o options
	daemon.Main(daemon.Program{
		Name:        "kermo-apiserver",
		Summary:     "Serves the Kubernetes API from etcd.",
		Flags:       o.addFlags,
		Unsupported: unsupported,
		Run:         o.run,
	})
}

// run starts the parts in order, and stops them in reverse when stopping ends.
func (o *options) run(stopping context.Context, log *zap.Logger) error {
	if err := o.check(); err != nil {
		return err
	}
	switches, err := parseAPISwitches(o.runtimeConfig)
	if err != nil {
		return err
	}
	tuneCollector()

	// All that requests rely on outlives them.
	ctx, stop := context.WithCancel(context.WithoutCancel(stopping))
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()

	etcd, err := store.Open(o.store, log)
	if err != nil {
		return err
	}
	overrides, err := o.openOverrides(log)
	if err != nil {
		return err
	}
	stores := append(slices.Collect(maps.Values(overrides)), etcd)
	for _, each := range stores {
		background.Go(func() { each.Run(ctx, o.store.CompactionInterval) })
	}
	encryption, err := access.Encryption(ctx, &o.access, log)
	if err != nil {
		return err
	}
	registry := rest.NewRegistry(ctx, rest.Config{
		Store: etcd, Overrides: overrides, Encryption: encryption, Enabled: switches.enabled, HistoryBytes: o.watchHistoryMiB << 20, Log: log,
		Bodies: budget.New(o.bodyMemoryMiB << 20),
	})

	o.resources.BindAddress, o.resources.SecurePort = o.serving.BindAddress, o.serving.SecurePort
	upkeep, err := resources.Install(registry, &o.resources, log)
	if err != nil {
		return err
	}
	o.access.Address = o.address()
	guard, err := access.New(ctx, &o.access, registry, log)
	if err != nil {
		return err
	}
	metrics := serve.NewRegistry()
	extended, err := extensions.Install(registry, &o.extensions, guard.Authorizer(), metrics, log)
	if err != nil {
		return err
	}
	admission, err := extended.Admission(guard.Admission)
	if err != nil {
		return err
	}
	switches.warnOfUnserved(registry.Kinds(), log)
	server, err := serving.Listen(o.serving, log)
	if err != nil {
		return err
	}
	background.Go(func() { upkeep.Run(ctx) })
	background.Go(func() { guard.Run(ctx) })
	background.Go(func() { extended.Run(ctx) })

	var health serve.Health
	health.AddReady("etcd", reachable(stores, o.etcdHealthTimeout))
	health.AddReady("etcd-readiness", reachable(stores, o.etcdReadyTimeout))
	health.AddReady("extensions", promptly(extended.Ready))
	health.AddReady("caches", promptly(registry.Loaded))
	health.AddReady("system-objects", upkeep.Ready)
	health.AddReady("access", guard.Ready)
	health.AddReady("shutdown", func(context.Context) error {
		if stopping.Err() != nil {
			return errors.New("the server is stopping")
		}
		return nil
	})
	background.Go(func() { announceReady(ctx, log, extended.Ready, registry.Loaded, upkeep.Ready, guard.Ready) })

	metrics.MustRegister(registry, serving.Certificates(o.flags))
	metrics.MustRegister(slices.Concat(serving.Metrics(), store.Metrics(), access.Collectors())...)

	mux := http.NewServeMux()
	health.Install(mux)
	mux.Handle("/metrics", serve.Metrics(metrics))
	mux.Handle("GET /debug/clients", &server.Clients)
	documents := openapi.Handler(registry)
	documents.Remotes = extended.Aggregator.Remotes
	mux.Handle("/openapi/", documents)
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { request.Fail(w, r, request.NoSuchPath()) })
	if o.profiling {
		mux.Handle("/debug/", serve.Debug())
	}
	(&discovery.Handler{Registry: registry, Address: o.access.Address, Merge: extended.Aggregator.Merge}).Install(mux)
	verbs := &rest.Handler{
		Registry: registry, Admission: serving.Timed(admission), Authorize: guard.Authorize,
		WatchTimeout: time.Duration(o.watchTimeoutSeconds) * time.Second,
	}

	open, drain := context.WithCancel(ctx)
	defer drain()
	defer context.AfterFunc(stopping, func() {
		withdraw(ctx, upkeep, o.shutdownDelay)
		drain()
	})()
	return server.Serve(open, guard.Wrap(extended.Wrap(route(verbs, mux))), registry.Serves)
}

// route sends requests for resources to verbs, and all others to paths.
func route(verbs, paths http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if request.From(r.Context()).IsResource {
			verbs.ServeHTTP(w, r)
		} else {
			paths.ServeHTTP(w, r)
		}
	})
}
