package job

import (
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/workload"
)

func (s *pass) condition(kind batchv1.JobConditionType) *batchv1.JobCondition {
	return workload.Find(s.status.Conditions, func(c *batchv1.JobCondition) bool { return c.Type == kind })
}

func (s *pass) has(kind batchv1.JobConditionType) bool {
	c := s.condition(kind)
	return c != nil && c.Status == corev1.ConditionTrue
}

func (s *pass) set(kind batchv1.JobConditionType, value corev1.ConditionStatus, reason, message string) {
	if s.condition(kind) == nil {
		s.status.Conditions = append(s.status.Conditions, batchv1.JobCondition{Type: kind})
	}
	*s.condition(kind) = batchv1.JobCondition{Type: kind, Status: value, Reason: reason, Message: message, LastProbeTime: s.Time(), LastTransitionTime: s.Time()}
}

func (s *pass) suspended() bool { return ptr.Deref(s.job.Spec.Suspend, false) }

func (s *pass) decided() bool {
	return s.has(batchv1.JobFailureTarget) || s.has(batchv1.JobSuccessCriteriaMet)
}

// judge keeps the conditions. An outcome is first recorded as an interim condition, and becomes final
// only when every pod has ended and been counted.
func (s *pass) judge() {
	if !s.decided() {
		s.clock()
		if reason, message := s.failure(); reason != "" {
			s.set(batchv1.JobFailureTarget, corev1.ConditionTrue, reason, message)
		} else if reason, message := s.success(); reason != "" {
			s.set(batchv1.JobSuccessCriteriaMet, corev1.ConditionTrue, reason, message)
		}
	}
	uncounted := s.status.UncountedTerminatedPods
	if !s.decided() || len(s.active)+len(s.terminating)+len(uncounted.Succeeded)+len(uncounted.Failed) > 0 || slices.ContainsFunc(s.pods, tracked) {
		return
	}
	if s.status.StartTime == nil {
		s.status.StartTime = new(s.Time())
	}
	if c := s.condition(batchv1.JobFailureTarget); s.has(batchv1.JobFailureTarget) {
		s.Warn(c.Reason, "%s", c.Message)
		s.set(batchv1.JobFailed, corev1.ConditionTrue, c.Reason, c.Message)
		return
	}
	c := s.condition(batchv1.JobSuccessCriteriaMet)
	s.Note("Completed", "The Job is complete")
	s.set(batchv1.JobComplete, corev1.ConditionTrue, c.Reason, c.Message)
	if s.status.CompletionTime = new(s.Time()); s.Now.Before(s.status.StartTime.Time) { // started by a leader whose clock was ahead
		s.status.CompletionTime = s.status.StartTime
	}
}

// clock starts the Job's time, and stops and resets it while the Job is suspended.
func (s *pass) clock() {
	switch was := s.has(batchv1.JobSuspended); {
	case s.suspended() && !was:
		s.set(batchv1.JobSuspended, corev1.ConditionTrue, "JobSuspended", "The Job is suspended")
		s.Note("Suspended", "The Job is suspended")
		s.status.StartTime = nil
	case !s.suspended() && was:
		s.set(batchv1.JobSuspended, corev1.ConditionFalse, "JobResumed", "The Job has been resumed")
		s.Note("Resumed", "The Job has been resumed")
	}
	if !s.suspended() && s.status.StartTime == nil {
		s.status.StartTime = new(s.Time())
	}
}

func (s *pass) failure() (reason, message string) {
	spec, failedIndexes := &s.job.Spec, int32(s.failedIndexes.count())
	var restarts int32
	if spec.Template.Spec.RestartPolicy == corev1.RestartPolicyOnFailure {
		for _, pod := range s.active {
			restarts += workload.Restarts(pod)
		}
	}
	switch limit := ptr.Deref(spec.BackoffLimit, 6); {
	case s.fatal != "":
		return batchv1.JobReasonPodFailurePolicy, s.fatal
	case s.failed > limit || restarts >= max(limit, 1):
		return batchv1.JobReasonBackoffLimitExceeded, fmt.Sprintf("Pods have failed more often than the backoffLimit of %d allows", limit)
	case s.pastDeadline():
		return batchv1.JobReasonDeadlineExceeded, fmt.Sprintf("The Job has run for longer than %d seconds", *spec.ActiveDeadlineSeconds)
	case spec.MaxFailedIndexes != nil && failedIndexes > *spec.MaxFailedIndexes:
		return batchv1.JobReasonMaxFailedIndexesExceeded, fmt.Sprintf("More than %d indexes have failed", *spec.MaxFailedIndexes)
	case failedIndexes > 0 && failedIndexes+s.succeeded >= *spec.Completions:
		return batchv1.JobReasonFailedIndexes, "Some indexes have failed"
	}
	return "", ""
}

