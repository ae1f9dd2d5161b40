package network

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// A service is a dual-stack Service with port 80 for TCP and UDP, whose EndpointSlices the test writes.
type service struct {
	*corev1.Service
	w          *world
	targetPort int32 // of the next setBackends; zero for serverPort
}

var serial atomic.Int32

func (w *world) service(t testing.TB, change func(*corev1.ServiceSpec), backends ...backend) *service {
	t.Helper()
	svc := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("svc", serial.Add(1))}, Spec: corev1.ServiceSpec{
		IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack),
		Ports:          []corev1.ServicePort{{Name: "tcp", Protocol: "TCP", Port: 80}, {Name: "udp", Protocol: "UDP", Port: 80}},
	}}
	if change != nil {
		change(&svc.Spec)
	}
	svc, err := w.api.CoreV1().Services("default").Create(t.Context(), svc, metav1.CreateOptions{})
	harness.Must(t, err)
	s := &service{Service: svc, w: w}
	t.Cleanup(func() { s.delete(t) })
	s.setBackends(t, backends...)
	return s
}

func nodePort(spec *corev1.ServiceSpec) { spec.Type = corev1.ServiceTypeNodePort }

func (s *service) delete(t testing.TB) {
	if err := s.w.api.CoreV1().Services("default").Delete(context.Background(), s.Name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		harness.Must(t, err)
	}
}

func (s *service) clusterIP(family int) string {
	return at(netip.MustParseAddr(s.Spec.ClusterIPs[family]), 80)
}

func (s *service) on(n *node, family int, protocol string) string {
	for _, port := range s.Spec.Ports {
		if port.Name == protocol {
			return at(n.addrs[family], uint16(port.NodePort))
		}
	}
	panic("the Service has no port " + protocol)
}

// expose gives a LoadBalancer its addresses, and leads the outside host to them through a node.
func (s *service) expose(t testing.TB, via *node) (addrs [2]netip.Addr) {
	t.Helper()
	addrs = s.w.publicAddresses(t, via)
	s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: addrs[0].String()}, {IP: addrs[1].String()}}
	var err error
	s.Service, err = s.w.api.CoreV1().Services("default").UpdateStatus(t.Context(), s.Service, metav1.UpdateOptions{})
	harness.Must(t, err)
	return addrs
}

func (w *world) publicAddresses(t testing.TB, via *node) [2]netip.Addr {
	number := serial.Add(1)
	addrs := [2]netip.Addr{netip.AddrFrom4([4]byte{198, 18, byte(number >> 8), byte(number)}), netip.MustParseAddr(fmt.Sprintf("2001:db8::%x", number))}
	w.outside.ip(t, fmt.Sprintf("route add %s via %s", addrs[0], via.addrs[0]), fmt.Sprintf("route add %s via %s", addrs[1], via.addrs[1]))
	return addrs
}

// A backend is a pod as an endpoint.
type backend struct {
	*pod
	conditions discoveryv1.EndpointConditions
	hints      *discoveryv1.EndpointHints
}

func ready(pods ...*pod) (backends []backend) {
	for _, p := range pods {
		backends = append(backends, backend{pod: p})
	}
	return backends
}

func draining(p *pod) backend {
	return backend{pod: p, conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}}
}

func unready(p *pod) backend {
	return backend{pod: p, conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(false)}}
}

func (s *service) setBackends(t testing.TB, backends ...backend) {
	t.Helper()
	client := s.w.api.DiscoveryV1().EndpointSlices("default")
	for family, kind := range []discoveryv1.AddressType{discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6} {
		slice := &discoveryv1.EndpointSlice{AddressType: kind, ObjectMeta: metav1.ObjectMeta{
			Name: s.Name + "-" + strings.ToLower(string(kind)), Labels: map[string]string{discoveryv1.LabelServiceName: s.Name}}}
		for _, port := range s.Spec.Ports {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: new(cmp.Or(s.targetPort, serverPort))})
		}
		for _, b := range backends {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{b.addrs[family].String()}, NodeName: &b.node.name, Conditions: b.conditions, Hints: b.hints})
		}
		_, err := client.Update(t.Context(), slice, metav1.UpdateOptions{})
		if apierrors.IsNotFound(err) {
			_, err = client.Create(t.Context(), slice, metav1.CreateOptions{})
		}
		harness.Must(t, err)
	}
}

// settle waits until the proxies of the nodes, or else all, have applied all earlier changes.
func (w *world) settle(t testing.TB, nodes ...*node) {
	t.Helper()
	if len(nodes) == 0 {
		nodes = w.nodes
	}
	w.awaitMarker(t, nodes)
	// IPVS has no transactions: a marker answers once its write has begun. The next marker's shows that it has ended.
	if slices.ContainsFunc(nodes, func(n *node) bool { return n.mode == "ipvs" }) {
		w.awaitMarker(t, nodes)
	}
}

func (w *world) awaitMarker(t testing.TB, nodes []*node) {
	t.Helper()
	marker := w.service(t, nil, ready(w.a)...)
	for _, n := range nodes {
		for family := range 2 {
			harness.Eventually(t, n.name+" has caught up", func() error {
				_, err := n.ask("udp", marker.clusterIP(family), silence/3)
				return err
			})
		}
	}
}
