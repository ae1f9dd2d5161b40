package conntrack

import (
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/proxy/internal/service"
)

func TestAPassSparesTheFlowsOfRulesThatAreNewerThanIt(t *testing.T) {
	asked := netip.MustParseAddrPort("10.96.0.10:53")
	gone, fresh := netip.MustParseAddrPort("10.244.1.2:53"), netip.MustParseAddrPort("10.244.1.3:53")
	servedBy := func(endpoints ...netip.AddrPort) []service.Change {
		key := service.Key{Addr: asked.Addr(), Protocol: corev1.ProtocolUDP, Port: asked.Port()}
		return []service.Change{{New: &service.Frontend{Key: key, Serving: endpoints}}}
	}
	c := NewCleaner()
	c.Applied(servedBy())
	pass := staleFlows{cleaner: c, work: frontends{}}
	c.take(pass.work)
	check := func(when string, answers netip.AddrPort, want bool) {
		t.Helper()
		flow := &netlink.ConntrackFlow{
			Forward: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, DstIP: asked.Addr().AsSlice(), DstPort: asked.Port()},
			Reverse: netlink.IPTuple{SrcIP: answers.Addr().AsSlice(), SrcPort: answers.Port()},
		}
		if got := pass.MatchConntrackFlow(flow); got != want {
			t.Errorf("%s, the flow to %v is stale: %v, want %v", when, answers, got, want)
		}
	}
	check("without endpoints", fresh, true)
	c.Writing(servedBy(fresh))
	check("during the write", fresh, false)
	check("during the write", gone, true)
	c.Applied(servedBy(fresh))
	check("after the write", fresh, false)
	check("after the write", gone, true)
	if len(c.writing) > 0 {
		t.Errorf("%v is still being written", c.writing)
	}
}

func TestExactlyTheStaleFlowsGo(t *testing.T) {
	const gone, serving = "10.244.1.2:53", "10.244.1.3:53"
	front := func(protocol corev1.Protocol, address string, endpoints ...string) *service.Frontend {
		at := netip.MustParseAddrPort(address)
		f := &service.Frontend{Key: service.Key{Addr: at.Addr(), Protocol: protocol, Port: at.Port()}}
		for _, endpoint := range endpoints {
			f.Serving = append(f.Serving, netip.MustParseAddrPort(endpoint))
		}
		return f
	}
	c := NewCleaner()
	c.Applied([]service.Change{
		{New: front(corev1.ProtocolUDP, "10.96.0.10:53", serving)},
		{New: front(corev1.ProtocolTCP, "10.96.0.10:53", serving)},
		{New: front(corev1.ProtocolUDP, "10.96.0.11:53")},
		{Old: front(corev1.ProtocolUDP, "10.96.0.12:53", gone)},
		{New: front(corev1.ProtocolTCP, "10.96.0.13:53", serving)},
		{New: front(corev1.ProtocolUDP, "0.0.0.0:30053", serving)},
		{New: front(corev1.ProtocolUDP, "[fd00::10]:53", "[fd01::3]:53")},
		{New: front(corev1.ProtocolUDP, "[::]:30054", "[fd01::3]:53")},
	})
	pass := staleFlows{c, frontends{}, map[netip.Addr]bool{netip.MustParseAddr("192.0.2.1"): true, netip.MustParseAddr("2001:db8::1"): true}}
	c.take(pass.work)
	const udp, tcp = unix.IPPROTO_UDP, unix.IPPROTO_TCP
	for _, test := range []struct {
		what           string
		protocol       uint8
		asked, answers string
		stale          bool
	}{
		{"to a backend that is gone", udp, "10.96.0.10:53", gone, true},
		{"to a backend that still serves", udp, "10.96.0.10:53", serving, false},
		{"to a backend's former port", udp, "10.96.0.10:53", "10.244.1.3:54", true},
		{"that began before the rules", udp, "10.96.0.10:53", "10.96.0.10:53", true},
		{"of TCP", tcp, "10.96.0.10:53", gone, false},
		{"to a Service with no backend left", udp, "10.96.0.11:53", gone, true},
		{"to a deleted Service", udp, "10.96.0.12:53", gone, true},
		{"to a deleted Service's address, untranslated", udp, "10.96.0.12:53", "10.96.0.12:53", false},
		{"to a port of which only TCP changed", udp, "10.96.0.13:53", gone, false},
		{"to another Service", udp, "10.96.0.99:53", gone, false},
		{"to another port of the Service", udp, "10.96.0.10:54", gone, false},
		{"straight to the pod", udp, gone, gone, false},
		{"through a node port to a backend that is gone", udp, "192.0.2.1:30053", gone, true},
		{"through a node port on loopback", udp, "127.0.0.1:30053", gone, true},
		{"through a node port to a backend that still serves", udp, "192.0.2.1:30053", serving, false},
		{"to that port of another host", udp, "192.0.2.2:30053", "192.0.2.2:30053", false},
		{"to that port in the other family", udp, "[2001:db8::1]:30053", "[2001:db8::1]:30053", false},
		{"of IPv6 to a backend that is gone", udp, "[fd00::10]:53", "[fd01::2]:53", true},
		{"of IPv6 to a backend that still serves", udp, "[fd00::10]:53", "[fd01::3]:53", false},
		{"of IPv6 through a node port", udp, "[2001:db8::1]:30054", "[fd01::2]:53", true},
	} {
		asked, answers := netip.MustParseAddrPort(test.asked), netip.MustParseAddrPort(test.answers)
		flow := &netlink.ConntrackFlow{
			Forward: netlink.IPTuple{Protocol: test.protocol, DstIP: asked.Addr().AsSlice(), DstPort: asked.Port()},
			Reverse: netlink.IPTuple{SrcIP: answers.Addr().AsSlice(), SrcPort: answers.Port()},
		}
		if got := pass.MatchConntrackFlow(flow); got != test.stale {
			t.Errorf("a flow %s is stale: %v, want %v", test.what, got, test.stale)
		}
	}
}
