//go:build slow || vm

package kubelet

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

func shuttingDown(n *corev1.Node) bool {
	return slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionFalse && strings.Contains(c.Message, "node is shutting down")
	})
}

// wasShutDown checks that a pod ended on SIGTERM because of its node's shutdown.
func (s *scene) wasShutDown(name string) *corev1.ContainerStateTerminated {
	s.Helper()
	pod := s.await(name, "has ended", func(p *corev1.Pod) bool {
		return p.Status.Phase != corev1.PodRunning && first(p).State.Terminated != nil
	})
	equal(s, "the reason", pod.Status.Reason, "Terminated")
	equal(s, "the disruption's reason", condition(pod, corev1.DisruptionTarget).Reason, corev1.PodReasonTerminationByKubelet)
	equal(s, "the exit code", first(pod).State.Terminated.ExitCode, 0)
	return first(pod).State.Terminated
}
