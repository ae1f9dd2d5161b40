package autoscaling

import (
	"slices"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
)

var specRules = declare.Rules[hpa]{Always: func(f check.Field, h *hpa) {
	f, spec := f.At("spec"), &h.Spec
	check.MaybeAtLeast(f.At("minReplicas"), spec.MinReplicas, 1)
	check.AtLeast(f.At("maxReplicas"), spec.MaxReplicas, max(*spec.MinReplicas, 1))
	checkReference(f.At("scaleTargetRef"), spec.ScaleTargetRef, spec.ScaleTargetRef.Kind == "ReplicationController")
	for f, metric := range check.Each(f.At("metrics"), spec.Metrics) {
		checkMetric(f, metric)
	}
	f.At("metrics").ForbidIf(*spec.MinReplicas == 0 && !slices.ContainsFunc(spec.Metrics, func(m autoscalingv2.MetricSpec) bool {
		return m.Type == autoscalingv2.ObjectMetricSourceType || m.Type == autoscalingv2.ExternalMetricSourceType
	}), "without pods, only an Object or External metric has a value")
	if spec.Behavior != nil {
		checkScaling(f.At("behavior.scaleUp"), spec.Behavior.ScaleUp)
		checkScaling(f.At("behavior.scaleDown"), spec.Behavior.ScaleDown)
	}
}}

var statusRules = declare.Rules[hpa]{Always: func(f check.Field, h *hpa) {
	check.NonNegative(f.At("status.currentReplicas"), h.Status.CurrentReplicas)
	check.NonNegative(f.At("status.desiredReplicas"), h.Status.DesiredReplicas)
}}

func checkReference(f check.Field, ref autoscalingv2.CrossVersionObjectReference, mayBeCore bool) {
	f.At("kind").NeedIs(ref.Kind, check.PathSegment)
	f.At("name").NeedIs(ref.Name, check.PathSegment)
	if version, err := schema.ParseGroupVersion(ref.APIVersion); err != nil || version.Group == "" && !mayBeCore {
		f.At("apiVersion").Invalid(ref.APIVersion, "must be a group and a version, as in apps/v1")
	}
}

func checkMetric(f check.Field, m *autoscalingv2.MetricSpec) {
	f.At("type").Need(string(m.Type))
	check.OneOf(f.At("type"), m.Type, "ContainerResource", "External", "Object", "Pods", "Resource")
	sources := [...]struct {
		kind  autoscalingv2.MetricSourceType
		field string
		set   bool
		check func(check.Field)
	}{
		{"Object", "object", m.Object != nil, func(f check.Field) {
			checkReference(f.At("describedObject"), m.Object.DescribedObject, true)
			checkTarget(f, &m.Object.Metric, m.Object.Target)
			f.At("target.averageValue").NeedIf(m.Object.Target.Value == nil && m.Object.Target.AverageValue == nil)
		}},
		{"External", "external", m.External != nil, func(f check.Field) {
			target := m.External.Target
			checkTarget(f, &m.External.Metric, target)
			f.At("target.averageValue").NeedIf(target.Value == nil && target.AverageValue == nil)
			f.At("target.value").ForbidIf(target.Value != nil && target.AverageValue != nil, "cannot be set together with averageValue")
		}},
		{"Pods", "pods", m.Pods != nil, func(f check.Field) {
			checkTarget(f, &m.Pods.Metric, m.Pods.Target)
			f.At("target.averageValue").NeedIf(m.Pods.Target.AverageValue == nil)
		}},
		{"Resource", "resource", m.Resource != nil, func(f check.Field) {
			f.At("name").Need(string(m.Resource.Name))
			checkResourceTarget(f, m.Resource.Target)
		}},
		{"ContainerResource", "containerResource", m.ContainerResource != nil, func(f check.Field) {
			if name := m.ContainerResource.Name; f.At("name").Need(string(name)) {
				f.At("name").ContainerResourceName(name)
			}
			f.At("container").NeedIs(m.ContainerResource.Container, check.Label)
			checkResourceTarget(f, m.ContainerResource.Target)
		}},
	}
	set := 0
	for _, s := range sources {
		if set += check.Count(s.set); s.set && set == 1 {
			s.check(f.At(s.field))
		}
	}
	for _, s := range sources {
		f.At(s.field).NeedIf(s.kind == m.Type && !s.set)
		f.At(s.field).ForbidIf(s.kind != m.Type && s.set && set > 1, "only the source that type names can be set")
	}
}

func checkResourceTarget(f check.Field, target autoscalingv2.MetricTarget) {
	checkTarget(f, nil, target)
	f.At("target.averageUtilization").NeedIf(target.AverageUtilization == nil && target.AverageValue == nil)
	f.At("target.averageValue").ForbidIf(target.AverageUtilization != nil && target.AverageValue != nil, "cannot be set together with averageUtilization")
}

func checkTarget(f check.Field, metric *autoscalingv2.MetricIdentifier, target autoscalingv2.MetricTarget) {
	if metric != nil {
		f.At("metric.name").NeedIs(metric.Name, check.PathSegment)
	}
	f = f.At("target")
	f.At("type").Need(string(target.Type))
	if !slices.Contains([]autoscalingv2.MetricTargetType{"Utilization", "Value", "AverageValue"}, target.Type) {
		f.At("type").Invalid(target.Type, "must be Utilization, Value or AverageValue")
	}
	if target.Value != nil {
		f.At("value").PositiveQuantity(*target.Value)
	}
	if target.AverageValue != nil {
		f.At("averageValue").PositiveQuantity(*target.AverageValue)
	}
	check.MaybeAtLeast(f.At("averageUtilization"), target.AverageUtilization, 1)
}

func checkScaling(f check.Field, rules *autoscalingv2.HPAScalingRules) {
	if rules == nil {
		return
	}
	check.MaybeBetween(f.At("stabilizationWindowSeconds"), rules.StabilizationWindowSeconds, 0, 3600)
	check.MaybeOneOf(f.At("selectPolicy"), rules.SelectPolicy, "Disabled", "Max", "Min")
	f.At("policies").NeedIf(len(rules.Policies) == 0)
	for f, policy := range check.Each(f.At("policies"), rules.Policies) {
		check.OneOf(f.At("type"), policy.Type, "Percent", "Pods")
		check.AtLeast(f.At("value"), policy.Value, 1)
		check.Between(f.At("periodSeconds"), policy.PeriodSeconds, 1, 1800)
	}
}
