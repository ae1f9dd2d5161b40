// Package cronjob starts Jobs on a schedule.
//
// A Job is named after the minute for which it was scheduled, so no time is started twice. Of the times
// that were missed, however many, only the latest is made up for.
package cronjob

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // the image has no zone files

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

var withPods = loop.Propagate(metav1.DeletePropagationBackground)

// Setup makes c the controller of CronJobs.
func Setup(c *loop.Controller) {
	jobs := loop.Owned[*batchv1.CronJob, *batchv1.Job](c)
	loop.For(c, func(p *loop.Plan, cj *batchv1.CronJob) { plan(p, cj, jobs.ControlledBy(cj)) })
}

func plan(p *loop.Plan, cj *batchv1.CronJob, jobs []*batchv1.Job) {
	slices.SortStableFunc(jobs, func(a, b *batchv1.Job) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	next := *cj
	next.Status.Active = nil
	later := func(field **metav1.Time, t time.Time) {
		if *field == nil || t.After((*field).Time) {
			*field = &metav1.Time{Time: t}
		}
	}
	var active []*batchv1.Job
	finished := map[batchv1.JobConditionType][]*batchv1.Job{}
	for _, job := range jobs {
		scheduled, err := time.Parse(time.RFC3339, job.Annotations[batchv1.CronJobScheduledTimestampAnnotation])
		if err == nil { // else it was started by hand
			later(&next.Status.LastScheduleTime, scheduled)
		}
		switch outcome := workload.JobOutcome(job); {
		case job.DeletionTimestamp != nil && outcome == nil:
		case outcome != nil:
			if finished[outcome.Type] = append(finished[outcome.Type], job); job.Status.CompletionTime != nil {
				later(&next.Status.LastSuccessfulTime, job.Status.CompletionTime.Time)
			}
		case err == nil:
			active = append(active, job)
			next.Status.Active = append(next.Status.Active, corev1.ObjectReference{APIVersion: "batch/v1", Kind: "Job", Namespace: job.Namespace, Name: job.Name, UID: job.UID})
		}
	}
	p.Status(cj, &next)
	if cj.DeletionTimestamp != nil {
		return
	}
	p.Then() // a Job may go only when the status remembers its time
	prune(p, finished[batchv1.JobComplete], cj.Spec.SuccessfulJobsHistoryLimit)
	prune(p, finished[batchv1.JobFailed], cj.Spec.FailedJobsHistoryLimit)
	if !ptr.Deref(cj.Spec.Suspend, false) {
		start(p, &next, active)
	}
}

func prune(p *loop.Plan, jobs []*batchv1.Job, limit *int32) {
	jobs = workload.Where(jobs, func(job *batchv1.Job) bool { return job.DeletionTimestamp == nil })
	for i := 0; limit != nil && i < len(jobs)-int(*limit); i++ {
		p.Delete(jobs[i], withPods)
	}
}

func parse(spec *batchv1.CronJobSpec) (cron.Schedule, error) {
	text := spec.Schedule
	if !strings.Contains(text, "TZ=") && spec.TimeZone != nil {
		text = "TZ=" + *spec.TimeZone + " " + text
	}
	if strings.Contains(text, "TZ=") && !strings.Contains(text, " ") { // the parser would panic
		return nil, fmt.Errorf("the schedule %q has nothing but a time zone", spec.Schedule)
	}
	return cron.ParseStandard(text)
}

// latest returns the last scheduled time after since and not after now, or the zero time.
func latest(schedule cron.Schedule, since, now time.Time) (last time.Time) {
	if every, ok := schedule.(cron.ConstantDelaySchedule); ok { // it has no fixed times, and counts from the last one
		for now.Sub(since) >= every.Delay { // more than once only if since is further back than a Duration holds
			since = since.Add(now.Sub(since) / every.Delay * every.Delay)
			last = since
		}
		return last
	}
	// Anyone who may write the status can set since, and the window must not overflow on its way there.
	if oldest := now.AddDate(-100, 0, 0); since.Before(oldest) {
		since = oldest
	}
	// Look back ever further, so that years of missed minutes cost no more than one.
	for window, from := time.Minute, now; last.IsZero() && from.After(since); window *= 2 {
		if from = now.Add(-window); from.Before(since) {
			from = since
		}
		for t := schedule.Next(from); !t.IsZero() && !t.After(now); t = schedule.Next(t) {
			last = t
		}
	}
	return last
}

func start(p *loop.Plan, cj *batchv1.CronJob, active []*batchv1.Job) {
	schedule, err := parse(&cj.Spec)
	if err != nil {
		p.Warn("UnparseableSchedule", "No Job is started: %v", err)
		return
	}
	// A schedule without a time zone is read in that of the time that it is given, which must be the host's.
	since := ptr.Deref(cj.Status.LastScheduleTime, cj.CreationTimestamp).In(p.Now.Location())
	due := latest(schedule, since, p.Now)
	if !due.IsZero() {
		since = due
	}
	if upcoming := schedule.Next(since); !upcoming.IsZero() {
		p.After(upcoming.Sub(p.Now))
	} else {
		p.Warn("InvalidSchedule", "The schedule %q names no time in the next five years", cj.Spec.Schedule)
	}

	switch deadline, policy := cj.Spec.StartingDeadlineSeconds, cj.Spec.ConcurrencyPolicy; {
	case due.IsZero():
	case deadline != nil && p.Now.Sub(due) > workload.Seconds(*deadline):
		p.Warn("MissSchedule", "The start at %s was missed by more than startingDeadlineSeconds", due.UTC().Format(time.RFC3339))
	case len(active) > 0 && policy == batchv1.ForbidConcurrent:
		p.Note("JobAlreadyActive", "The start at %s waits for Job %s", due.UTC().Format(time.RFC3339), active[0].Name)
	case len(active) > 0 && policy == batchv1.ReplaceConcurrent:
		for _, job := range active {
			p.Delete(job, withPods)
			p.Note("SuccessfulDelete", "Deleted job %s", job.Name)
		}
	default:
		job := newJob(cj, due)
		p.Create(job)
		p.Note("SuccessfulCreate", "Created job %s", job.Name)
	}
}

func newJob(cj *batchv1.CronJob, due time.Time) *batchv1.Job {
	template := &cj.Spec.JobTemplate
	job := &batchv1.Job{Spec: template.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: cj.Namespace, Name: fmt.Sprintf("%s-%d", cj.Name, due.Unix()/60), OwnerReferences: api.ControlledBy(cj),
		Labels: template.Labels, Annotations: maps.Clone(template.Annotations),
	}}
	if zone, err := time.LoadLocation(ptr.Deref(cj.Spec.TimeZone, "")); err == nil {
		due = due.In(zone)
	}
	metav1.SetMetaDataAnnotation(&job.ObjectMeta, batchv1.CronJobScheduledTimestampAnnotation, due.Format(time.RFC3339))
	return job
}
