// Package iptables renders front ends as iptables chains, for hosts without nftables.
//
// Each front end has one chain, so a change of endpoints rewrites that chain and nothing else. The shared chains
// and the jumps to them carry upstream's names, and the others upstream's prefixes. That way each proxy, on
// starting, replaces the other's rules without being told about them.
package iptables

import (
	"context"
	"fmt"
	"strings"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/ledger"
	"kermo.dev/proxy/internal/service"
	"kermo.dev/proxy/internal/sysctl"
)

const (
	services    = "KUBE-SERVICES"
	addresses   = "KUBE-SVC-ADDRESSES"
	nodePorts   = "KUBE-NODEPORTS"
	postrouting = "KUBE-POSTROUTING"
	hairpins    = "KUBE-SVC-HAIRPINS"
	masquerade  = "KUBE-SVC-MASQUERADE"
	firewall    = "KUBE-PROXY-FIREWALL"
	forward     = "KUBE-FORWARD"

	toLoopback    = "! -s 127.0.0.0/8 -d 127.0.0.0/8"
	routeLocalnet = "net/ipv4/conf/all/route_localnet"
)

// Backend implements backend.Backend.
type Backend struct {
	host                backend.Host
	tool                tool
	mark                string
	fromPod, notFromPod string
	nat, filter         table
	loaded              bool
}

// A table holds chains that are written whole, and list entries: rules of a shared chain, in no order, that are
// added and deleted one by one.
type table struct {
	name    string
	jumps   []rule // from the built-in chains
	chains  ledger.Ledger[string, string]
	entries ledger.Ledger[rule, struct{}]
}

type rule struct{ chain, text string }

// New returns a back end without front ends. It does not touch the kernel.
func New(host backend.Host) *Backend {
	b := &Backend{host: host, tool: toolFor(host.IPv6, ""), mark: fmt.Sprintf("-j MARK --or-mark %#x", host.Mark)}
	switch {
	case host.PodRange.IsValid():
		b.fromPod = "-s " + host.PodRange.String()
	case host.InterfacePrefix:
		b.fromPod = "-i " + host.PodInterface + "+"
	case host.PodInterface != "":
		b.fromPod = "-i " + host.PodInterface
	}
	b.notFromPod = "! " + b.fromPod
	b.natBase()
	b.filterBase()
	return b
}

func (b *Backend) natBase() {
	const portals = `-m comment --comment "kubernetes service portals" -j ` + services
	b.nat = table{name: "nat", jumps: []rule{
		{"PREROUTING", portals},
		{"OUTPUT", portals},
		{"POSTROUTING", `-m comment --comment "kubernetes postrouting rules" -j ` + postrouting},
	}}
	entry := []string{"-j " + addresses}
	for _, match := range b.nodePortMatches() {
		entry = append(entry, match+" -j "+nodePorts)
	}
	b.nat.hold(services, entry...)
	b.nat.hold(addresses)
	b.nat.hold(nodePorts)
	b.nat.hold(hairpins)
	b.nat.hold(postrouting, b.marked()+" -j "+masquerade, "-m conntrack --ctstate DNAT -j "+hairpins)
	// The mark is cleared so that a tunnel's outer packet, which inherits it, is left alone.
	b.nat.hold(masquerade, fmt.Sprintf("-j MARK --xor-mark %#x", b.host.Mark), "-j MASQUERADE --random-fully")
}

func (b *Backend) filterBase() {
	const check = `-m conntrack --ctstate NEW -m comment --comment "kubernetes load balancer firewall" -j ` + firewall
	b.filter = table{name: "filter", jumps: []rule{
		{"FORWARD", `-m comment --comment "kubernetes forwarding rules" -j ` + forward},
		{"FORWARD", check}, {"INPUT", check}, {"OUTPUT", check},
	}}
	b.filter.hold(firewall)
	// These let Service traffic through on hosts whose FORWARD policy is DROP.
	b.filter.hold(forward, b.marked()+" -j ACCEPT", "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")
	if b.host.LocalhostNodePorts {
		// route_localnet would otherwise let neighbours reach what listens on the loopback address.
		b.filter.entries.Hold(rule{firewall, toLoopback + " -m conntrack ! --ctstate DNAT -j DROP"}, struct{}{})
	}
}

