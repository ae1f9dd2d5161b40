package batch

import (
	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
)

// checkStatus holds every controller of Jobs, managedBy's too, to the same story of how a Job ends.
func checkStatus(f check.Field, j *job) {
	f, s := f.At("status"), &j.Status
	check.NonNegative(f.At("active"), s.Active)
	check.NonNegative(f.At("succeeded"), s.Succeeded)
	check.NonNegative(f.At("failed"), s.Failed)
	check.MaybeNonNegative(f.At("ready"), s.Ready)
	check.MaybeNonNegative(f.At("terminating"), s.Terminating)
	if s.Ready != nil {
		check.AtMost(f.At("ready"), *s.Ready, s.Active, "active")
	}
	uncounted := ptr.Deref(s.UncountedTerminatedPods, batchv1.UncountedTerminatedPods{})
	var pods check.Seen[types.UID]
	checkUIDs := func(f check.Field, uids []types.UID) {
		for f, uid := range check.Each(f, uids) {
			if *uid == "" {
				f.Invalid(*uid, "must not be empty")
			} else {
				pods.Unique(f, *uid)
			}
		}
	}
	checkUIDs(f.At("uncountedTerminatedPods.succeeded"), uncounted.Succeeded)
	checkUIDs(f.At("uncountedTerminatedPods.failed"), uncounted.Failed)
	checkEnding(f, j)
	checkIndexLists(f, j)

	if !holds(j, batchv1.JobComplete) && !holds(j, batchv1.JobFailed) {
		return
	}
	for name, left := range map[string]int{
		"active": int(s.Active), "terminating": int(ptr.Deref(s.Terminating, 0)), "uncountedTerminatedPods": len(uncounted.Succeeded) + len(uncounted.Failed),
	} {
		if left > 0 {
			f.At(name).Invalid(left, "a finished job has no such pods")
		}
	}
	neverRan := *j.Spec.Suspend && ptr.Deref(j.Spec.Completions, 1) == 0
	f.At("startTime").NeedIf(s.StartTime == nil && !neverRan)
}

func checkEnding(f check.Field, j *job) {
	complete, failed := holds(j, batchv1.JobComplete), holds(j, batchv1.JobFailed)
	succeeding, failing := holds(j, batchv1.JobSuccessCriteriaMet), holds(j, batchv1.JobFailureTarget)
	if (complete || succeeding) && (failed || failing) {
		f.At("conditions").Invalid("", "a job cannot both succeed and fail")
	}
	if complete && !succeeding || failed && !failing {
		f.At("conditions").Invalid("", "Complete needs SuccessCriteriaMet beside it, and Failed needs FailureTarget")
	}
	f, start, end := f.At("completionTime"), j.Status.StartTime, j.Status.CompletionTime
	f.NeedIf(complete && end == nil)
	if end != nil && (!complete || end.Before(start)) {
		f.Invalid(end, "needs the condition Complete, and cannot lie before startTime")
	}
}

func checkIndexLists(f check.Field, j *job) {
	s := &j.Status
	if s.CompletedIndexes != "" && !indexed(&j.Spec) {
		f.At("completedIndexes").Invalid(s.CompletedIndexes, "needs an indexed job")
	}
	if s.FailedIndexes != nil && j.Spec.BackoffLimitPerIndex == nil {
		f.At("failedIndexes").Invalid(*s.FailedIndexes, "needs backoffLimitPerIndex")
	}
	if n := j.Spec.Completions; n != nil &&
		overlap(parseIndexes(f.At("completedIndexes"), s.CompletedIndexes, *n), parseIndexes(f.At("failedIndexes"), ptr.Deref(s.FailedIndexes, ""), *n)) {
		f.At("failedIndexes").Invalid(*s.FailedIndexes, "shares an index with completedIndexes")
	}
}

// checkProgress lets a Job move only forward.
func checkProgress(f check.Field, j, old *job) {
	f, s, was := f.At("status"), &j.Status, &old.Status
	for _, kind := range [...]batchv1.JobConditionType{batchv1.JobComplete, batchv1.JobFailed, batchv1.JobFailureTarget, batchv1.JobSuccessCriteriaMet} {
		if holds(old, kind) && !holds(j, kind) {
			f.At("conditions").Invalid(kind, "this condition cannot be taken back")
		}
	}
	if s.Failed < was.Failed {
		f.At("failed").Invalid(s.Failed, "cannot be lowered")
	}
	canShrink := indexed(&j.Spec) && ptr.Equal(j.Spec.Completions, j.Spec.Parallelism)
	if s.Succeeded < was.Succeeded && !canShrink {
		f.At("succeeded").Invalid(s.Succeeded, "cannot be lowered")
	}
	if was.CompletionTime != nil && s.CompletionTime != nil {
		check.Immutable(f.At("completionTime"), s.CompletionTime, was.CompletionTime)
	}
	resuming := holds(old, batchv1.JobSuspended) && !holds(j, batchv1.JobSuspended)
	if was.StartTime != nil && !was.StartTime.Equal(s.StartTime) && !*j.Spec.Suspend && !resuming {
		f.At("startTime").Required("can change only while the job is suspended")
	}
}
