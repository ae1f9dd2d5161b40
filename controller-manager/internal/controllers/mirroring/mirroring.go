// Package mirroring copies the hand-written Endpoints of Services without a selector into EndpointSlices, which proxies read.
//
//nolint:staticcheck // Endpoints are deprecated, and serving them is this package's job
package mirroring

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/endpoint"
	"kermo.dev/controller-manager/internal/loop"
)

const manager = "endpointslicemirroring-controller.k8s.io"

// Setup makes c the controller of mirrored slices. Of each subset it copies at most limit addresses.
func Setup(c *loop.Controller, limit int) {
	all, services := loop.Watch[*corev1.Endpoints](c), loop.Read[*corev1.Service](c)
	slicesOf := endpoint.Slices[*corev1.Endpoints](c, manager)
	services.OnEither(func(s *corev1.Service) { c.Enqueue(api.Named[*corev1.Endpoints](s.Namespace, s.Name)) })
	c.Plan = func(p *loop.Plan, key api.Ref) {
		source, service := all.Get(key.Namespace, key.Name), services.Get(key.Namespace, key.Name)
		wanted, meta := endpoint.Wanted{}, metav1.ObjectMeta{}
		if source != nil && service != nil && len(service.Spec.Selector) == 0 && source.DeletionTimestamp == nil && source.Labels[discoveryv1.LabelSkipMirror] != "true" {
			wanted, meta = mirror(p, source, limit), metaFor(source)
		}
		wanted.Pack(p, slicesOf(key.Namespace, key.Name), meta, limit, time.Time{})
	}
}

func metaFor(source *corev1.Endpoints) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{
		Namespace: source.Namespace, GenerateName: source.Name + "-", OwnerReferences: api.ControlledBy(source),
		Labels: map[string]string{}, Annotations: map[string]string{},
	}
	maps.Copy(meta.Labels, source.Labels)
	meta.Labels[discoveryv1.LabelServiceName], meta.Labels[discoveryv1.LabelManagedBy] = source.Name, manager
	maps.Copy(meta.Annotations, source.Annotations)
	delete(meta.Annotations, corev1.LastAppliedConfigAnnotation)
	delete(meta.Annotations, corev1.EndpointsLastChangeTriggerTime)
	return meta
}

func mirror(p *loop.Plan, source *corev1.Endpoints, limit int) endpoint.Wanted {
	wanted := endpoint.Wanted{}
	for _, subset := range source.Subsets {
		addresses := slices.Concat(subset.Addresses, subset.NotReadyAddresses)
		if len(addresses) > limit {
			p.Warn("TooManyAddressesToMirror", "Only %d of a subset's %d addresses are mirrored", limit, len(addresses))
		}
		for i, address := range addresses[:min(len(addresses), limit)] {
			family, ip := endpoint.TypeOf(address.IP)
			if family == "" {
				p.Warn("InvalidIPAddress", "%q is not an IP address, and is not mirrored", address.IP)
				continue
			}
			e := discoveryv1.Endpoint{
				Addresses: []string{ip}, NodeName: address.NodeName, TargetRef: address.TargetRef,
				Conditions: discoveryv1.EndpointConditions{Ready: new(i < len(subset.Addresses))},
			}
			if address.Hostname != "" {
				e.Hostname = &address.Hostname
			}
			wanted.Add(family, subset.Ports, e)
		}
	}
	return wanted
}
