// Package pods declares pods and the subresources that change them: status, resize, ephemeral containers,
// binding and eviction.
package pods

import (
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

// Resource declares pods, with the given streams among their subresources.
func Resource(rules podrules.Rules, streams ...rest.Subresource) rest.Resource[corev1.Pod] {
	return rest.Resource[corev1.Pod]{
		Names:       declare.InAll(declare.Namespaced(corev1.SchemeGroupVersion, "pods", "po")),
		Policy:      rest.Policy{ReturnDeleted: true, IndexField: "spec.nodeName", FieldAliases: map[string]string{"spec.host": "spec.nodeName"}},
		Default:     podspec.Default,
		Prepare:     prepare,
		SpecChanged: specChanged,
		Validate:    declare.Rules[corev1.Pod]{Always: rules.Pod, OnCreate: checkNew, OnUpdate: checkUpdate, Warnings: warn}.Validate,
		GracePeriod: gracePeriod,
		Status: &rest.Part[*corev1.Pod]{
			Prepare:  prepareStatus,
			Validate: declare.Rules[corev1.Pod]{Always: checkStatus, OnUpdate: checkStatusUpdate}.Validate,
			Ignored:  [][]string{{"spec"}, {"metadata", "deletionTimestamp"}, {"metadata", "ownerReferences"}},
		},
		Parts: map[string]rest.Part[*corev1.Pod]{
			"ephemeralcontainers": {
				Prepare: prepareEphemeral, SpecChanged: specChanged, Ignored: [][]string{{"status"}},
				Validate: unless(fixedContainers, declare.Rules[corev1.Pod]{Always: rules.Pod, OnUpdate: checkEphemeral}),
			},
			"resize": {
				Prepare: prepareResize, SpecChanged: specChanged, Only: [][]string{{"spec", "containers"}, {"spec", "initContainers"}},
				Validate: unless(fixedSize, declare.Rules[corev1.Pod]{Always: rules.Pod, OnUpdate: checkResize}),
			},
		},
		Subresources: append([]rest.Subresource{binding, eviction}, streams...),
		Fields: map[string]func(*corev1.Pod) string{
			"spec.nodeName":            func(p *corev1.Pod) string { return p.Spec.NodeName },
			"spec.restartPolicy":       func(p *corev1.Pod) string { return string(p.Spec.RestartPolicy) },
			"spec.schedulerName":       func(p *corev1.Pod) string { return p.Spec.SchedulerName },
			"spec.serviceAccountName":  func(p *corev1.Pod) string { return p.Spec.ServiceAccountName },
			"spec.hostNetwork":         func(p *corev1.Pod) string { return strconv.FormatBool(p.Spec.HostNetwork) },
			"status.phase":             func(p *corev1.Pod) string { return string(p.Status.Phase) },
			"status.podIP":             func(p *corev1.Pod) string { return p.Status.PodIP },
			"status.podIPs":            func(*corev1.Pod) string { return "" }, // upstream takes the name, and gives it no value
			"status.nominatedNodeName": func(p *corev1.Pod) string { return p.Status.NominatedNodeName },
		},
		Columns:       columns,
		RowConditions: rowConditions,
	}
}

var gates = gate.Within(podrules.Gates, func(p *corev1.Pod) *corev1.PodSpec { return &p.Spec })

func prepare(c *rest.Call, pod, old *corev1.Pod) {
	gates.Drop(c, pod, old)
	if old != nil {
		return
	}
	pod.Status = corev1.PodStatus{Phase: corev1.PodPending, QOSClass: podspec.QOSClass(pod)}
	if len(pod.Spec.SchedulingGates) > 0 {
		setCondition(pod, corev1.PodCondition{
			Type: corev1.PodScheduled, Status: corev1.ConditionFalse,
			Reason: corev1.PodReasonSchedulingGated, Message: "The pod waits for its scheduling gates to be removed",
		})
	}
	podrules.MergeLabelKeys(pod)
	podrules.AdoptAppArmor(pod)
}

func specChanged(pod, old *corev1.Pod) bool { return !check.Equal(&pod.Spec, &old.Spec) }

func checkNew(f check.Field, pod *corev1.Pod) {
	f = f.At("spec")
	f.At("ephemeralContainers").ForbidIf(len(pod.Spec.EphemeralContainers) > 0, "can only be added to an existing pod, through the ephemeralcontainers subresource")
	f.At("nodeName").ForbidIf(pod.Spec.NodeName != "" && len(pod.Spec.SchedulingGates) > 0, "a pod with scheduling gates cannot have a node yet")
	f.Top().At("").ForbidIf(len(pod.Spec.ResourceClaims) > 0 && podrules.IsMirror(&pod.ObjectMeta), "a static pod cannot use claims")
	podrules.ProfilesAgree(f, &pod.ObjectMeta, &pod.Spec)
}

func warn(f check.Field, pod *corev1.Pod) {
	if pod.Generation <= 1 { // next to nothing that is warned of can be changed later
		podrules.WarnHostname(f, pod.Name)
		podrules.Warn(f, &pod.ObjectMeta, &pod.Spec)
	}
}

// gracePeriod is zero for a pod that no kubelet will ever confirm the end of.
func gracePeriod(pod *corev1.Pod, requested *int64) int64 {
	if pod.Spec.NodeName == "" || finished(pod) {
		return 0
	}
	seconds := ptr.Deref(requested, ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0))
	if seconds < 0 {
		return 1
	}
	return seconds
}

func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return &pod.Status.Conditions[i]
	}
	return nil
}

func holds(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	c := condition(pod, kind)
	return c != nil && c.Status == corev1.ConditionTrue
}

func setCondition(pod *corev1.Pod, c corev1.PodCondition) {
	c.LastTransitionTime = metav1.Now().Rfc3339Copy()
	present := condition(pod, c.Type)
	if present == nil {
		pod.Status.Conditions = append(pod.Status.Conditions, c)
		return
	}
	if present.Status == c.Status {
		c.LastTransitionTime = present.LastTransitionTime
	}
	*present = c
}
