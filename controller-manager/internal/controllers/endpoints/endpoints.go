// Package endpoints publishes the pods behind each Service as Endpoints, for the clients that do not read EndpointSlices.
//
//nolint:staticcheck // Endpoints are deprecated, and serving them is this package's job
package endpoints

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/endpoint"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

const (
	managerLabel, manager = "endpoints.kubernetes.io/managed-by", "endpoint-controller"
	capacity              = 1000
)

// Setup makes c the controller of Endpoints.
func Setup(c *loop.Controller) {
	services, all := loop.Watch[*corev1.Service](c), loop.Read[*corev1.Endpoints](c)
	podsOf := endpoint.Pods(c, services)
	all.OnEither(func(e *corev1.Endpoints) { c.Enqueue(api.Named[*corev1.Service](e.Namespace, e.Name)) })
	// Hand-written Endpoints may come before their Service, but go with it.
	var bereft sync.Map // the UIDs of Endpoints whose Service has been deleted
	services.OnChange(func(before, after *corev1.Service) {
		service := cmp.Or(after, before)
		if e := all.Get(service.Namespace, service.Name); e != nil && after == nil {
			bereft.Store(e.UID, true)
			c.Enqueue(api.RefOf(service))
		} else if e != nil {
			bereft.Delete(e.UID)
		}
	})
	all.OnChange(func(before, after *corev1.Endpoints) {
		if after == nil {
			bereft.Delete(before.UID)
		}
	})
	abandoned := func(e *corev1.Endpoints) bool {
		_, ok := bereft.Load(e.UID)
		return ok || e.Labels[managerLabel] == manager
	}
	c.Plan = func(p *loop.Plan, key api.Ref) {
		service, seen := services.Get(key.Namespace, key.Name), all.Get(key.Namespace, key.Name)
		if service != nil && endpoint.HasPods(service) {
			plan(p, service, seen, podsOf(service))
		} else if service == nil && seen != nil && abandoned(seen) && seen.DeletionTimestamp == nil {
			if live, ok := p.Lookup(key); ok && live == nil {
				p.Delete(seen)
			}
		}
	}
}

func plan(p *loop.Plan, service *corev1.Service, seen *corev1.Endpoints, pods []*corev1.Pod) {
	next := &corev1.Endpoints{ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name}}
	if seen != nil {
		next.TypeMeta, next.ObjectMeta = seen.TypeMeta, *seen.ObjectMeta.DeepCopy()
	}
	next.Labels = endpoint.Labels(service)
	next.Labels[managerLabel] = manager
	delete(next.Annotations, corev1.EndpointsLastChangeTriggerTime)
	delete(next.Annotations, corev1.EndpointsOverCapacity)

	always := service.Spec.PublishNotReadyAddresses
	pods = workload.Where(pods, func(pod *corev1.Pod) bool { return always || pod.DeletionTimestamp == nil })
	if len(pods) > capacity {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, corev1.EndpointsOverCapacity, "truncated")
		pods = append(workload.Where(pods, workload.Ready), workload.Where(pods, func(pod *corev1.Pod) bool { return !workload.Ready(pod) })...)[:capacity]
	}
	subsets := map[string]corev1.EndpointSubset{}
	for _, pod := range pods {
		address := corev1.EndpointAddress{IP: pod.Status.PodIP, Hostname: endpoint.Hostname(service, pod), NodeName: &pod.Spec.NodeName, TargetRef: endpoint.Target(pod)}
		if len(service.Spec.IPFamilies) > 0 {
			address.IP = endpoint.Address(pod, service.Spec.IPFamilies[0])
		}
		ports, key := endpoint.Ports(service, pod), ""
		if address.IP == "" || len(ports) == 0 && len(service.Spec.Ports) > 0 {
			continue
		}
		for _, port := range ports {
			key += fmt.Sprintln(port.Name, port.Port, port.Protocol, ptr.Deref(port.AppProtocol, ""))
		}
		subset := subsets[key]
		if subset.Ports = ports; always || workload.Ready(pod) {
			subset.Addresses = append(subset.Addresses, address)
		} else {
			subset.NotReadyAddresses = append(subset.NotReadyAddresses, address)
		}
		subsets[key] = subset
	}
	for _, key := range slices.Sorted(maps.Keys(subsets)) {
		next.Subsets = append(next.Subsets, subsets[key])
	}
	if seen != nil {
		p.Update(seen, next)
	} else if service.DeletionTimestamp == nil {
		p.Create(next)
	}
}