func (b *Backend) marked() string { return fmt.Sprintf("-m mark --mark %#x/%#[1]x", b.host.Mark) }

// nodePortMatches returns matches for the addresses that serve node ports.
func (b *Backend) nodePortMatches() (matches []string) {
	const local = "-m addrtype --dst-type LOCAL"
	for _, prefix := range b.host.NodePortRanges {
		match := "-d " + prefix.String() + " " + local
		if b.host.IPv6 {
			match += " -m iprange ! --dst-range ::1-::1"
		} else if !b.host.LocalhostNodePorts {
			match += " -m iprange ! --dst-range 127.0.0.0-127.255.255.255"
		}
		matches = append(matches, match)
	}
	return matches
}

func (t *table) hold(chain string, rules ...string) { t.chains.Hold(chain, strings.Join(rules, "\n")) }

// Update implements backend.Backend.
func (b *Backend) Update(change service.Change) {
	if change.Old != nil {
		r := b.render(change.Old)
		b.nat.remove(r.natChains, r.natEntries)
		b.filter.remove(r.filterChains, r.filterEntries)
	}
	if change.New != nil {
		r := b.render(change.New)
		b.nat.add(r.natChains, r.natEntries)
		b.filter.add(r.filterChains, r.filterEntries)
	}
}

func (t *table) add(chains map[string][]string, entries []rule) {
	for name, rules := range chains {
		t.hold(name, rules...)
	}
	for _, entry := range entries {
		t.entries.Hold(entry, struct{}{})
	}
}

func (t *table) remove(chains map[string][]string, entries []rule) {
	for name := range chains {
		t.chains.Release(name)
	}
	for _, entry := range entries {
		t.entries.Release(entry)
	}
}

// Commit implements backend.Backend. Each table changes at once.
func (b *Backend) Commit(ctx context.Context) error {
	whole := !b.loaded
	b.loaded = false
	var script strings.Builder
	for _, t := range []*table{&b.nat, &b.filter} {
		var found saved
		if whole {
			var err error
			if found, err = b.tool.save(ctx, t.name); err != nil {
				return err
			}
			if err := found.closeLoopback(b.host.LocalhostNodePorts); err != nil {
				return err
			}
		}
		t.write(&script, whole, found)
	}
	if script.Len() > 0 {
		if err := b.tool.restore(ctx, script.String()); err != nil {
			return err
		}
	}
	// Not before the rule that guards the loopback address is in.
	if whole && b.host.LocalhostNodePorts {
		if err := sysctl.Set(routeLocalnet, 1); err != nil {
			return fmt.Errorf("serving node ports on 127.0.0.1 (iptables.localhostNodePorts): %w", err)
		}
	}
	b.loaded = true
	for _, t := range []*table{&b.nat, &b.filter} {
		t.chains.Settle()
		t.entries.Settle()
	}
	return nil
}

// Verify implements backend.Backend. Reading iptables is costly, so it looks only when asked to be thorough.
func (b *Backend) Verify(ctx context.Context, thorough bool) error {
	if !thorough {
		return nil
	}
	for _, t := range []*table{&b.nat, &b.filter} {
		found, err := b.tool.save(ctx, t.name)
		if err != nil {
			return err
		}
		want := len(t.jumps) + t.entries.Len()
		for _, rules := range t.chains.All() {
			for range strings.Lines(rules) {
				want++
			}
		}
		if got := found.rules + len(found.jumps); got != want {
			b.loaded = false
			return fmt.Errorf("the %s table of %s has %d of the proxy's rules in place of %d", t.name, b.tool, got, want)
		}
	}
	return nil
}
