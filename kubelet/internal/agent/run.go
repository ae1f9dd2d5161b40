package agent

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"kermo.dev/kubelet/internal/bound"
	"kermo.dev/kubelet/internal/certs"
	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/eviction"
	"kermo.dev/kubelet/internal/plugin"
	"kermo.dev/kubelet/internal/server"
	"kermo.dev/kubelet/internal/static"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/serve"
)

const (
	sweepPeriod = time.Minute
	// stopPatience is how long calls that change the runtime get to finish when the kubelet stops.
	stopPatience = 5 * time.Second
)

// group runs the kubelet's loops. The first to fail ends them all.
type group struct {
	*errgroup.Group
	ctx context.Context
}

// loop runs f once all the gates are closed.
func (g group) loop(f func(context.Context), gates ...<-chan struct{}) {
	g.Go(func() error {
		for _, gate := range gates {
			select {
			case <-g.ctx.Done():
				return nil
			case <-gate:
			}
		}
		f(g.ctx)
		return nil
	})
}

func (g group) every(period time.Duration, f func(context.Context)) {
	g.loop(func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(period):
				f(ctx)
			}
		}
	})
}

// Run is the kubelet. It returns when ctx ends, and leaves the pods running.
func Run(ctx context.Context, log *zap.Logger, c *config.Config) error {
	var g group
	g.Group, g.ctx = errgroup.WithContext(ctx)
	a, err := build(g.ctx, log, c)
	if err != nil {
		return err
	}
	// The ports come first: they also keep a second kubelet from touching this one's pods.
	if err := a.listen(g); err != nil {
		return err
	}
	a.runNode(g)
	staticKnown := a.runStatic(g)
	if a.conn != nil {
		a.runCluster(g, staticKnown)
	} else {
		a.node.SetPodCIDRs(g.ctx, []string{c.PodCIDR})
		g.loop(func(context.Context) { a.pods.SetBound(nil, nil, true) }, staticKnown)
	}
	daemon.Ready()
	err = g.Wait()
	stopped := make(chan struct{})
	go func() {
		a.pods.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(stopPatience):
	}
	return err
}

func (a *agent) runNode(g group) {
	c, m := a.config, a.pods
	g.loop(func(ctx context.Context) { a.runtime.Watch(ctx, a.log, c.RuntimeEvents, m.Changed) })
	checked := make(chan struct{})
	firstCheck := sync.OnceFunc(func() { close(checked) })
	g.loop(func(ctx context.Context) {
		m.Health.Run(ctx, a.runtime, func() {
			firstCheck()
			a.node.Update()
			m.WakeWaiting()
		})
	})
	// Without this wait, a restart would report the node as not ready for a moment.
	select {
	case <-checked:
	case <-g.ctx.Done():
	}
	g.loop(a.guard.Run)
	if len(c.ShutdownStages) > 0 {
		g.loop(a.warden.Run)
	}
	g.loop(func(ctx context.Context) { m.Images.Run(ctx, a.node.Events) })
	g.every(sweepPeriod, m.Sweep)
	g.every(c.ContainerLogMonitorInterval.Duration, func(ctx context.Context) { m.RotateLogs(ctx, c.MaxLogBytes, int(*c.ContainerLogMaxFiles)) })
	g.Go(func() error { return m.Devices.Serve(g.ctx) })
	g.Go(func() error {
		return plugin.Watch(g.ctx, a.log, filepath.Join(c.RootDir, "plugins_registry"), map[string]plugin.Handler{
			registration.CSIPlugin: a.drivers.Register, registration.DevicePlugin: m.Devices.Register,
		})
	})
}

// runStatic returns a channel that is closed once the static pods are known.
func (a *agent) runStatic(g group) <-chan struct{} {
	known := make(chan struct{})
	markKnown := sync.OnceFunc(func() { close(known) })
	set := func(pods []*corev1.Pod) {
		a.pods.SetStatic(pods)
		markKnown()
	}
	if a.config.StaticPodPath == "" {
		set(nil)
		return known
	}
	folder := &static.Folder{
		Path: a.config.StaticPodPath, Node: a.config.NodeName, LastGood: a.dirs.Own("manifests"),
		Period: a.config.FileCheckFrequency.Duration, Log: a.log, Events: a.node.Events,
	}
	g.loop(func(ctx context.Context) { folder.Run(ctx, set) })
	return known
}

func (a *agent) runCluster(g group, staticKnown <-chan struct{}) {
	source := bound.New(a.log, a.conn, a.config.NodeName, a.checkpoint("pods.pb"))
	source.Informer.OnChange(a.pods.Reporter.Observe)
	registered := a.node.Registered
	g.loop(a.identity.Run)
	g.loop(a.conn.TrackServers, a.identity.Ready)
	g.loop(a.node.Run, a.identity.Ready)
	g.loop(a.recorder.Run, registered)
	g.loop(a.pods.Objects.Run, registered)
	g.loop(a.drivers.Announce)
	g.loop(a.folders.Run, registered)
	g.loop(source.Informer.Run, registered)
	g.loop(func(ctx context.Context) { source.Run(ctx, a.pods.SetBound) }, staticKnown)
	g.loop(a.pods.Reporter.Run, staticKnown, source.Informer.Synced())
}

func (a *agent) listen(g group) error {
	c := a.config
	registry := serve.NewRegistry()
	a.pods.RegisterMetrics(registry)
	name := prometheus.NewGauge(prometheus.GaugeOpts{Name: "kubelet_node_name", Help: "The node's name, in a label.", ConstLabels: prometheus.Labels{"node": c.NodeName}})
	name.Set(1)
	registry.MustRegister(name, a.stats.VolumeMetrics(), eviction.Evictions)
	registry.MustRegister(cri.Metrics()...)
	if a.identity != nil {
		registry.MustRegister(a.identity.Metrics()...)
	}
	health := &serve.Health{}
	health.AddReady("runtime", func(context.Context) error {
		if complaint := a.pods.Health.Report().Runtime; complaint != "" {
			return errors.New(complaint)
		}
		return nil
	})
	if *c.HealthzPort > 0 {
		listener, err := net.Listen("tcp", net.JoinHostPort(c.HealthzBindAddress, strconv.Itoa(int(*c.HealthzPort))))
		if err != nil {
			return err
		}
		mux := http.NewServeMux()
		health.Install(mux)
		g.Go(func() error { return serve.HTTP(g.ctx, listener, mux) })
	}
	if !*c.EnableServer {
		return nil
	}
	s, err := server.New(a.log, c, a.conn, a.runtime, a.pods)
	if err != nil {
		return err
	}
	health.Install(s.Mux)
	a.stats.Install(s.Mux)
	s.Mux.Handle("GET /metrics", serve.Metrics(registry))
	certificate, err := certs.NewServing(a.log, c, a.conn, a.node.Hosts)
	if err != nil {
		return err
	}
	registry.MustRegister(certificate.Metrics()...)
	g.loop(certificate.Run, a.node.Registered)
	tlsConfig, err := serve.TLSConfig(certificate.Get, c.TLSMinVersion, c.TLSCipherSuites)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(c.Address, strconv.Itoa(int(c.Port))))
	if err != nil {
		return err
	}
	g.Go(func() error { return serve.HTTP(g.ctx, tls.NewListener(listener, tlsConfig), s) })
	return nil
}
