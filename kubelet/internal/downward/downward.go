// Package downward answers what a pod asks about itself, for its environment and its volumes.
package downward

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Field returns the value at a fieldRef's path. Addresses come from the pod's status.
func Field(pod *corev1.Pod, path string) (string, error) {
	if field, key, ok := strings.Cut(path, "['"); ok {
		key = strings.TrimSuffix(key, "']")
		switch field {
		case "metadata.labels":
			return pod.Labels[key], nil
		case "metadata.annotations":
			return pod.Annotations[key], nil
		}
	}
	var ips []string
	switch path {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return lines(pod.Labels), nil
	case "metadata.annotations":
		return lines(pod.Annotations), nil
	case "spec.nodeName":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	case "status.hostIP":
		return pod.Status.HostIP, nil
	case "status.podIP":
		return pod.Status.PodIP, nil
	case "status.hostIPs":
		for _, ip := range pod.Status.HostIPs {
			ips = append(ips, ip.IP)
		}
	case "status.podIPs":
		for _, ip := range pod.Status.PodIPs {
			ips = append(ips, ip.IP)
		}
	default:
		return "", fmt.Errorf("fieldRef %q is not a field that a pod can read", path)
	}
	return strings.Join(ips, ","), nil
}

func lines(m map[string]string) string {
	var out []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		out = append(out, key+"="+strconv.Quote(m[key]))
	}
	return strings.Join(out, "\n")
}

// Resource returns a resourceFieldRef's value, rounded up to whole divisors. A missing limit reads
// as the pod's, or else as all that the node can give. container stands in where ref names none.
func Resource(pod *corev1.Pod, container string, ref *corev1.ResourceFieldSelector, allocatable corev1.ResourceList) (string, error) {
	if ref.ContainerName != "" {
		container = ref.ContainerName
	}
	var resources corev1.ResourceRequirements
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.Name == container {
			resources = c.Resources
		}
	}
	side, suffix, _ := strings.Cut(ref.Resource, ".")
	name := corev1.ResourceName(suffix)
	var amount resource.Quantity
	switch side {
	case "requests":
		amount = resources.Requests[name]
	case "limits":
		amount = resources.Limits[name]
		if amount.IsZero() && pod.Spec.Resources != nil {
			amount = pod.Spec.Resources.Limits[name]
		}
		if amount.IsZero() {
			amount = allocatable[name]
		}
	default:
		return "", fmt.Errorf("resourceFieldRef %q must begin with requests or limits", ref.Resource)
	}
	divisor := ref.Divisor
	if divisor.IsZero() {
		divisor = *resource.NewQuantity(1, resource.DecimalSI)
	}
	n, d := amount.Value(), divisor.Value()
	if name == corev1.ResourceCPU {
		n, d = amount.MilliValue(), divisor.MilliValue()
	}
	return strconv.FormatInt((n+d-1)/d, 10), nil
}
