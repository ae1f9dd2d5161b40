package agent

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
)

// Any neighbour can send these. Only a whole packet from another host that has the address is a claim.
func FuzzARP(f *testing.F) {
	floating, other := [4]byte{192, 0, 2, 9}, [4]byte{192, 0, 2, 1}
	own, theirs := [6]byte{2, 0, 0, 0, 0, 1}, [6]byte{2, 0, 0, 0, 0, 2}
	request := func(from [6]byte, sender, target [4]byte) []byte {
		return slices.Concat(arpHeader, []byte{0, 1}, from[:], sender[:], make([]byte, 6), target[:])
	}
	f.Add(request(theirs, floating, floating))
	f.Add(request(theirs, floating, floating)[:18])
	f.Add(request(theirs, other, floating))
	f.Add(request(own, floating, floating))
	f.Fuzz(func(t *testing.T, packet []byte) {
		var p struct {
			Link, Protocol         uint16
			LinkSize, ProtocolSize uint8
			Operation              uint16
			From                   [6]byte
			Sender                 [4]byte
			_                      [10]byte
		}
		want := binary.Read(bytes.NewReader(packet), binary.BigEndian, &p) == nil &&
			p.Link == 1 && p.Protocol == 0x800 && p.LinkSize == 6 && p.ProtocolSize == 4 && p.Sender == floating && p.From != own
		if got := claims(packet, netip.AddrFrom4(floating), own[:]); got != want {
			t.Errorf("it is a claim: %v, want %v", got, want)
		}
	})
}
