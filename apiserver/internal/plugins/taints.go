package plugins

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/staging/podspec"
)

// taintNewNodes keeps pods off a node until the node controller has seen it ready.
func taintNewNodes(*environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: onCreate(func(_ context.Context, _ *admission.Request, node *corev1.Node) error {
		taint := corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}
		if !slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) }) {
			node.Spec.Taints = append(node.Spec.Taints, taint)
		}
		return nil
	})}, nil
}

// defaultTolerations lets a pod stay for a while on a node that is in trouble.
func defaultTolerations(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: on(func(_ context.Context, r *admission.Request, pod, _ *corev1.Pod) error {
		if r.Subresource == "" {
			tolerateFor(&pod.Spec, corev1.TaintNodeNotReady, env.notReadySeconds)
			tolerateFor(&pod.Spec, corev1.TaintNodeUnreachable, env.unreachableSeconds)
		}
		return nil
	})}, nil
}

func tolerateFor(spec *corev1.PodSpec, key string, seconds int64) {
	for _, t := range spec.Tolerations {
		if (t.Key == key || t.Key == "") && (t.Effect == corev1.TaintEffectNoExecute || t.Effect == "") {
			return
		}
	}
	spec.Tolerations = append(spec.Tolerations, corev1.Toleration{
		Key: key, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: &seconds,
	})
}

// extendedResourceToleration lets a pod that asks for a device onto the nodes tainted with its name.
func extendedResourceToleration(*environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: on(func(_ context.Context, r *admission.Request, pod, _ *corev1.Pod) error {
		if r.Subresource != "" {
			return nil
		}
		var devices []string
		for container := range podspec.Containers(&pod.Spec) {
			for name := range container.Resources.Requests {
				if isExtendedResource(name) {
					devices = append(devices, string(name))
				}
			}
		}
		slices.Sort(devices)
		for _, device := range devices {
			addToleration(&pod.Spec, corev1.Toleration{Key: device, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule})
		}
		return nil
	})}, nil
}

func addToleration(spec *corev1.PodSpec, toleration corev1.Toleration) {
	if !slices.ContainsFunc(spec.Tolerations, func(t corev1.Toleration) bool { return t.MatchToleration(&toleration) }) {
		spec.Tolerations = append(spec.Tolerations, toleration)
	}
}

func isExtendedResource(name corev1.ResourceName) bool {
	return strings.Contains(string(name), "/") && !strings.Contains(string(name), corev1.ResourceDefaultNamespacePrefix)
}
