package nftables

import (
	"net/netip"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/nft"
)

const virtualAddresses = "virtual-addresses"

// BeforeIPVS returns a back end that leaves the choice among a front end's targets to IPVS, and does all else.
//
// It still translates what IPVS cannot express: clients that get other targets than the rest, and session affinity.
// IPVS would keep that for each address apart, and for minutes beyond its timeout.
func BeforeIPVS(host backend.Host) *Backend { return newBackend(host, true) }

// Guard notes an address that is the host's only for IPVS to see its packets. The host's own ports are closed there.
func (b *Backend) Guard(addr netip.Addr) { b.table.Add(guarded(addr)) }

// Unguard undoes Guard.
func (b *Backend) Unguard(addr netip.Addr) { b.table.Remove(guarded(addr)) }

func guarded(addr netip.Addr) nft.Part {
	return nft.Part{Elements: []nft.Element{{Set: virtualAddresses, Key: addr.String()}}}
}
