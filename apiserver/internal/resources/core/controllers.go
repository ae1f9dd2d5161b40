package core

import (
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

// PodTemplates declares pod templates that stand alone.
func PodTemplates(rules podrules.Rules) rest.Resource[corev1.PodTemplate] {
	spec := func(t *corev1.PodTemplate) *corev1.PodSpec { return &t.Template.Spec }
	return rest.Resource[corev1.PodTemplate]{
		Names:       declare.Namespaced(v1, "podtemplates"),
		Policy:      rest.Policy{ReturnDeleted: true},
		Default:     func(t *corev1.PodTemplate) { podspec.DefaultTemplate(&t.Template) },
		Prepare:     gate.Within(podrules.Gates, spec).Drop,
		SpecChanged: func(t, old *corev1.PodTemplate) bool { return !check.Equal(&t.Template, &old.Template) },
		Validate: declare.Rules[corev1.PodTemplate]{
			Always:   func(f check.Field, t *corev1.PodTemplate) { rules.Template(f.At("template"), &t.Template) },
			Warnings: func(f check.Field, t *corev1.PodTemplate) { podrules.WarnTemplate(f.At("template"), &t.Template) },
		}.Validate,
		Columns: []rest.Column[*corev1.PodTemplate]{
			column.Name[*corev1.PodTemplate](), column.Containers(spec), column.Images(spec),
			column.Text("Pod Labels", "The labels of its pods.", func(t *corev1.PodTemplate) string { return labels.FormatLabels(t.Template.Labels) }),
		},
	}
}

type controller = corev1.ReplicationController

// ReplicationControllers declares the forerunner of ReplicaSets.
func ReplicationControllers(rules podrules.Rules) rest.Resource[controller] {
	spec := func(rc *controller) *corev1.PodSpec {
		if rc.Spec.Template == nil {
			return &corev1.PodSpec{}
		}
		return &rc.Spec.Template.Spec
	}
	return rest.Resource[controller]{
		Names:       declare.InAll(declare.Namespaced(v1, "replicationcontrollers", "rc")),
		Policy:      rest.Policy{StoragePrefix: "controllers", OrphanByDefault: true},
		Default:     defaultController,
		Prepare:     gate.Within(podrules.Gates, spec).Drop,
		SpecChanged: func(rc, old *controller) bool { return !check.Equal(&rc.Spec, &old.Spec) },
		Validate: declare.Rules[controller]{
			Always: func(f check.Field, rc *controller) { checkController(f.At("spec"), &rc.Spec, rules) },
			Warnings: func(f check.Field, rc *controller) {
				if rc.Spec.Template != nil {
					podrules.WarnWorkload(f, rc.Name, rc.Spec.Template)
				}
			},
		}.Validate,
		Status: &rest.Part[*controller]{Validate: declare.Always(func(f check.Field, rc *controller) {
			s := &rc.Status
			podrules.Counts{Replicas: s.Replicas, Ready: s.ReadyReplicas, Available: s.AvailableReplicas, ObservedGeneration: s.ObservedGeneration,
				Shares: map[string]int32{"fullyLabeledReplicas": s.FullyLabeledReplicas}}.Check(f.At("status"))
		})},
		Scale: &rest.Scale[*controller]{
			Get: func(rc *controller) (int32, int32, string, error) {
				return *rc.Spec.Replicas, rc.Status.Replicas, labels.SelectorFromSet(rc.Spec.Selector).String(), nil
			},
			Set: func(rc *controller, n int32) error { rc.Spec.Replicas = &n; return nil },
		},
		Fields: map[string]func(*controller) string{"status.replicas": func(rc *controller) string { return strconv.Itoa(int(rc.Status.Replicas)) }},
		Columns: column.Table(
			column.Number("Desired", "The pods that are wanted.", func(rc *controller) int32 { return ptr.Deref(rc.Spec.Replicas, 0) }),
			column.Number("Current", "The pods that exist.", func(rc *controller) int32 { return rc.Status.Replicas }),
			column.Number("Ready", "The pods that are ready.", func(rc *controller) int32 { return rc.Status.ReadyReplicas }),
			column.Wide(column.Containers(spec)), column.Wide(column.Images(spec)),
			column.Wide(column.Text("Selector", "The labels of its pods.", func(rc *controller) string { return labels.FormatLabels(rc.Spec.Selector) })),
		),
	}
}

func defaultController(rc *controller) {
	check.DefaultPtr(&rc.Spec.Replicas, 1)
	template := rc.Spec.Template
	if template == nil {
		return
	}
	podspec.DefaultTemplate(template)
	if len(rc.Spec.Selector) == 0 {
		rc.Spec.Selector = maps.Clone(template.Labels)
	}
	if len(rc.Labels) == 0 {
		rc.Labels = maps.Clone(template.Labels)
	}
}

func checkController(f check.Field, spec *corev1.ReplicationControllerSpec, rules podrules.Rules) {
	check.NonNegative(f.At("minReadySeconds"), spec.MinReadySeconds)
	check.MaybeNonNegative(f.At("replicas"), spec.Replicas)
	f.At("selector").NeedIf(len(spec.Selector) == 0)
	if f = f.At("template"); f.NeedIf(spec.Template == nil) {
		rules.Replicated(f, spec.Template, labels.SelectorFromValidatedSet(spec.Selector))
	}
}
