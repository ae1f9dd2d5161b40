package core

import (
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

// LimitRanges declares limit ranges.
var LimitRanges = rest.Resource[corev1.LimitRange]{
	Names:  declare.Namespaced(v1, "limitranges", "limits"),
	Policy: rest.Policy{CreateOnUpdate: true},
	Default: func(r *corev1.LimitRange) {
		for i := range r.Spec.Limits {
			defaultLimits(&r.Spec.Limits[i])
		}
	},
	Validate: declare.Always(func(f check.Field, r *corev1.LimitRange) {
		var types check.Seen[corev1.LimitType]
		for f, item := range check.Each(f.At("spec.limits"), r.Spec.Limits) {
			types.Unique(f.At("type"), item.Type)
			checkLimits(f, item)
		}
	}),
}

func defaultLimits(item *corev1.LimitRangeItem) {
	inherit := func(list *corev1.ResourceList, from corev1.ResourceList) {
		for name, amount := range from {
			if *list == nil {
				*list = corev1.ResourceList{}
			}
			if _, ok := (*list)[name]; !ok {
				(*list)[name] = amount.DeepCopy()
			}
		}
	}
	if item.Type == corev1.LimitTypeContainer {
		inherit(&item.Default, item.Max)
		inherit(&item.DefaultRequest, item.Default)
		inherit(&item.DefaultRequest, item.Min)
	}
	for _, list := range [...]corev1.ResourceList{item.Max, item.Min, item.Default, item.DefaultRequest, item.MaxLimitRequestRatio} {
		podspec.RoundResources(list)
	}
}

func checkLimits(f check.Field, item *corev1.LimitRangeItem) {
	lists := map[string]corev1.ResourceList{
		"max": item.Max, "min": item.Min, "default": item.Default, "defaultRequest": item.DefaultRequest, "maxLimitRequestRatio": item.MaxLimitRequestRatio,
	}
	checkName := check.Field.ContainerResourceName
	switch item.Type {
	case corev1.LimitTypeContainer:
	case corev1.LimitTypePod:
		for _, name := range [...]string{"default", "defaultRequest"} {
			f.At(name).ForbidIf(len(lists[name]) > 0, "only containers have defaults")
			delete(lists, name)
		}
	default:
		checkName = func(f check.Field, name corev1.ResourceName) { f.ResourceName(name) }
		if item.Type == corev1.LimitTypePersistentVolumeClaim {
			_, hasMin := item.Min[corev1.ResourceStorage]
			if _, hasMax := item.Max[corev1.ResourceStorage]; !hasMin && !hasMax {
				f.At("limits").Required("needs a min or max for storage")
			}
		} else if f.At("type").Is(string(item.Type), check.QualifiedName) && !strings.Contains(string(item.Type), "/") {
			f.At("type").Invalid(item.Type, "must be Pod, Container, PersistentVolumeClaim or a name with a domain")
		}
	}
	for name, list := range lists {
		for resource := range list {
			checkName(f.At(name).Key(string(resource)), resource)
		}
	}

	// Each entry is a lower list, an upper list, and the one of them that is blamed.
	for _, order := range [...][3]string{
		{"min", "max", "min"}, {"min", "defaultRequest", "defaultRequest"}, {"defaultRequest", "max", "defaultRequest"},
		{"defaultRequest", "default", "defaultRequest"}, {"min", "default", "default"}, {"default", "max", "default"},
	} {
		for name, lower := range lists[order[0]] {
			if upper, ok := lists[order[1]][name]; ok && lower.Cmp(upper) > 0 {
				f.At(order[2]).Key(string(name)).Invalidf(lower.String(), "%s must not exceed %s (%s)", order[0], order[1], upper.String())
			}
		}
	}
	for name, ratio := range item.MaxLimitRequestRatio {
		least, hasMin := item.Min[name]
		most, hasMax := item.Max[name]
		if r := ratio.AsApproximateFloat64(); r < 1 || hasMin && hasMax && r > most.AsApproximateFloat64()/least.AsApproximateFloat64() {
			f.At("maxLimitRequestRatio").Key(string(name)).Invalid(ratio.String(), "must be from 1 to max divided by min")
		}
	}
	for name, request := range lists["defaultRequest"] {
		if limit, ok := item.Default[name]; ok && !check.CanOvercommit(name) && request.Cmp(limit) != 0 {
			f.At("defaultRequest").Key(string(name)).Invalid(request.String(), "must equal default, because the resource cannot be overcommitted")
		}
	}
}
