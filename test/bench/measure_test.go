//go:build bench

package bench

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

// cpuTime returns the processor time that a process has used so far, without its children's. It is
// the figure of /proc/PID/stat, but not rounded to ticks of 10 ms.
func cpuTime(t testing.TB, pid int) time.Duration {
	t.Helper()
	const schedulerClock = 2 // see clock_getcpuclockid(3)
	var used unix.Timespec
	harness.Must(t, unix.ClockGettime(int32(^pid<<3|schedulerClock), &used))
	return time.Duration(used.Nano())
}

// memory returns a process's resident bytes.
func memory(t testing.TB, pid int) float64 { return statusBytes(t, pid, "VmRSS") }

// peakMemory returns the most bytes that a process has had resident.
func peakMemory(t testing.TB, pid int) float64 { return statusBytes(t, pid, "VmHWM") }

func statusBytes(t testing.TB, pid int, field string) float64 {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	harness.Must(t, err)
	return bytesIn(t, status, field)
}

// bytesIn reads a "FIELD: N kB" line of a file in /proc.
func bytesIn(t testing.TB, text []byte, field string) (kilobytes float64) {
	t.Helper()
	_, rest, _ := strings.Cut(string(text), field+":")
	_, err := fmt.Sscanf(rest, "%f kB", &kilobytes)
	harness.Must(t, err)
	return kilobytes * 1024
}

// protobufClient returns the load's client: protobuf, no gzip, no rate limit.
func protobufClient(t testing.TB, config *rest.Config) *kubernetes.Clientset {
	config = rest.CopyConfig(config)
	config.ContentType, config.DisableCompression, config.QPS = runtime.ContentTypeProtobuf, true, -1
	return harness.Clientset(t, config)
}

// inParallel calls do for 0 to n-1 from several goroutines, and ends the test at the first error.
func inParallel(t testing.TB, workers, n int, do func(i int) error) {
	t.Helper()
	var next atomic.Int64
	var failure atomic.Pointer[error]
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && failure.Load() == nil; i = int(next.Add(1)) - 1 {
				if err := do(i); err != nil {
					failure.CompareAndSwap(nil, &err)
				}
			}
		})
	}
	group.Wait()
	if err := failure.Load(); err != nil {
		t.Fatal(*err)
	}
}

// podsPerApp is how many consecutive chartPods share their labels.
const podsPerApp = 100

// chartPod returns the i-th pod of a load, as a typical chart makes it: 3 labels, 8 environment
// values, 2 probes, requests and limits.
func chartPod(i int) *corev1.Pod {
	app := fmt.Sprintf("app-%d", i/podsPerApp)
	probe := func(path string) *corev1.Probe {
		return &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: path, Port: intstr.FromInt32(8080)}}}
	}
	container := corev1.Container{
		Name: "app", Image: "registry.example.com/team/" + app + ":1.2.3",
		Ports:         []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}},
		LivenessProbe: probe("/livez"), ReadinessProbe: probe("/readyz"),
		Resources: corev1.ResourceRequirements{
			Requests: corev1.ResourceList{"cpu": resource.MustParse("100m"), "memory": resource.MustParse("128Mi")},
			Limits:   corev1.ResourceList{"cpu": resource.MustParse("500m"), "memory": resource.MustParse("256Mi")},
		},
	}
	for j := range 8 {
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprintf("SETTING_%d", j), Value: fmt.Sprintf("value-%d-of-%s", j, app)})
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault, Name: fmt.Sprintf("%s-%d", app, i%podsPerApp),
			Labels: map[string]string{"app": app, "tier": "backend", "version": "1.2.3"},
		},
		Spec: corev1.PodSpec{Containers: []corev1.Container{container}},
	}
}
