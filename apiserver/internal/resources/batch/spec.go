package batch

import (
	"fmt"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/podrules"
)

func indexed(spec *batchv1.JobSpec) bool {
	return ptr.Deref(spec.CompletionMode, "") == batchv1.IndexedCompletion
}

// checkJobSpec checks what a Job and a CronJob's template share. The template has none of a Job's own defaults.
func checkJobSpec(f check.Field, spec *batchv1.JobSpec, rules podrules.Rules) {
	check.MaybeNonNegative(f.At("parallelism"), spec.Parallelism)
	check.MaybeNonNegative(f.At("completions"), spec.Completions)
	check.MaybeNonNegative(f.At("activeDeadlineSeconds"), spec.ActiveDeadlineSeconds)
	check.MaybeNonNegative(f.At("backoffLimit"), spec.BackoffLimit)
	check.MaybeNonNegative(f.At("ttlSecondsAfterFinished"), spec.TTLSecondsAfterFinished)
	check.MaybeNonNegative(f.At("backoffLimitPerIndex"), spec.BackoffLimitPerIndex)
	check.MaybeNonNegative(f.At("maxFailedIndexes"), spec.MaxFailedIndexes)
	check.MaybeOneOf(f.At("completionMode"), spec.CompletionMode, "NonIndexed", "Indexed")
	if by, f := spec.ManagedBy, f.At("managedBy"); by != nil {
		f.Add(validation.IsDomainPrefixedPath(f.Path(), *by)...)
		f.MaxBytes(len(*by), 63)
	}
	checkIndexes(f, spec)
	checkFailurePolicy(f, spec)

	f = f.At("template")
	rules.Template(f, &spec.Template)
	switch f, policy := f.At("spec.restartPolicy"), spec.Template.Spec.RestartPolicy; {
	case policy == corev1.RestartPolicyAlways:
		f.Required("a job's pods must be able to end: set OnFailure or Never")
	case check.OneOf(f, policy, "OnFailure", "Never") && spec.PodFailurePolicy != nil && policy != corev1.RestartPolicyNever:
		f.Invalid(policy, "must be Never with a podFailurePolicy")
	}
}

// checkIndexes keeps the lists of indexes in a Job's status small enough to store.
func checkIndexes(f check.Field, spec *batchv1.JobSpec) {
	const many, someOfMany = 100_000, 10_000
	f.At("backoffLimitPerIndex").NeedIf(spec.MaxFailedIndexes != nil && spec.BackoffLimitPerIndex == nil)
	if !indexed(spec) {
		plain := ptr.Deref(spec.CompletionMode, batchv1.NonIndexedCompletion) == batchv1.NonIndexedCompletion
		for name, set := range map[string]bool{
			"backoffLimitPerIndex": plain && spec.BackoffLimitPerIndex != nil, "maxFailedIndexes": plain && spec.MaxFailedIndexes != nil,
			"successPolicy": spec.SuccessPolicy != nil,
		} {
			if set {
				f.At(name).Invalid("", "needs completionMode Indexed")
			}
		}
		return
	}
	parallelism, failures := ptr.Deref(spec.Parallelism, 0), ptr.Deref(spec.MaxFailedIndexes, 0)
	check.AtMost(f.At("parallelism"), parallelism, many, "the limit for an indexed job")
	check.AtMost(f.At("maxFailedIndexes"), failures, many, "the limit for an indexed job")
	if !f.At("completions").NeedIf(spec.Completions == nil) {
		return
	}
	if spec.MaxFailedIndexes != nil {
		check.AtMost(f.At("maxFailedIndexes"), failures, *spec.Completions, "completions")
	}
	if *spec.Completions > many && spec.BackoffLimitPerIndex != nil {
		f.At("maxFailedIndexes").NeedIf(spec.MaxFailedIndexes == nil)
		check.AtMost(f.At("parallelism"), parallelism, someOfMany, "the limit for this many completions")
		check.AtMost(f.At("maxFailedIndexes"), failures, someOfMany, "the limit for this many completions")
	}
	if spec.SuccessPolicy != nil {
		checkSuccessRules(f.At("successPolicy.rules"), spec.SuccessPolicy.Rules, *spec.Completions)
	}
}

