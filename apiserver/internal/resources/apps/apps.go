// Package apps declares the workloads that keep pods running, and the revisions of their templates.
package apps

import (
	"encoding/json"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
)

var v1 = appsv1.SchemeGroupVersion

// checkSelector checks the selector of the spec at f, and returns it if it can be used.
func checkSelector(f check.Field, selector *metav1.LabelSelector) (labels.Selector, bool) {
	f = f.At("selector")
	if f.NeedIf(selector == nil) {
		f.Selector(selector)
		if len(selector.MatchLabels)+len(selector.MatchExpressions) == 0 {
			f.Invalid(selector, "must not be empty, which would select every pod")
		}
	}
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		f.Invalid(selector, "cannot be used as a selector")
	}
	return parsed, err == nil
}

func checkPods(f check.Field, selector *metav1.LabelSelector, template *corev1.PodTemplateSpec, rules podrules.Rules) {
	if parsed, ok := checkSelector(f, selector); ok {
		rules.Replicated(f.At("template"), template, parsed)
	}
}

func scaleOf(desired *int32, current int32, selector *metav1.LabelSelector) (int32, int32, string, error) {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return 0, 0, "", err
	}
	return *desired, current, parsed.String(), nil
}

// neverLower protects the count of hash collisions: lowering it would bring an old name back.
func neverLower(f check.Field, count, old *int32) {
	if old != nil && (count == nil || *count < *old) {
		f.At("status.collisionCount").Invalid(count, "cannot be lowered")
	}
}

// ControllerRevisions declares the snapshots from which StatefulSets and DaemonSets roll back.
var ControllerRevisions = rest.Resource[appsv1.ControllerRevision]{
	Names: declare.Namespaced(v1, "controllerrevisions"),
	Validate: declare.Rules[appsv1.ControllerRevision]{
		Always: func(f check.Field, r *appsv1.ControllerRevision) { check.NonNegative(f.At("revision"), r.Revision) },
		OnCreate: func(f check.Field, r *appsv1.ControllerRevision) {
			var object map[string]json.RawMessage
			if json.Unmarshal(r.Data.Raw, &object) != nil || object == nil {
				f.At("data").Required("must be a JSON object")
			}
		},
		OnUpdate: func(f check.Field, r, old *appsv1.ControllerRevision) {
			if !check.SameJSON(r.Data.Raw, old.Data.Raw) {
				f.At("data").Invalid("<not shown>", "field is immutable")
			}
		},
	}.Validate,
	Columns: column.Table(
		column.Text("Controller", "The workload that it belongs to.", func(r *appsv1.ControllerRevision) string {
			owner := metav1.GetControllerOfNoCopy(r)
			if owner == nil {
				return column.None
			}
			return strings.ToLower(schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind().String()) + "/" + owner.Name
		}),
		column.Untyped(column.Number("Revision", "Its place in that workload's history.", func(r *appsv1.ControllerRevision) int64 { return r.Revision })),
	),
}
