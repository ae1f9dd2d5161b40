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
