package podrules

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

func (p *pod) checkScheduling(f check.Field) {
	f.At("nodeName").EmptyOr(p.NodeName, check.Subdomain)
	f.At("nodeSelector").Labels(p.NodeSelector)
	f.At("priorityClassName").EmptyOr(p.PriorityClassName, check.Subdomain)
	PreemptionPolicy(f.At("preemptionPolicy"), p.PreemptionPolicy)
	Tolerations(f.At("tolerations"), p.Tolerations)
	if p.Affinity != nil {
		affinity(f.At("affinity"), p.Affinity)
	}
	spread(f.At("topologySpreadConstraints"), p.TopologySpreadConstraints)
	var gates check.Seen[string]
	for f, gate := range check.Each(f.At("schedulingGates"), p.SchedulingGates) {
		f.Is(gate.Name, check.QualifiedName)
		gates.Unique(f, gate.Name)
	}
}

// PreemptionPolicy checks the optional policy of a pod or a priority class.
func PreemptionPolicy(f check.Field, policy *corev1.PreemptionPolicy) {
	if policy != nil {
		check.NeedOneOf(f, *policy, corev1.PreemptLowerPriority, corev1.PreemptNever)
	}
}

// TaintEffect requires the effect of a taint.
func TaintEffect(f check.Field, effect corev1.TaintEffect) {
	check.NeedOneOf(f, effect, corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute)
}

// Tolerations checks the tolerations of a pod or a runtime class.
func Tolerations(f check.Field, tolerations []corev1.Toleration) {
	for f, t := range check.Each(f, tolerations) {
		f.At("key").EmptyOr(t.Key, check.QualifiedName)
		operator := f.At("operator")
		if t.Key == "" && t.Operator != corev1.TolerationOpExists {
			operator.Invalid(t.Operator, "must be Exists when there is no key, which tolerates every taint")
		}
		if t.TolerationSeconds != nil && t.Effect != corev1.TaintEffectNoExecute {
			f.At("effect").Invalid(t.Effect, "must be NoExecute when tolerationSeconds is set")
		}
		switch t.Operator {
		case corev1.TolerationOpEqual, "":
			operator.Is(t.Value, check.LabelValue)
		case corev1.TolerationOpExists:
			if t.Value != "" {
				operator.Invalid(t.Value, "Exists takes no value")
			}
		default:
			check.Unsupported(operator, t.Operator, "Equal", "Exists")
		}
		if t.Effect != "" {
			TaintEffect(f.At("effect"), t.Effect)
		}
	}
}

const (
	required  = "requiredDuringSchedulingIgnoredDuringExecution"
	preferred = "preferredDuringSchedulingIgnoredDuringExecution"
)

func affinity(f check.Field, a *corev1.Affinity) {
	if nodes := a.NodeAffinity; nodes != nil {
		f := f.At("nodeAffinity")
		f.At(required).NodeSelector(nodes.RequiredDuringSchedulingIgnoredDuringExecution)
		for f, term := range check.Each(f.At(preferred), nodes.PreferredDuringSchedulingIgnoredDuringExecution) {
			check.Between(f.At("weight"), term.Weight, 1, 100)
			f.At("preference").NodeSelectorTerm(&term.Preference, false)
		}
	}
	eachPodTerm(f, a, func(f check.Field, term *corev1.PodAffinityTerm) {
		f.At("labelSelector").Selector(term.LabelSelector)
		f.At("namespaceSelector").Selector(term.NamespaceSelector)
		for _, namespace := range term.Namespaces {
			f.At("namespace").Is(namespace, check.Label)
		}
		labelKeys(f.At("matchLabelKeys"), term.MatchLabelKeys, term.LabelSelector)
		labelKeys(f.At("mismatchLabelKeys"), term.MismatchLabelKeys, term.LabelSelector)
		selectedTwice(f, term.MatchLabelKeys, term.LabelSelector)
		for f, key := range check.Each(f.At("matchLabelKeys"), term.MatchLabelKeys) {
			if slices.Contains(term.MismatchLabelKeys, *key) {
				f.Invalid(*key, "is also in mismatchLabelKeys")
			}
		}
		f.At("topologyKey").Need(term.TopologyKey)
		f.At("topologyKey").Is(term.TopologyKey, check.QualifiedName)
	}, func(f check.Field, weight int32) { check.Between(f, weight, 1, 100) })
}

