// Package services declares Services, and gives them their cluster IPs and node ports.
//
// What is taken is recorded in etcd as upstream records it: an IPAddress object for each address, and one
// bitmap for the node ports. Both change only by compare-and-swap, so any number of apiservers, of either
// make, can allocate at once. The invariants:
//
//  1. A value is recorded before the Service that uses it is stored.
//  2. It is released only after the Service is known not to use it.
//
// A crash between the two writes can so leak a value, but never hand it out twice. Repair collects the leaks.
package services

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

// Resource declares Services, with the proxy to their endpoints.
func Resource(a *Allocator, proxy rest.Subresource) rest.Resource[corev1.Service] {
	return rest.Resource[corev1.Service]{
		Names:   declare.InAll(declare.Namespaced(corev1.SchemeGroupVersion, "services", "svc")),
		Policy:  rest.Policy{StoragePrefix: "services/specs", ValidateName: apivalidation.NameIsDNS1035Label, CreateOnUpdate: true, ReturnDeleted: true},
		Format:  format(a.families[0]),
		Default: setDefaults,
		Reserve: a.reserve,
		Prepare: func(_ *rest.Call, svc, _ *corev1.Service) {
			if svc.Spec.Type != corev1.ServiceTypeLoadBalancer {
				svc.Status.LoadBalancer = corev1.LoadBalancerStatus{}
			}
		},
		Validate:     declare.Rules[corev1.Service]{Always: checkService, OnUpdate: checkUpdate, Warnings: warn}.Validate,
		AfterDelete:  func(c *rest.Call, svc *corev1.Service) { a.release(c, svc, holdingsOf(svc)) },
		Status:       &rest.Part[*corev1.Service]{Validate: declare.Always(checkStatus)},
		Subresources: []rest.Subresource{proxy},
		Fields:       map[string]func(*corev1.Service) string{"spec.clusterIP": clusterIP, "spec.type": serviceType},
		Columns: column.Table(
			column.Text("Type", "How the Service is reached.", serviceType),
			column.Text("Cluster-IP", "Its address inside the cluster.", func(svc *corev1.Service) string { return column.OrNone(clusterIP(svc)) }),
			column.Text("External-IP", "Its addresses outside the cluster.", externalCell),
			column.Text("Port(s)", "Its ports, with their node ports.", portsCell),
			column.Wide(column.Text("Selector", "The labels of its pods.", func(svc *corev1.Service) string { return labels.FormatLabels(svc.Spec.Selector) })),
		),
	}
}

func clusterIP(svc *corev1.Service) string   { return svc.Spec.ClusterIP }
func serviceType(svc *corev1.Service) string { return string(svc.Spec.Type) }

func setDefaults(svc *corev1.Service) {
	spec := &svc.Spec
	check.Default(&spec.Type, corev1.ServiceTypeClusterIP)
	check.Default(&spec.SessionAffinity, corev1.ServiceAffinityNone)
	switch spec.SessionAffinity {
	case corev1.ServiceAffinityNone:
		spec.SessionAffinityConfig = nil
	case corev1.ServiceAffinityClientIP:
		check.DefaultPtr(&spec.SessionAffinityConfig, corev1.SessionAffinityConfig{})
		check.DefaultPtr(&spec.SessionAffinityConfig.ClientIP, corev1.ClientIPConfig{})
		check.DefaultPtr(&spec.SessionAffinityConfig.ClientIP.TimeoutSeconds, corev1.DefaultClientIPServiceAffinitySeconds)
	}
	for i := range spec.Ports {
		port := &spec.Ports[i]
		check.Default(&port.Protocol, corev1.ProtocolTCP)
		if port.TargetPort == intstr.FromInt32(0) || port.TargetPort == intstr.FromString("") {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
	}
	if reachedFromOutside(spec) {
		check.Default(&spec.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyCluster)
	}
	if hasClusterIP(spec) {
		check.DefaultPtr(&spec.InternalTrafficPolicy, corev1.ServiceInternalTrafficPolicyCluster)
	} else if policy := ptr.Deref(spec.InternalTrafficPolicy, ""); policy == "Cluster" || policy == "Local" {
		spec.InternalTrafficPolicy = nil // any other value is for validation to refuse
	}
	if isBalanced(spec) {
		check.DefaultPtr(&spec.AllocateLoadBalancerNodePorts, true)
		for i, ingress := range svc.Status.LoadBalancer.Ingress {
			if ingress.IP != "" {
				check.DefaultPtr(&svc.Status.LoadBalancer.Ingress[i].IPMode, corev1.LoadBalancerIPModeVIP)
			}
		}
	}
}

func hasClusterIP(spec *corev1.ServiceSpec) bool { return spec.Type != corev1.ServiceTypeExternalName }
func isBalanced(spec *corev1.ServiceSpec) bool   { return spec.Type == corev1.ServiceTypeLoadBalancer }
func isHeadless(spec *corev1.ServiceSpec) bool   { return spec.ClusterIP == corev1.ClusterIPNone }

func canHaveNodePorts(spec *corev1.ServiceSpec) bool {
	return spec.Type == corev1.ServiceTypeNodePort || isBalanced(spec)
}

func getsNodePorts(spec *corev1.ServiceSpec) bool {
	return spec.Type == corev1.ServiceTypeNodePort || isBalanced(spec) && *spec.AllocateLoadBalancerNodePorts
}

func hasHealthCheck(spec *corev1.ServiceSpec) bool {
	return isBalanced(spec) && spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
}

func reachedFromOutside(spec *corev1.ServiceSpec) bool {
	return canHaveNodePorts(spec) || spec.Type == corev1.ServiceTypeClusterIP && len(spec.ExternalIPs) > 0
}

func externalCell(svc *corev1.Service) string {
	switch svc.Spec.Type {
	case corev1.ServiceTypeExternalName:
		return svc.Spec.ExternalName
	case corev1.ServiceTypeLoadBalancer:
		addresses := column.Addresses(svc.Status.LoadBalancer.Ingress, func(i corev1.LoadBalancerIngress) (string, string) { return i.IP, i.Hostname })
		if addresses = append(addresses, svc.Spec.ExternalIPs...); len(addresses) > 0 {
			return strings.Join(addresses, ",")
		}
		return "<pending>"
	}
	return column.OrNone(strings.Join(svc.Spec.ExternalIPs, ","))
}

func portsCell(svc *corev1.Service) string {
	return column.OrNone(column.Join(svc.Spec.Ports, func(p corev1.ServicePort) string {
		if p.NodePort > 0 {
			return fmt.Sprintf("%d:%d/%s", p.Port, p.NodePort, p.Protocol)
		}
		return fmt.Sprintf("%d/%s", p.Port, p.Protocol)
	}))
}
