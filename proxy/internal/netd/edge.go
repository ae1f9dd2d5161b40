package netd

import (
	"fmt"
	"net/netip"

	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/nodeinfo"
	"kermo.dev/proxy/internal/routes"
)

// edgeRules returns the rules for packets that leave or enter the pod network.
func edgeRules(self routes.Node, peers []routes.Node, options Options) (part nft.Part) {
	var leaving []string
	for _, pods := range self.PodRanges {
		if cluster := nodeinfo.OfFamily(options.ClusterRanges, pods.Addr().Is6()); options.Masquerade && cluster.IsValid() {
			ip, _ := spelling(pods.Addr())
			leaving = append(leaving, fmt.Sprintf("%s saddr %s %[1]s daddr != %[3]s masquerade fully-random", ip, pods, cluster))
		}
	}
	part.Chains = append(part.Chains, nft.Chain{Name: "leaving", Hook: "type nat hook postrouting priority 110", Rules: leaving})
	if options.Tunneling == routes.Never {
		return part
	}

	// A packet in the tunnel may claim any pod as its source. So only nodes may send there, and pods may not
	// borrow their node's address to do so.
	ip, addrType := spelling(self.Addresses[0])
	tunnel := fmt.Sprintf("udp dport %d @th,96,24 %d", routes.TunnelPort, routes.TunnelID)
	part.Sets = append(part.Sets, nft.Set{Name: "nodes-" + ip, Spec: "type " + addrType})
	part.Chains = append(part.Chains,
		nft.Chain{Name: "tunnel-input", Hook: "type filter hook input priority -10", Rules: []string{
			fmt.Sprintf("%s %s saddr @nodes-%[2]s accept", tunnel, ip), tunnel + " drop"}},
		nft.Chain{Name: "tunnel-forward", Hook: "type filter hook forward priority -10", Rules: []string{
			`iifname "veth*" ` + tunnel + " drop"}})
	for _, peer := range peers {
		for _, addr := range peer.Addresses {
			if addr.Is6() == self.Addresses[0].Is6() {
				part.Elements = append(part.Elements, nft.Element{Set: "nodes-" + ip, Key: addr.String()})
			}
		}
	}
	return part
}

func spelling(addr netip.Addr) (family, addrType string) {
	if addr.Is6() {
		return "ip6", "ipv6_addr"
	}
	return "ip", "ipv4_addr"
}
