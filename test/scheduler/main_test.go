// Package scheduler tests kermo-scheduler, and the start-up kit's client, against a real API server.
package scheduler

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// No controller runs here, so the admission plugins that wait for one are off.
const withoutControllers = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"

var sharedAPI = harness.Shared(func(t testing.TB) *harness.Cluster {
	c := harness.Start(t, withoutControllers)
	for name, value := range map[string]int32{"low": 10, "middle": 100, "high": 1000} {
		create(t, c.Client(t).SchedulingV1().PriorityClasses(), &schedulingv1.PriorityClass{ObjectMeta: named(name), Value: value})
	}
	return c
})

// A world is one test's namespace and nodes on the shared API server. Nodes are common to all
// namespaces, so these tests run one at a time.
type world struct {
	*harness.Cluster
	t         *testing.T
	client    *kubernetes.Clientset
	namespace string
}

var worlds atomic.Int32

func newWorld(t *testing.T) *world {
	c := sharedAPI(t)
	w := &world{c, t, c.Client(t), fmt.Sprintf("world-%d", worlds.Add(1))}
	create(t, w.client.CoreV1().Namespaces(), &corev1.Namespace{ObjectMeta: named(w.namespace)})
	t.Cleanup(func() {
		all := metav1.ListOptions{}
		harness.Must(t, w.client.CoreV1().Pods(w.namespace).DeleteCollection(context.Background(), atOnce, all))
		harness.Must(t, w.client.CoreV1().Nodes().DeleteCollection(context.Background(), atOnce, all))
	})
	return w
}

// schedule starts a scheduler. It holds a lease only if the flags ask for one.
func (w *world) schedule(flags ...string) *harness.Daemon {
	d := w.NewScheduler(w.t, harness.Default, "--leader-elect=false")
	d.SetFlags(flags...)
	d.Start(w.t)
	return d
}

var atOnce = *metav1.NewDeleteOptions(0)

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

type creator[T any] interface {
	Create(context.Context, *T, metav1.CreateOptions) (*T, error)
}

func create[T any](t testing.TB, client creator[T], obj *T) *T {
	t.Helper()
	created, err := client.Create(t.Context(), obj, metav1.CreateOptions{})
	harness.Must(t, err)
	return created
}

func writeFile(t testing.TB, content string) string {
	path := filepath.Join(t.TempDir(), "config.yaml")
	harness.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (w *world) node(name, cpu string, edits ...func(*corev1.Node)) {
	w.t.Helper()
	room := corev1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse("8Gi"), "pods": resource.MustParse("110")}
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name}},
		Status:     corev1.NodeStatus{Capacity: room, Allocatable: room},
	}
	for _, edit := range edits {
		edit(node)
	}
	create(w.t, w.client.CoreV1().Nodes(), node)
}

func tainted(n *corev1.Node) {
	n.Spec.Taints = []corev1.Taint{{Key: "dedicated", Value: "db", Effect: corev1.TaintEffectNoSchedule}}
}

func (w *world) pod(name, cpu string, edits ...func(*corev1.Pod)) *corev1.Pod {
	w.t.Helper()
	pod := &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{Containers: []corev1.Container{{
		Name: "app", Image: "app:1", Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{"cpu": resource.MustParse(cpu)}},
	}}}}
	for _, edit := range edits {
		edit(pod)
	}
	return create(w.t, w.client.CoreV1().Pods(w.namespace), pod)
}

func on(node string) func(*corev1.Pod) { return func(p *corev1.Pod) { p.Spec.NodeName = node } }

func ranked(class string) func(*corev1.Pod) {
	return func(p *corev1.Pod) { p.Spec.PriorityClassName = class }
}

func (w *world) kubectl(args ...string) string {
	w.t.Helper()
	return w.Kubectl(w.t, append([]string{"-n", w.namespace}, args...)...)
}

func (w *world) get(name string) *corev1.Pod {
	w.t.Helper()
	pod, err := w.client.CoreV1().Pods(w.namespace).Get(w.t.Context(), name, metav1.GetOptions{})
	harness.Must(w.t, err)
	return pod
}

func (w *world) remove(name string) {
	w.t.Helper()
	harness.Must(w.t, w.client.CoreV1().Pods(w.namespace).Delete(w.t.Context(), name, atOnce))
}

func (w *world) wantOn(name, node string) {
	w.t.Helper()
	harness.Eventually(w.t, name+" is bound", func() error {
		switch pod := w.get(name); pod.Spec.NodeName {
		case "":
			return fmt.Errorf("its conditions are %v", pod.Status.Conditions)
		case node:
		default:
			w.t.Fatalf("%s went to %s, not to %s", name, pod.Spec.NodeName, node)
		}
		return nil
	})
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

func (w *world) wantPending(name, because string) {
	w.t.Helper()
	harness.Eventually(w.t, name+" is pending because of "+because, func() error {
		pod := w.get(name)
		if pod.Spec.NodeName != "" {
			w.t.Fatalf("%s went to %s", name, pod.Spec.NodeName)
		}
		if c := condition(pod, corev1.PodScheduled); c.Status != corev1.ConditionFalse || !strings.Contains(c.Message, because) {
			return fmt.Errorf("its condition is %v", c)
		}
		return nil
	})
}

func (w *world) wantEvent(pod, reason, text string) {
	w.t.Helper()
	harness.Eventually(w.t, pod+" has the event "+reason, func() error {
		events, err := w.client.CoreV1().Events(w.namespace).List(w.t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + pod})
		harness.Must(w.t, err)
		for _, e := range events.Items {
			if e.Reason == reason && strings.Contains(e.Message, text) {
				return nil
			}
		}
		return fmt.Errorf("its events are %v", events.Items)
	})
}

func wantText(t testing.TB, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q is missing from:\n%s", part, got)
		}
	}
}
