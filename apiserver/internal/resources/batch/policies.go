package batch

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

const maxRules = 20

func checkFailurePolicy(f check.Field, spec *batchv1.JobSpec) {
	if spec.PodFailurePolicy == nil {
		check.MaybeOneOf(f.At("podReplacementPolicy"), spec.PodReplacementPolicy, batchv1.Failed, batchv1.TerminatingOrFailed)
		return
	}
	check.MaybeOneOf(f.At("podReplacementPolicy"), spec.PodReplacementPolicy, batchv1.Failed)
	f = f.At("podFailurePolicy.rules")
	f.MaxItems(len(spec.PodFailurePolicy.Rules), maxRules)
	for f, rule := range check.Each(f, spec.PodFailurePolicy.Rules) {
		check.NeedOneOf(f.At("action"), rule.Action, "Count", "FailIndex", "FailJob", "Ignore")
		if rule.Action == batchv1.PodFailurePolicyActionFailIndex && spec.BackoffLimitPerIndex == nil {
			f.At("action").Invalid(rule.Action, "needs backoffLimitPerIndex")
		}
		if (rule.OnExitCodes == nil) == (len(rule.OnPodConditions) == 0) {
			f.Invalid(rule.Action, "a rule needs exactly one of onExitCodes and onPodConditions")
		}
		if rule.OnExitCodes != nil {
			checkExitCodes(f.At("onExitCodes"), rule.OnExitCodes, &spec.Template.Spec)
		}
		f.At("onPodConditions").MaxItems(len(rule.OnPodConditions), maxRules)
		for f, pattern := range check.Each(f.At("onPodConditions"), rule.OnPodConditions) {
			f.At("type").Is(string(pattern.Type), check.QualifiedName)
			check.NeedOneOf(f.At("status"), pattern.Status, "False", "True", "Unknown")
		}
	}
}

func checkExitCodes(f check.Field, on *batchv1.PodFailurePolicyOnExitCodesRequirement, pod *corev1.PodSpec) {
	check.NeedOneOf(f.At("operator"), on.Operator, "In", "NotIn")
	if name := on.ContainerName; name != nil &&
		!slices.ContainsFunc(slices.Concat(pod.Containers, pod.InitContainers), func(c corev1.Container) bool { return c.Name == *name }) {
		f.At("containerName").Invalid(*name, "the template has no such container")
	}
	f = f.At("values")
	f.MaxItems(len(on.Values), 255)
	if len(on.Values) == 0 || !slices.IsSorted(on.Values) {
		f.Invalid(on.Values, "needs one or more codes, in rising order")
	}
	var codes check.Seen[int32]
	for f, code := range check.Each(f, on.Values) {
		if codes.Unique(f, *code); *code == 0 && on.Operator == batchv1.PodFailurePolicyOnExitCodesOpIn {
			f.Invalid(*code, "is no failure, so In can never match it")
		}
	}
}

func checkSuccessRules(f check.Field, rules []batchv1.SuccessPolicyRule, completions int32) {
	f.NeedIf(len(rules) == 0)
	f.MaxItems(len(rules), maxRules)
	for f, rule := range check.Each(f, rules) {
		if rule.SucceededCount == nil && rule.SucceededIndexes == nil {
			f.Required("needs succeededCount or succeededIndexes")
		}
		most := completions
		if text := rule.SucceededIndexes; text != nil {
			f.At("succeededIndexes").MaxBytes(len(*text), 64<<10)
			most = min(most, count(parseIndexes(f.At("succeededIndexes"), *text, completions)))
		}
		check.MaybeBetween(f.At("succeededCount"), rule.SucceededCount, 0, most)
	}
}

// span is a run of indexes, both ends included.
type span struct{ first, last int32 }

// parseIndexes reads a list like "1,3-5". If it is faulty, it reports that and returns nothing.
func parseIndexes(f check.Field, text string, completions int32) (spans []span) {
	if text == "" {
		return nil
	}
	previous := int64(-1)
	for item := range strings.SplitSeq(text, ",") {
		ends := strings.SplitN(item, "-", 2)
		numbers := make([]int32, len(ends))
		for i, end := range ends {
			n, err := strconv.ParseInt(end, 10, 32)
			if err != nil || n <= previous || n >= int64(completions) {
				f.Invalid(text, fmt.Sprintf("%q does not fit: indexes must rise, stay below completions (%d), and be written as in 1,3-5", item, completions))
				return nil
			}
			previous, numbers[i] = n, int32(n)
		}
		spans = append(spans, span{numbers[0], numbers[len(numbers)-1]})
	}
	return spans
}

func count(spans []span) (n int32) {
	for _, s := range spans {
		n += s.last - s.first + 1
	}
	return n
}

// overlap reports whether two rising lists share an index.
func overlap(a, b []span) bool {
	for len(a) > 0 && len(b) > 0 {
		switch {
		case a[0].last < b[0].first:
			a = a[1:]
		case b[0].last < a[0].first:
			b = b[1:]
		default:
			return true
		}
	}
	return false
}
