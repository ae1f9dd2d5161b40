//go:build slow

package kubelet

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// onSmallDisk is onOwnNode with a /var/lib of 200 MiB and 4,000 inodes.
func onSmallDisk(t *testing.T, flags ...string) *scene {
	t.Parallel()
	node := nodes.New(t, cluster(t), harness.Default, "imageMinimumGCAge: 1s")
	harness.Must(t, syscall.Mount("disk", node.Path("lib"), "tmpfs", 0, "size=200m,nr_inodes=4000"))
	t.Cleanup(func() {
		node.PowerOff()
		harness.Must(t, syscall.Unmount(node.Path("lib"), syscall.MNT_DETACH))
	})
	node.Kubelet.SetFlags(flags...)
	node.PowerOn(t)
	return newScene(t, cluster(t), node)
}

// failsOnSIGTERM is a second container. Without it, upstream takes a pod that it has stopped for one that succeeded.
const failsOnSIGTERM = `{name: second, args: [exit, "3", 1h]}`

const scratchUser = `{volumes: [{name: scratch, emptyDir: {}}], containers: [{volumeMounts: [{name: scratch, mountPath: /scratch}]}, ` + failsOnSIGTERM + `]}`

func evicted(pod *corev1.Pod) bool { return pod.Status.Reason == "Evicted" }

// evictsTheGreedy has press start a pod named greedy, and use up something with it.
func (s *scene) evictsTheGreedy(pressure corev1.NodeConditionType, press func()) {
	s.Helper()
	s.run("modest", `containers: [{resources: {requests: {memory: 50Mi, ephemeral-storage: 10Mi}}}]`)
	press()
	s.awaitNode("is under pressure", nodeIs(pressure))
	pod := s.await("greedy", "is evicted", evicted)
	equal(s, "the phase", pod.Status.Phase, corev1.PodFailed)
	equal(s, "the disruption's reason", condition(pod, corev1.DisruptionTarget).Reason, corev1.PodReasonTerminationByKubelet)
	s.create("late", `{}`)
	s.contains("the message", s.await("late", "is refused", inPhase(corev1.PodFailed)).Status.Message, string(pressure))
	equal(s, "the modest pod's readiness", ready(s.get("modest")), true)
}

func TestMemoryPressureEvictsTheGreedyPod(t *testing.T) {
	var host syscall.Sysinfo_t
	harness.Must(t, syscall.Sysinfo(&host))
	s := onOwnNode(t, harness.Default, "", fmt.Sprint("--system-reserved=memory=", host.Totalram-400<<20), "--eviction-hard=memory.available<200Mi")
	node := s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	equal(t, "the allocatable memory", node.Status.Allocatable.Memory().String(), "200Mi")
	s.evictsTheGreedy(corev1.NodeMemoryPressure, func() { s.create("greedy", `containers: [{args: [hold, -memory=250]}, `+failsOnSIGTERM+`]`) })
}

func TestDiskPressureEvictsTheGreedyPod(t *testing.T) {
	s := onSmallDisk(t, "--eviction-hard=nodefs.available<100Mi")
	s.evictsTheGreedy(corev1.NodeDiskPressure, func() {
		harness.Must(t, os.WriteFile(s.volume(s.run("greedy", scratchUser), "empty-dir", "scratch", "big"), make([]byte, 110<<20), 0o600))
	})
}

func TestEvictedPodFailsEvenIfItExitsCleanly(t *testing.T) {
	beyondUpstream(t, "ends such a pod as Succeeded or as Failed, by a race with the removal of its container")
	s := onSmallDisk(t, "--eviction-hard=nodefs.available<100Mi")
	s.evictsTheGreedy(corev1.NodeDiskPressure, func() {
		pod := s.run("greedy", `
volumes: [{name: scratch, emptyDir: {}}]
containers: [{volumeMounts: [{name: scratch, mountPath: /scratch}], readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]`)
		harness.Must(t, os.WriteFile(s.volume(pod, "empty-dir", "scratch", "big"), make([]byte, 110<<20), 0o600))
	})
	equal(t, "the exit code", first(s.get("greedy")).State.Terminated.ExitCode, 0)
}

func TestDiskPressureTakesWhatEndedPodsLeftBeforeItEvicts(t *testing.T) {
	beyondUpstream(t, "leaves an ended pod's last container on the disk, and evicts a running pod")
	s := onSmallDisk(t, "--eviction-hard=nodefs.available<100Mi")
	s.run("modest", `{}`)
	pod := s.run("done", `{restartPolicy: Never}`)
	id := strings.TrimPrefix(first(pod).ContainerID, "containerd://")
	rootfs := s.node.Inside("/run/containerd/io.containerd.runtime.v2.task/k8s.io/" + id + "/rootfs")
	harness.Must(t, os.WriteFile(rootfs+"/big", make([]byte, 50<<20), 0o600))
	s.node.Ctr(t, "tasks", "kill", id)
	s.await("done", "succeeds", inPhase(corev1.PodSucceeded))
	harness.WriteFile(t, s.node.Path("lib/other"), make([]byte, 55<<20))
	s.awaitNode("is under pressure", nodeIs(corev1.NodeDiskPressure))
	harness.Eventually(t, "the disk has room again", func() error {
		var disk syscall.Statfs_t
		harness.Must(t, syscall.Statfs(s.node.Path("lib"), &disk))
		if free := disk.Bavail * uint64(disk.Bsize); free < 100<<20 {
			return fmt.Errorf("%d bytes are free", free)
		}
		return nil
	})
	s.kubectl("exec", "modest", "--", "demo", "echo")
	equal(t, "the modest pod's phase", s.get("modest").Status.Phase, corev1.PodRunning)
}

