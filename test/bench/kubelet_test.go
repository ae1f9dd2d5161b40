//go:build bench

package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// A kubeletLoad makes real pods on one node, and follows them by a watch.
type kubeletLoad struct {
	node    *nodes.Node
	pods    typedcorev1.PodInterface
	changes watch.Interface
}

// startKubeletLoad takes further lines for the runtime section of containerd's configuration.
func startKubeletLoad(t *testing.T, impl harness.Impl, runtimeSettings string) kubeletLoad {
	c := harness.New(t)
	c.StartEtcd(t)
	c.StartAPIServer(t, impl)
	core := protobufClient(t, c.Config()).CoreV1()
	harness.Eventually(t, "the namespace has what pods need", func() error {
		_, err := core.ServiceAccounts("default").Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{})
		return err
	})
	rootCA := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "kube-root-ca.crt"}, Data: map[string]string{"ca.crt": string(c.CA.Cert)}}
	_, err := core.ConfigMaps("default").Create(t.Context(), rootCA, metav1.CreateOptions{})
	harness.Must(t, err)
	l := kubeletLoad{node: nodes.New(t, c, impl, "kubeAPIQPS: 10000\nkubeAPIBurst: 10000"), pods: core.Pods("default")}
	config, err := os.ReadFile(l.node.Path("containerd.toml"))
	harness.Must(t, err)
	harness.WriteFile(t, l.node.Path("containerd.toml"), append(config, runtimeSettings...))
	l.node.PowerOn(t)
	l.changes, err = l.pods.Watch(t.Context(), metav1.ListOptions{ResourceVersion: "0"})
	harness.Must(t, err)
	t.Cleanup(l.changes.Stop)
	l.create(t, 0, 1) // unpacks the images, and shows that the node is up
	l.delete(t, 0)
	return l
}

// create makes pods from to to-1, and returns how long they took to be ready.
func (l kubeletLoad) create(t *testing.T, from, to int) float64 {
	began, waiting := time.Now(), map[string]bool{}
	for i := from; i < to; i++ {
		pod := chartPod(i)
		pod.Spec.NodeName, pod.Spec.Containers[0].Image = l.node.Name, nodes.Demo
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("10m") // so that all fit
		_, err := l.pods.Create(t.Context(), pod, metav1.CreateOptions{})
		harness.Must(t, err)
		waiting[pod.Name] = true
	}
	l.until(t, func(_ watch.EventType, pod *corev1.Pod) bool {
		for _, c := range pod.Status.Conditions {
			if c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue {
				delete(waiting, pod.Name)
			}
		}
		return len(waiting) == 0
	})
	return time.Since(began).Seconds()
}

func (l kubeletLoad) delete(t *testing.T, i int) float64 {
	began, name := time.Now(), chartPod(i).Name
	harness.Must(t, l.pods.Delete(t.Context(), name, metav1.DeleteOptions{}))
	l.until(t, func(kind watch.EventType, pod *corev1.Pod) bool { return kind == watch.Deleted && pod.Name == name })
	return time.Since(began).Seconds()
}

func (l kubeletLoad) until(t *testing.T, done func(watch.EventType, *corev1.Pod) bool) {
	for {
		select {
		case change := <-l.changes.ResultChan():
			pod, ok := change.Object.(*corev1.Pod)
			if !ok || pod.Status.Phase == corev1.PodFailed && pod.DeletionTimestamp == nil {
				t.Fatalf("the watch gave %v", change)
			}
			if done(change.Type, pod) {
				return
			}
		case <-time.After(harness.Patience):
			t.Fatalf("no pod has changed for %v", harness.Patience)
		}
	}
}

func TestKubelet(t *testing.T) {
	many := scaled(t, 50)
	ready, gone, together := "create to Ready", "delete to gone", fmt.Sprintf("%d at once, until all are Ready", many)
	idle, resident := "idle: CPU a second of kubelet and containerd", "idle: kubelet memory"
	figures := []figure{{ready, inSeconds, 2.5, 3.7}, {gone, inSeconds, 4, 8}, {together, inSeconds, 1.1, 1.5}, {idle, inSeconds, 4, 20}, {resident, inBytes, 2, 3}}
	compare(t, figures, func(t *testing.T, r *run) {
		l, singles := startKubeletLoad(t, r.impl, ""), scaled(t, 15)
		var starts, ends []float64
		for i := 1; i <= singles; i++ {
			starts, ends = append(starts, l.create(t, i, i+1)), append(ends, l.delete(t, i))
		}
		r.record(ready, median(starts))
		r.record(gone, median(ends))
		r.record(together, l.create(t, singles+1, singles+1+many))
		r.record(idle, l.idleCPU(t))
		r.record(resident, memory(t, l.node.Kubelet.PID(t)))
	})
}

// By default containerd samples every container each second, which costs more than either kubelet. Here both sides
// get kermoadm's setting. No ratio is required, since that row is TestKubelet's.
func TestIdleNodeWithRareSamples(t *testing.T) {
	const idle = "idle: CPU a second of kubelet and containerd"
	compare(t, []figure{{idle, inSeconds, 0, 20}}, func(t *testing.T, r *run) {
		l := startKubeletLoad(t, r.impl, "stats_collect_period = '1m'\n")
		l.create(t, 1, 1+scaled(t, 50))
		r.record(idle, l.idleCPU(t))
	})
}

// idleCPU returns the processor seconds that the kubelet and containerd use in a second.
func (l kubeletLoad) idleCPU(t *testing.T) float64 {
	kubelet, containerd := l.node.Kubelet.PID(t), l.node.Containerd.PID(t)
	window := time.Duration(scaled(t, 60)) * time.Second // long enough for every periodic task
	time.Sleep(window / 6)
	kubeletBefore, containerdBefore := cpuTime(t, kubelet), cpuTime(t, containerd)
	time.Sleep(window)
	byKubelet := (cpuTime(t, kubelet) - kubeletBefore).Seconds() / window.Seconds()
	byContainerd := (cpuTime(t, containerd) - containerdBefore).Seconds() / window.Seconds()
	t.Logf("idle, CPU a second: kubelet %s, containerd %s", inSeconds.format(byKubelet), inSeconds.format(byContainerd))
	return byKubelet + byContainerd
}
