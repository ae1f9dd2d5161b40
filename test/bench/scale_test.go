//go:build bench

package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

const (
	steps        = 10
	appReplicas  = 15
	appsTogether = 100 // in one namespace
	stepLimit    = 10 * time.Minute
	restWindow   = 3 * leasePeriod // at full size the apiserver collects garbage about once in this time
	spareMemory  = 3e9             // a side that leaves the machine less is stopped
)

// TestScale grows one cluster by tenths to 5,000 nodes, 150,000 pods and 10,000 Services, and then kills its
// apiserver. Kermo must hold all of it. Upstream goes as far as it can.
func TestScale(t *testing.T) {
	for _, impl := range sides(t) {
		t.Run(string(impl), func(t *testing.T) {
			g := startGrowth(t, impl)
			var done []step
			var err error
			for len(done) < steps && err == nil {
				var s step
				if s, err = g.grow(t); err == nil {
					done = append(done, s)
					fmt.Printf("%s, %d nodes, %d pods, %d Services\n%s", impl, len(g.nodes), g.apps*appReplicas, g.apps, s)
				}
			}
			if err == nil {
				err = g.surviveRestart(t)
			}
			if impl == harness.Upstream {
				fmt.Printf("upstream held %d tenths; what stopped it: %v\n", len(done), err)
				return
			}
			harness.Must(t, err)
			first, last := done[0], done[steps-1]
			if last.cpuEach() > 1.25*first.cpuEach() { // the margin is this figure's noise
				t.Errorf("CPU a pod grew from %s to %s", inSeconds.format(first.cpuEach()), inSeconds.format(last.cpuEach()))
			}
			if sum(last.memory[:own]) > steps*sum(first.memory[:own]) {
				t.Errorf("memory grew faster than the cluster: from %s to %s", inBytes.format(sum(first.memory[:own])), inBytes.format(sum(last.memory[:own])))
			}
		})
	}
}

// The daemons that are measured. The first own of them are the implementation's.
var daemonNames = []string{"apiserver", "scheduler", "controller-manager", "etcd"}

const own = 3

// A step is what one tenth cost. Its slices follow daemonNames.
type step struct {
	took           time.Duration
	memory         []float64
	perPod, atRest []float64 // CPU seconds: for a new pod, less the nodes' upkeep; and for a second of that upkeep
	busy, calm     map[string]float64
}

func (s step) cpuEach() float64 { return sum(s.perPod[:own]) }

func sum(values []float64) (total float64) {
	for _, value := range values {
		total += value
	}
	return total
}

func (s step) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "  the new pods ran and had endpoints after %s\n", inSeconds.format(s.took.Seconds()))
	for i, name := range daemonNames {
		fmt.Fprintf(&out, "  %-24s %8s, %7s a pod, %7s a second at rest\n", name, inBytes.format(s.memory[i]), inSeconds.format(s.perPod[i]), inSeconds.format(s.atRest[i]))
	}
	for _, call := range []string{renewal, podReport, nodeRead, podList} {
		fmt.Fprintf(&out, "  %-24s p99 %7s meanwhile, %7s at rest\n", call, inSeconds.format(s.busy[call]), inSeconds.format(s.calm[call]))
	}
	return out.String()
}

// A growth is a control plane with simulated nodes. An app is a Deployment and its Service.
type growth struct {
	*fleet
	c        *harness.Cluster
	daemons  []*harness.Process
	admin    *kube.Conn
	apps     int
	notReady atomic.Pointer[string]
}

func startGrowth(t *testing.T, impl harness.Impl) *growth {
	c := harness.New(t)
	c.StartEtcd(t, "--quota-backend-bytes=8589934592")
	c.StartAPIServer(t, impl)
	unlimited := []string{"--kube-api-qps=100000", "--kube-api-burst=100000"}
	scheduler := c.StartScheduler(t, impl, unlimited...)
	manager := c.StartControllerManager(t, impl, append(unlimited, "--cluster-cidr=10.128.0.0/11")...)
	c.Kubectl(t, "create", "clusterrolebinding", loadUser, "--clusterrole=cluster-admin", "--user="+loadUser)
	admin, err := kube.NewConn(c.ConfigFor(t, loadUser))
	harness.Must(t, err)
	g := &growth{fleet: newFleet(t), c: c, admin: admin, daemons: []*harness.Process{c.Process, scheduler.Process, manager.Process, c.Etcd.Process}}
	g.work.Go(g.watchNodes)
	g.work.Go(g.browse)
	return g
}

