//go:build bench

package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

// A kubelet's default periods.
const (
	leasePeriod  = 10 * time.Second
	statusPeriod = 5 * time.Minute
)

// A fleet is simulated nodes. Each has its own certificate and connection, and asks of the API what a kubelet
// does: it renews a lease, reports its status, watches its pods, and reports each of them as running.
type fleet struct {
	nodes   []*simulatedNode
	running atomic.Int64 // pods reported so far
	calls   latencies
	ctx     context.Context
	work    sync.WaitGroup
}

func newFleet(t *testing.T) *fleet {
	f := &fleet{ctx: t.Context()}
	t.Cleanup(f.work.Wait)
	return f
}

type simulatedNode struct {
	*fleet
	number  int
	name    string
	conn    *kube.Conn
	renewed atomic.Int64 // when, in Unix nanoseconds
	started map[types.UID]bool
}

// add registers more nodes, and leaves them running.
func (f *fleet) add(t *testing.T, c *harness.Cluster, count int) {
	for range count {
		n := &simulatedNode{fleet: f, number: len(f.nodes), name: emptyNode(len(f.nodes)).Name, started: map[types.UID]bool{}}
		var err error
		n.conn, err = kube.NewConn(c.ConfigFor(t, "system:node:"+n.name, "system:nodes"))
		harness.Must(t, err)
		f.nodes = append(f.nodes, n)
		f.work.Go(func() {
			if n.pause(rand.N(leasePeriod)) && n.insist("register a node", n.register) {
				f.work.Go(n.reportStatus)
				f.work.Go(n.runPods)
				n.renewLease()
			}
		})
	}
}

// renewedSince counts the nodes that have renewed their lease after a moment.
func (f *fleet) renewedSince(moment time.Time) (count int) {
	for _, n := range f.nodes {
		if n.renewed.Load() > moment.UnixNano() {
			count++
		}
	}
	return count
}

func (f *fleet) pause(d time.Duration) bool {
	select {
	case <-f.ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// insist repeats a call until it succeeds, with a kubelet's timeout and back-off. The latency that it notes
// includes the repetitions. It returns false once the test is over.
func (f *fleet) insist(what string, call func(context.Context) error) bool {
	began := time.Now()
	for backOff := 200 * time.Millisecond; ; backOff = min(2*backOff, 7*time.Second) {
		ctx, cancel := context.WithTimeout(f.ctx, 10*time.Second)
		err := call(ctx)
		cancel()
		if err == nil {
			f.calls.note(what, time.Since(began))
			return true
		}
		f.calls.fail(fmt.Errorf("%s: %w", what, err))
		if !f.pause(backOff) {
			return false
		}
	}
}

func (n *simulatedNode) register(ctx context.Context) error {
	node, now := emptyNode(n.number), metav1.Now()
	node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("10.1.%d.%d", n.number/250, n.number%250+1)}}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeReady} {
		condition := corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, Reason: "Simulated", LastHeartbeatTime: now, LastTransitionTime: now}
		if kind == corev1.NodeReady {
			condition.Status = corev1.ConditionTrue
		}
		node.Status.Conditions = append(node.Status.Conditions, condition)
	}
	_, err := kube.For[corev1.Node](n.conn).Discarding().Create(ctx, node)
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (n *simulatedNode) renewLease() {
	leases := kube.For[coordinationv1.Lease](n.conn).In(corev1.NamespaceNodeLease)
	var held *coordinationv1.Lease
	renew := func(ctx context.Context) (err error) {
		if held == nil {
			held, err = leases.Get(ctx, n.name)
		}
		now := &metav1.MicroTime{Time: time.Now()}
		switch {
		case apierrors.IsNotFound(err):
			held, err = leases.Create(ctx, &coordinationv1.Lease{
				ObjectMeta: metav1.ObjectMeta{Name: n.name},
				Spec:       coordinationv1.LeaseSpec{HolderIdentity: &n.name, LeaseDurationSeconds: new(int32(40)), RenewTime: now},
			})
		case err == nil:
			held.Spec.RenewTime = now
			held, err = leases.Update(ctx, held)
		}
		if err != nil {
			held = nil
		}
		return err
	}
	for n.insist(renewal, renew) {
		n.renewed.Store(time.Now().UnixNano())
		if !n.pause(leasePeriod + rand.N(leasePeriod/25)) {
			return
		}
	}
}

func (n *simulatedNode) reportStatus() {
	report := func(ctx context.Context) error {
		patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","status":"True","lastHeartbeatTime":%q}]}}`, time.Now().UTC().Format(time.RFC3339))
		_, err := kube.For[corev1.Node](n.conn).Discarding().Patch(ctx, n.name, types.StrategicMergePatchType, patch, "status")
		return err
	}
	for wait := rand.N(statusPeriod); n.pause(wait) && n.insist("report a node", report); {
		wait = statusPeriod
	}
}

func (n *simulatedNode) runPods() {
	pods, mine := kube.For[corev1.Pod](n.conn), metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.name}
	start := func(pod *corev1.Pod) {
		if pod.UID == "" || n.started[pod.UID] { // a bookmark has no UID
			return
		}
		n.started[pod.UID] = true
		patch := fmt.Appendf(nil, runningStatus, fmt.Sprintf("10.%d.%d.%d", 128+n.number/256, n.number%256, len(n.started)), n.number<<8+len(n.started))
		if n.insist(podReport, func(ctx context.Context) error {
			_, err := pods.In(pod.Namespace).Discarding().Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, "status")
			return err
		}) {
			n.running.Add(1)
		}
	}
	pods.Follow(n.ctx, mine, func(ctx context.Context) (string, error) {
		found, list, err := pods.List(ctx, metav1.ListOptions{FieldSelector: mine.FieldSelector, ResourceVersion: "0"})
		for _, pod := range found {
			start(pod)
		}
		return list.ResourceVersion, err
	}, func(_ watch.EventType, pod *corev1.Pod) { start(pod) })
}

// The calls whose latency is reported.
const (
	renewal   = "renew a lease"
	podReport = "report a pod"
	nodeRead  = "get a node"
	podList   = "list a namespace's pods"
)

// latencies collects how long calls took, and those that failed.
type latencies struct {
	mu       sync.Mutex
	took     map[string][]time.Duration
	failures int
	last     error
}

func (l *latencies) note(what string, took time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.took == nil {
		l.took = map[string][]time.Duration{}
	}
	l.took[what] = append(l.took[what], took)
}

func (l *latencies) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failures, l.last = l.failures+1, err
}

// take returns the 99th percentiles in seconds and the failures, and starts afresh.
func (l *latencies) take() (p99 map[string]float64, failures int, last error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	p99 = map[string]float64{}
	for what, took := range l.took {
		slices.Sort(took)
		p99[what] = took[len(took)*99/100].Seconds()
	}
	failures, last = l.failures, l.last
	l.took, l.failures, l.last = nil, 0, nil
	return p99, failures, last
}
