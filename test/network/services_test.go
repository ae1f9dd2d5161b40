package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"kermo.dev/test/internal/harness"
)

// modes are those that any host has. IPVS is tested in a virtual machine.
var modes = []string{"nftables", "iptables"}

func TestServices(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) { serviceSuite(t, mode) })
	}
}

// serviceSuite is the one suite of packet tests that every mode must pass.
func serviceSuite(t *testing.T, mode string) {
	w := inMode(t, mode)
	for name, test := range map[string]func(*testing.T, *world, int){
		"a cluster IP reaches all endpoints":           clusterIP,
		"a node port reaches all endpoints":            nodePorts,
		"without endpoints clients are refused":        refusal,
		"draining endpoints are the last resort":       termination,
		"the internal policy keeps to the node":        internalPolicy,
		"the external policy keeps the source":         externalPolicy,
		"external addresses and source ranges hold":    externalAddresses,
		"hints keep traffic near":                      topology,
		"a client keeps its endpoint until it expires": affinity,
		"a UDP flow follows the endpoints":             udpFlows,
		"SCTP is translated":                           sctp,
	} {
		for family, label := range []string{"IPv4", "IPv6"} {
			t.Run(name+"/"+label, func(t *testing.T) {
				t.Parallel()
				test(t, w, family)
			})
		}
	}
}

func clusterIP(t *testing.T, w *world, family int) {
	s := w.service(t, nil, ready(w.a, w.c, w.d)...)
	w.settle(t)
	for _, protocol := range []string{"tcp", "udp"} {
		for _, a := range w.b.reaches(t, protocol, s.clusterIP(family), w.a, w.c, w.d) {
			seenAs(t, a, w.b.addrs[family])
		}
		for _, n := range w.nodes {
			n.reaches(t, protocol, s.clusterIP(family), w.a, w.c, w.d)
		}
		hairpin := w.a.reaches(t, protocol, s.clusterIP(family), w.a, w.c, w.d)
		seenAs(t, hairpin["a"], w.a.node.own(family)...)
		seenAs(t, hairpin["c"], w.a.addrs[family])
	}
	w.outside.ip(t, fmt.Sprintf("route add %s via %s", s.Spec.ClusterIPs[family], w.nodes[1].addrs[family]))
	for _, a := range w.outside.reaches(t, "tcp", s.clusterIP(family), w.a, w.c, w.d) {
		seenAs(t, a, w.nodes[1].own(family)...)
	}
}

func nodePorts(t *testing.T, w *world, family int) {
	s := w.service(t, nodePort, ready(w.a, w.d)...)
	w.settle(t)
	for _, n := range w.nodes {
		for _, protocol := range []string{"tcp", "udp"} {
			for _, a := range w.outside.reaches(t, protocol, s.on(n, family, protocol), w.a, w.d) {
				seenAs(t, a, n.own(family)...)
			}
		}
		w.a.reaches(t, "tcp", s.on(n, family, "tcp"), w.a, w.d)
		n.reaches(t, "tcp", s.on(n, family, "tcp"), w.a, w.d)
	}
}

func refusal(t *testing.T, w *world, family int) {
	s := w.service(t, nodePort, unready(w.c))
	w.settle(t)
	for _, protocol := range []string{"tcp", "udp"} {
		w.a.isRefused(t, protocol, s.clusterIP(family))
		w.nodes[0].isRefused(t, protocol, s.clusterIP(family))
	}
	// A program that happens to listen on the node port must not get the Service's clients.
	w.nodes[0].serve(t, uint16(s.Spec.Ports[0].NodePort))
	w.outside.isRefused(t, "tcp", s.on(w.nodes[0], family, "tcp"))
}

func termination(t *testing.T, w *world, family int) {
	s := w.service(t, nil, backend{pod: w.a}, draining(w.c), unready(w.d))
	w.settle(t)
	w.b.reaches(t, "tcp", s.clusterIP(family), w.a)
	s.setBackends(t, unready(w.a), draining(w.c), unready(w.d))
	w.b.reaches(t, "tcp", s.clusterIP(family), w.c)
}

