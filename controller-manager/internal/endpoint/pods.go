// Package endpoint holds what the three controllers of a Service's back ends share: which pods stand
// behind a Service, and how endpoints are packed into EndpointSlices.
package endpoint

import (
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// HasPods reports whether a Service's back ends are the pods that it selects.
func HasPods(service *corev1.Service) bool {
	return len(service.Spec.Selector) > 0 && service.Spec.Type != corev1.ServiceTypeExternalName
}

// Pods wakes a Service when one of its back ends changes, and returns the function that lists them.
func Pods(c *loop.Controller, services cache.Of[*corev1.Service]) func(*corev1.Service) []*corev1.Pod {
	// A Service is filed under one label of its selector, which every pod that it selects must carry.
	byLabel := services.Index("selector", func(service *corev1.Service) []string {
		if !HasPods(service) {
			return nil
		}
		key := slices.Min(slices.Collect(maps.Keys(service.Spec.Selector)))
		return []string{service.Namespace + " " + key + "=" + service.Spec.Selector[key]}
	})
	addressed := func(pod *corev1.Pod) bool { return pod != nil && pod.Status.PodIP != "" && !workload.Finished(pod) }
	pods := loop.Read[*corev1.Pod](c)
	pods.OnChange(func(before, after *corev1.Pod) {
		if addressed(before) && addressed(after) && workload.Ready(before) == workload.Ready(after) && workload.Active(before) == workload.Active(after) &&
			slices.Equal(before.Status.PodIPs, after.Status.PodIPs) && maps.Equal(before.Labels, after.Labels) {
			return
		}
		for _, pod := range workload.Where([]*corev1.Pod{before, after}, addressed) {
			for key, value := range pod.Labels {
				loop.EnqueueAll(c, workload.Where(byLabel.Get(pod.Namespace+" "+key+"="+value), func(service *corev1.Service) bool {
					return labels.ValidatedSetSelector(service.Spec.Selector).Matches(labels.Set(pod.Labels))
				}))
			}
		}
	})
	labelled := pods.ByLabel()
	return func(service *corev1.Service) []*corev1.Pod {
		return workload.Where(labelled.Select(service.Namespace, labels.SelectorFromValidatedSet(service.Spec.Selector)), addressed)
	}
}

// TypeOf returns the family of an address and its canonical spelling, or "" if it is not an address.
func TypeOf(ip string) (discoveryv1.AddressType, string) {
	switch addr, err := netip.ParseAddr(ip); {
	case err != nil:
		return "", ""
	case addr.Unmap().Is4():
		return discoveryv1.AddressTypeIPv4, addr.Unmap().String()
	default:
		return discoveryv1.AddressTypeIPv6, addr.String()
	}
}

// Address returns a pod's address in a family, or "".
func Address(pod *corev1.Pod, family corev1.IPFamily) string {
	for _, ip := range append([]corev1.PodIP{{IP: pod.Status.PodIP}}, pod.Status.PodIPs...) {
		if kind, address := TypeOf(ip.IP); string(kind) == string(family) {
			return address
		}
	}
	return ""
}

// Ports returns a Service's ports as a pod serves them. A named port that the pod lacks is left out.
func Ports(service *corev1.Service, pod *corev1.Pod) (ports []corev1.EndpointPort) {
	for _, port := range service.Spec.Ports {
		number := port.TargetPort.IntVal
		if port.TargetPort.Type == intstr.String {
			number = namedPort(pod, port.TargetPort.StrVal, port.Protocol)
		}
		if number != 0 {
			ports = append(ports, corev1.EndpointPort{Name: port.Name, Port: number, Protocol: port.Protocol, AppProtocol: port.AppProtocol})
		}
	}
	return ports
}

func namedPort(pod *corev1.Pod, name string, protocol corev1.Protocol) int32 {
	for _, containers := range [][]corev1.Container{pod.Spec.Containers, workload.Sidecars(pod)} {
		for i := range containers {
			for _, port := range containers[i].Ports {
				if port.Name == name && port.Protocol == protocol {
					return port.ContainerPort
				}
			}
		}
	}
	return 0
}

// Hostname returns the name that a pod has under a Service in DNS, or "".
func Hostname(service *corev1.Service, pod *corev1.Pod) string {
	if pod.Spec.Subdomain == service.Name {
		return pod.Spec.Hostname
	}
	return ""
}

// Target refers to a pod from its endpoint.
func Target(pod *corev1.Pod) *corev1.ObjectReference {
	return &corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
}

// Labels returns the labels that a Service hands down to its Endpoints and EndpointSlices.
func Labels(service *corev1.Service) map[string]string {
	inherited := map[string]string{}
	maps.Copy(inherited, service.Labels)
	delete(inherited, corev1.IsHeadlessService)
	if service.Spec.ClusterIP == corev1.ClusterIPNone {
		inherited[corev1.IsHeadlessService] = ""
	}
	return inherited
}
