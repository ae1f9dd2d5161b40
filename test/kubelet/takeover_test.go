//go:build peer

package kubelet

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func TestKubeletsTakeANodeOverFromEachOther(t *testing.T) {
	s := onOwnNode(t, harness.Upstream, "")
	swapTo := func(impl harness.Impl) {
		s.node.Kubelet.End(t, syscall.SIGTERM)
		s.node.Kubelet.Program = impl.Binary(t, "kubelet")
		s.node.Kubelet.Start(t)
		s.awaitNode("has the other kubelet", func(n *corev1.Node) bool {
			return strings.Contains(n.Status.NodeInfo.KubeletVersion, "kermo") == (impl == harness.Kermo) && nodeIs(corev1.NodeReady)(n)
		})
	}
	d := s.startDriver(`{attachRequired: false}`)
	s.claim("data", fmt.Sprintf("csi: {driver: %s, volumeHandle: disk1}", d.name))
	port := harness.Port()
	s.writeManifest("static.yaml", "static", s.hostServer(port))
	s.create("their-csi", claimUser)
	theirs := s.run("theirs", statefulPod)
	s.await("their-csi", "is ready", ready)
	harness.WriteFile(t, s.volume(theirs, "empty-dir", "memory", "note"), "kept")

	check := s.undisturbed(ready, "theirs", "their-csi")
	swapTo(harness.Kermo)
	s.create("our-csi", claimUser)
	ours := s.run("ours", statefulPod)
	s.await("our-csi", "is ready", ready)
	check()
	s.awaitAnswer(fmt.Sprintf("http://%s:%d", s.node.IP, port))
	s.delete("their-csi")
	s.awaitGone("their-csi")
	s.awaitCalls(d, "unpublish") // and not unstage: the other pod still has it

	// Upstream, whenever it starts, reports a pod as unready until it has probed it.
	check = s.undisturbed(inPhase(corev1.PodRunning), "theirs", "ours", "our-csi")
	swapTo(harness.Upstream)
	check()
	s.awaitFile(s.volume(theirs, "empty-dir", "memory", "note"), "kept")
	s.awaitFile(s.volume(ours, "empty-dir", "state", "ready"), "kept")
	s.delete("our-csi")
	s.awaitCalls(d, "unpublish, unstage")
}