func (g *growth) watchNodes() {
	nodes := kube.For[corev1.Node](g.admin)
	look := func(node *corev1.Node) {
		if slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue
		}) {
			g.notReady.Store(new(node.Name))
		}
	}
	nodes.Follow(g.ctx, metav1.ListOptions{}, func(ctx context.Context) (string, error) {
		list, err := nodes.Each(ctx, metav1.ListOptions{}, look)
		return list.ResourceVersion, err
	}, func(_ watch.EventType, node *corev1.Node) { look(node) })
}

// browse is a person who looks at the cluster meanwhile.
func (g *growth) browse() {
	for i := 0; g.pause(200 * time.Millisecond); i++ {
		g.insist(nodeRead, func(ctx context.Context) error {
			if _, err := kube.For[corev1.Node](g.admin).Get(ctx, emptyNode(0).Name); !apierrors.IsNotFound(err) {
				return err
			}
			return nil // it has yet to register
		})
		if i%10 == 0 {
			g.insist(podList, func(ctx context.Context) error {
				_, err := kube.For[corev1.Pod](g.admin).In(namespaceOf(0)).Each(ctx, metav1.ListOptions{}, func(*corev1.Pod) {})
				return err
			})
		}
	}
}

func namespaceOf(app int) string { return fmt.Sprint("team-", app/appsTogether) }

// await polls until lacking returns nil, or the cluster has failed.
func (g *growth) await(t *testing.T, lacking func() error) error {
	for began := time.Now(); ; time.Sleep(500 * time.Millisecond) {
		if name := g.notReady.Load(); name != nil {
			return fmt.Errorf("%s turned NotReady", *name)
		}
		if i := slices.IndexFunc(g.daemons, func(p *harness.Process) bool { return !p.Running() }); i >= 0 {
			lines := strings.Split(strings.TrimSpace(g.daemons[i].Log()), "\n")
			return fmt.Errorf("the %s ended: %s", daemonNames[i], lines[len(lines)-1])
		}
		if free := availableMemory(t); free < spareMemory {
			return fmt.Errorf("the machine has only %s of memory left", inBytes.format(free))
		}
		if err := lacking(); err == nil || time.Since(began) > stepLimit {
			return err
		}
	}
}

func availableMemory(t *testing.T) float64 {
	text, err := os.ReadFile("/proc/meminfo")
	harness.Must(t, err)
	return bytesIn(t, text, "MemAvailable")
}

func (g *growth) allRenewedSince(moment time.Time) func() error {
	return func() error { return short("nodes have renewed their lease", g.renewedSince(moment), len(g.nodes)) }
}

func (g *growth) allRunning(pods int) func() error {
	return func() error { return short("pods run", int(g.running.Load()), pods) }
}

func short(what string, have, want int) error {
	if have != want {
		return fmt.Errorf("%d of %d %s", have, want, what)
	}
	return nil
}

func (g *growth) cpu(t *testing.T) (seconds []float64) {
	for _, p := range g.daemons {
		seconds = append(seconds, cpuTime(t, p.PID()).Seconds())
	}
	return seconds
}

// grow adds a tenth of the nodes, and then a tenth of the apps all at once.
func (g *growth) grow(t *testing.T) (s step, err error) {
	g.add(t, g.c, scaled(t, 5000/steps))
	if err := g.await(t, g.allRenewedSince(time.Now())); err != nil {
		return s, err
	}
	from, began, before := g.apps, time.Now(), g.cpu(t)
	g.apps += scaled(t, 10000/steps)
	creating := make(chan struct{})
	g.work.Go(func() { g.createApps(from, g.apps); close(creating) })
	if err := g.await(t, g.allRunning(g.apps*appReplicas)); err != nil {
		return s, err
	}
	<-creating
	for app := from; app < g.apps; app += appsTogether - app%appsTogether {
		if err := g.await(t, func() error { return g.served(app) }); err != nil {
			return s, err
		}
	}
	s.took = time.Since(began)
	var failures int
	if s.busy, failures, err = g.calls.take(); failures > 0 {
		return s, fmt.Errorf("%d calls failed, such as this: %w", failures, err)
	}

	// Work that was put off, such as Events, falls into the first pause, and counts.
	time.Sleep(leasePeriod / 2)
	_, _, _ = g.calls.take()
	span, after := time.Since(began), g.cpu(t)
	time.Sleep(restWindow)
	if err := g.await(t, func() error { return nil }); err != nil {
		return s, err
	}
	for i, rested := range g.cpu(t) {
		rate := (rested - after[i]) / restWindow.Seconds()
		s.atRest = append(s.atRest, rate)
		s.perPod = append(s.perPod, (after[i]-before[i]-rate*span.Seconds())/float64((g.apps-from)*appReplicas))
		s.memory = append(s.memory, memory(t, g.daemons[i].PID()))
	}
	s.calm, _, _ = g.calls.take()
	return s, nil
}

