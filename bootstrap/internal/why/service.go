package why

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// Endpoints counts the ready endpoints of each Service, in the family that has the most.
func (s *Snapshot) Endpoints() map[ServiceRef]int {
	type family struct {
		ServiceRef
		discoveryv1.AddressType
	}
	byFamily, ready := map[family]int{}, map[ServiceRef]int{}
	for _, slice := range s.Slices {
		key := family{ServiceRef{slice.Namespace, slice.Labels[discoveryv1.LabelServiceName]}, slice.AddressType}
		for _, e := range slice.Endpoints {
			if ptr.Deref(e.Conditions.Ready, true) {
				byFamily[key]++
			}
		}
		ready[key.ServiceRef] = max(ready[key.ServiceRef], byFamily[key])
	}
	return ready
}

// Service returns a Service's state, and what keeps traffic from reaching its pods.
func (s *Snapshot) Service(service *corev1.Service) (string, []Cause) {
	if service.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("service", service)
	}
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return "is an alias of " + service.Spec.ExternalName, nil
	}
	ready := s.Endpoints()[ServiceRef{service.Namespace, service.Name}]
	state := fmt.Sprintf("has %d ready endpoints", ready)
	if !s.knows("endpointslices") {
		state, ready = "has endpoints that could not be read", 1
	}
	causes := s.backends(service, ready)
	if service.Spec.Type == corev1.ServiceTypeLoadBalancer && len(service.Status.LoadBalancer.Ingress) == 0 {
		causes = append(causes, cause("NoLoadBalancer", "no controller has given the Service an external address",
			"Check the cloud-controller-manager or the load-balancer controller and its address pool, or use the node port.",
			s.quote(s.event(service, func(e *corev1.Event) bool { return e.Type == corev1.EventTypeWarning })))...)
	}
	return state, causes
}

func (s *Snapshot) backends(service *corev1.Service, ready int) []Cause {
	if len(service.Spec.Selector) == 0 && ready == 0 {
		return cause("NoSelector", "the Service has no selector, and nobody has given it a ready endpoint",
			"Set spec.selector, or create an EndpointSlice with the label "+discoveryv1.LabelServiceName+"="+service.Name+".")
	}
	if len(service.Spec.Selector) == 0 || !s.knows("pods") {
		return nil
	}
	selector := labels.SelectorFromSet(service.Spec.Selector)
	nearby := s.Pods.Where(func(p *corev1.Pod) bool { return p.Namespace == service.Namespace && !Finished(p) })
	selected := nearby.Where(func(p *corev1.Pod) bool { return selector.Matches(labels.Set(p.Labels)) })
	if len(selected) == 0 {
		return s.noPods(service, selector, nearby)
	}
	causes := s.pods(selected.Where(func(p *corev1.Pod) bool { return !Ready(p) }))
	for _, port := range service.Spec.Ports {
		causes = append(causes, wrongPort(port, selected)...)
	}
	return s.orController(ready > 0, causes)
}

// noPods looks for the workload that should have made the pods, and then for a slip in the selector.
func (s *Snapshot) noPods(service *corev1.Service, selector labels.Selector, nearby List[*corev1.Pod]) []Cause {
	meant := func(namespace string, template *corev1.PodTemplateSpec) bool {
		return namespace == service.Namespace && selector.Matches(labels.Set(template.Labels))
	}
	through := func(step, state string, causes []Cause) []Cause {
		if len(causes) == 0 {
			causes = cause("ScaledToZero", step+" is scaled to 0", "Scale it up, if that is not meant.")
		}
		return via(step+" "+state, causes)
	}
	for _, d := range s.Deployments {
		if meant(d.Namespace, &d.Spec.Template) {
			state, causes := s.Deployment(d)
			return through("Deployment "+d.Name, state, causes)
		}
	}
	for _, set := range s.StatefulSets {
		if meant(set.Namespace, &set.Spec.Template) {
			state, causes := s.StatefulSet(set)
			return through("StatefulSet "+set.Name, state, causes)
		}
	}
	for _, set := range s.DaemonSets {
		if meant(set.Namespace, &set.Spec.Template) {
			state, causes := s.DaemonSet(set)
			return through("DaemonSet "+set.Name, state, causes)
		}
	}
	return cause("Selector", fmt.Sprintf("the selector %s matches no pod in namespace %s", selector, service.Namespace),
		"Correct the selector or the pods' labels: "+kubectl(service, "get pods --show-labels")+".", nearestMiss(service.Spec.Selector, nearby))
}

// nearestMiss names the pod whose labels come closest: equal values count most, and then common beginnings.
func nearestMiss(selector map[string]string, pods List[*corev1.Pod]) (evidence string) {
	best := 0
	for _, pod := range pods {
		var score int
		var differences []string
		for _, key := range slices.Sorted(maps.Keys(selector)) {
			have, has := pod.Labels[key]
			switch want := selector[key]; {
			case !has:
				differences = append(differences, "no label "+key)
			case have == want:
				score += 100
			default:
				differences = append(differences, key+"="+have)
				for i := 0; i < min(len(have), len(want)) && have[i] == want[i]; i++ {
					score++
				}
			}
		}
		if score > best {
			best, evidence = score, fmt.Sprintf("the closest is pod %s, which has %s", pod.Name, strings.Join(differences, " and "))
		}
	}
	return evidence
}

func wrongPort(port corev1.ServicePort, pods List[*corev1.Pod]) []Cause {
	var declared []string
	for _, pod := range pods {
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			for _, p := range c.Ports {
				if p.Protocol == port.Protocol && (port.TargetPort == intstr.FromString(p.Name) || port.TargetPort == intstr.FromInt32(p.ContainerPort)) {
					return nil
				}
				declared = append(declared, strings.TrimSpace(fmt.Sprintf("%s %d/%s", p.Name, p.ContainerPort, p.Protocol)))
			}
		}
	}
	slices.Sort(declared)
	evidence := "the pods declare no port"
	if len(declared) > 0 {
		evidence = "the pods declare " + Some(slices.Compact(declared))
	}
	switch {
	case port.TargetPort.Type == intstr.String:
		return cause("TargetPort", fmt.Sprintf("no selected pod has a %s port named %s", port.Protocol, port.TargetPort.StrVal), "Correct targetPort, or name the container's port.", evidence)
	case len(declared) > 0:
		return cause("TargetPort", fmt.Sprintf("port %d leads to %d/%s, which no selected pod declares", port.Port, port.TargetPort.IntVal, port.Protocol),
			"Correct targetPort, unless the pods listen there without declaring it.", evidence)
	}
	return nil
}
