package core

import (
	"net"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

// Endpoints declares the forerunner of EndpointSlices.
var Endpoints = rest.Resource[endpoints]{
	Names: declare.Namespaced(v1, "endpoints", "ep"),
	Policy: rest.Policy{
		StoragePrefix: "services/endpoints", CreateOnUpdate: true,
		Deprecation: "v1 Endpoints is deprecated in v1.33+; use discovery.k8s.io/v1 EndpointSlice", // tools filter on this text
	},
	Default: func(e *endpoints) {
		for _, subset := range e.Subsets {
			for i := range subset.Ports {
				check.Default(&subset.Ports[i].Protocol, corev1.ProtocolTCP)
			}
		}
	},
	Validate: declare.Always(checkEndpoints),
	Columns:  column.Table(column.Text("Endpoints", "The addresses that are ready.", endpointsCell)),
}

type endpoints = corev1.Endpoints //nolint:staticcheck // deprecated, and still served

func checkEndpoints(f check.Field, e *endpoints) {
	for f, subset := range check.Each(f.At("subsets"), e.Subsets) {
		if len(subset.Addresses)+len(subset.NotReadyAddresses) == 0 {
			f.Required("needs addresses or notReadyAddresses")
		}
		checkAddresses(f.At("addresses"), subset.Addresses)
		checkAddresses(f.At("notReadyAddresses"), subset.NotReadyAddresses)
		for f, port := range check.Each(f.At("ports"), subset.Ports) {
			f.At("name").NeedIf(port.Name == "" && len(subset.Ports) > 1)
			f.At("name").EmptyOr(port.Name, check.Label)
			f.At("port").Port(port.Port)
			f.At("protocol").Protocol(port.Protocol)
			f.At("appProtocol").NilOr(port.AppProtocol, check.QualifiedName)
		}
	}
}

func checkAddresses(f check.Field, addresses []corev1.EndpointAddress) {
	for f, address := range check.Each(f, addresses) {
		f.At("ip").ReachableIP(address.IP)
		f.At("hostname").EmptyOr(address.Hostname, check.Label)
		f.At("nodeName").NilOr(address.NodeName, check.Subdomain)
	}
}

func endpointsCell(e *endpoints) string {
	if len(e.Subsets) == 0 {
		return column.None
	}
	var all []string
	for _, subset := range e.Subsets {
		if len(subset.Ports) == 0 {
			all = append(all, column.Map(subset.Addresses, func(a corev1.EndpointAddress) string { return a.IP })...)
		}
		for _, port := range subset.Ports {
			for _, address := range subset.Addresses {
				all = append(all, net.JoinHostPort(address.IP, strconv.Itoa(int(port.Port))))
			}
		}
	}
	return column.FirstThree(all)
}
