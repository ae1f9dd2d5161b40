// Package autoscaling declares HorizontalPodAutoscalers. They are stored as v2, and served as v1 too.
package autoscaling

import (
	"fmt"
	"strconv"
	"strings"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type hpa = autoscalingv2.HorizontalPodAutoscaler

// Autoscalers declares the stored version.
var Autoscalers = rest.Resource[hpa]{
	Names:    declare.InAll(declare.Namespaced(autoscalingv2.SchemeGroupVersion, "horizontalpodautoscalers", "hpa")),
	Policy:   rest.Policy{Incompatible: []string{"autoscaling/v1", "autoscaling/v2beta1"}},
	Default:  setDefaults,
	Prepare:  gates.Drop,
	Validate: specRules.Validate,
	Status:   &rest.Part[*hpa]{Validate: statusRules.Validate},
	Columns:  columns,
}

var gates = gate.Off[hpa]{{Name: "HPAConfigurableTolerance", Fields: "spec.behavior's tolerance", Sweep: func(s *gate.Sweep, h *hpa) {
	if b := h.Spec.Behavior; b != nil && b.ScaleUp != nil && b.ScaleDown != nil {
		gate.Value(s, &b.ScaleUp.Tolerance)
		gate.Value(s, &b.ScaleDown.Tolerance)
	}
}}}

func cpuTarget(percent int32) autoscalingv2.MetricSpec {
	return autoscalingv2.MetricSpec{Type: autoscalingv2.ResourceMetricSourceType, Resource: &autoscalingv2.ResourceMetricSource{
		Name: corev1.ResourceCPU, Target: autoscalingv2.MetricTarget{Type: autoscalingv2.UtilizationMetricType, AverageUtilization: &percent},
	}}
}

func setDefaults(h *hpa) {
	for _, key := range carriers {
		delete(h.Annotations, key)
	}
	check.DefaultPtr(&h.Spec.MinReplicas, 1)
	if len(h.Spec.Metrics) == 0 {
		h.Spec.Metrics = []autoscalingv2.MetricSpec{cpuTarget(80)}
	}
	if b := h.Spec.Behavior; b != nil {
		double := autoscalingv2.HPAScalingPolicy{Type: autoscalingv2.PercentScalingPolicy, Value: 100, PeriodSeconds: 15}
		defaultRules(&b.ScaleUp, autoscalingv2.HPAScalingPolicy{Type: autoscalingv2.PodsScalingPolicy, Value: 4, PeriodSeconds: 15}, double)
		defaultRules(&b.ScaleDown, double)
		// The window for scaling down is left to a flag of the controller.
		check.DefaultPtr(&b.ScaleUp.StabilizationWindowSeconds, 0)
	}
}

func defaultRules(rules **autoscalingv2.HPAScalingRules, policies ...autoscalingv2.HPAScalingPolicy) {
	check.DefaultPtr(rules, autoscalingv2.HPAScalingRules{})
	check.DefaultPtr(&(*rules).SelectPolicy, autoscalingv2.MaxChangePolicySelect)
	if (*rules).Policies == nil {
		(*rules).Policies = policies
	}
}

var columns = column.Table(
	column.Text("Reference", "What it scales.", func(h *hpa) string { return h.Spec.ScaleTargetRef.Kind + "/" + h.Spec.ScaleTargetRef.Name }),
	column.Text("Targets", "Each metric's value, and its target.", targetsCell),
	column.Text("MinPods", "The fewest replicas.", func(h *hpa) string { return strconv.Itoa(int(*h.Spec.MinReplicas)) }),
	column.Untyped(column.Number("MaxPods", "The most replicas.", func(h *hpa) int32 { return h.Spec.MaxReplicas })),
	column.Untyped(column.Number("Replicas", "The replicas now.", func(h *hpa) int32 { return h.Status.CurrentReplicas })),
)

func targetsCell(h *hpa) string {
	const shown = 2
	var cells []string
	for i, spec := range h.Spec.Metrics[:min(len(h.Spec.Metrics), shown)] {
		var status autoscalingv2.MetricStatus
		if i < len(h.Status.CurrentMetrics) {
			status = h.Status.CurrentMetrics[i]
		}
		cells = append(cells, metricCell(spec, status))
	}
	if more := len(h.Spec.Metrics) - shown; more > 0 {
		return fmt.Sprintf("%s + %d more...", strings.Join(cells, ", "), more)
	}
	return column.OrNone(strings.Join(cells, ", "))
}

func metricCell(spec autoscalingv2.MetricSpec, status autoscalingv2.MetricStatus) string {
	var now autoscalingv2.MetricValueStatus
	switch {
	case status.Type != spec.Type:
	case status.Resource != nil:
		now = status.Resource.Current
	case status.ContainerResource != nil:
		now = status.ContainerResource.Current
	case status.Pods != nil:
		now = status.Pods.Current
	case status.Object != nil:
		now = status.Object.Current
	case status.External != nil:
		now = status.External.Current
	}
	amounts := func(now, target *resource.Quantity) string {
		if now == nil {
			return column.Unknown + "/" + target.String()
		}
		return now.String() + "/" + target.String()
	}
	ofResource := func(name corev1.ResourceName, target autoscalingv2.MetricTarget) string {
		if target.AverageValue != nil {
			return fmt.Sprintf("%s: %s", name, amounts(now.AverageValue, target.AverageValue))
		}
		return fmt.Sprintf("%s: %s/%s", name, percent(now.AverageUtilization, column.Unknown), percent(target.AverageUtilization, "<auto>"))
	}
	ofWhole := func(target autoscalingv2.MetricTarget) string {
		if target.AverageValue != nil {
			return amounts(now.AverageValue, target.AverageValue) + " (avg)"
		}
		return amounts(now.Value, target.Value)
	}
	switch {
	case spec.Resource != nil:
		return ofResource(spec.Resource.Name, spec.Resource.Target)
	case spec.ContainerResource != nil:
		return ofResource(spec.ContainerResource.Name, spec.ContainerResource.Target)
	case spec.Pods != nil:
		return amounts(now.AverageValue, spec.Pods.Target.AverageValue)
	case spec.Object != nil:
		return ofWhole(spec.Object.Target)
	case spec.External != nil:
		return ofWhole(spec.External.Target)
	}
	return "<unknown type>"
}

func percent(n *int32, absent string) string {
	if n == nil {
		return absent
	}
	return fmt.Sprintf("%d%%", *n)
}
