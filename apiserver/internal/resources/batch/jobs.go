// Package batch declares the workloads that run to completion.
package batch

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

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
	"kermo.dev/staging/podspec"
)

type job = batchv1.Job

// Jobs declares Jobs.
func Jobs(rules podrules.Rules) rest.Resource[job] {
	pods := func(j *job) *corev1.PodSpec { return &j.Spec.Template.Spec }
	gates := gate.Within(podrules.Gates, pods)
	return rest.Resource[job]{
		Names:   declare.InAll(declare.Namespaced(batchv1.SchemeGroupVersion, "jobs")),
		Policy:  rest.Policy{OrphanByDefault: true},
		Default: defaultJob,
		Prepare: func(c *rest.Call, j, old *job) {
			gates.Drop(c, j, old)
			if old == nil && !*j.Spec.ManualSelector {
				generateSelector(j)
			}
		},
		SpecChanged: func(j, old *job) bool { return !check.Equal(&j.Spec, &old.Spec) },
		Validate: declare.Rules[job]{
			Always: func(f check.Field, j *job) {
				checkJobSpec(f.At("spec"), &j.Spec, rules)
				checkSelector(f.At("spec"), &j.Spec)
			},
			OnCreate: checkNewJob,
			OnUpdate: checkJobUpdate,
			Warnings: func(f check.Field, j *job) { podrules.WarnWorkload(f, j.Name, &j.Spec.Template) },
		}.Validate,
		Status: &rest.Part[*job]{Validate: declare.Rules[job]{Always: checkStatus, OnUpdate: checkProgress}.Validate},
		Fields: map[string]func(*job) string{"status.successful": func(j *job) string { return strconv.Itoa(int(j.Status.Succeeded)) }},
		Columns: column.Table(
			column.Text("Status", "How the job stands.", statusCell),
			column.Text("Completions", "Pods that succeeded, of those needed.", completionsCell),
			column.Timed("Duration", "How long it ran, or has been running.", func(j *job, now time.Time) string {
				if j.Status.StartTime == nil {
					return ""
				}
				return column.Since(j.Status.StartTime.Time, ptr.Deref(j.Status.CompletionTime, metav1.NewTime(now)).Time)
			}),
			column.Wide(column.Containers(pods)), column.Wide(column.Images(pods)),
			column.Wide(column.Selector(func(j *job) *metav1.LabelSelector { return j.Spec.Selector })),
		),
	}
}

func defaultJob(j *job) {
	spec := &j.Spec
	defaultJobTemplate(spec)
	if spec.Parallelism == nil {
		check.DefaultPtr(&spec.Completions, 1)
	}
	check.DefaultPtr(&spec.Parallelism, 1)
	if spec.BackoffLimitPerIndex != nil {
		check.DefaultPtr(&spec.BackoffLimit, math.MaxInt32)
	}
	check.DefaultPtr(&spec.BackoffLimit, 6)
	if spec.PodFailurePolicy != nil {
		check.DefaultPtr(&spec.PodReplacementPolicy, batchv1.Failed)
	}
	check.DefaultPtr(&spec.PodReplacementPolicy, batchv1.TerminatingOrFailed)
	check.DefaultPtr(&spec.CompletionMode, batchv1.NonIndexedCompletion)
	check.DefaultPtr(&spec.Suspend, false)
	check.DefaultPtr(&spec.ManualSelector, false)
	if len(j.Labels) == 0 {
		j.Labels = spec.Template.Labels // shared, so that only such a Job gets the generated labels too
	}
}

// defaultJobTemplate fills in what a CronJob's template gets too.
func defaultJobTemplate(spec *batchv1.JobSpec) {
	podspec.DefaultTemplate(&spec.Template)
	if spec.PodFailurePolicy == nil {
		return
	}
	for _, rule := range spec.PodFailurePolicy.Rules {
		for i := range rule.OnPodConditions {
			check.Default(&rule.OnPodConditions[i].Status, corev1.ConditionTrue)
		}
	}
}

// ownLabels are the labels by which a Job knows its pods.
func ownLabels(j *job) map[string]string {
	return map[string]string{"job-name": j.Name, batchv1.JobNameLabel: j.Name, "controller-uid": string(j.UID), batchv1.ControllerUidLabel: string(j.UID)}
}

// generateSelector overwrites nothing: what contradicts it is for checkNewJob to refuse.
func generateSelector(j *job) {
	template := &j.Spec.Template.ObjectMeta
	for key, value := range ownLabels(j) {
		if _, ok := template.Labels[key]; !ok {
			metav1.SetMetaDataLabel(template, key, value)
		}
	}
	check.DefaultPtr(&j.Spec.Selector, metav1.LabelSelector{})
	if _, ok := j.Spec.Selector.MatchLabels[batchv1.ControllerUidLabel]; !ok {
		metav1.AddLabelToSelector(j.Spec.Selector, batchv1.ControllerUidLabel, string(j.UID))
	}
}

func holds(j *job, kind batchv1.JobConditionType) bool {
	return slices.ContainsFunc(j.Status.Conditions, func(c batchv1.JobCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
}

func statusCell(j *job) string {
	first := func(kinds ...batchv1.JobConditionType) string {
		for _, kind := range kinds {
			if holds(j, kind) {
				return string(kind)
			}
		}
		return ""
	}
	if j.DeletionTimestamp != nil {
		return cmp.Or(first(batchv1.JobComplete, batchv1.JobFailed), "Terminating")
	}
	return cmp.Or(first(batchv1.JobComplete, batchv1.JobFailed, batchv1.JobSuspended, batchv1.JobFailureTarget, batchv1.JobSuccessCriteriaMet), "Running")
}

func completionsCell(j *job) string {
	if j.Spec.Completions == nil && *j.Spec.Parallelism > 1 {
		return fmt.Sprintf("%d/1 of %d", j.Status.Succeeded, *j.Spec.Parallelism)
	}
	return fmt.Sprintf("%d/%d", j.Status.Succeeded, ptr.Deref(j.Spec.Completions, 1))
}
