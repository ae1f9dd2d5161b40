package pods

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/staging/podspec"
)

var columns = column.Table(
	column.Text("Ready", "Ready containers, of all that keep running.", readyCell),
	column.Text("Status", "The pod's phase, or what most needs attention.", statusCell),
	column.Timed("Restarts", "How often containers were restarted, and when last.", restartsCell),
	column.Wide(column.Text("IP", "The pod's address.", func(p *corev1.Pod) string { return column.OrNone(p.Status.PodIP) })),
	column.Wide(column.Text("Node", "The pod's node.", func(p *corev1.Pod) string { return column.OrNone(p.Spec.NodeName) })),
	column.Wide(column.Text("Nominated Node", "The node that is being cleared for it.", func(p *corev1.Pod) string {
		return column.OrNone(p.Status.NominatedNodeName)
	})),
	column.Wide(column.Text("Readiness Gates", "Readiness gates that are open, of all.", gatesCell)),
)

func rowConditions(pod *corev1.Pod) []metav1.TableRowCondition {
	if !finished(pod) {
		return nil
	}
	return []metav1.TableRowCondition{{Type: metav1.RowCompleted, Status: metav1.ConditionTrue, Reason: string(pod.Status.Phase), Message: "The pod has ended."}}
}

func isSidecar(pod *corev1.Pod, name string) bool {
	return slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool { return c.Name == name && podspec.IsSidecar(&c) })
}

// initProgress returns how many init containers are out of the way, and whether the pod still waits for one.
func initProgress(pod *corev1.Pod) (done int, waiting bool) {
	for i, s := range pod.Status.InitContainerStatuses {
		succeeded := s.State.Terminated != nil && s.State.Terminated.ExitCode == 0
		if started := isSidecar(pod, s.Name) && ptr.Deref(s.Started, false); !succeeded && !started {
			return i, true
		}
	}
	return len(pod.Status.InitContainerStatuses), false
}

func initialized(pod *corev1.Pod) bool {
	_, waiting := initProgress(pod)
	return !waiting || holds(pod, corev1.PodInitialized)
}

func serving(s corev1.ContainerStatus) bool { return s.Ready && s.State.Running != nil }

func readyCell(pod *corev1.Pod) string {
	ready, all := 0, len(pod.Spec.Containers)
	for i := range pod.Spec.InitContainers {
		all += check.Count(podspec.IsSidecar(&pod.Spec.InitContainers[i]))
	}
	done, _ := initProgress(pod)
	for _, s := range pod.Status.InitContainerStatuses[:done] {
		ready += check.Count(s.Ready && isSidecar(pod, s.Name) && ptr.Deref(s.Started, false))
	}
	if initialized(pod) {
		for _, s := range pod.Status.ContainerStatuses {
			ready += check.Count(serving(s))
		}
	}
	return fmt.Sprintf("%d/%d", ready, all)
}

func endedBecause(t *corev1.ContainerStateTerminated) string {
	if t.Signal != 0 {
		return cmp.Or(t.Reason, fmt.Sprintf("Signal:%d", t.Signal))
	}
	return cmp.Or(t.Reason, fmt.Sprintf("ExitCode:%d", t.ExitCode))
}

func statusCell(pod *corev1.Pod) string {
	switch {
	case pod.DeletionTimestamp != nil && pod.Status.Reason == "NodeLost":
		return "Unknown"
	case pod.DeletionTimestamp != nil && !finished(pod):
		return "Terminating"
	}
	status := cmp.Or(pod.Status.Reason, string(pod.Status.Phase))
	if c := condition(pod, corev1.PodScheduled); c != nil && c.Reason == corev1.PodReasonSchedulingGated {
		status = c.Reason
	}
	if done, waiting := initProgress(pod); waiting {
		switch state := pod.Status.InitContainerStatuses[done].State; {
		case state.Terminated != nil:
			status = "Init:" + endedBecause(state.Terminated)
		case state.Waiting != nil && state.Waiting.Reason != "" && state.Waiting.Reason != "PodInitializing":
			status = "Init:" + state.Waiting.Reason
		default:
			status = fmt.Sprintf("Init:%d/%d", done, len(pod.Spec.InitContainers))
		}
	}
	if !initialized(pod) {
		return status
	}
	var failure string
	for _, s := range slices.Backward(pod.Status.ContainerStatuses) { // so that the first container has the last word
		if waiting := s.State.Waiting; waiting != nil && waiting.Reason != "" {
			status = waiting.Reason
		} else if ended := s.State.Terminated; ended != nil {
			if status = endedBecause(ended); ended.ExitCode != 0 {
				failure = status
			}
		}
	}
	switch running := slices.ContainsFunc(pod.Status.ContainerStatuses, serving); {
	case status != "Completed":
		return status
	case running && holds(pod, corev1.PodReady):
		return "Running"
	case running:
		return cmp.Or(failure, "NotReady")
	}
	return cmp.Or(failure, status)
}

// restartsCell counts init containers while the pod waits for them, and afterwards what keeps running.
func restartsCell(pod *corev1.Pod, now time.Time) string {
	var restarts int
	var last time.Time
	count := func(s corev1.ContainerStatus) {
		restarts += int(s.RestartCount)
		if ended := s.LastTerminationState.Terminated; ended != nil && ended.FinishedAt.After(last) {
			last = ended.FinishedAt.Time
		}
	}
	done, _ := initProgress(pod)
	past := initialized(pod)
	for i, s := range pod.Status.InitContainerStatuses {
		if i <= done && (!past || isSidecar(pod, s.Name)) {
			count(s)
		}
	}
	if past {
		for _, s := range pod.Status.ContainerStatuses {
			count(s)
		}
	}
	if restarts == 0 || last.IsZero() {
		return strconv.Itoa(restarts)
	}
	return fmt.Sprintf("%d (%s ago)", restarts, column.Since(last, now))
}

func gatesCell(pod *corev1.Pod) string {
	if len(pod.Spec.ReadinessGates) == 0 {
		return column.None
	}
	open := 0
	for _, g := range pod.Spec.ReadinessGates {
		open += check.Count(holds(pod, g.ConditionType))
	}
	return fmt.Sprintf("%d/%d", open, len(pod.Spec.ReadinessGates))
}