// eachPodTerm visits the terms of pod affinity and anti-affinity, and the weights of the preferred ones.
func eachPodTerm(f check.Field, a *corev1.Affinity, term func(check.Field, *corev1.PodAffinityTerm), weight func(check.Field, int32)) {
	visit := func(f check.Field, a *corev1.PodAffinity) {
		if a == nil {
			return
		}
		for f, t := range check.Each(f.At(required), a.RequiredDuringSchedulingIgnoredDuringExecution) {
			term(f, t)
		}
		for f, t := range check.Each(f.At(preferred), a.PreferredDuringSchedulingIgnoredDuringExecution) {
			weight(f.At("weight"), t.Weight)
			term(f.At("podAffinityTerm"), &t.PodAffinityTerm)
		}
	}
	visit(f.At("podAffinity"), a.PodAffinity)
	visit(f.At("podAntiAffinity"), (*corev1.PodAffinity)(a.PodAntiAffinity))
}

func labelKeys(f check.Field, keys []string, selector *metav1.LabelSelector) {
	if len(keys) > 0 && selector == nil {
		f.Forbidden("needs a labelSelector to add to")
		return
	}
	for f, key := range check.Each(f, keys) {
		f.Is(*key, check.QualifiedName)
	}
}

// selectedTwice finds a key that the selector had before MergeLabelKeys added it.
func selectedTwice(f check.Field, keys []string, selector *metav1.LabelSelector) {
	if len(keys) == 0 || selector == nil {
		return
	}
	var seen check.Seen[string]
	indexes := make(map[string]int, len(keys))
	for i, key := range keys {
		indexes[key] = i
	}
	for _, term := range selector.MatchExpressions {
		_, labelled := selector.MatchLabels[term.Key]
		if i, merged := indexes[term.Key]; (seen.Again(term.Key) || labelled) && merged {
			f.Index(i).Invalid(term.Key, "is in both matchLabelKeys and labelSelector")
		}
	}
}

func spread(f check.Field, constraints []corev1.TopologySpreadConstraint) {
	for i := range constraints {
		f, c := f.Index(i), &constraints[i]
		check.AtLeast(f.At("maxSkew"), c.MaxSkew, 1)
		f.At("topologyKey").Need(c.TopologyKey)
		check.OneOf(f.At("whenUnsatisfiable"), c.WhenUnsatisfiable, corev1.DoNotSchedule, corev1.ScheduleAnyway)
		if slices.ContainsFunc(constraints[i+1:], func(other corev1.TopologySpreadConstraint) bool {
			return other.TopologyKey == c.TopologyKey && other.WhenUnsatisfiable == c.WhenUnsatisfiable
		}) {
			f.At("{topologyKey, whenUnsatisfiable}").Duplicate(c.TopologyKey + ", " + string(c.WhenUnsatisfiable))
		}
		check.MaybeAtLeast(f.At("minDomains"), c.MinDomains, 1)
		if c.MinDomains != nil && c.WhenUnsatisfiable != corev1.DoNotSchedule {
			f.At("minDomains").Invalid(*c.MinDomains, "needs whenUnsatisfiable DoNotSchedule")
		}
		check.MaybeOneOf(f.At("nodeAffinityPolicy"), c.NodeAffinityPolicy, "Honor", "Ignore")
		check.MaybeOneOf(f.At("nodeTaintsPolicy"), c.NodeTaintsPolicy, "Honor", "Ignore")
		labelKeys(f.At("matchLabelKeys"), c.MatchLabelKeys, c.LabelSelector)
		selectedTwice(f, c.MatchLabelKeys, c.LabelSelector)
		f.At("labelSelector").Selector(c.LabelSelector)
	}
}

// MergeLabelKeys turns a new pod's matchLabelKeys and mismatchLabelKeys into terms of their selectors, with the
// values that the pod's labels have now.
func MergeLabelKeys(pod *corev1.Pod) {
	merge := func(selector *metav1.LabelSelector, keys []string, operator metav1.LabelSelectorOperator) {
		for _, key := range keys {
			if value, ok := pod.Labels[key]; ok && selector != nil {
				selector.MatchExpressions = append(selector.MatchExpressions,
					metav1.LabelSelectorRequirement{Key: key, Operator: operator, Values: []string{value}})
			}
		}
	}
	for _, c := range pod.Spec.TopologySpreadConstraints {
		merge(c.LabelSelector, c.MatchLabelKeys, metav1.LabelSelectorOpIn)
	}
	if pod.Spec.Affinity == nil {
		return
	}
	check.Run(func(f check.Field) {
		eachPodTerm(f, pod.Spec.Affinity, func(_ check.Field, term *corev1.PodAffinityTerm) {
			merge(term.LabelSelector, term.MatchLabelKeys, metav1.LabelSelectorOpIn)
			merge(term.LabelSelector, term.MismatchLabelKeys, metav1.LabelSelectorOpNotIn)
		}, func(check.Field, int32) {})
	})
}