func internalPolicy(t *testing.T, w *world, family int) {
	s := w.service(t, func(spec *corev1.ServiceSpec) {
		nodePort(spec)
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}, backend{pod: w.a}, draining(w.c))
	w.settle(t)
	w.b.reaches(t, "tcp", s.clusterIP(family), w.a)
	w.nodes[1].reaches(t, "tcp", s.clusterIP(family), w.c)
	w.d.isDropped(t, "tcp", s.clusterIP(family))
	w.outside.reaches(t, "tcp", s.on(w.nodes[2], family, "tcp"), w.a)
}

func externalPolicy(t *testing.T, w *world, family int) {
	s := w.service(t, func(spec *corev1.ServiceSpec) {
		spec.Type, spec.ExternalTrafficPolicy = corev1.ServiceTypeLoadBalancer, corev1.ServiceExternalTrafficPolicyLocal
	}, ready(w.a, w.b, w.d)...)
	with, without := w.nodes[0], w.nodes[1]
	balancer := at(s.expose(t, with)[family], 80)
	w.settle(t)
	for _, address := range []string{balancer, s.on(with, family, "tcp")} {
		seenAs(t, w.outside.reaches(t, "tcp", address, w.a, w.b)["a"], w.outside.addrs[family])
	}
	w.outside.isDropped(t, "tcp", s.on(without, family, "tcp"))
	for _, address := range []string{balancer, s.on(without, family, "tcp")} {
		seenAs(t, w.c.reaches(t, "tcp", address, w.a, w.b, w.d)["a"], w.c.addrs[family])
		without.reaches(t, "tcp", address, w.a, w.b, w.d)
	}
	for n, want := range map[*node]string{with: `200 "localEndpoints":2`, without: `503 "localEndpoints":0`} {
		harness.Eventually(t, "the health check of "+n.name+" says "+want, func() error {
			status, body, err := w.outside.get(at(n.addrs[family], uint16(s.Spec.HealthCheckNodePort)), "/healthz")
			if code, field, _ := strings.Cut(want, " "); fmt.Sprint(status) != code || !strings.Contains(strings.ReplaceAll(body, " ", ""), field) {
				return errors.Join(fmt.Errorf("got %d %s", status, body), err)
			}
			return nil
		})
	}
}

func externalAddresses(t *testing.T, w *world, family int) {
	external := w.publicAddresses(t, w.nodes[0])
	balanced := func(backends []backend, ranges ...string) string {
		s := w.service(t, func(spec *corev1.ServiceSpec) {
			spec.Type, spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, ranges
			if len(backends) > 0 {
				spec.ExternalIPs = []string{external[family].String()}
			}
		}, backends...)
		return at(s.expose(t, w.nodes[0])[family], 80)
	}
	outsideRanges := []string{"10.0.1.96/28", "10.0.1.100/32", "fd00:1::100/120"}
	open, closed, empty := balanced(ready(w.c), outsideRanges...), balanced(ready(w.c), podRanges(1)...), balanced(nil, outsideRanges...)
	w.settle(t)
	w.outside.reaches(t, "tcp", at(external[family], 80), w.c)
	w.outside.reaches(t, "tcp", open, w.c)
	w.a.reaches(t, "tcp", closed, w.c)
	w.outside.isDropped(t, "tcp", closed)
	w.a.isDropped(t, "tcp", open)
	w.outside.isRefused(t, "tcp", empty)
	w.a.isDropped(t, "tcp", empty)
}

func topology(t *testing.T, w *world, family int) {
	hinted := func(p *pod, zone string) backend {
		return backend{pod: p, hints: &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}}
	}
	s := w.service(t, nil, hinted(w.a, "zone1"), hinted(w.c, "zone1"), hinted(w.d, "zone2"))
	w.settle(t)
	w.b.reaches(t, "tcp", s.clusterIP(family), w.a, w.c)
	w.nodes[2].reaches(t, "tcp", s.clusterIP(family), w.d)
}

func sticky(seconds int32) func(*corev1.ServiceSpec) {
	return func(spec *corev1.ServiceSpec) {
		nodePort(spec)
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
		spec.SessionAffinityConfig = &corev1.SessionAffinityConfig{ClientIP: &corev1.ClientIPConfig{TimeoutSeconds: &seconds}}
	}
}

