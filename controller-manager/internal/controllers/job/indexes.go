package job

import (
	"slices"
	"strconv"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/workload"
)

const indexKey = batchv1.JobCompletionIndexAnnotation // also a label

// indexOf returns a pod's completion index, or -1.
func indexOf(pod *corev1.Pod) int {
	if index, err := strconv.Atoi(pod.Annotations[indexKey]); err == nil {
		return index
	}
	return -1
}

func (s *pass) indexed() bool {
	return ptr.Deref(s.job.Spec.CompletionMode, "") == batchv1.IndexedCompletion
}

// open reports whether an index still needs a pod to succeed.
func (s *pass) open(index int) bool {
	return index >= 0 && index < int(*s.job.Spec.Completions) && !s.completed.has(index) && !s.failedIndexes.has(index)
}

// countIndexes records which indexes the ended pods have completed, or failed for good.
func (s *pass) countIndexes(ended []*corev1.Pod) {
	spec := &s.job.Spec
	s.completed = parseIndexes(s.status.CompletedIndexes, *spec.Completions)
	s.failedIndexes = parseIndexes(ptr.Deref(s.status.FailedIndexes, ""), *spec.Completions)
	for _, pod := range ended {
		if pod.Status.Phase == corev1.PodSucceeded && s.open(indexOf(pod)) {
			s.completed.add(indexOf(pod))
		}
	}
	s.status.CompletedIndexes, s.status.Succeeded = s.completed.String(), int32(s.completed.count())
	if spec.BackoffLimitPerIndex == nil {
		return
	}
	for _, pod := range ended {
		action, _ := s.failureAction(pod)
		counted, _ := s.failuresAfter(pod)
		if s.open(indexOf(pod)) && (action == batchv1.PodFailurePolicyActionFailIndex || counted > int(*spec.BackoffLimitPerIndex)) {
			s.failedIndexes.add(indexOf(pod))
		}
	}
	s.status.FailedIndexes = new(s.failedIndexes.String())
}

// failuresAfter returns how often an index has failed, up to and with this failed pod.
func (s *pass) failuresAfter(pod *corev1.Pod) (counted, ignored int) {
	counted, _ = strconv.Atoi(pod.Annotations[batchv1.JobIndexFailureCountAnnotation])
	ignored, _ = strconv.Atoi(pod.Annotations[batchv1.JobIndexIgnoredFailureCountAnnotation])
	if action, _ := s.failureAction(pod); action == batchv1.PodFailurePolicyActionIgnore {
		return counted, ignored + 1
	}
	return counted + 1, ignored
}

// carriesFailureCount reports whether a failed pod is the only record of its index's failures, and so must
// stay until a successor has taken the count over.
func (s *pass) carriesFailureCount(pod *corev1.Pod) bool {
	if s.job.Spec.BackoffLimitPerIndex == nil || !s.open(indexOf(pod)) || s.decided() {
		return false
	}
	counted, ignored := s.failuresAfter(pod)
	return !slices.ContainsFunc(s.pods, func(other *corev1.Pod) bool {
		if other.Annotations[indexKey] != pod.Annotations[indexKey] || !tracked(other) {
			return false
		}
		otherCounted, otherIgnored := s.failuresAfter(other)
		return otherCounted+otherIgnored > counted+ignored
	})
}

// createIndexed creates pods for the lowest open indexes that are not taken.
func (s *pass) createIndexed(count int, taken map[int]bool) {
	failures := map[int][]*corev1.Pod{}
	for _, pod := range workload.Where(s.pods, s.hasFailed) {
		failures[indexOf(pod)] = append(failures[indexOf(pod)], pod)
	}
	perIndex := s.job.Spec.BackoffLimitPerIndex != nil
	next := func(index int) int { return s.failedIndexes.firstFree(s.completed.firstFree(index)) }
	for index := next(0); index < int(*s.job.Spec.Completions) && count > 0; index = next(index + 1) {
		if !s.open(index) || taken[index] {
			continue
		}
		if count--; perIndex && !s.rested(failures[index]) {
			continue
		}
		pod := s.newPod()
		giveIndex(pod, s.job.Name, strconv.Itoa(index))
		if perIndex {
			var counted, ignored int
			for _, failed := range failures[index] {
				if c, i := s.failuresAfter(failed); c+i > counted+ignored && (tracked(failed) || failed.DeletionTimestamp == nil) {
					counted, ignored = c, i
				}
			}
			if pod.Annotations[batchv1.JobIndexFailureCountAnnotation] = strconv.Itoa(counted); ignored > 0 {
				pod.Annotations[batchv1.JobIndexIgnoredFailureCountAnnotation] = strconv.Itoa(ignored)
			}
		}
		s.Create(pod)
	}
}

// giveIndex tells a pod its index in its name, host name, metadata and environment.
func giveIndex(pod *corev1.Pod, job, index string) {
	const variable, longestPrefix = "JOB_COMPLETION_INDEX", 58
	suffix := "-" + index + "-"
	pod.GenerateName = job[:min(len(job), longestPrefix-len(suffix))] + suffix
	pod.Labels[indexKey] = index
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, indexKey, index)
	pod.Spec = *pod.Spec.DeepCopy()
	pod.Spec.Hostname = job + "-" + index
	source := &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.labels['" + indexKey + "']"}}
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			if c := &containers[i]; !slices.ContainsFunc(c.Env, func(e corev1.EnvVar) bool { return e.Name == variable }) {
				c.Env = append(c.Env, corev1.EnvVar{Name: variable, ValueFrom: source})
			}
		}
	}
}
