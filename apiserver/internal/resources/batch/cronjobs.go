package batch

import (
	"errors"
	"strings"
	"time"
	_ "time/tzdata" // the image has no zone files

	"github.com/robfig/cron/v3"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

type cronJob = batchv1.CronJob

// CronJobs declares CronJobs.
func CronJobs(rules podrules.Rules) rest.Resource[cronJob] {
	pods := func(c *cronJob) *corev1.PodSpec { return &c.Spec.JobTemplate.Spec.Template.Spec }
	return rest.Resource[cronJob]{
		Names: declare.InAll(declare.Namespaced(batchv1.SchemeGroupVersion, "cronjobs", "cj")),
		Default: func(c *cronJob) {
			defaultJobTemplate(&c.Spec.JobTemplate.Spec)
			check.Default(&c.Spec.ConcurrencyPolicy, batchv1.AllowConcurrent)
			check.DefaultPtr(&c.Spec.Suspend, false)
			check.DefaultPtr(&c.Spec.SuccessfulJobsHistoryLimit, 3)
			check.DefaultPtr(&c.Spec.FailedJobsHistoryLimit, 1)
		},
		Prepare:     gate.Within(podrules.Gates, pods).Drop,
		SpecChanged: func(c, old *cronJob) bool { return !check.Equal(&c.Spec, &old.Spec) },
		Validate: declare.Rules[cronJob]{
			Always: func(f check.Field, c *cronJob) { checkCronJob(f, c, rules) },
			Warnings: func(f check.Field, c *cronJob) {
				podrules.WarnHostname(f, c.Name)
				podrules.WarnTemplate(f.At("spec.jobTemplate.spec.template"), &c.Spec.JobTemplate.Spec.Template)
			},
		}.Validate,
		Status: &rest.Part[*cronJob]{},
		Columns: column.Table(
			column.Text("Schedule", "When it runs.", func(c *cronJob) string { return c.Spec.Schedule }),
			column.Text("Timezone", "The schedule's time zone.", func(c *cronJob) string { return ptr.Deref(c.Spec.TimeZone, column.None) }),
			rest.Column[*cronJob]{Name: "Suspend", Type: "boolean", Description: "Whether it is paused.", Value: func(c *cronJob, _ time.Time) any {
				if *c.Spec.Suspend {
					return "True"
				}
				return "False"
			}},
			column.Number("Active", "Its jobs that are running.", func(c *cronJob) int { return len(c.Status.Active) }),
			column.Timed("Last Schedule", "The time since it last started a job.", func(c *cronJob, now time.Time) string {
				if c.Status.LastScheduleTime == nil {
					return column.None
				}
				return column.Since(c.Status.LastScheduleTime.Time, now)
			}),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
			column.Wide(column.Selector(func(c *cronJob) *metav1.LabelSelector { return c.Spec.JobTemplate.Spec.Selector })),
		),
	}
}

func checkCronJob(f check.Field, c *cronJob, rules podrules.Rules) {
	const longestName = 52
	if len(c.Name) > longestName {
		f.At("metadata.name").Invalid(c.Name, "can have at most 52 characters, to leave room for its jobs' suffix")
	}
	f, spec := f.At("spec"), &c.Spec
	if f := f.At("schedule"); f.Need(spec.Schedule) {
		if err := parseSchedule(spec.Schedule); err != nil {
			f.Invalid(spec.Schedule, err.Error())
		}
	}
	f.At("timeZone").NilOr(spec.TimeZone, isTimeZone)
	check.MaybeNonNegative(f.At("startingDeadlineSeconds"), spec.StartingDeadlineSeconds)
	check.MaybeNonNegative(f.At("successfulJobsHistoryLimit"), spec.SuccessfulJobsHistoryLimit)
	check.MaybeNonNegative(f.At("failedJobsHistoryLimit"), spec.FailedJobsHistoryLimit)
	check.NeedOneOf(f.At("concurrencyPolicy"), spec.ConcurrencyPolicy, "Allow", "Forbid", "Replace")

	f, job := f.At("jobTemplate.spec"), &spec.JobTemplate.Spec
	checkJobSpec(f, job, rules)
	if job.Selector != nil {
		f.At("selector").Invalid(job.Selector, "is generated for each job")
	}
	if ptr.Deref(job.ManualSelector, false) {
		check.Unsupported(f.At("manualSelector"), true, "nil", "false")
	}
}

func parseSchedule(schedule string) error {
	if strings.Contains(schedule, "TZ") { // the parser takes such a prefix, and panics on some
		return errors.New("cannot name a time zone; set timeZone")
	}
	_, err := cron.ParseStandard(schedule)
	return err
}

func isTimeZone(name string) []string {
	if _, err := time.LoadLocation(name); err != nil || name == "" || strings.EqualFold(name, "Local") || strings.Contains(name, "//") || strings.Contains(name, "./") {
		return []string{"must be a zone of the IANA database, such as Europe/Kyiv"}
	}
	return nil
}