func checkSelector(f check.Field, spec *batchv1.JobSpec) {
	f.At("selector").NeedIf(spec.Selector == nil)
	f.At("selector").Selector(spec.Selector)
	if selector, err := metav1.LabelSelectorAsSelector(spec.Selector); err == nil {
		podrules.Selected(f.At("template"), &spec.Template, selector)
	}
}

func checkNewJob(f check.Field, j *job) {
	if n := ptr.Deref(j.Spec.Completions, 0); indexed(&j.Spec) && n > 0 {
		if hostname := fmt.Sprintf("%s-%d", j.Name, n-1); len(check.Label(hostname)) > 0 {
			f.At("metadata.name").Invalidf(j.Name, "would give a pod the host name %q, which is no DNS label", hostname)
		}
	}
	checkGenerated(f, j, ownLabels(j))
}

// checkGenerated keeps a Job from taking over another's pods, unless it asks to choose its selector.
func checkGenerated(f check.Field, j *job, own map[string]string) {
	if *j.Spec.ManualSelector || j.Spec.Selector == nil {
		return
	}
	for key, want := range own {
		value, ok := j.Spec.Template.Labels[key]
		if f := f.At("spec.template.metadata.labels").Key(key); f.NeedIf(!ok) && value != want {
			f.Invalidf(value, "must be %q", want)
		}
	}
	if selector, err := metav1.LabelSelectorAsSelector(j.Spec.Selector); err == nil && !selector.Matches(labels.Set(own)) {
		f.At("spec.selector").Invalid(j.Spec.Selector, "is generated, unless manualSelector is true")
	}
}

func checkJobUpdate(f check.Field, j, old *job) {
	own := ownLabels(j)
	if _, prefixed := old.Spec.Template.Labels[batchv1.JobNameLabel]; !prefixed { // it is older than these labels
		delete(own, batchv1.JobNameLabel)
		delete(own, batchv1.ControllerUidLabel)
	}
	check.Ratchet(f, j, old, func(f check.Field, j *job) { checkGenerated(f, j, own) })

	f, spec, was := f.At("spec"), &j.Spec, &old.Spec
	if !indexed(spec) {
		check.Immutable(f.At("completions"), spec.Completions, was.Completions)
	} else if spec.Completions != nil && !ptr.Equal(spec.Completions, was.Completions) && *spec.Completions != *spec.Parallelism {
		f.At("completions").Invalid(spec.Completions, "can only change together with parallelism, to the same number")
	}
	check.Immutable(f.At("selector"), spec.Selector, was.Selector)
	check.Immutable(f.At("completionMode"), spec.CompletionMode, was.CompletionMode)
	check.Immutable(f.At("podFailurePolicy"), spec.PodFailurePolicy, was.PodFailurePolicy)
	check.Immutable(f.At("backoffLimitPerIndex"), spec.BackoffLimitPerIndex, was.BackoffLimitPerIndex)
	check.Immutable(f.At("managedBy"), spec.ManagedBy, was.ManagedBy)
	check.Immutable(f.At("successPolicy"), spec.SuccessPolicy, was.SuccessPolicy)

	allowed := &was.Template
	if *was.Suspend && old.Status.StartTime == nil {
		allowed = placedLike(allowed, &spec.Template)
	}
	check.Immutable(f.At("template"), &spec.Template, allowed)
}

// placedLike returns old with the fields of t that a queue may set on a Job before it starts.
func placedLike(old, t *corev1.PodTemplateSpec) *corev1.PodTemplateSpec {
	placed := *old
	placed.Labels, placed.Annotations = t.Labels, t.Annotations
	placed.Spec.NodeSelector, placed.Spec.Tolerations, placed.Spec.SchedulingGates = t.Spec.NodeSelector, t.Spec.Tolerations, t.Spec.SchedulingGates
	affinity := ptr.Deref(old.Spec.Affinity, corev1.Affinity{})
	affinity.NodeAffinity = ptr.Deref(t.Spec.Affinity, corev1.Affinity{}).NodeAffinity
	if placed.Spec.Affinity = &affinity; t.Spec.Affinity == nil && affinity == (corev1.Affinity{}) {
		placed.Spec.Affinity = nil
	}
	return &placed
}
