// Package netd is the loop of the pod network on one node: routes to other nodes, masquerading, NetworkPolicy
// and, once those stand, the CNI configuration that lets pods start. Load balancers' addresses are announced beside it.
//
// Everything is derived from the present state and outlives the process, so a restart changes nothing.
package netd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"kermo.dev/proxy/internal/announce"
	"kermo.dev/proxy/internal/cni"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/nodeinfo"
	"kermo.dev/proxy/internal/policy"
	"kermo.dev/proxy/internal/routes"
	"kermo.dev/staging/daemon"
	"kermo.dev/staging/kube"
)

// Options are the operator's settings.
type Options struct {
	NodeName          string
	ClusterRanges     []netip.Prefix
	Tunneling         routes.Tunneling
	Masquerade        bool
	MTU               int // zero derives it from the node's link
	CNIDir, ReadyFile string
}

// inspectEvery is the number of seconds between checks of the routes, the files and the sets' elements.
const inspectEvery = 10

// A Daemon keeps one node's pod network.
type Daemon struct {
	options   Options
	log       *zap.Logger
	view      *view
	edge      nft.Rules
	policy    nft.Rules
	announcer *announce.Announcer

	self      routes.Node
	peers     []routes.Node
	underlay  routes.Underlay
	problems  map[string]string // the last error of each step
	duration  *prometheus.HistogramVec
	failing   *prometheus.GaugeVec
	unready   atomic.Pointer[error]
	announced sync.Once
}

// New checks that the host has what it takes. It changes nothing yet.
func New(options Options, conn *kube.Conn, registry prometheus.Registerer, log *zap.Logger) (*Daemon, error) {
	with, step := promauto.With(registry), []string{"step"}
	d := &Daemon{
		options: options, log: log, view: newView(conn), problems: map[string]string{},
		edge:   nft.Rules{Table: nft.NewTable("inet", "kermo-netd")},
		policy: nft.Rules{Table: nft.NewTable("inet", "kermo-policy")},
		duration: with.NewHistogramVec(prometheus.HistogramOpts{Name: "kermo_netd_step_duration_seconds",
			Help: "Time that a step took.", Buckets: prometheus.ExponentialBuckets(0.001, 2, 15)}, step),
		failing: with.NewGaugeVec(prometheus.GaugeOpts{Name: "kermo_netd_step_failing",
			Help: "1 if the step's last attempt failed."}, step),
	}
	d.announcer = announce.New(options.NodeName, d.view.nodes, conn, registry, log)
	d.unready.Store(new(errors.New("waiting for the API")))
	return d, nft.Available()
}

// Ready returns nil once pods can start on this node, and until then the reason.
func (d *Daemon) Ready(context.Context) error { return *d.unready.Load() }

// Run works until ctx ends.
func (d *Daemon) Run(ctx context.Context) error {
	defer d.view.running.Wait()
	d.view.running.Go(func() { d.announcer.Run(ctx) })
	if err := d.view.start(ctx); err != nil {
		return err
	}
	if other := cni.Shadowing(d.options.CNIDir); other != "" {
		d.log.Warn(fmt.Sprintf("the runtime takes %s in place of %s in %s: remove it, or leave netd out", other, cni.FileName, d.options.CNIDir))
	}
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for seconds := 0; ; {
		d.sync(ctx)
		select {
		case <-ctx.Done():
			return nil
		case <-d.view.changed:
		case <-tick.C:
			seconds++
			d.inspect(seconds%inspectEvery == 0)
		}
	}
}

// inspect marks for another attempt whatever failed or was tampered with.
func (d *Daemon) inspect(thorough bool) {
	again := d.problems["policy"] != "" || d.problems["edge"] != "" || *d.unready.Load() != nil
	for _, r := range []*nft.Rules{&d.edge, &d.policy} {
		if err := r.Verify(thorough); err != nil {
			d.log.Warn("the rules are not as they should be; writing them again", zap.Error(err))
			again = true
		}
	}
	if again || thorough {
		d.view.nodesChanged.Store(true)
	}
	if again {
		d.view.policyChanged.Store(true)
	}
}

