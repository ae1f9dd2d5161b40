// Package nftables renders front ends as nftables map elements.
//
// A connection's first packet costs a fixed number of hash lookups, however many Services there are. A verdict
// map leads from the front end to the chain for its number of targets, and that chain translates through a map
// keyed by the front end and a random number. Only session affinity and source ranges need chains of their own.
//
// The table and its base chains carry upstream's names. That way each proxy, on starting, replaces the other's
// rules without being told about them.
package nftables

import (
	"context"
	"fmt"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/service"
)

const (
	tableName      = "kube-proxy"
	anyTransport   = "meta l4proto { tcp, udp, sctp }"
	affinityMemory = 262144 // pairs of client and target; when it is full, new clients have no affinity
)

// refuseTheRest follows lookups that missed, so it is a map itself: see package nft. It spares replies, because in the
// IPVS mode the reset that refuses the host's own connection goes to a Service's address too.
const refuseTheRest = "ct direction vmap { original : goto refuse }"

// Backend implements backend.Backend.
type Backend struct {
	table         *nft.Table
	ip, addrType  string // as nft spells the family and its addresses
	mark          string // the statement that asks for masquerading
	address, port space
	ipvs          bool // see BeforeIPVS
}

// A space is a way to find front ends: by address, protocol and port, or for node ports without the address.
type space struct{ name, key, keyType string }

// New returns a back end without front ends. It does not touch the kernel.
func New(host backend.Host) *Backend { return newBackend(host, false) }

func newBackend(host backend.Host, ipvs bool) *Backend {
	b := &Backend{ipvs: ipvs, ip: "ip", addrType: "ipv4_addr", mark: fmt.Sprintf("meta mark set meta mark | %#x", host.Mark)}
	if host.IPv6 {
		b.ip, b.addrType = "ip6", "ipv6_addr"
	}
	b.port = space{"port", "meta l4proto . th dport", "inet_proto . inet_service"}
	b.address = space{"address", b.ip + " daddr . " + b.port.key, b.addrType + " . " + b.port.keyType}
	b.table = nft.NewTable(b.ip, tableName)
	b.table.Add(b.hooks(host))
	b.table.Add(b.dispatch(b.address, host))
	b.table.Add(b.dispatch(b.port, host))
	return b
}

func (b *Backend) hooks(host backend.Host) nft.Part {
	loopback := "127.0.0.0/8"
	if host.IPv6 {
		loopback = "::1"
	}
	entry := []string{
		"jump by-address",
		b.ip + " daddr @cluster-addresses " + refuseTheRest, // a port that the Service does not have
	}
	// The mark is cleared so that a tunnel's outer packet, which inherits it, is left alone.
	leaving := []string{fmt.Sprintf("meta mark & %#x != 0 meta mark set meta mark ^ %#[1]x masquerade fully-random", host.Mark)}
	translated := "ct status dnat"
	var sets []nft.Set
	if b.ipvs {
		translated = `oif != "lo"` // IPVS leaves no sign of its work
		sets = append(sets, nft.Set{Name: virtualAddresses, Spec: "type " + b.addrType})
		entry = append(entry, anyTransport+" "+b.ip+" daddr @"+virtualAddresses+" "+refuseTheRest)
		// The host sends to such an address from that same address, which every node has.
		leaving = append(leaving, translated+" "+b.ip+" saddr @"+virtualAddresses+" masquerade fully-random")
	}
	leaving = append(leaving, fmt.Sprintf("%s %s saddr . %[2]s daddr @hairpins masquerade fully-random", translated, b.ip))
	for _, prefix := range host.NodePortRanges {
		entry = append(entry, fmt.Sprintf("%s daddr %s %[1]s daddr != %[3]s fib daddr type local goto by-port", b.ip, prefix, loopback))
	}
	return nft.Part{
		Sets: append(sets, []nft.Set{
			{Name: "cluster-addresses", Spec: "type " + b.addrType},
			{Name: "hairpins", Spec: "type " + b.addrType + " . " + b.addrType},
			// nft 1.0.6 takes no constant in a lookup's key, so "numgen random mod 1 offset N" stands for N.
			{Name: "sticky-clients", Learned: true, Spec: fmt.Sprintf(
				"typeof %s saddr . numgen random mod 1; flags dynamic,timeout; size %d", b.ip, affinityMemory)},
		}...),
		Chains: []nft.Chain{
			{Name: "nat-prerouting", Hook: "type nat hook prerouting priority -100", Rules: []string{"jump frontends"}},
			{Name: "nat-output", Hook: "type nat hook output priority -100", Rules: []string{"jump frontends"}},
			{Name: "nat-postrouting", Hook: "type nat hook postrouting priority 100", Rules: leaving},
			{Name: "frontends", Rules: entry},
			{Name: "refuse", Rules: []string{"meta l4proto tcp reject with tcp reset", "reject"}},
		},
	}
}

