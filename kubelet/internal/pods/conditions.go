package pods

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

func conditions(v view, in circumstances, s *corev1.PodStatus) []corev1.PodCondition {
	var uninitialized, unready, gates []string
	passed, position := v.initialized(), -1
	for spec, r := range members(v.Pod) {
		if position++; r <= roleSidecar && position >= passed {
			uninitialized = append(uninitialized, spec.Name)
		}
		if (r == roleApp || r == roleSidecar) && !findStatus(s, spec.Name).Ready {
			unready = append(unready, spec.Name)
		}
	}
	for _, gate := range v.Pod.Spec.ReadinessGates {
		if !isTrue(&v.Pod.Status, gate.ConditionType) {
			gates = append(gates, string(gate.ConditionType))
		}
	}
	if isTrue(&in.Before, corev1.PodInitialized) {
		uninitialized = nil // it says that the pod has been initialized once
	}

	unless := func(kind corev1.PodConditionType, names []string, reason, message string) corev1.PodCondition {
		if len(names) == 0 {
			return corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue}
		}
		return corev1.PodCondition{Type: kind, Status: corev1.ConditionFalse, Reason: reason, Message: message + strings.Join(names, ", ")}
	}
	sandbox := corev1.PodCondition{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionTrue}
	if v.Seen.Live() == nil || in.Over {
		sandbox.Status = corev1.ConditionFalse
	}
	initialized := unless(corev1.PodInitialized, uninitialized, "ContainersNotInitialized", "Init containers that have not finished: ")
	containers := unless(corev1.ContainersReady, unready, "ContainersNotReady", "Containers that are not ready: ")
	switch s.Phase {
	case corev1.PodSucceeded:
		initialized.Reason = "PodCompleted"
		containers.Status, containers.Reason, containers.Message = corev1.ConditionFalse, "PodCompleted", ""
	case corev1.PodFailed:
		containers.Status, containers.Reason, containers.Message = corev1.ConditionFalse, "PodFailed", ""
	}
	ready := containers
	if ready.Type = corev1.PodReady; ready.Status == corev1.ConditionTrue {
		ready = unless(corev1.PodReady, gates, "ReadinessGatesNotReady", "Readiness gates that are not True: ")
	}
	list := []corev1.PodCondition{sandbox, initialized, ready, containers, {Type: corev1.PodScheduled, Status: corev1.ConditionTrue}}

	if v.End == nil {
		if in.Pending != nil {
			list = append(list, *in.Pending)
		}
		if len(v.unresized()) > 0 {
			c := corev1.PodCondition{Type: corev1.PodResizeInProgress, Status: corev1.ConditionTrue}
			if held := v.Holds[holdResize]; held.Failures > 0 {
				c.Reason, c.Message = corev1.PodReasonError, held.Message
			}
			list = append(list, c)
		}
	} else if verdict := v.End.Verdict; verdict != nil && verdict.Disruption {
		list = append(list, corev1.PodCondition{
			Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: corev1.PodReasonTerminationByKubelet, Message: verdict.Message,
		})
	}

	for i := range list {
		c := &list[i]
		c.ObservedGeneration, c.LastTransitionTime = v.Pod.Generation, stamp(v.Now)
		if before := findCondition(&in.Before, c.Type); before != nil && before.Status == c.Status {
			c.LastTransitionTime = before.LastTransitionTime
		}
	}
	return list
}

func findCondition(s *corev1.PodStatus, kind corev1.PodConditionType) *corev1.PodCondition {
	if i := slices.IndexFunc(s.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return &s.Conditions[i]
	}
	return nil
}

func isTrue(s *corev1.PodStatus, kind corev1.PodConditionType) bool {
	c := findCondition(s, kind)
	return c != nil && c.Status == corev1.ConditionTrue
}

func terminal(phase corev1.PodPhase) bool {
	return phase == corev1.PodSucceeded || phase == corev1.PodFailed
}