func TestInodePressureEvictsTheGreedyPod(t *testing.T) {
	s := onSmallDisk(t, "--eviction-hard=nodefs.inodesFree<2000")
	s.evictsTheGreedy(corev1.NodeDiskPressure, func() {
		scratch := s.volume(s.run("greedy", scratchUser), "empty-dir", "scratch")
		for i := range 2200 {
			if err := os.WriteFile(fmt.Sprint(scratch, "/", i), nil, 0o600); err != nil && !os.IsNotExist(err) { // it may be evicted by now
				t.Fatal(err)
			}
		}
	})
}

func (s *scene) summary() (summary statsapi.Summary) {
	s.Helper()
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	harness.Eventually(s, "there is a summary", func() error {
		_, body := s.ask(s.cluster.Config(), http.MethodGet, "/stats/summary")
		return json.Unmarshal([]byte(body), &summary)
	})
	return summary
}

// awaitProcesses waits until the kubelet has counted a pod's processes. Upstream's count lags by some seconds.
func (s *scene) awaitProcesses(name string, want uint64) {
	s.Helper()
	harness.Eventually(s, fmt.Sprintf("pod %s has %d processes", name, want), func() error {
		for _, pod := range s.summary().Pods {
			if pod.PodRef.Name == name && pod.ProcessStats != nil && pod.ProcessStats.ProcessCount != nil {
				if got := *pod.ProcessStats.ProcessCount; got != want {
					return fmt.Errorf("it has %d", got)
				}
				return nil
			}
		}
		return errors.New("the summary has no count")
	})
}

// processIDs are the whole machine's, so one test at a time uses them up.
var processIDs sync.Mutex

// withFewProcessIDs is onOwnNode with room for 2,000 more tasks. The margins on both sides are wide.
func withFewProcessIDs(t *testing.T) *scene {
	s := onOwnNode(t, harness.Default, "")
	processIDs.Lock()
	t.Cleanup(processIDs.Unlock)
	limit := s.summary().Node.Rlimit
	s.node.Kubelet.SetFlags(fmt.Sprint("--eviction-hard=pid.available<", *limit.MaxPID-*limit.NumOfRunningProcesses-2000))
	s.node.Kubelet.Restart(t)
	return s
}

func TestPIDPressureEvictsTheGreedyPod(t *testing.T) {
	s := withFewProcessIDs(t)
	s.evictsTheGreedy(corev1.NodePIDPressure, func() {
		// Upstream ranks pods by their processes, so the greedy one has more of those before the pressure comes.
		s.run("greedy", `containers: [{}, `+failsOnSIGTERM+`]`)
		s.awaitProcesses("modest", 1)
		s.awaitProcesses("greedy", 2)
		s.kubectl("debug", "greedy", "--image="+nodes.Demo, "--profile=baseline", "--", "demo", "hold", "-threads=4000")
	})
}

func TestPIDPressureFindsThePodWithTheThreads(t *testing.T) {
	beyondUpstream(t, "counts no threads, and may evict the modest pod first")
	s := withFewProcessIDs(t)
	s.evictsTheGreedy(corev1.NodePIDPressure, func() { s.create("greedy", `containers: [{args: [hold, -threads=4000]}]`) })
}

func TestContainerOverItsEphemeralStorageLimitIsEvicted(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("hoarder", strings.Replace(scratchUser, "containers: [{", "containers: [{resources: {limits: {ephemeral-storage: 1Mi}}, ", 1))
	harness.WriteFile(t, s.volume(pod, "empty-dir", "scratch", "big"), make([]byte, 2<<20))
	s.contains("the message", s.await("hoarder", "is evicted", evicted).Status.Message, "1Mi")
}

func TestUnusedImagesGoAboveTheThreshold(t *testing.T) {
	s := onSmallDisk(t)
	s.run("user", `{}`)
	s.node.Ctr(t, "images", "import", "--local", harness.Bin(t, "images/scheduler.tar"))
	s.node.Kubelet.SetFlags("--image-gc-high-threshold=10", "--image-gc-low-threshold=1")
	s.node.Kubelet.Restart(t)
	const round = 5 * time.Minute // upstream's first look comes before it knows the disk
	harness.Within(t, round+harness.Patience, "only the unused image is gone", func() error {
		if images := s.node.Ctr(t, "images", "list", "-q"); strings.Contains(images, "scheduler") || !strings.Contains(images, "demo") || !strings.Contains(images, "pause") {
			time.Sleep(2 * time.Second) // ctr is a large program to start
			return fmt.Errorf("there is %s", images)
		}
		return nil
	})
}