// dispatch returns the chain that finds a packet's front end in one space, and the sets that it consults.
func (b *Backend) dispatch(s space, host backend.Host) nft.Part {
	var rules []string
	if s == b.address {
		rules = append(rules, s.key+" vmap @address-sources")
	}
	rules = append(rules, fmt.Sprintf("%s @%s-masquerade %s", s.key, s.name, b.mark))
	if fromPod, notFromPod := b.podMatches(host); fromPod != "" {
		rules = append(rules,
			fmt.Sprintf("%s %s @%s-masquerade-unless-pod %s", notFromPod, s.key, s.name, b.mark),
			fmt.Sprintf("%s %s vmap @%s-inside", fromPod, s.key, s.name))
	}
	rules = append(rules,
		fmt.Sprintf("fib saddr type local %s vmap @%s-inside", s.key, s.name),
		fmt.Sprintf("%s vmap @%s-any", s.key, s.name))

	set, verdicts := "type "+s.keyType, "type "+s.keyType+" : verdict"
	part := nft.Part{
		Chains: []nft.Chain{{Name: "by-" + s.name, Rules: rules}},
		Sets: []nft.Set{
			{Name: s.name + "-masquerade", Spec: set},
			{Name: s.name + "-masquerade-unless-pod", Spec: set},
			{Name: s.name + "-inside", Spec: verdicts, Map: true},
			{Name: s.name + "-any", Spec: verdicts, Map: true},
		},
	}
	if s == b.address {
		part.Sets = append(part.Sets, nft.Set{Name: "address-sources", Spec: verdicts, Map: true})
	}
	return part
}

func (b *Backend) podMatches(host backend.Host) (fromPod, notFromPod string) {
	var field, value string
	switch {
	case host.PodRange.IsValid():
		field, value = b.ip+" saddr", host.PodRange.String()
	case host.InterfacePrefix:
		field, value = "iifname", `"`+host.PodInterface+`*"`
	case host.PodInterface != "":
		field, value = "iifname", `"`+host.PodInterface+`"`
	default:
		return "", ""
	}
	return field + " " + value, field + " != " + value
}

// Update implements backend.Backend.
func (b *Backend) Update(change service.Change) {
	if change.Old != nil {
		b.table.Remove(b.render(change.Old))
	}
	if change.New != nil {
		b.table.Add(b.render(change.New))
	}
}

// Commit implements backend.Backend.
func (b *Backend) Commit(ctx context.Context) error { return b.table.Commit(ctx) }

// Verify implements backend.Backend.
func (b *Backend) Verify(_ context.Context, thorough bool) error { return b.table.Verify(thorough) }

// Present reports whether the kernel has rules of this back end, or of upstream's proxy in nftables mode.
func Present(ipv6 bool) bool { return nft.HasChain(family(ipv6), tableName, "nat-prerouting") }

// Remove deletes those rules.
func Remove(ctx context.Context, ipv6 bool) error { return nft.Delete(ctx, family(ipv6), tableName) }

func family(ipv6 bool) string {
	if ipv6 {
		return "ip6"
	}
	return "ip"
}
