package plugins

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/staging/podspec"
)

// alwaysPullImages makes every pod show its own credentials for an image that another has pulled.
func alwaysPullImages(*environment) (admission.Plugin, error) {
	forNewImages := func(f func(*admission.Request, *corev1.Container) error) hook {
		return on(func(_ context.Context, r *admission.Request, pod, old *corev1.Pod) error {
			known := sets.New[string]()
			if old != nil {
				for container := range podspec.Containers(&old.Spec) {
					known.Insert(container.Image)
				}
			}
			for container := range podspec.Containers(&pod.Spec) {
				if known.Has(container.Image) {
					continue
				}
				if err := f(r, container); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return admission.Plugin{
		Mutate: forNewImages(func(_ *admission.Request, container *corev1.Container) error {
			container.ImagePullPolicy = corev1.PullAlways
			return nil
		}),
		Validate: forNewImages(func(r *admission.Request, container *corev1.Container) error {
			if container.ImagePullPolicy != corev1.PullAlways {
				return forbidden(r, "the imagePullPolicy of container %q must be Always", container.Name)
			}
			return nil
		}),
	}, nil
}

// limitAntiAffinity keeps one pod from barring others from more than its own node.
func limitAntiAffinity(*environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: onCreate(func(_ context.Context, r *admission.Request, pod *corev1.Pod) error {
		if pod.Spec.Affinity == nil || pod.Spec.Affinity.PodAntiAffinity == nil {
			return nil
		}
		for _, term := range pod.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution {
			if term.TopologyKey != corev1.LabelHostname {
				return forbidden(r, "required anti-affinity may use only the topology key %s, not %s", corev1.LabelHostname, term.TopologyKey)
			}
		}
		return nil
	})}, nil
}
