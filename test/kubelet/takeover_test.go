//go:build peer

package kubelet

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func (s *scene) swapTo(impl harness.Impl) {
	s.Helper()
	s.node.Kubelet.End(s, syscall.SIGTERM)
	s.node.Kubelet.Program = impl.Binary(s, "kubelet")
	s.node.Kubelet.Start(s)
	s.awaitNode("has the other kubelet", func(n *corev1.Node) bool {
		return strings.Contains(n.Status.NodeInfo.KubeletVersion, "kermo") == (impl == harness.Kermo) && nodeIs(corev1.NodeReady)(n)
	})
}

// crash kills a pod's first container, and waits for its next run.
func (s *scene) crash(name string) *corev1.Pod {
	s.Helper()
	before := first(s.await(name, "is ready", ready))
	s.node.Ctr(s, "tasks", "kill", "--signal=KILL", strings.TrimPrefix(before.ContainerID, "containerd://"))
	pod := s.await(name, "runs again", restarted(before.RestartCount+1))
	equal(s, "the restart count of "+name, first(pod).RestartCount, before.RestartCount+1)
	return pod
}

func TestKubeletsTakeANodeOverFromEachOther(t *testing.T) {
	s := onOwnNode(t, harness.Upstream, "")
	d := s.startDriver(`{attachRequired: false}`)
	s.claim("data", fmt.Sprintf("csi: {driver: %s, volumeHandle: disk1}", d.name))
	port := harness.Port()
	s.writeManifest("static.yaml", "static", s.hostServer(port))
	s.create("their-csi", claimUser)
	s.create("theirs", statefulPod)
	theirs := s.crash("theirs")
	s.await("their-csi", "is ready", ready)
	harness.WriteFile(t, s.volume(theirs, "empty-dir", "memory", "note"), "kept")

	check := s.undisturbed(ready, "theirs", "their-csi")
	s.swapTo(harness.Kermo)
	s.create("our-csi", claimUser)
	s.create("ours", statefulPod)
	ours := s.crash("ours")
	s.await("our-csi", "is ready", ready)
	check()
	s.awaitAnswer(fmt.Sprintf("http://%s:%d", s.node.IP, port))
	s.delete("their-csi")
	s.awaitGone("their-csi")
	s.awaitCalls(d, "unpublish") // and not unstage: the other pod still has it

	// Upstream, whenever it starts, reports a pod as unready until it has probed it.
	check = s.undisturbed(inPhase(corev1.PodRunning), "theirs", "ours", "our-csi")
	s.swapTo(harness.Upstream)
	check()
	s.awaitFile(s.volume(theirs, "empty-dir", "memory", "note"), "kept")
	s.awaitFile(s.volume(ours, "empty-dir", "state", "ready"), "kept")
	s.delete("our-csi")
	s.awaitCalls(d, "unpublish, unstage")

	// Each goes on counting the other's restarts, and clears away the other's pods.
	s.crash("ours")
	s.delete("ours")
	s.awaitGone("ours")
	s.swapTo(harness.Kermo)
	s.crash("theirs")
	s.delete("theirs")
	harness.Must(t, os.Remove(s.node.Path("manifests", "static.yaml")))
	s.awaitClean()
}

func TestKubeletsKeepTheDevicesThatTheOtherGranted(t *testing.T) {
	s := onOwnNode(t, harness.Upstream, "")
	const user = `containers: [{` + oneDongle + `}]`
	s.startDongles()
	s.create("theirs", user)
	theirs := s.dongleOf("theirs")

	s.swapTo(harness.Kermo)
	s.startDongles()
	s.create("ours", user)
	ours := s.dongleOf("ours")
	if ours == theirs {
		t.Fatalf("both pods have device %s", ours)
	}

	check := s.undisturbed(inPhase(corev1.PodRunning), "theirs", "ours")
	s.swapTo(harness.Upstream)
	s.startDongles()
	check()
	// Upstream asks the plugin anew only for a container that it has no record of.
	for _, name := range []string{"theirs", "ours"} {
		grant := func() string { return s.kubectl("exec", name, "--", "demo", "env", "DONGLE", "GRANTED") }
		s.await(name, "is ready", ready)
		before := grant()
		s.crash(name)
		equal(t, "the grant of "+name+" after a restart", grant(), before)
	}
}