func create[T any](g *growth, namespace string, obj *T) {
	g.insist("create", func(ctx context.Context) error {
		if _, err := kube.For[T](g.admin).In(namespace).Discarding().Create(ctx, obj); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
}

func templateOf(app int) (*metav1.LabelSelector, corev1.PodTemplateSpec) {
	pod := chartPod(app * podsPerApp)
	return &metav1.LabelSelector{MatchLabels: pod.Labels}, corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec}
}

func (g *growth) createApps(from, to int) {
	var group errgroup.Group
	group.SetLimit(8)
	for app := from; app < to && g.ctx.Err() == nil; app++ {
		if app%appsTogether == 0 {
			create(g, "", &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespaceOf(app)}})
		}
		group.Go(func() error {
			selector, template := templateOf(app)
			name := metav1.ObjectMeta{Name: fmt.Sprint("app-", app)}
			create(g, namespaceOf(app), &corev1.Service{ObjectMeta: name, Spec: corev1.ServiceSpec{Selector: selector.MatchLabels, Ports: []corev1.ServicePort{{Port: 8080}}}})
			create(g, namespaceOf(app), &appsv1.Deployment{ObjectMeta: name, Spec: appsv1.DeploymentSpec{Replicas: new(int32(appReplicas)), Selector: selector, Template: template}})
			return nil
		})
	}
	_ = group.Wait() // insist has noted the failures
}

// served checks that every pod in an app's namespace counts as available, and is a ready endpoint.
func (g *growth) served(app int) error {
	var wanted, available, endpoints int
	_, errApps := kube.For[appsv1.Deployment](g.admin).In(namespaceOf(app)).Each(g.ctx, metav1.ListOptions{}, func(d *appsv1.Deployment) {
		wanted, available = wanted+appReplicas, available+int(d.Status.AvailableReplicas)
	})
	_, errSlices := kube.For[discoveryv1.EndpointSlice](g.admin).In(namespaceOf(app)).Each(g.ctx, metav1.ListOptions{}, func(slice *discoveryv1.EndpointSlice) {
		for _, endpoint := range slice.Endpoints {
			if ready := endpoint.Conditions.Ready; ready != nil && *ready {
				endpoints++
			}
		}
	})
	return errors.Join(errApps, errSlices, short("pods are available", available, wanted), short("endpoints are ready", endpoints, wanted))
}

// surviveRestart kills the apiserver, so that every client reconnects at once. A DaemonSet then shows that the
// controllers, the scheduler and every node's watch are back.
func (g *growth) surviveRestart(t *testing.T) error {
	g.c.Kill()
	g.c.Launch(t)
	began := g.c.Started
	if err := g.await(t, g.c.Ready); err != nil {
		return err
	}
	ready := time.Since(began)
	if err := g.await(t, g.allRenewedSince(began)); err != nil {
		return err
	}
	renewed := time.Since(began)
	selector, template := templateOf(g.apps)
	create(g, metav1.NamespaceDefault, &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: "agent"}, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: template}})
	if err := g.await(t, g.allRunning(g.apps*appReplicas+len(g.nodes))); err != nil {
		return err
	}
	fmt.Printf("after kill -9 of the apiserver: ready in %s, every lease renewed in %s, a new pod on every node in %s; its peak memory %s\n",
		inSeconds.format(ready.Seconds()), inSeconds.format(renewed.Seconds()), inSeconds.format(time.Since(began).Seconds()), inBytes.format(peakMemory(t, g.c.PID())))
	time.Sleep(time.Until(began.Add(time.Minute))) // beyond the grace period, after which a node would be marked
	return g.await(t, func() error { return nil })
}
