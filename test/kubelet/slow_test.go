//go:build slow

package kubelet

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestPodOverItsStorageLimitIsEvicted(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("hoarder", `{volumes: [{name: cache, emptyDir: {sizeLimit: 1Mi}}], containers: [{volumeMounts: [{name: cache, mountPath: /cache}]}, `+failsOnSIGTERM+`]}`)
	harness.WriteFile(t, s.volume(pod, "empty-dir", "cache", "big"), make([]byte, 2<<20))
	pod = s.await("hoarder", "is evicted", inPhase(corev1.PodFailed))
	equal(t, "the reason", pod.Status.Reason, "Evicted")
	s.contains("the message", pod.Status.Message, "cache", "1Mi")
}

func TestDiskPressureFreesImagesThenEvictsAndRefusesPods(t *testing.T) {
	// The pressure comes with a restart, at which upstream refuses running pods before it would evict them.
	s := onOwnNode(t, harness.Kermo, "imageMinimumGCAge: 1ms")
	s.node.Ctr(t, "images", "import", "--local", harness.Bin(t, "images/scheduler.tar"))
	s.run("critical", `priorityClassName: system-node-critical`)
	s.run("ordinary", `{}`)
	s.node.Kubelet.SetFlags("--eviction-hard=nodefs.available<99.99%")
	s.node.Kubelet.Restart(t)
	s.awaitNode("is under pressure", nodeIs(corev1.NodeDiskPressure))
	pod := s.await("ordinary", "is evicted", inPhase(corev1.PodFailed))
	equal(t, "the reason", pod.Status.Reason, "Evicted")
	equal(t, "the disruption's reason", condition(pod, corev1.DisruptionTarget).Reason, corev1.PodReasonTerminationByKubelet)
	harness.Eventually(t, "the unused image is gone", func() error {
		if images := s.node.Ctr(t, "images", "list", "-q"); strings.Contains(images, "scheduler") || !strings.Contains(images, "demo") {
			return errors.New(images)
		}
		return nil
	})
	s.create("late", `{}`)
	s.contains("the message", s.await("late", "is refused", inPhase(corev1.PodFailed)).Status.Message, "DiskPressure")
	equal(t, "the critical pod's readiness", ready(s.get("critical")), true)
}

// KERMO_CHURN_PODS sets another number of pods than 200.
func TestPodsComeAndGoAmidCrashesAndLeaveNothing(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, ""))
	total, batch, r := 200, 10, rand.New(rand.NewPCG(1, 2))
	if text := os.Getenv("KERMO_CHURN_PODS"); text != "" {
		total = made(strconv.Atoi(text))(t)
	}
	crash := func() {
		restarts := []func(testing.TB){s.node.Kubelet.Restart, s.node.Kubelet.Restart, s.node.Containerd.Restart, s.node.Containerd.Restart, c.Restart}
		restarts[r.IntN(len(restarts))](t)
	}
	for base := 0; base < total; base += batch {
		name := func(i int) string { return fmt.Sprint("pod", base+i) }
		for i := range batch {
			s.create(name(i), `{volumes: [{name: v, emptyDir: {medium: Memory}}], containers: [{volumeMounts: [{name: v, mountPath: /v, subPath: part}]}]}`)
		}
		s.await(name(0), "has an address", func(p *corev1.Pod) bool { return p.Status.PodIP != "" })
		crash()
		for i := range batch / 2 {
			s.await(name(i), "is ready", ready)
		}
		for i := range batch {
			options := metav1.DeleteOptions{}
			if r.IntN(3) == 0 {
				options.GracePeriodSeconds = new(int64)
			}
			harness.Must(t, s.client.CoreV1().Pods(s.namespace).Delete(t.Context(), name(i), options))
		}
		crash()
		s.freeWhatTheRuntimeKeeps()
		s.awaitClean()
	}
}

// freeWhatTheRuntimeKeeps waits for the pods' folders to go, and restarts containerd if the kubelet has said that it must.
func (s *scene) freeWhatTheRuntimeKeeps() {
	harness.Eventually(s, "no pod has a folder", func() error {
		if left := made(filepath.Glob(s.node.Path("lib/kubelet/pods/*")))(s); len(left) > 0 {
			return fmt.Errorf("there is still %q", left)
		}
		return nil
	})
	log := s.node.Kubelet.Log()
	for _, sandbox := range s.node.Sandboxes(s) {
		if regexp.MustCompile("/" + sandbox.Metadata.Name + `".*restarting the runtime frees it`).MatchString(log) {
			s.Logf("restarting containerd, which has lost a task of %s", sandbox.Metadata.Name)
			s.node.Containerd.Restart(s)
			return
		}
	}
}

func TestATaskThatContainerdHasLostHoldsUpNoPod(t *testing.T) {
	s := onOwnNode(t, harness.Kermo, "")
	port := harness.Port()
	url := fmt.Sprintf("http://%s:%d", s.node.IP, port)
	name := s.writeManifest("static.yaml", "static", s.hostServer(port))
	_, id, _ := strings.Cut(first(s.await(name, "is ready", ready)).ContainerID, "://")
	s.node.Ctr(t, "tasks", "kill", "--signal=KILL", id)
	s.await(name, "has restarted", restarted(1))
	// The ended container gets a task that the CRI knows nothing of, as an interrupted start leaves one.
	s.node.Ctr(t, "tasks", "start", "--detach", "--null-io", id)

	harness.Must(t, os.Remove(s.node.Path("manifests", "static.yaml")))
	s.contains("the event", s.awaitEvent("FailedCleanUp"), "restarting the runtime frees it")
	s.awaitGone(name)
	s.writeManifest("static.yaml", "static", s.hostServer(port))
	s.awaitAnswer(url)

	harness.Must(t, os.Remove(s.node.Path("manifests", "static.yaml")))
	s.freeWhatTheRuntimeKeeps()
	s.awaitClean()
}
