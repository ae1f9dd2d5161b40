package controllers_test

import (
	"fmt"
	"testing"
)

func service(name, metadata, spec string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s, %s}, spec: {ports: [{name: http, port: 80, targetPort: 8080}], %s}}`, name, metadata, spec)
}

func TestEndpointsFollowPods(t *testing.T) {
	s := start(t)
	const state = ".endpoints[*].conditions.ready .endpoints[*].conditions.serving .endpoints[*].conditions.terminating"
	s.create(service("web", "", "selector: {app: web}"))
	s.want("endpointslices", ".addressType .endpoints[*]", "IPv4")
	first := s.get("endpointslices", uids)
	s.create(pod("one", "labels: {app: web}", "slow-stop", "nodeName: node-a, hostname: h, subdomain: web"))
	s.want("endpointslices", state+" .endpoints[*].zone .endpoints[*].hostname .ports[*].port", "true true false a h 8080")
	s.is("endpointslices", uids, first)
	s.is("endpointslices", ".endpoints[*].addresses[*]", s.get("pods/one", ".status.podIP"))
	s.want("endpoints/web", ".subsets[*].addresses[*].targetRef.name .subsets[*].ports[*].port", "one 8080")
	s.delete("pods/one")
	s.want("endpointslices", state, "false true true")
	s.patch("pods/one", `{metadata: {labels: {app: null}}}`)
	s.create(pod("two", "labels: {app: web}", "unready", ""))
	s.want("endpointslices", state+" .endpoints[*].targetRef.name", "false false false two")
	s.want("endpoints/web", ".subsets[*].addresses .subsets[*].notReadyAddresses[*].targetRef.name", "two")
	s.delete("services/web")
	s.wantGone("endpoints")
	s.wantGone("endpointslices")
}

func TestSlicesArePackedAndSplitByPort(t *testing.T) {
	s := start(t)
	for i, port := range []int{81, 81, 81, 81, 81, 82} {
		s.create(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: p%d, labels: {app: web}},
			spec: {containers: [{name: c, image: v1, ports: [{name: http, containerPort: %d}]}]}}`, i, port))
	}
	s.want("pods", ".status.phase", "Running Running Running Running Running Running")
	s.create(`{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {app: web}, ports: [{port: 80, targetPort: http}]}}`)
	s.want("endpointslices", ".ports[*].port .endpoints[*].conditions.ready", "81 true 81 true true true true 82 true")
}

func TestTopologyHints(t *testing.T) {
	s := start(t)
	s.create(pod("one", "labels: {app: web}", "v1", "nodeName: node-a"), pod("two", "labels: {app: web}", "v1", "nodeName: node-a"),
		service("close", "", "selector: {app: web}, trafficDistribution: PreferSameNode"),
		service("auto", "annotations: {service.kubernetes.io/topology-mode: Auto}", "selector: {app: web}"))
	s.want("endpointslices?kubernetes.io/service-name=close", ".endpoints[*].hints.forZones[*].name .endpoints[*].hints.forNodes[*].name", "a a node-a node-a")
	s.until("endpointslices?kubernetes.io/service-name=auto", ".endpoints[*].hints.forZones[*].name", "lends one to zone b", func(got string) bool {
		return got == "a b" || got == "b a"
	})
}

func TestHandWrittenEndpointsAreMirrored(t *testing.T) {
	s := start(t)
	s.create(service("outside", "", ""), `{apiVersion: v1, kind: Endpoints, metadata: {name: outside},
		subsets: [{addresses: [{ip: 192.0.2.5}], notReadyAddresses: [{ip: "2001:db8::5"}], ports: [{name: http, port: 81}]}]}`)
	s.want("endpointslices", ".addressType .endpoints[*].addresses[*] .endpoints[*].conditions.ready", "IPv4 192.0.2.5 true IPv6 2001:db8::5 false")
	s.patch("endpoints/outside", `{metadata: {labels: {endpointslice.kubernetes.io/skip-mirror: "true"}}}`)
	s.wantGone("endpointslices")
	s.delete("services/outside")
	s.wantGone("endpoints")
}

// The range is IPv6, so that the Services of the other scenarios get no address from it.
func TestServiceCIDRStaysWhileAnAddressNeedsIt(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: extra}, spec: {cidrs: ["fd00:200::/112"]}}`,
		`{apiVersion: networking.k8s.io/v1, kind: IPAddress, spec: {parentRef: {resource: services, namespace: $NS, name: web}},
			metadata: {name: "fd00:200::9", labels: {ipaddress.kubernetes.io/ip-family: IPv6, ipaddress.kubernetes.io/managed-by: ipallocator.k8s.io}}}`)
	s.want("servicecidrs/extra", condition("Ready", "status")+" .metadata.finalizers[*]", "True networking.k8s.io/service-cidr-finalizer")
	s.delete("servicecidrs/extra")
	s.want("servicecidrs/extra", condition("Ready", "reason"), "Terminating")
	s.delete("ipaddresses/fd00:200::9")
	s.wantGone("servicecidrs/extra")
}
