package settings

import (
	"math/bits"
	"net/netip"
	"slices"
	"testing"
)

// A file that is taken gives settings that the backends can use as they are.
func FuzzConfiguration(f *testing.F) {
	f.Add("mode: iptables\nclusterCIDR: 10.244.1.1/16, fd00::/48\niptables: {masqueradeBit: 31, syncPeriod: 1s}\nnodePortAddresses: [10.0.0.0/8]\n")
	f.Add("mode: ipvs\nipvs: {scheduler: rr, syncPeriod: -1s, excludeCIDRs: ['::/0']}\nmetricsBindAddress: '[::]:1'\noomScoreAdj: null\n")
	f.Add("nftables: {masqueradeBit: null}\ndetectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: veth}\nconntrack: {min: null}\n")
	f.Fuzz(func(t *testing.T, body string) {
		s, _, err := load(t, config(t, body), "--hostname-override=node")
		if err != nil {
			return
		}
		invalid := slices.ContainsFunc(slices.Concat(s.ClusterRanges, s.NodePortRanges), func(p netip.Prefix) bool { return !p.IsValid() })
		if invalid || len(s.ClusterRanges) > 2 || bits.OnesCount32(s.Mark) != 1 || s.SyncPeriod <= 0 || s.MinSyncPeriod < 0 {
			t.Errorf("it takes %+v", s)
		}
	})
}