// staysWith checks that every new connection goes to one server. With an empty name, the first one chooses.
func (h *host) staysWith(t *testing.T, address, server string) string {
	t.Helper()
	for range 20 {
		a, err := h.ask("tcp", address, surely)
		harness.Must(t, err)
		if server != "" && a.server != server {
			t.Fatalf("%s moved from %s to %s", h.name, server, a.server)
		}
		server = a.server
	}
	return server
}

func affinity(t *testing.T, w *world, family int) {
	long, short := w.service(t, sticky(3600), ready(w.c)...), w.service(t, sticky(1), ready(w.c)...)
	w.settle(t)
	w.b.staysWith(t, long.clusterIP(family), "c")
	w.b.staysWith(t, short.clusterIP(family), "c")
	long.setBackends(t, ready(w.a, w.c, w.d)...)
	short.setBackends(t, ready(w.a, w.c, w.d)...)
	w.settle(t)
	w.b.staysWith(t, long.clusterIP(family), "c")
	w.b.staysWith(t, long.on(w.b.node, family, "tcp"), "c")

	long.setBackends(t, ready(w.a, w.d)...)
	w.settle(t)
	if server := w.b.staysWith(t, long.clusterIP(family), ""); server == "c" {
		t.Error("the client stays with an endpoint that is gone")
	}
	harness.Eventually(t, "an idle client is sent elsewhere", func() error {
		time.Sleep(1100 * time.Millisecond) // the timeout is what is tested
		a, err := w.b.ask("tcp", short.clusterIP(family), likely)
		if a.server == "c" {
			return errors.New("still with c")
		}
		return err
	})
}

func udpFlows(t *testing.T, w *world, family int) {
	s := w.service(t, nodePort, ready(w.a)...)
	w.settle(t)
	inner, err := w.b.dial("udp", s.clusterIP(family), likely)
	harness.Must(t, err)
	defer inner.Close()
	outer, err := w.outside.dial("udp", s.on(w.nodes[1], family, "udp"), likely)
	harness.Must(t, err)
	defer outer.Close()
	answeredBy := func(server string) {
		t.Helper()
		for _, flow := range []net.Conn{inner, outer} {
			harness.Eventually(t, fmt.Sprintf("the flow to %s is answered by %q", flow.RemoteAddr(), server), func() error {
				if a, err := exchange(flow, 1, silence); a.server != server {
					return errors.Join(fmt.Errorf("got %v", a), err)
				}
				return nil
			})
		}
	}
	answeredBy("a")
	s.setBackends(t, draining(w.a), backend{pod: w.c})
	w.settle(t)
	answeredBy("a")
	s.setBackends(t, ready(w.c)...)
	answeredBy("c")
	s.setBackends(t)
	answeredBy("")
	s.setBackends(t, ready(w.d)...)
	answeredBy("d")
	s.delete(t)
	answeredBy("")
}

// sctp sends the first packet of an association through raw sockets, which work without the kernel's SCTP.
func sctp(t *testing.T, w *world, family int) {
	s := w.service(t, func(spec *corev1.ServiceSpec) {
		spec.Ports = []corev1.ServicePort{{Name: "s", Protocol: "SCTP", Port: 80}}
	}, ready(w.c)...)
	w.settle(t)
	protocol := []string{"ip4:132", "ip6:132"}[family]
	var server net.PacketConn
	harness.Must(t, w.c.inside(func() (err error) { server, err = net.ListenPacket(protocol, ""); return err }))
	defer server.Close()
	client, err := w.a.dial(protocol, s.Spec.ClusterIPs[family], likely)
	harness.Must(t, err)
	defer client.Close()

	packet := []byte{0x30, byte(serial.Add(1)), 0, 80, 0, 0, 0, 0, 0, 0, 0, 0, // ports, no tag yet, checksum
		1, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1} // INIT
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	_, err = client.Write(packet)
	harness.Must(t, err)
	harness.Must(t, server.SetDeadline(time.Now().Add(surely)))
	got := make([]byte, 200)
	_, from, err := server.ReadFrom(got)
	harness.Must(t, err)
	if port := binary.BigEndian.Uint16(got[2:]); port != serverPort || from.String() != w.a.addrs[family].String() {
		t.Errorf("a packet from %s came to port %d, want one from %s to %d", from, port, w.a.addrs[family], serverPort)
	}
}
