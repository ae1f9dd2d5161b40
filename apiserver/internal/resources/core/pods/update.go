package pods

import (
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/diff"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/podrules"
)

// checkUpdate allows the few changes that a kubelet can follow in a running pod.
func checkUpdate(f check.Field, pod, old *corev1.Pod) {
	fixedAnnotations(f, pod, old)
	if !specChanged(pod, old) {
		return
	}
	f = f.At("spec")
	spec, was := &pod.Spec, &old.Spec
	if !sameLength(f.At("containers"), spec.Containers, was.Containers) ||
		!sameLength(f.At("initContainers"), spec.InitContainers, was.InitContainers) ||
		!shorterDeadline(f.At("activeDeadlineSeconds"), spec.ActiveDeadlineSeconds, was.ActiveDeadlineSeconds) {
		return
	}
	keepsTolerations(f.At("tolerations"), spec.Tolerations, was.Tolerations)
	for f, g := range check.Each(f.At("schedulingGates"), spec.SchedulingGates) {
		f.At("name").ForbidIf(!slices.Contains(was.SchedulingGates, *g), "gates can be removed, but not added")
	}

	// With all that may change put back, the spec must be the old one.
	rest := spec.DeepCopy()
	for i := range rest.Containers {
		rest.Containers[i].Image = was.Containers[i].Image
	}
	for i := range rest.InitContainers {
		rest.InitContainers[i].Image = was.InitContainers[i].Image
	}
	rest.ActiveDeadlineSeconds, rest.Tolerations, rest.SchedulingGates = was.ActiveDeadlineSeconds, was.Tolerations, was.SchedulingGates
	if len(was.SchedulingGates) > 0 {
		narrowsPlacement(f, rest, was)
	}
	if !check.Equal(rest, was) {
		f.Forbidden("in an existing pod only images, activeDeadlineSeconds, added tolerations and removed scheduling gates can change\n" + diff.Diff(was, rest))
	}
}

// fixedAnnotations protects the annotations that stand for parts of the spec.
func fixedAnnotations(f check.Field, pod, old *corev1.Pod) {
	for _, annotations := range [...]map[string]string{pod.Annotations, old.Annotations} {
		for key := range annotations {
			if key != corev1.MirrorPodAnnotationKey && !strings.HasPrefix(key, podrules.AppArmorPrefix) {
				continue
			}
			value, has := pod.Annotations[key]
			if was, had := old.Annotations[key]; value != was || has != had {
				f.At("metadata.annotations").Key(key).Forbidden("cannot be added, changed or removed in an existing pod")
				return
			}
		}
	}
}

func sameLength(f check.Field, containers, old []corev1.Container) bool {
	f.ForbidIf(len(containers) != len(old), "containers cannot be added to or removed from an existing pod")
	return len(containers) == len(old)
}

func shorterDeadline(f check.Field, deadline, old *int64) bool {
	switch {
	case deadline == nil && old != nil:
		f.Invalid(deadline, "cannot be removed once it is set")
	case deadline == nil:
	case *deadline < 0 || *deadline > math.MaxInt32:
		return false // the rules for every pod have reported it
	case old != nil && *deadline > *old:
		f.Invalidf(*deadline, "can only be shortened from %d", *old)
		return false
	}
	return true
}

func keepsTolerations(f check.Field, tolerations, old []corev1.Toleration) {
	for _, was := range old {
		if !slices.ContainsFunc(tolerations, func(t corev1.Toleration) bool { return t.MatchToleration(&was) }) {
			f.Forbidden("of an existing toleration only tolerationSeconds can change")
			return
		}
	}
}

// narrowsPlacement lets a gated pod be steered to fewer nodes, and puts the old placement back into spec.
func narrowsPlacement(f check.Field, spec, old *corev1.PodSpec) {
	for key, was := range old.NodeSelector {
		if value, ok := spec.NodeSelector[key]; !ok || value != was {
			f.At("nodeSelector").Invalid(spec.NodeSelector, "can only be added to")
			break
		}
	}
	spec.NodeSelector = old.NodeSelector

	affinity, was := ptr.Deref(spec.Affinity, corev1.Affinity{}), ptr.Deref(old.Affinity, corev1.Affinity{})
	if check.Equal(affinity.NodeAffinity, was.NodeAffinity) {
		return
	}
	f = f.At("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms")
	terms, oldTerms := requiredTerms(affinity.NodeAffinity), requiredTerms(was.NodeAffinity)
	if len(oldTerms) > 0 && len(terms) != len(oldTerms) {
		f.Invalid(terms, "terms cannot be added or removed, only narrowed")
	} else {
		for i, was := range oldTerms {
			if !startsWith(terms[i].MatchExpressions, was.MatchExpressions) || !startsWith(terms[i].MatchFields, was.MatchFields) {
				f.Index(i).Invalid(terms[i], "can only be added to")
			}
		}
	}
	affinity.NodeAffinity = was.NodeAffinity
	if spec.Affinity = &affinity; old.Affinity == nil && affinity == was {
		spec.Affinity = nil
	}
}

func requiredTerms(a *corev1.NodeAffinity) []corev1.NodeSelectorTerm {
	if a == nil || a.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return nil
	}
	return a.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
}

func startsWith(list, start []corev1.NodeSelectorRequirement) bool {
	return len(list) >= len(start) && check.Equal(list[:len(start)], start)
}
