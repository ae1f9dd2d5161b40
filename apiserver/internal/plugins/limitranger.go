package plugins

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

type limits struct {
	ranges *rest.Mirror[corev1.LimitRange]
}

// limitRanger applies a namespace's LimitRanges to its pods and claims.
func limitRanger(env *environment) (admission.Plugin, error) {
	l := limits{rest.MirrorOf[corev1.LimitRange](env.registry)}
	return admission.Plugin{Mutate: onCreate(l.setDefaults), Validate: l.validate}, nil
}

func (l limits) setDefaults(ctx context.Context, r *admission.Request, pod *corev1.Pod) error {
	ranges, err := list(ctx, l.ranges, r.Namespace)
	var changes []string
	for _, limitRange := range ranges {
		for _, item := range limitRange.Spec.Limits {
			if item.Type == corev1.LimitTypeContainer {
				changes = append(changes, defaultContainers(pod.Spec.Containers, "container", item)...)
				changes = append(changes, defaultContainers(pod.Spec.InitContainers, "init container", item)...)
			}
		}
	}
	if len(changes) > 0 {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, "kubernetes.io/limit-ranger", "LimitRanger plugin set: "+strings.Join(changes, "; "))
	}
	return err
}

func defaultContainers(containers []corev1.Container, sort string, item corev1.LimitRangeItem) (changes []string) {
	for i := range containers {
		c := &containers[i]
		if filled := fill(&c.Resources.Requests, item.DefaultRequest); filled != "" {
			changes = append(changes, fmt.Sprintf("%s request for %s %s", filled, sort, c.Name))
		}
		if filled := fill(&c.Resources.Limits, item.Default); filled != "" {
			changes = append(changes, fmt.Sprintf("%s limit for %s %s", filled, sort, c.Name))
		}
	}
	return changes
}

// fill adds the defaults that have is missing, and names them.
func fill(have *corev1.ResourceList, defaults corev1.ResourceList) string {
	var filled []string
	for _, name := range sortedNames(defaults) {
		if _, ok := (*have)[name]; ok {
			continue
		}
		if *have == nil {
			*have = corev1.ResourceList{}
		}
		(*have)[name] = defaults[name].DeepCopy()
		filled = append(filled, string(name))
	}
	return strings.Join(filled, ", ")
}

func sortedNames(resources corev1.ResourceList) []corev1.ResourceName {
	return slices.Sorted(maps.Keys(resources))
}

func (l limits) validate(ctx context.Context, r *admission.Request) error {
	var violations func(corev1.LimitRangeItem) []string
	switch obj := r.Object.(type) {
	case *corev1.Pod:
		if r.Operation != admission.Create && r.Subresource != "resize" {
			return nil
		}
		violations = func(item corev1.LimitRangeItem) []string { return podViolations(obj, item) }
	case *corev1.PersistentVolumeClaim:
		if r.Subresource != "" || obj.DeletionTimestamp != nil { // its finalizers must be free to go
			return nil
		}
		violations = func(item corev1.LimitRangeItem) []string { return claimViolations(obj, item) }
	default:
		return nil
	}
	ranges, err := list(ctx, l.ranges, r.Namespace)
	for _, limitRange := range ranges {
		var all []string
		for _, item := range limitRange.Spec.Limits {
			all = append(all, violations(item)...)
		}
		if len(all) > 0 {
			return forbidden(r, "outside the LimitRange %s: %s", limitRange.Name, strings.Join(all, "; "))
		}
	}
	return err
}

func podViolations(pod *corev1.Pod, item corev1.LimitRangeItem) (all []string) {
	switch item.Type {
	case corev1.LimitTypeContainer:
		for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
			all = append(all, outside(item, c.Resources.Requests, c.Resources.Limits)...)
		}
	case corev1.LimitTypePod:
		options := resourcehelper.PodResourcesOptions{ExcludeOverhead: true}
		all = outside(item, resourcehelper.PodRequests(pod, options), resourcehelper.PodLimits(pod, options))
	}
	return all
}

func claimViolations(claim *corev1.PersistentVolumeClaim, item corev1.LimitRangeItem) []string {
	if item.Type != corev1.LimitTypePersistentVolumeClaim {
		return nil
	}
	item.MaxLimitRequestRatio = nil // a claim has only a request, which stands for its limit too
	return outside(item, claim.Spec.Resources.Requests, claim.Spec.Resources.Requests)
}

// outside says how requests and limits break the bounds of item.
func outside(item corev1.LimitRangeItem, requests, limits corev1.ResourceList) (all []string) {
	check := func(bound string, bounds, required corev1.ResourceList, requiredAs string, beyond int) {
		for _, name := range sortedNames(bounds) {
			value := bounds[name]
			rule := fmt.Sprintf("%s %s usage per %s is %s", bound, name, item.Type, &value)
			if _, ok := required[name]; !ok {
				all = append(all, fmt.Sprintf("%s, so a %s must be set", rule, requiredAs))
			} else if limit, ok := limits[name]; ok && limit.Cmp(value) == beyond {
				all = append(all, fmt.Sprintf("%s, but %s is asked for", rule, &limit))
			} else if request, ok := requests[name]; ok && request.Cmp(value) == beyond {
				all = append(all, fmt.Sprintf("%s, but %s is asked for", rule, &request))
			}
		}
	}
	check("minimum", item.Min, requests, "request", -1)
	check("maximum", item.Max, limits, "limit", +1)
	for _, name := range sortedNames(item.MaxLimitRequestRatio) {
		ratio, request, limit := item.MaxLimitRequestRatio[name], requests[name], limits[name]
		most := ratio.DeepCopy()
		allowed := most.AsDec().Mul(most.AsDec(), request.AsDec())
		if request.IsZero() || limit.IsZero() || limit.AsDec().Cmp(allowed) > 0 {
			all = append(all, fmt.Sprintf("a %s needs a %s request and a limit of at most %s times that", item.Type, name, &ratio))
		}
	}
	return all
}
