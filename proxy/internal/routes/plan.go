// Package routes leads packets to the pods of other nodes: directly to a node on the same subnet, and through
// a VXLAN tunnel to any other.
//
// All that a node needs to know about another follows from that node's address and pod ranges, so nothing is
// written to the API. Routes and tunnel outlive the process.
package routes

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"slices"
)

// The tunnel's identity, the same on every node.
const (
	TunnelName = "kermo-vxlan"
	TunnelPort = 4789
	TunnelID   = 0x6b6d
)

// Tunneling says when the tunnel is used.
type Tunneling string

// The choices for Tunneling.
const (
	Auto   Tunneling = "auto"
	Always Tunneling = "always"
	Never  Tunneling = "never"
)

// A Node has one address and one pod range for each family. The first address is its main one.
type Node struct {
	Name      string
	Addresses []netip.Addr
	PodRanges []netip.Prefix
}

// An Underlay is the link that carries this node's main address.
type Underlay struct {
	Address    netip.Addr
	Name       string
	Index, MTU int
	Subnets    []netip.Prefix
}

// PodMTU leaves room for the tunnel's headers even while no node needs it: pods keep their MTU for life, and
// a distant node may join later.
func (u Underlay) PodMTU(tunneling Tunneling) int {
	switch {
	case tunneling == Never:
		return u.MTU
	case u.Address.Is6():
		return u.MTU - 70
	}
	return u.MTU - 50
}

// A hop leads to one pod range: to the node's address directly, or through the tunnel to that address.
type hop struct {
	pods     netip.Prefix
	node     netip.Addr
	tunneled bool
}

// plan returns the hops to the peers' pods, and why any are missing.
func plan(self Node, peers []Node, underlay Underlay, tunneling Tunneling) (hops []hop, problems []error) {
	taken := map[netip.Prefix]string{}
	for _, pods := range self.PodRanges {
		taken[pods] = self.Name
	}
	for _, peer := range peers {
		if len(peer.Addresses) == 0 { // its kubelet has not reported yet
			continue
		}
		for _, pods := range peer.PodRanges {
			direct, remote := addressLike(peer, pods.Addr()), addressLike(peer, underlay.Address)
			onLink := slices.ContainsFunc(underlay.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(direct) })
			switch {
			case taken[pods] != "":
				problems = append(problems, fmt.Errorf("nodes %s and %s have the same pod range %s", taken[pods], peer.Name, pods))
				continue
			case onLink && tunneling != Always:
				hops = append(hops, hop{pods, direct, false})
			case tunneling == Never:
				problems = append(problems, fmt.Errorf("node %s is on no subnet of %s, and --vxlan is never", peer.Name, underlay.Name))
			case !remote.IsValid():
				problems = append(problems, fmt.Errorf("node %s has no address in the family of %s to tunnel to", peer.Name, underlay.Address))
			default:
				hops = append(hops, hop{pods, remote, true})
			}
			taken[pods] = peer.Name
		}
	}
	return hops, problems
}

func addressLike(node Node, like netip.Addr) netip.Addr {
	for _, addr := range node.Addresses {
		if addr.Is6() == like.Is6() {
			return addr
		}
	}
	return netip.Addr{}
}

// tunnelMAC derives the hardware address of a node's tunnel from the node's address.
func tunnelMAC(node netip.Addr) net.HardwareAddr {
	sum := sha256.Sum256(node.AsSlice())
	return append(net.HardwareAddr{0x6e}, sum[:5]...) // unicast, locally administered
}
