package autoscaling

import (
	"context"
	"encoding/json"
	"maps"

	autoscalingv1 "k8s.io/api/autoscaling/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/apischema"
	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type hpaV1 = autoscalingv1.HorizontalPodAutoscaler

// In v1, which has fields only for a CPU target, these annotations carry the rest as JSON.
const (
	metricsKey    = "autoscaling.alpha.kubernetes.io/metrics"
	currentKey    = "autoscaling.alpha.kubernetes.io/current-metrics"
	conditionsKey = "autoscaling.alpha.kubernetes.io/conditions"
	behaviorKey   = "autoscaling.alpha.kubernetes.io/behavior"
)

var carriers = [...]string{metricsKey, currentKey, conditionsKey, behaviorKey}

// AutoscalersV1 declares the older version.
var AutoscalersV1 = rest.Resource[hpaV1]{
	Names:   declare.InAll(declare.Namespaced(autoscalingv1.SchemeGroupVersion, "horizontalpodautoscalers", "hpa")),
	Default: func(h *hpaV1) { check.DefaultPtr(&h.Spec.MinReplicas, 1) },
	// Part of the spec and of the status is in annotations, which the generic verbs know nothing of.
	Prepare:  prepareV1,
	Validate: asV2(specRules),
	Status: &rest.Part[*hpaV1]{
		Prepare:  func(_ *rest.Call, h, old *hpaV1) { keepAnnotations(h, old, metricsKey, behaviorKey) },
		Validate: asV2(statusRules),
	},
	Columns: column.Converted(columns, toV2),
	StoredAs: &rest.Conversion[*hpaV1]{
		Resource: autoscalingv2.SchemeGroupVersion.WithResource("horizontalpodautoscalers"),
		To:       func(_ context.Context, h *hpaV1) (rest.Object, error) { return toV2(h), nil },
		From:     func(_ context.Context, h rest.Object) (*hpaV1, error) { return toV1(h.(*hpa)) },
		Restore:  func(converted, before rest.Object) { restore(converted.(*hpa), before.(*hpa)) },
	},
}

func prepareV1(c *rest.Call, h, old *hpaV1) {
	keepAnnotations(h, old, currentKey, conditionsKey)
	converted := toV2(h)
	asked := converted.Spec.Behavior.DeepCopy()
	if gates.Drop(c, converted, toV2(old)); !check.Equal(converted.Spec.Behavior, asked) {
		text, _ := json.Marshal(carryBehavior(converted.Spec.Behavior)) // it has just been read from JSON
		h.Annotations[behaviorKey] = string(text)
	}
}

// restore keeps a write in v1 from changing the metrics that it has left alone. That version knows neither
// their order, nor a second CPU target, nor the difference between zero and no value.
func restore(h, before *hpa) {
	shown, err := toV1(before)
	if err != nil {
		return // then no client has seen it in v1
	}
	untouched := toV2(shown)
	if check.Equal(h.Spec.Metrics, untouched.Spec.Metrics) {
		h.Spec.Metrics = before.Spec.Metrics
	}
	if check.Equal(h.Status.CurrentMetrics, untouched.Status.CurrentMetrics) {
		h.Status.CurrentMetrics = before.Status.CurrentMetrics
	}
}

func asV2(rules declare.Rules[hpa]) func(*rest.Call, *hpaV1, *hpaV1) field.ErrorList {
	return func(c *rest.Call, h, old *hpaV1) field.ErrorList { return rules.Validate(c, toV2(h), toV2(old)) }
}

func keepAnnotations(h, old *hpaV1, keys ...string) {
	for _, key := range keys {
		delete(h.Annotations, key)
		if old != nil && old.Annotations[key] != "" {
			metav1.SetMetaDataAnnotation(&h.ObjectMeta, key, old.Annotations[key])
		}
	}
}

// carried reads an annotation. As upstream, it takes one that cannot be read for absent.
func carried[T any](h *hpaV1, key string) (value T) {
	var none T
	if json.Unmarshal([]byte(h.Annotations[key]), &value) != nil {
		return none
	}
	return value
}

func each[A, B any](list []A, convert func(A) B) (converted []B) {
	for _, item := range list {
		converted = append(converted, convert(item))
	}
	return converted
}

func toV2(h *hpaV1) *hpa {
	if h == nil {
		return nil
	}
	out := &hpa{
		ObjectMeta: h.ObjectMeta,
		Spec: autoscalingv2.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv2.CrossVersionObjectReference(h.Spec.ScaleTargetRef), MinReplicas: h.Spec.MinReplicas, MaxReplicas: h.Spec.MaxReplicas,
			Metrics: each(carried[[]autoscalingv1.MetricSpec](h, metricsKey), specToV2),
		},
		Status: autoscalingv2.HorizontalPodAutoscalerStatus{
			ObservedGeneration: h.Status.ObservedGeneration, LastScaleTime: h.Status.LastScaleTime,
			CurrentReplicas: h.Status.CurrentReplicas, DesiredReplicas: h.Status.DesiredReplicas,
			CurrentMetrics: each(carried[[]autoscalingv1.MetricStatus](h, currentKey), statusToV2),
			Conditions:     carried[[]autoscalingv2.HorizontalPodAutoscalerCondition](h, conditionsKey),
		},
	}
	if b := carried[autoscalingv2.HorizontalPodAutoscalerBehavior](h, behaviorKey); b.ScaleUp != nil || b.ScaleDown != nil {
		out.Spec.Behavior = &b
	}
	if percent := h.Spec.TargetCPUUtilizationPercentage; percent != nil {
		out.Spec.Metrics = append(out.Spec.Metrics, cpuTarget(*percent))
	}
	if percent := h.Status.CurrentCPUUtilizationPercentage; percent != nil && out.Status.CurrentMetrics == nil {
		out.Status.CurrentMetrics = []autoscalingv2.MetricStatus{{Type: autoscalingv2.ResourceMetricSourceType, Resource: &autoscalingv2.ResourceMetricStatus{
			Name: corev1.ResourceCPU, Current: autoscalingv2.MetricValueStatus{AverageUtilization: percent},
		}}}
	}
	out.Annotations = maps.Clone(h.Annotations)
	apischema.DropNewer(out) // the annotations can hold any field
	setDefaults(out)
	return out
}