func (s *pass) pastDeadline() bool {
	if s.job.Spec.ActiveDeadlineSeconds == nil || s.suspended() {
		return false
	}
	start := s.status.StartTime.Time
	if resumed := s.condition(batchv1.JobSuspended); resumed != nil && resumed.LastTransitionTime.After(start) {
		start = resumed.LastTransitionTime.Time
	}
	return s.Due(start.Add(workload.Seconds(*s.job.Spec.ActiveDeadlineSeconds)))
}

func (s *pass) success() (reason, message string) {
	if policy := s.job.Spec.SuccessPolicy; policy != nil {
		for i, rule := range policy.Rules {
			have, need := s.completed.count(), 0
			if rule.SucceededIndexes != nil {
				listed := parseIndexes(*rule.SucceededIndexes, *s.job.Spec.Completions)
				have, need = listed.shared(s.completed), listed.count()
			}
			if rule.SucceededCount != nil {
				need = int(*rule.SucceededCount)
			}
			if need > 0 && have >= need {
				return batchv1.JobReasonSuccessPolicy, fmt.Sprintf("Rule %d of the success policy is met", i)
			}
		}
	}
	if s.succeeded >= ptr.Deref(s.job.Spec.Completions, 1) && len(s.active) == 0 {
		return batchv1.JobReasonCompletionsReached, "Enough pods have succeeded"
	}
	return "", ""
}

// applyFailurePolicy returns what a pod's failure means, and notes it if that is the end of the Job.
func (s *pass) applyFailurePolicy(pod *corev1.Pod) batchv1.PodFailurePolicyAction {
	action, rule := s.failureAction(pod)
	if action == batchv1.PodFailurePolicyActionFailJob && s.fatal == "" {
		s.fatal = fmt.Sprintf("Pod %s/%s matches rule %d of the pod failure policy", pod.Namespace, pod.Name, rule)
	}
	return action
}

func (s *pass) failureAction(pod *corev1.Pod) (action batchv1.PodFailurePolicyAction, rule int) {
	if policy := s.job.Spec.PodFailurePolicy; policy != nil {
		for i, rule := range policy.Rules {
			if exited(pod, rule.OnExitCodes) || slices.ContainsFunc(rule.OnPodConditions, func(want batchv1.PodFailurePolicyOnPodConditionsPattern) bool {
				c := workload.Condition(pod, want.Type)
				return c != nil && c.Status == want.Status
			}) {
				return rule.Action, i
			}
		}
	}
	return batchv1.PodFailurePolicyActionCount, 0
}

func exited(pod *corev1.Pod, want *batchv1.PodFailurePolicyOnExitCodesRequirement) bool {
	return want != nil && slices.ContainsFunc(slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses), func(c corev1.ContainerStatus) bool {
		end := c.State.Terminated
		return end != nil && end.ExitCode != 0 && ptr.Deref(want.ContainerName, c.Name) == c.Name &&
			slices.Contains(want.Values, end.ExitCode) == (want.Operator == batchv1.PodFailurePolicyOnExitCodesOpIn)
	})
}

// endOf returns when a pod ended, as well as that can be told.
func endOf(pod *corev1.Pod) (end time.Time) {
	for _, c := range slices.Concat(pod.Status.ContainerStatuses, pod.Status.InitContainerStatuses) {
		if t := c.State.Terminated; t != nil && t.FinishedAt.After(end) {
			end = t.FinishedAt.Time
		}
	}
	switch ready := workload.Condition(pod, corev1.PodReady); {
	case !end.IsZero():
		return end
	case pod.DeletionTimestamp != nil:
		return pod.DeletionTimestamp.Add(-workload.Seconds(ptr.Deref(pod.DeletionGracePeriodSeconds, 0)))
	case ready != nil && !ready.LastTransitionTime.IsZero():
		return ready.LastTransitionTime.Time
	}
	return pod.CreationTimestamp.Time
}
