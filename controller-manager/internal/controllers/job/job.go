// Package job runs Jobs to their end, and counts each of their pods exactly once.
//
// It follows upstream's protocol, so the counts also survive a swap. Every pod has a finalizer. A pod that
// has ended is (1) listed in status.uncountedTerminatedPods, (2) relieved of its finalizer, and (3) moved
// from the list to a counter. Each step can be repeated, so a crash between any two loses nothing.
package job

import (
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

const finalizer = batchv1.JobTrackingFinalizer

type controller struct {
	jobs       cache.Of[*batchv1.Job]
	pods       workload.Children[*corev1.Pod]
	namespaces cache.Of[*corev1.Namespace]
}

// Setup makes c the controller of Jobs. Its keys are Jobs, and the pods that a Job may have left with a finalizer.
func Setup(c *loop.Controller) {
	c.AnnouncePods = true
	ctl := controller{
		jobs:       loop.Watch[*batchv1.Job](c),
		pods:       workload.ChildrenOf[*batchv1.Job, *corev1.Pod](c, func(job *batchv1.Job) *metav1.LabelSelector { return job.Spec.Selector }),
		namespaces: loop.Read[*corev1.Namespace](c),
	}
	ctl.namespaces.OnChange(func(_, after *corev1.Namespace) {
		if after != nil && after.DeletionTimestamp != nil {
			loop.EnqueueAll(c, ctl.jobs.In(after.Name))
		}
	})
	ctl.jobs.OnChange(func(before, after *batchv1.Job) {
		if after == nil {
			loop.EnqueueAll(c, ctl.pods.ControlledBy(before))
		}
	})
	ctl.pods.OnChange(func(_, after *corev1.Pod) {
		if after != nil && ctl.abandoned(after) {
			c.Enqueue(api.RefOf(after))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Resource == ctl.jobs.Store.Resource {
			if job := ctl.jobs.Get(key.Namespace, key.Name); job != nil {
				ctl.plan(p, job)
			}
		} else if pod := ctl.pods.Get(key.Namespace, key.Name); pod != nil && ctl.abandoned(pod) {
			ctl.planAbandoned(p, pod)
		}
	}
}

func tracked(pod *corev1.Pod) bool { return slices.Contains(pod.Finalizers, finalizer) }

func track(p *loop.Plan, pod *corev1.Pod, on bool) {
	p.Patch(pod, loop.WithFinalizer(pod, finalizer, on))
}

// abandoned reports whether a pod has the finalizer and, as far as the cache knows, no Job to take it off.
func (c controller) abandoned(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	if !tracked(pod) || owner == nil {
		return tracked(pod)
	}
	job := c.jobs.Get(pod.Namespace, owner.Name)
	return c.jobs.Store.Resource.Owns(owner) && (job == nil || job.UID != owner.UID)
}

func (c controller) planAbandoned(p *loop.Plan, pod *corev1.Pod) {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		if live, ok := p.Lookup(api.Named[*batchv1.Job](pod.Namespace, owner.Name)); !ok || live != nil && live.UID == owner.UID {
			return
		}
	}
	track(p, pod, false)
}

// pass is one plan for one Job.
type pass struct {
	*loop.Plan
	job    *batchv1.Job
	status *batchv1.JobStatus

	pods, active, terminating []*corev1.Pod
	completed, failedIndexes  indexes
	// counted are the pods that may lose their finalizer once the status is written.
	counted []*corev1.Pod
	// succeeded and failed include the pods that are still on their way to the counters.
	succeeded, failed int32
	// fatal says why the pod failure policy fails the Job, if it does.
	fatal string
}

func (c controller) plan(p *loop.Plan, job *batchv1.Job) {
	if job.Spec.ManagedBy != nil && *job.Spec.ManagedBy != batchv1.JobControllerName {
		return
	}
	// A namespace deletes its Jobs only after their pods, so no pod may wait there for a successor.
	ns := c.namespaces.Get("", job.Namespace)
	if workload.JobOutcome(job) != nil || job.DeletionTimestamp != nil || ns != nil && ns.DeletionTimestamp != nil && p.Current(ns) {
		for _, pod := range workload.Where(c.pods.ControlledBy(job), tracked) {
			track(p, pod, false)
		}
		return
	}
	pods, settled := c.pods.Claim(p, job, job.Spec.Selector, nil, finalizer)
	if !settled {
		return
	}
	next := *job
	next.Status = *job.Status.DeepCopy()
	s := &pass{Plan: p, job: job, status: &next.Status, pods: pods, active: workload.Where(pods, workload.Active)}
	s.terminating = workload.Where(pods, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil && !workload.Finished(pod) })
	s.status.Active, s.status.Terminating = int32(len(s.active)), new(int32(len(s.terminating)))
	s.status.Ready = new(int32(len(workload.Where(s.active, workload.Ready))))
	s.count()
	s.judge()
	isFailure := func(c batchv1.JobCondition) bool { return c.Type == workload.ReplicaFailure }
	s.status.Conditions = workload.WithFailure(p, s.status.Conditions, isFailure, func(reason, message string) batchv1.JobCondition {
		return batchv1.JobCondition{Type: workload.ReplicaFailure, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastTransitionTime: p.Time()}
	})
	p.Status(job, &next)

	p.Then()
	for _, pod := range s.counted {
		track(p, pod, false)
	}
	switch {
	case s.has(batchv1.JobFailureTarget):
		for _, pod := range s.active { // these count as failed
			p.Delete(pod)
		}
	case s.has(batchv1.JobSuccessCriteriaMet) || s.suspended():
		s.dismiss(s.active)
	default:
		s.resize()
	}
}

// count takes every pod that has ended one step towards the counters.
func (s *pass) count() {
	if s.status.UncountedTerminatedPods == nil {
		s.status.UncountedTerminatedPods = &batchv1.UncountedTerminatedPods{}
	}
	uncounted, withFinalizer := s.status.UncountedTerminatedPods, map[types.UID]bool{}
	for _, pod := range s.pods {
		withFinalizer[pod.UID] = tracked(pod)
	}
	settle := func(list *[]types.UID, counter *int32) {
		*counter += int32(len(*list))
		*list = slices.DeleteFunc(*list, func(uid types.UID) bool { return !withFinalizer[uid] })
		*counter -= int32(len(*list))
	}
	settle(&uncounted.Succeeded, &s.status.Succeeded)
	settle(&uncounted.Failed, &s.status.Failed)

	ended := workload.Where(s.pods, func(pod *corev1.Pod) bool {
		return tracked(pod) && (pod.Status.Phase == corev1.PodSucceeded || s.hasFailed(pod))
	})
	if s.indexed() {
		s.countIndexes(ended)
	}
	for _, pod := range ended {
		list, action := &uncounted.Succeeded, batchv1.PodFailurePolicyAction("")
		if pod.Status.Phase != corev1.PodSucceeded {
			list, action = &uncounted.Failed, s.applyFailurePolicy(pod)
		}
		switch {
		case slices.Contains(uncounted.Succeeded, pod.UID) || slices.Contains(uncounted.Failed, pod.UID):
		case s.carriesFailureCount(pod):
			continue
		case action == batchv1.PodFailurePolicyActionIgnore || s.indexed() && action == "":
		case len(uncounted.Succeeded)+len(uncounted.Failed) < workload.Burst:
			*list = append(*list, pod.UID)
		default: // it waits for room in the list, but must not be replaced meanwhile
			if action == "" {
				s.succeeded++
			}
			continue
		}
		s.counted = append(s.counted, pod)
	}
	s.succeeded += s.status.Succeeded + int32(len(uncounted.Succeeded))
	s.failed = s.status.Failed + int32(len(uncounted.Failed))
}

// waitsForTermination reports whether a deleted pod keeps its place until it has ended.
func (s *pass) waitsForTermination() bool {
	policy := s.job.Spec.PodReplacementPolicy
	return s.job.Spec.PodFailurePolicy != nil || policy != nil && *policy == batchv1.Failed
}

func (s *pass) hasFailed(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed || pod.DeletionTimestamp != nil && !workload.Finished(pod) && !s.waitsForTermination()
}
