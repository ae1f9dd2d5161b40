// Package discovery declares EndpointSlices.
package discovery

import (
	"cmp"
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	netutils "k8s.io/utils/net"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/rest"
)

type slice = discoveryv1.EndpointSlice

// EndpointSlices declares the lists of where Services' traffic goes.
var EndpointSlices = rest.Resource[slice]{
	Names:  declare.Namespaced(discoveryv1.SchemeGroupVersion, "endpointslices"),
	Policy: rest.Policy{Incompatible: []string{"discovery.k8s.io/v1alpha1", "discovery.k8s.io/v1beta1"}},
	Default: func(s *slice) {
		for i := range s.Ports {
			check.DefaultPtr(&s.Ports[i].Name, "")
			check.DefaultPtr(&s.Ports[i].Protocol, corev1.ProtocolTCP)
		}
	},
	Prepare: dropTopology,
	// Labels count, because they tie a slice to its Service.
	SpecChanged: func(s, old *slice) bool {
		return !check.Equal(s.Endpoints, old.Endpoints) || !check.Equal(s.Ports, old.Ports) || !maps.Equal(s.Labels, old.Labels)
	},
	Validate: declare.Rules[slice]{
		Always: checkSlice,
		OnUpdate: func(f check.Field, s, old *slice) {
			check.Immutable(f.At("addressType"), s.AddressType, old.AddressType)
		},
		Warnings: func(f check.Field, s *slice) {
			if s.AddressType == discoveryv1.AddressTypeFQDN {
				f.At("addressType").Warn("FQDN is deprecated, and no proxy routes to such endpoints")
			}
		},
	}.Validate,
	Columns: column.Table(
		column.Text("AddressType", "The family of its addresses.", func(s *slice) string { return string(s.AddressType) }),
		column.Text("Ports", "The ports of its endpoints.", func(s *slice) string {
			return cmp.Or(column.FirstThree(column.Map(s.Ports, portCell)), column.Unset)
		}),
		column.Text("Endpoints", "Its addresses.", func(s *slice) string {
			var addresses []string
			for _, e := range s.Endpoints {
				addresses = append(addresses, e.Addresses...)
			}
			return cmp.Or(column.FirstThree(addresses), column.Unset)
		}),
	),
}

func portCell(port discoveryv1.EndpointPort) string {
	if port.Port == nil {
		return *port.Name
	}
	return strconv.Itoa(int(*port.Port))
}

// dropTopology clears what only an earlier version of the API could write, once the endpoints change.
func dropTopology(c *rest.Call, s, old *slice) {
	if old != nil && check.Equal(s.Endpoints, old.Endpoints) {
		return
	}
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; e.DeprecatedTopology != nil {
			e.DeprecatedTopology = nil
			c.Warn("endpoints.deprecatedTopology: ignored; set nodeName and zone")
		}
	}
}

func checkSlice(f check.Field, s *slice) {
	check.NeedOneOf(f.At("addressType"), s.AddressType, "FQDN", "IPv4", "IPv6")
	if f.At("endpoints").MaxItems(len(s.Endpoints), 1000) {
		for f, e := range check.Each(f.At("endpoints"), s.Endpoints) {
			checkEndpoint(f, e, s.AddressType)
		}
	}
	if !f.At("ports").MaxItems(len(s.Ports), 20000) {
		return
	}
	var names check.Seen[string]
	for f, port := range check.Each(f.At("ports"), s.Ports) {
		f.At("name").EmptyOr(*port.Name, check.Label)
		names.Unique(f.At("name"), *port.Name)
		check.MaybeOneOf(f.At("protocol"), port.Protocol, "SCTP", "TCP", "UDP")
		f.At("appProtocol").NilOr(port.AppProtocol, check.QualifiedName)
	}
}

func checkEndpoint(f check.Field, e *discoveryv1.Endpoint, kind discoveryv1.AddressType) {
	f.At("addresses").NeedIf(len(e.Addresses) == 0)
	f.At("addresses").MaxItems(len(e.Addresses), 100)
	for at, address := range check.Each(f.At("addresses"), e.Addresses) {
		switch kind {
		case discoveryv1.AddressTypeFQDN:
			at.Add(validation.IsFullyQualifiedDomainName(at.Path(), *address)...)
		case discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6:
			at.ReachableIP(*address)
			if family := netutils.IPFamilyOfString(*address); family != netutils.IPFamilyUnknown && "IPv"+string(family) != string(kind) {
				f.At("addresses").Invalidf(*address, "must be an %s address", kind)
			}
		}
	}
	f.At("nodeName").NilOr(e.NodeName, check.Subdomain)
	f.At("hostname").NilOr(e.Hostname, check.Label)
	if e.Hints != nil {
		checkHints(f.At("hints.forZones"), column.Map(e.Hints.ForZones, func(z discoveryv1.ForZone) string { return z.Name }), check.LabelValue)
		checkHints(f.At("hints.forNodes"), column.Map(e.Hints.ForNodes, func(n discoveryv1.ForNode) string { return n.Name }), check.Subdomain)
	}
}

func checkHints(f check.Field, names []string, format check.Format) {
	if !f.MaxItems(len(names), 8) {
		return
	}
	var seen check.Seen[string]
	for f, name := range check.Each(f, names) {
		seen.Unique(f.At("name"), *name)
		f.At("name").Is(*name, format)
	}
}
