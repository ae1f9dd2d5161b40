// Package core declares the resources of the API's core group, except pods and Services, which have packages
// of their own below it.
package core

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

var v1 = corev1.SchemeGroupVersion

// Namespaces declares namespaces. A deleted one stays, as Terminating, until the namespace controller has
// emptied it and cleared spec.finalizers through the finalize subresource.
var Namespaces = rest.Resource[corev1.Namespace]{
	Names:    declare.ClusterWide(v1, "namespaces", "ns"),
	Policy:   rest.Policy{ValidateName: apivalidation.NameIsDNSLabel, ReturnDeleted: true, NoDeleteCollection: true},
	Default:  defaultNamespace,
	Prepare:  prepareNamespace,
	Validate: declare.Always(checkFinalizers),
	OnDelete: func(ns *corev1.Namespace) {
		ns.Status.Phase, ns.DeletionGracePeriodSeconds = corev1.NamespaceTerminating, nil
	},
	Held:   func(ns *corev1.Namespace) bool { return len(ns.Spec.Finalizers) > 0 },
	Status: &rest.Part[*corev1.Namespace]{Validate: declare.Always(checkPhase)},
	Parts: map[string]rest.Part[*corev1.Namespace]{"finalize": {
		Verbs:   []string{"update"},
		Prepare: func(_ *rest.Call, ns, old *corev1.Namespace) { ns.Status = old.Status },
		Validate: declare.Always(func(f check.Field, ns *corev1.Namespace) {
			for f, finalizer := range check.Each(f.At("spec.finalizers"), ns.Spec.Finalizers) {
				check.Finalizer(f, string(*finalizer))
			}
		}),
		Ignored: [][]string{{"status"}},
	}},
	Fields:  map[string]func(*corev1.Namespace) string{"status.phase": namespacePhase},
	Columns: column.Table(column.Text("Status", "Active, or Terminating.", namespacePhase)),
}

func namespacePhase(ns *corev1.Namespace) string { return string(ns.Status.Phase) }

func defaultNamespace(ns *corev1.Namespace) {
	check.Default(&ns.Status.Phase, corev1.NamespaceActive)
	if ns.Name != "" {
		metav1.SetMetaDataLabel(&ns.ObjectMeta, corev1.LabelMetadataName, ns.Name)
	}
}

func prepareNamespace(_ *rest.Call, ns, old *corev1.Namespace) {
	defaultNamespace(ns) // by now a generated name is known, and a new one's status is cleared
	if old != nil {
		ns.Spec.Finalizers = old.Spec.Finalizers
	} else if !slices.Contains(ns.Spec.Finalizers, corev1.FinalizerKubernetes) {
		ns.Spec.Finalizers = append(ns.Spec.Finalizers, corev1.FinalizerKubernetes)
	}
}

func checkFinalizers(f check.Field, ns *corev1.Namespace) {
	for _, finalizer := range ns.Spec.Finalizers {
		check.Finalizer(f.At("spec.finalizers"), string(finalizer))
	}
}

func checkPhase(f check.Field, ns *corev1.Namespace) {
	want := corev1.NamespaceActive
	if ns.DeletionTimestamp != nil {
		want = corev1.NamespaceTerminating
	}
	if ns.Status.Phase != want {
		f.At("status.Phase").Invalidf(ns.Status.Phase, "must be %s: the phase follows deletionTimestamp", want)
	}
}
