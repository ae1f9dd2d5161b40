package announce

import (
	"net"
	"net/netip"
	"slices"
	"testing"
)

// Any host on the link can send these.
func FuzzPackets(f *testing.F) {
	f.Add(slices.Concat(arpStart, make([]byte, 22)))
	f.Add(slices.Concat([]byte{advertisement}, make([]byte, 23), []byte{targetOption}, make([]byte, 7)))
	f.Fuzz(func(t *testing.T, packet []byte) {
		for _, parse := range []func([]byte) (netip.Addr, net.HardwareAddr){parseARP, parseAdvertisement} {
			if addr, holder := parse(packet); holder != nil && (len(holder) != 6 || !addr.IsValid()) {
				t.Errorf("%v is said to hold %v", holder, addr)
			}
		}
	})
}
