package pods

import (
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/cri"
)

const reasonOOMKilled = "OOMKilled"

// nameOOMKills corrects the reason of containers that have just ended. systemd may remove an empty scope before the
// runtime has read its counters, and the runtime then calls the kernel's kill an Error. The pod's cgroup still
// counts it: killed says that this count has grown. What an earlier status has called a kill stays one.
func nameOOMKills(ended []*cri.Container, killed bool, before *corev1.PodStatus) {
	const bySIGKILL = 137
	var suspects []*cri.Container
	for _, c := range ended {
		switch {
		case c.Reason == reasonOOMKilled:
			killed = false // the runtime has named the victim
		case c.Reason != "Error" || c.ExitCode != bySIGKILL:
		case wasOOMKilled(findStatus(before, c.Name), c.ID):
			c.Reason = reasonOOMKilled
		default:
			suspects = append(suspects, c)
		}
	}
	if killed && len(suspects) == 1 { // the count does not say which of several
		suspects[0].Reason = reasonOOMKilled
	}
}

func wasOOMKilled(s corev1.ContainerStatus, id string) bool {
	for _, end := range []*corev1.ContainerStateTerminated{s.State.Terminated, s.LastTerminationState.Terminated} {
		if end != nil && end.Reason == reasonOOMKilled && cri.IDOf(end.ContainerID) == id {
			return true
		}
	}
	return false
}