func toV1(h *hpa) (_ *hpaV1, err error) {
	out := &hpaV1{
		ObjectMeta: h.ObjectMeta,
		Spec: autoscalingv1.HorizontalPodAutoscalerSpec{
			ScaleTargetRef: autoscalingv1.CrossVersionObjectReference(h.Spec.ScaleTargetRef), MinReplicas: h.Spec.MinReplicas, MaxReplicas: h.Spec.MaxReplicas,
		},
		Status: autoscalingv1.HorizontalPodAutoscalerStatus{
			ObservedGeneration: h.Status.ObservedGeneration, LastScaleTime: h.Status.LastScaleTime,
			CurrentReplicas: h.Status.CurrentReplicas, DesiredReplicas: h.Status.DesiredReplicas,
		},
	}
	var others []autoscalingv1.MetricSpec
	for _, m := range h.Spec.Metrics {
		if m.Resource != nil && m.Resource.Name == corev1.ResourceCPU && m.Resource.Target.AverageUtilization != nil {
			check.Default(&out.Spec.TargetCPUUtilizationPercentage, m.Resource.Target.AverageUtilization)
		} else {
			others = append(others, specToV1(m))
		}
	}
	for _, m := range h.Status.CurrentMetrics {
		if m.Resource != nil && m.Resource.Name == corev1.ResourceCPU && m.Resource.Current.AverageUtilization != nil {
			out.Status.CurrentCPUUtilizationPercentage = m.Resource.Current.AverageUtilization
		}
	}
	out.Annotations = maps.Clone(h.Annotations)
	carry := func(key string, present bool, value any) {
		if present && err == nil {
			var text []byte
			text, err = json.Marshal(value)
			metav1.SetMetaDataAnnotation(&out.ObjectMeta, key, string(text))
		}
	}
	carry(metricsKey, len(others) > 0, others)
	carry(currentKey, len(h.Status.CurrentMetrics) > 0, each(h.Status.CurrentMetrics, statusToV1))
	carry(conditionsKey, len(h.Status.Conditions) > 0, h.Status.Conditions)
	if b := h.Spec.Behavior; b != nil {
		carry(behaviorKey, true, carryBehavior(b))
	}
	return out, err
}

// carriedBehavior and its parts spell a behaviour as its annotation does, with Go's field names.
type carriedBehavior struct{ ScaleUp, ScaleDown *carriedRules }

type carriedRules struct {
	StabilizationWindowSeconds *int32
	SelectPolicy               *autoscalingv2.ScalingPolicySelect
	Policies                   []carriedPolicy
	Tolerance                  *resource.Quantity
}

type carriedPolicy struct {
	Type          autoscalingv2.HPAScalingPolicyType
	Value         int32
	PeriodSeconds int32
}

func carryBehavior(b *autoscalingv2.HorizontalPodAutoscalerBehavior) carriedBehavior {
	return carriedBehavior{carryRules(b.ScaleUp), carryRules(b.ScaleDown)}
}

func carryRules(r *autoscalingv2.HPAScalingRules) *carriedRules {
	policies := each(r.Policies, func(p autoscalingv2.HPAScalingPolicy) carriedPolicy { return carriedPolicy(p) })
	return &carriedRules{r.StabilizationWindowSeconds, r.SelectPolicy, policies, r.Tolerance}
}
