package plugins

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

// runtimeClass gives a pod the overhead and the placement of its RuntimeClass, and no other overhead.
func runtimeClass(env *environment) (admission.Plugin, error) {
	mutate := func(ctx context.Context, r *admission.Request, pod *corev1.Pod) error {
		class, err := env.runtimeClassOf(ctx, r, pod)
		if err != nil {
			return err
		}
		if class.Overhead != nil && len(pod.Spec.Overhead) == 0 {
			pod.Spec.Overhead = class.Overhead.PodFixed.DeepCopy()
		}
		if class.Scheduling == nil {
			return nil
		}
		for key, value := range class.Scheduling.NodeSelector {
			if own, set := pod.Spec.NodeSelector[key]; set && own != value {
				return forbidden(r, "spec.nodeSelector wants %s=%s, but the RuntimeClass %s wants %s", key, own, class.Name, value)
			}
			if pod.Spec.NodeSelector == nil {
				pod.Spec.NodeSelector = map[string]string{}
			}
			pod.Spec.NodeSelector[key] = value
		}
		for _, toleration := range class.Scheduling.Tolerations {
			addToleration(&pod.Spec, *toleration.DeepCopy())
		}
		return nil
	}
	validate := func(ctx context.Context, r *admission.Request, pod *corev1.Pod) error {
		class, err := env.runtimeClassOf(ctx, r, pod)
		if err != nil {
			return err
		}
		if class.Overhead == nil && len(pod.Spec.Overhead) > 0 || class.Overhead != nil && !equality.Semantic.DeepEqual(class.Overhead.PodFixed, pod.Spec.Overhead) {
			return forbidden(r, "spec.overhead differs from that of the pod's RuntimeClass: leave it out")
		}
		return nil
	}
	return admission.Plugin{Mutate: onCreate(mutate), Validate: onCreate(validate)}, nil
}

var noRuntimeClass = &nodev1.RuntimeClass{}

func (env *environment) runtimeClassOf(ctx context.Context, r *admission.Request, pod *corev1.Pod) (*nodev1.RuntimeClass, error) {
	if pod.Spec.RuntimeClassName == nil {
		return noRuntimeClass, nil
	}
	class, err := find(ctx, rest.MirrorOf[nodev1.RuntimeClass](env.registry), "", *pod.Spec.RuntimeClassName)
	if class == nil && err == nil {
		err = forbidden(r, "RuntimeClass %q not found", *pod.Spec.RuntimeClassName)
	}
	return class, err
}
