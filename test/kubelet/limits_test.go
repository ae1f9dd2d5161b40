package kubelet

import (
	"fmt"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func (s *scene) resize(name, resources string) {
	s.Helper()
	s.kubectl("patch", "pod", name, "--subresource=resize", "-p", `{"spec":{"containers":[{"name":"main","resources":`+resources+`}]}}`)
}

func TestMemoryVolumeIsNoLargerThanItsPodsLimit(t *testing.T) {
	s := onCommonNode(t)
	size := func(pod *corev1.Pod, volume string) int64 {
		var fs syscall.Statfs_t
		harness.Must(t, syscall.Statfs(s.volume(pod, "empty-dir", volume), &fs))
		return int64(fs.Blocks) * fs.Bsize >> 20
	}
	const spec = `
volumes:
- {name: open, emptyDir: {medium: Memory}}
- {name: small, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
- {name: large, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
containers:
- resources: {requests: {memory: 32Mi}, limits: {memory: 64Mi}}
  volumeMounts: [{name: open, mountPath: /open}, {name: small, mountPath: /small}, {name: large, mountPath: /large}]
- {name: second, args: [sleep], resources: {limits: {%s}}}`
	capped, uncapped := s.run("capped", fmt.Sprintf(spec, "memory: 32Mi")), s.run("uncapped", fmt.Sprintf(spec, ""))
	equal(t, "the MiB without a sizeLimit", size(capped, "open"), 96)
	equal(t, "the MiB with a lower sizeLimit", size(capped, "small"), 8)
	equal(t, "the MiB with a higher sizeLimit", size(capped, "large"), 96)
	node := s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	equal(t, "the MiB where one container has no limit", size(uncapped, "open"), node.Status.Allocatable.Memory().Value()>>20)

	s.resize("capped", `{"limits":{"memory":"128Mi"}}`)
	s.await("capped", "has grown", func(p *corev1.Pod) bool { return first(p).Resources.Limits.Memory().String() == "128Mi" })
	if onKermo() { // upstream's keeps the size that it began with
		harness.Eventually(t, "the volume has grown with the pod", func() error {
			if got := size(capped, "open"); got != 160 {
				return fmt.Errorf("it has %d MiB", got)
			}
			return nil
		})
	} else {
		equal(t, "the MiB after a resize", size(capped, "open"), 96)
	}
	s.delete("capped")
	s.delete("uncapped")
}
