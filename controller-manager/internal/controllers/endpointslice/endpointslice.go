// Package endpointslice publishes the pods behind each Service as EndpointSlices, with their readiness,
// termination and topology hints.
package endpointslice

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/endpoint"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// manager is upstream's name, so that either controller takes over the other's slices.
const manager = "endpointslice-controller.k8s.io"

type controller struct {
	podsOf   func(*corev1.Service) []*corev1.Pod
	slicesOf func(namespace, name string) []*discoveryv1.EndpointSlice
	nodes    cache.Of[*corev1.Node]
	limit    int
}

// Setup makes c the controller of EndpointSlices, which hold at most limit endpoints each.
func Setup(c *loop.Controller, limit int) {
	ctl := &controller{slicesOf: endpoint.Slices[*corev1.Service](c, manager), nodes: loop.Read[*corev1.Node](c), limit: limit}
	services := loop.For(c, ctl.plan)
	ctl.podsOf = endpoint.Pods(c, services)
	podsOn := workload.ByNode(loop.Read[*corev1.Pod](c))
	ctl.nodes.OnChange(func(before, after *corev1.Node) {
		if before != nil && after != nil && zoneOf(before) == zoneOf(after) {
			if weightOf(before) != weightOf(after) {
				loop.EnqueueAll(c, services.Filter("", balanced))
			}
			return
		}
		if before == nil {
			before = after
		}
		namespaces := map[string]bool{}
		for _, pod := range podsOn.Get(before.Name) {
			namespaces[pod.Namespace] = true
		}
		loop.EnqueueAll(c, services.Filter("", func(s *corev1.Service) bool { return namespaces[s.Namespace] || balanced(s) }))
	})
}

func (c *controller) plan(p *loop.Plan, service *corev1.Service) {
	wanted := endpoint.Wanted{}
	var pods []*corev1.Pod
	if endpoint.HasPods(service) {
		pods = c.podsOf(service)
		for _, family := range service.Spec.IPFamilies {
			c.add(p, wanted, service, pods, family)
		}
	}
	existing := c.slicesOf(service.Namespace, service.Name)
	if service.DeletionTimestamp != nil && len(existing) == 0 {
		return // new slices would only be collected again
	}
	labels := endpoint.Labels(service)
	labels[discoveryv1.LabelServiceName], labels[discoveryv1.LabelManagedBy] = service.Name, manager
	wanted.Pack(p, existing, metav1.ObjectMeta{
		Namespace: service.Namespace, GenerateName: service.Name + "-", Labels: labels, OwnerReferences: api.ControlledBy(service),
	}, c.limit, trigger(pods, existing, p.Now))
}

// trigger is the earliest change of readiness that the slices do not show yet, or zero. A pod that is new to
// them counts only if it has just become ready: it may have been so for days before a Service selected it.
func trigger(pods []*corev1.Pod, existing []*discoveryv1.EndpointSlice, now time.Time) (earliest time.Time) {
	serving := make(map[types.UID]bool, len(pods))
	for _, slice := range existing {
		for _, e := range slice.Endpoints {
			if e.TargetRef != nil && e.Conditions.Serving != nil {
				serving[e.TargetRef.UID] = *e.Conditions.Serving
			}
		}
	}
	for _, pod := range pods {
		shown, listed := serving[pod.UID]
		if shown == workload.Ready(pod) {
			continue
		}
		ready := workload.Find(pod.Status.Conditions, func(c *corev1.PodCondition) bool { return c.Type == corev1.PodReady })
		if ready != nil && (listed || now.Sub(ready.LastTransitionTime.Time) < 10*time.Second) && (earliest.IsZero() || ready.LastTransitionTime.Time.Before(earliest)) {
			earliest = ready.LastTransitionTime.Time
		}
	}
	return earliest
}

func (c *controller) add(p *loop.Plan, wanted endpoint.Wanted, service *corev1.Service, pods []*corev1.Pod, family corev1.IPFamily) {
	var endpoints []discoveryv1.Endpoint
	var ports [][]corev1.EndpointPort
	for _, pod := range pods {
		address, node := endpoint.Address(pod, family), c.nodes.Get("", pod.Spec.NodeName)
		if address == "" || node == nil && !service.Spec.PublishNotReadyAddresses {
			continue
		}
		serving, terminating := workload.Ready(pod), pod.DeletionTimestamp != nil
		e := discoveryv1.Endpoint{
			Addresses: []string{address}, TargetRef: endpoint.Target(pod),
			NodeName: optional(pod.Spec.NodeName), Hostname: optional(endpoint.Hostname(service, pod)),
			Conditions: discoveryv1.EndpointConditions{
				Ready: new(service.Spec.PublishNotReadyAddresses || serving && !terminating), Serving: &serving, Terminating: &terminating,
			},
		}
		if node != nil {
			e.Zone = optional(zoneOf(node))
		}
		endpoints, ports = append(endpoints, e), append(ports, endpoint.Ports(service, pod))
	}
	c.hint(p, service, endpoints)
	for i, e := range endpoints {
		wanted.Add(discoveryv1.AddressType(family), ports[i], e)
	}
	if len(endpoints) == 0 {
		wanted.Add(discoveryv1.AddressType(family), nil)
	}
}

func optional(value string) *string {
	if value == "" {
		return nil
	}
	return &value
}