// sync does the steps whose inputs changed. One that fails holds up only those that need it.
func (d *Daemon) sync(ctx context.Context) {
	routed := false
	if d.view.nodesChanged.Swap(false) && d.step(ctx, "node", d.readNodes) {
		d.step(ctx, "edge", func() error { return d.edge.Apply(ctx, edgeRules(d.self, d.peers, d.options)) })
		routed = true
	}
	if len(d.self.PodRanges) > 0 && d.view.policyChanged.Swap(false) {
		if cluster, complete := d.view.cluster(ctx, d.self); complete {
			d.step(ctx, "policy", func() error { return d.policy.Apply(ctx, policy.Compile(cluster)) })
		}
	}
	if routed {
		d.step(ctx, "routes", func() error {
			return errors.Join(routes.Forward(d.self.PodRanges, d.underlay),
				routes.Apply(d.self, d.peers, d.options.ClusterRanges, d.underlay, d.options.Tunneling))
		})
	}
	if (routed || d.Ready(ctx) != nil) && d.underlay.MTU != 0 && d.policy.Current() && d.step(ctx, "cni", d.letPodsStart) {
		d.unready.Store(new(error))
		d.announced.Do(func() {
			d.log.Info("pods can start", zap.Stringers("ranges", d.self.PodRanges), zap.String("link", d.underlay.Name))
			daemon.Ready()
		})
	}
}

// step runs and measures one step, and logs its error if that is news.
func (d *Daemon) step(ctx context.Context, name string, run func() error) (ok bool) {
	began := time.Now()
	err := run()
	d.duration.WithLabelValues(name).Observe(time.Since(began).Seconds())
	if err == nil {
		d.failing.WithLabelValues(name).Set(0)
		delete(d.problems, name)
		return true
	}
	d.failing.WithLabelValues(name).Set(1)
	if d.problems[name] != err.Error() && ctx.Err() == nil {
		d.log.Warn("a step failed; trying again", zap.String("step", name), zap.Error(err))
	}
	d.problems[name] = err.Error()
	if d.Ready(ctx) != nil {
		d.unready.Store(&err)
	}
	return false
}

func (d *Daemon) readNodes() error {
	var self routes.Node
	var peers []routes.Node
	for _, node := range d.view.nodes.List() {
		n := routes.Node{Name: node.Name, Addresses: nodeinfo.Addresses(node), PodRanges: nodeinfo.PodRanges(node)}
		if node.Name == d.options.NodeName {
			self = n
		} else {
			peers = append(peers, n)
		}
	}
	slices.SortFunc(peers, func(a, b routes.Node) int { return cmp.Compare(a.Name, b.Name) })
	switch {
	case self.Name == "":
		return fmt.Errorf("there is no Node %s: the kubelet has not registered, or has another --hostname-override", d.options.NodeName)
	case len(self.PodRanges) == 0:
		return fmt.Errorf("node %s has no spec.podCIDR: the controller manager needs --allocate-node-cidrs", self.Name)
	case len(self.Addresses) == 0:
		return fmt.Errorf("node %s has no IP address in its status", self.Name)
	}
	for _, pods := range self.PodRanges {
		if cluster := nodeinfo.OfFamily(d.options.ClusterRanges, pods.Addr().Is6()); !cluster.Contains(pods.Addr()) {
			return fmt.Errorf("the pod range %s of node %s is not within --cluster-cidr", pods, self.Name)
		}
	}
	underlay, err := routes.FindUnderlay(self.Addresses[0])
	if err != nil {
		return err
	}
	if !slices.Equal(self.PodRanges, d.self.PodRanges) {
		d.view.policyChanged.Store(true)
	}
	d.self, d.peers, d.underlay = self, peers, underlay
	return nil
}

func (d *Daemon) letPodsStart() error {
	return cni.Write(d.options.CNIDir, cni.Config{
		PodRanges: d.self.PodRanges, ReadyFile: d.options.ReadyFile,
		MTU: cmp.Or(d.options.MTU, d.underlay.PodMTU(d.options.Tunneling)),
	})
}
