//go:build bench

package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/staging/kube"
	"kermo.dev/test/internal/harness"
)

func schedulerFigures(cpu, pace, peak [2]float64) []figure {
	return []figure{
		{"CPU a pod", inSeconds, cpu[0], cpu[1]},
		{"pods bound a second", perSecond, pace[0], pace[1]},
		{"peak memory", inBytes, peak[0], peak[1]},
	}
}

var noWorse = [2]float64{1, 1}

func TestSchedulerPlainPods(t *testing.T) {
	compare(t, schedulerFigures([2]float64{5, 20}, [2]float64{2, 5}, [2]float64{3, 6}), scheduleBacklog(chartPod))
}

func TestSchedulerSpreadPods(t *testing.T) {
	compare(t, schedulerFigures(noWorse, [2]float64{10, 25}, noWorse), scheduleBacklog(func(i int) *corev1.Pod {
		pod := chartPod(i)
		siblings := &metav1.LabelSelector{MatchLabels: map[string]string{"app": pod.Labels["app"]}}
		pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{
			{MaxSkew: 1, TopologyKey: corev1.LabelTopologyZone, WhenUnsatisfiable: corev1.DoNotSchedule, LabelSelector: siblings},
		}
		pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{TopologyKey: corev1.LabelHostname, LabelSelector: siblings}},
		}}
		return pod
	}))
}

// No two pods ask for the same, so no ranking is ever shared: Kermo's worst case.
func TestSchedulerUnlikePods(t *testing.T) {
	compare(t, schedulerFigures(noWorse, noWorse, noWorse), scheduleBacklog(func(i int) *corev1.Pod {
		pod := chartPod(i)
		pod.Spec.Containers[0].Resources.Requests["memory"] = *resource.NewQuantity(128<<20+int64(i)<<10, resource.BinarySI)
		return pod
	}))
}

func emptyNode(i int) *corev1.Node {
	name := fmt.Sprintf("node-%d", i)
	room := corev1.ResourceList{"cpu": resource.MustParse("16"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("110")}
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
			corev1.LabelHostname: name, corev1.LabelTopologyZone: fmt.Sprintf("zone-%d", i%3), corev1.LabelOSStable: "linux",
		}},
		Status: corev1.NodeStatus{Capacity: room, Allocatable: room},
	}
}

// scheduleBacklog starts a scheduler on 5,000 nodes and 10,000 waiting pods. The pace is from its
// start to the last binding. Its CPU is taken once it is idle, so events that it put off count too.
func scheduleBacklog(makePod func(int) *corev1.Pod) func(*testing.T, *run) {
	return func(t *testing.T, r *run) {
		nodes, pods := max(scaled(t, 5000), 2*podsPerApp), scaled(t, 10000)
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl, "--disable-admission-plugins=TaintNodesByCondition") // no controller would lift the taint
		core := protobufClient(t, c.Config()).CoreV1()
		harness.Eventually(t, "the default service account is made", func() error {
			account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}
			_, err := core.ServiceAccounts(metav1.NamespaceDefault).Create(t.Context(), account, metav1.CreateOptions{})
			return err
		})
		inParallel(t, 32, nodes, func(i int) error {
			_, err := core.Nodes().Create(t.Context(), emptyNode(i), metav1.CreateOptions{})
			return err
		})
		inParallel(t, 32, pods, func(i int) error {
			_, err := core.Pods(metav1.NamespaceDefault).Create(t.Context(), makePod(i), metav1.CreateOptions{})
			return err
		})

		scheduler := c.NewScheduler(t, r.impl, "--kube-api-qps=100000", "--kube-api-burst=100000")
		scheduler.Launch(t)
		defer r.profile(t, c, scheduler, "scheduler")()
		defer r.profile(t, c, &c.Daemon, "apiserver under the scheduler")()
		awaitBindings(t, c, pods)
		r.record("pods bound a second", float64(pods)/time.Since(scheduler.Started).Seconds())
		used := cpuTime(t, scheduler.PID())
		for before := time.Duration(0); used-before > 20*time.Millisecond; {
			time.Sleep(time.Second)
			before, used = used, cpuTime(t, scheduler.PID())
		}
		r.record("CPU a pod", used.Seconds()/float64(pods))
		r.record("peak memory", peakMemory(t, scheduler.PID()))
	}
}

func awaitBindings(t *testing.T, c *harness.Cluster, pods int) {
	conn, err := kube.NewConn(c.Config())
	harness.Must(t, err)
	ctx, done := context.WithTimeout(t.Context(), 30*time.Minute)
	defer done()
	client, selection := kube.For[corev1.Pod](conn), metav1.ListOptions{FieldSelector: "spec.nodeName!="}
	bound := map[string]bool{}
	note := func(pod *corev1.Pod) {
		if bound[pod.Name] = true; len(bound) == pods {
			done()
		}
	}
	client.Follow(ctx, selection, func(ctx context.Context) (string, error) {
		list, err := client.Each(ctx, selection, note)
		return list.ResourceVersion, err
	}, func(kind watch.EventType, pod *corev1.Pod) {
		if kind == watch.Added {
			note(pod)
		}
	})
	if len(bound) < pods {
		t.Fatalf("only %d of %d pods were bound", len(bound), pods)
	}
}
