package job

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/workload"
)

const firstBackoff, longestBackoff = 10 * time.Second, 10 * time.Minute

// dismiss ends pods without counting them: first the finalizer goes, and in the next plan the pod.
func (s *pass) dismiss(pods []*corev1.Pod) {
	for _, pod := range pods[:min(len(pods), workload.Burst)] {
		if tracked(pod) {
			track(s.Plan, pod, false)
		} else {
			s.Delete(pod)
		}
	}
}

// resize creates and deletes pods until as many run as the Job wants.
func (s *pass) resize() {
	want := int(ptr.Deref(s.job.Spec.Parallelism, 1))
	if completions := s.job.Spec.Completions; completions != nil {
		want = max(min(want, int(*completions-s.succeeded)), 0)
	} else if s.succeeded > 0 { // a work queue is empty once one worker has succeeded
		want = len(s.active)
	}

	// Those that are half dismissed come first, so that the choice holds from one plan to the next.
	ranked := workload.CheapestToLose(s.Plan, s.active, len(s.active), 0)
	ranked = append(workload.Where(ranked, func(pod *corev1.Pod) bool { return !tracked(pod) }), workload.Where(ranked, tracked)...)
	var surplus []*corev1.Pod
	kept, taken := 0, map[int]bool{}
	for _, pod := range slices.Backward(ranked) {
		index := indexOf(pod)
		if kept >= want || s.indexed() && (!s.open(index) || taken[index]) {
			surplus = append(surplus, pod)
			continue
		}
		if kept, taken[index] = kept+1, true; !tracked(pod) { // its dismissal was called off
			track(s.Plan, pod, true)
		}
	}
	if len(surplus) > 0 {
		s.dismiss(surplus)
		return
	}

	if s.waitsForTermination() {
		for _, pod := range s.terminating {
			kept, taken[indexOf(pod)] = kept+1, true
		}
	}
	missing := min(want-kept, workload.Burst)
	if missing <= 0 || s.job.Spec.BackoffLimitPerIndex == nil && !s.rested(s.pods) {
		return
	}
	if s.indexed() {
		s.createIndexed(missing, taken)
		return
	}
	for range missing {
		s.Create(s.newPod())
	}
}

func (s *pass) newPod() *corev1.Pod {
	pod := workload.NewPod(s.job, &s.job.Spec.Template)
	if !tracked(pod) {
		pod.Finalizers = append(pod.Finalizers, finalizer)
	}
	return pod
}

// rested reports whether the back-off is over. It doubles with each of the pods that have failed since the last success.
func (s *pass) rested(pods []*corev1.Pod) bool {
	var lastSuccess, lastFailure time.Time
	for _, pod := range pods {
		if pod.Status.Phase == corev1.PodSucceeded && endOf(pod).After(lastSuccess) {
			lastSuccess = endOf(pod)
		}
	}
	failures := 0
	for _, pod := range pods {
		if dismissed := pod.DeletionTimestamp != nil && !tracked(pod); s.hasFailed(pod) && !dismissed && endOf(pod).After(lastSuccess) {
			if failures++; endOf(pod).After(lastFailure) {
				lastFailure = endOf(pod)
			}
		}
	}
	return failures == 0 || s.Due(lastFailure.Add(min(firstBackoff<<min(failures-1, 10), longestBackoff)))
}
