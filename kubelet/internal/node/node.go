// Package node registers the node, keeps its status true, and renews its lease.
package node

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/config"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/machine"
	"kermo.dev/staging/kube"
)

const (
	callTimeout = 10 * time.Second
	// shuttingDown is the message of the Ready condition by which tools tell a shutdown from a failure.
	shuttingDown = "node is shutting down"
)

// Options describe the node.
type Options struct {
	Log                   *zap.Logger
	Config                *config.Config
	Conn                  *kube.Conn // nil without a cluster
	Runtime               *cri.Client
	Health                *cri.Health
	Events                event.Subject
	Capacity, Allocatable corev1.ResourceList
}

// Node is this kubelet's Node object.
type Node struct {
	Options
	// Contributors, set before Run, each add their part to the object before it is written.
	Contributors []func(*corev1.Node)
	// Registered is closed once the object exists.
	Registered chan struct{}

	client    kube.Client[corev1.Node]
	informer  *kube.Informer[corev1.Node]
	info      corev1.NodeSystemInfo
	known     atomic.Pointer[corev1.Node]
	ips       atomic.Pointer[[]string]
	wake      chan struct{}
	goingDown atomic.Bool

	written  time.Time
	podCIDRs string
}

// New returns a node that has found its addresses. It sends nothing.
func New(opts Options) *Node {
	n := &Node{
		Options: opts, Registered: make(chan struct{}), wake: make(chan struct{}, 1),
		info: machine.Info(opts.Runtime.Name + "://" + opts.Runtime.Release),
	}
	n.ips.Store(&[]string{})
	n.findIPs()
	if opts.Conn != nil {
		n.client = kube.For[corev1.Node](opts.Conn)
		n.informer = kube.NewInformer(n.client, kube.InformerOptions[corev1.Node]{FieldSelector: "metadata.name=" + opts.Config.NodeName})
		n.informer.OnChange(func(_, cur *corev1.Node) {
			if cur != nil {
				n.learn(cur)
			}
			n.Update()
		})
	}
	return n
}

// Update has the status written now, if it has changed.
func (n *Node) Update() {
	select {
	case n.wake <- struct{}{}:
	default:
	}
}

// SetShuttingDown says whether the host is going down, and so is not Ready.
func (n *Node) SetShuttingDown(down bool) {
	n.goingDown.Store(down)
	n.Update()
}

// ShuttingDown reports what SetShuttingDown was last told.
func (n *Node) ShuttingDown() bool { return n.goingDown.Load() }

// ShutdownReported reports whether the API, if it has the Node, has heard that the host is going down.
func (n *Node) ShutdownReported() bool {
	known := n.Known()
	return known == nil || slices.ContainsFunc(known.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Message == shuttingDown })
}

// Known returns the latest Node object, or nil before the registration.
func (n *Node) Known() *corev1.Node { return n.known.Load() }

// Get is Known, after asking the API if live is set.
func (n *Node) Get(ctx context.Context, live bool) *corev1.Node {
	if live && n.Known() != nil {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		if node, err := n.client.Get(ctx, n.Config.NodeName); err == nil {
			n.known.Store(node) // even if its revision is lower: etcd may have been restored
		}
	}
	return n.Known()
}

// learn keeps a version of the object unless a newer one is known.
func (n *Node) learn(node *corev1.Node) {
	for {
		have := n.known.Load()
		if have != nil && have.UID == node.UID && older(node.ResourceVersion, have.ResourceVersion) || n.known.CompareAndSwap(have, node) {
			return
		}
	}
}

func older(a, b string) bool { return len(a) < len(b) || len(a) == len(b) && a < b }

// Run registers the node, then reports its status and renews its lease until ctx ends.
func (n *Node) Run(ctx context.Context) {
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		err := n.register(ctx)
		if err == nil {
			break
		}
		if pause == 100*time.Millisecond || time.Since(n.written) > 30*time.Second {
			n.Log.Warn("cannot register the node yet; trying again", zap.Error(err))
			n.written = time.Now()
		}
		if !sleep(ctx, pause, nil) {
			return
		}
	}
	n.written = time.Time{}
	n.Log.Info("registered", zap.String("node", n.Config.NodeName))
	n.Events.Normal("Starting", "Starting kubelet")
	close(n.Registered)
	go n.informer.Run(ctx)
	go n.renewLease(ctx)
	for failures := 0; ; {
		period := n.Config.NodeStatusUpdateFrequency.Duration
		if err := n.report(ctx); err == nil {
			failures = 0
		} else if ctx.Err() == nil {
			if failures++; failures%10 == 2 { // one conflict is no news
				n.Log.Warn("cannot report the node's status; trying again", zap.Error(err))
			}
			period = min(period, 100*time.Millisecond<<min(failures, 6))
		}
		// The floor bounds the writes if someone keeps undoing ours.
		if !sleep(ctx, 50*time.Millisecond, nil) || !sleep(ctx, period, n.wake) {
			return
		}
	}
}

func (n *Node) register(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	node, err := n.client.Get(ctx, n.Config.NodeName)
	if apierrors.IsNotFound(err) && *n.Config.RegisterNode {
		node = n.initial()
		n.describe(ctx, node, metav1.Now())
		node, err = n.client.Create(ctx, node)
	}
	if err != nil {
		return err
	}
	if last := node.Status.NodeInfo.BootID; last != "" && last != n.info.BootID {
		n.Events.Warn("Rebooted", "The node has rebooted; its boot ID is now %s", n.info.BootID)
	}
	n.learn(node)
	return nil
}

func (n *Node) report(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	have := n.Known()
	n.SetPodCIDRs(ctx, have.Spec.PodCIDRs)
	want, now := have.DeepCopy(), metav1.Now()
	n.describe(ctx, want, now)
	if equality.Semantic.DeepEqual(have, want) && time.Since(n.written) < n.Config.NodeStatusReportFrequency.Duration {
		return nil
	}
	for i := range want.Status.Conditions {
		if c := &want.Status.Conditions[i]; ownCondition(c.Type) {
			c.LastHeartbeatTime = now
		}
	}
	want.ManagedFields = nil // the server keeps its own
	written, err := n.client.UpdateStatus(ctx, want)
	if err != nil {
		if apierrors.IsNotFound(err) {
			return fmt.Errorf("the Node was deleted; restart the kubelet to register it again: %w", err)
		}
		n.Get(ctx, apierrors.IsConflict(err))
		return err
	}
	n.announce(have, written)
	n.learn(written)
	n.written = time.Now()
	return nil
}

// SetPodCIDRs tells the runtime the node's pod ranges, for network configurations that take them from it.
func (n *Node) SetPodCIDRs(ctx context.Context, cidrs []string) {
	joined := strings.Join(cidrs, ",")
	if joined == "" || joined == n.podCIDRs {
		return
	}
	_, err := n.Runtime.UpdateRuntimeConfig(ctx, &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: joined}},
	})
	if err != nil {
		n.Log.Warn("cannot give the runtime the node's pod ranges", zap.Error(err))
		return
	}
	n.podCIDRs = joined
}

// sleep waits for d or for wake, and reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
		return false
	case <-wake:
	case <-time.After(d):
	}
	return true
}
