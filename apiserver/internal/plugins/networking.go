package plugins

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

func defaultIngressClass(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: onCreate(func(ctx context.Context, _ *admission.Request, ingress *networkingv1.Ingress) error {
		if _, chosen := ingress.Annotations["kubernetes.io/ingress.class"]; chosen || ingress.Spec.IngressClassName != nil {
			return nil
		}
		classes, err := rest.ClientFor[networkingv1.IngressClass](env.registry).List(ctx, "", nil)
		ingress.Spec.IngressClassName = defaultClass(classes, networkingv1.AnnotationIsDefaultIngressClass)
		return err
	})}, nil
}

// denyExternalIPs refuses new external IPs, with which a Service can draw anyone's traffic.
func denyExternalIPs(*environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: on(func(_ context.Context, r *admission.Request, service, old *corev1.Service) error {
		for _, ip := range service.Spec.ExternalIPs {
			if old == nil || !slices.Contains(old.Spec.ExternalIPs, ip) {
				return forbidden(r, "this cluster takes no new spec.externalIPs")
			}
		}
		return nil
	})}, nil
}
