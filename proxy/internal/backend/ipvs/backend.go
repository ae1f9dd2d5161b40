// Package ipvs renders front ends as virtual servers, so that one of the kernel's schedulers picks the endpoint.
//
// IPVS only sees packets for the host's own addresses, so the front ends' addresses go on a dummy link. It can neither
// refuse, filter nor masquerade: the nftables back end stands before it, and lets through what it is to balance.
//
// Invariants:
//  1. A target that goes keeps its connections: it stays, with weight 0, until the last has ended. For UDP, which has
//     no end, it stays for as long as it is serving.
//  2. An address is on the link only while rules guard it.
package ipvs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/backend/nftables"
	"kermo.dev/proxy/internal/hostaddr"
	"kermo.dev/proxy/internal/ledger"
	"kermo.dev/proxy/internal/service"
)

// Backend implements backend.Backend.
type Backend struct {
	host    backend.Host
	options Options
	rules   *nftables.Backend

	frontends map[service.Key]*service.Frontend
	addresses ledger.Ledger[netip.Addr, struct{}] // of the front ends
	changed   map[service.Key]bool

	own    map[netip.Addr]bool // the host's addresses, as of the last whole write
	bound  map[netip.Addr]bool // the front ends' addresses that are not the host's own
	link   int
	loaded bool
}

// New returns a back end without front ends. It does not touch the kernel.
func New(host backend.Host, options Options) *Backend {
	return &Backend{
		host: host, options: options, rules: nftables.BeforeIPVS(host),
		frontends: map[service.Key]*service.Frontend{}, changed: map[service.Key]bool{}, bound: map[netip.Addr]bool{},
	}
}

// Update implements backend.Backend.
func (b *Backend) Update(change service.Change) {
	b.rules.Update(change)
	key := cmp.Or(change.New, change.Old).Key
	b.changed[key] = true
	if change.New == nil {
		delete(b.frontends, key)
	} else {
		b.frontends[key] = change.New
	}
	switch {
	case key.IsNodePort():
	case change.Old == nil:
		b.addresses.Hold(key.Addr, struct{}{})
	case change.New == nil:
		b.addresses.Release(key.Addr)
	}
}

// serversOf returns the virtual servers of a front end: for a node port, one on each address that serves those.
func (b *Backend) serversOf(key service.Key) (servers []service.Key) {
	if !key.IsNodePort() {
		return []service.Key{key}
	}
	for key.Addr = range b.own {
		if b.servesNodePorts(key.Addr) {
			servers = append(servers, key)
		}
	}
	return servers
}

func (b *Backend) servesNodePorts(addr netip.Addr) bool {
	return b.own[addr] && slices.ContainsFunc(b.host.NodePortRanges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// frontendAt returns what a virtual server stands for, or nil.
func (b *Backend) frontendAt(server service.Key) *service.Frontend {
	if f := b.frontends[server]; f != nil || !b.servesNodePorts(server.Addr) {
		return f
	}
	if server.Addr = netip.IPv4Unspecified(); b.host.IPv6 {
		server.Addr = netip.IPv6Unspecified()
	}
	return b.frontends[server]
}

// Commit implements backend.Backend. IPVS has no transactions, but what is already right is not touched.
func (b *Backend) Commit(ctx context.Context) error {
	k, err := open(b.host.IPv6, b.options)
	if err != nil {
		return err
	}
	defer k.Close()
	if b.loaded {
		err = b.writeChanges(ctx, k)
	} else {
		err = b.writeAll(ctx, k)
	}
	if b.loaded = err == nil; b.loaded {
		b.changed = map[service.Key]bool{}
		b.addresses.Settle()
	}
	return err
}

func (b *Backend) writeChanges(ctx context.Context, k *kernel) error {
	var gone, added []netip.Addr
	for c := range b.addresses.Changes(false) {
		if b.bind(c.Key); b.bound[c.Key] {
			added = append(added, c.Key)
		} else {
			gone = append(gone, c.Key)
		}
	}
	for key := range b.changed {
		for _, server := range b.serversOf(key) {
			if err := k.sync(server, b.frontendAt(server)); err != nil {
				return err
			}
		}
	}
	return b.writeRules(ctx, gone, added)
}

func (b *Backend) writeAll(ctx context.Context, k *kernel) (err error) {
	if b.link, err = k.prepare(); err != nil {
		return err
	}
	own, onLink, err := b.readAddresses()
	if err != nil {
		return err
	}
	b.own = own
	for addr := range b.bound {
		b.bind(addr)
	}
	for addr := range b.addresses.All() {
		b.bind(addr)
	}
	if err := b.syncServers(k); err != nil {
		return err
	}
	gone, added := missing(onLink, b.bound), missing(b.bound, onLink)
	// Rules that are there already guard the addresses. They may be the nftables mode's, which serve until IPVS can.
	if nftables.Present(b.host.IPv6) {
		if err := b.each(hostaddr.Lend, added); err != nil {
			return err
		}
		added = nil
	}
	return b.writeRules(ctx, gone, added)
}

func (b *Backend) writeRules(ctx context.Context, gone, added []netip.Addr) error {
	if err := b.each(hostaddr.Withdraw, gone); err != nil {
		return err
	}
	if err := b.rules.Commit(ctx); err != nil {
		return err
	}
	return b.each(hostaddr.Lend, added)
}

func (b *Backend) each(change func(link int, addr netip.Addr) error, addresses []netip.Addr) error {
	for _, addr := range addresses {
		if err := change(b.link, addr); err != nil {
			return fmt.Errorf("link %s: %w", hostaddr.IPVSLink, err)
		}
	}
	return nil
}

// bind notes whether an address belongs on the link.
func (b *Backend) bind(addr netip.Addr) {
	switch want := b.addresses.Has(addr) && !b.own[addr] && addr.IsGlobalUnicast(); {
	case want && !b.bound[addr]:
		b.bound[addr] = true
		b.rules.Guard(addr)
	case !want && b.bound[addr]:
		delete(b.bound, addr)
		b.rules.Unguard(addr)
	}
}

func (b *Backend) readAddresses() (own, onLink map[netip.Addr]bool, err error) {
	all, err := hostaddr.List()
	own, onLink = map[netip.Addr]bool{}, map[netip.Addr]bool{}
	for _, a := range all {
		switch {
		case a.Addr().Is6() != b.host.IPv6:
		case a.Link == b.link:
			onLink[a.Addr()] = true
		case !a.Lent:
			own[a.Addr()] = true
		}
	}
	return own, onLink, err
}

// missing returns the addresses of from that are not in other.
func missing(from, other map[netip.Addr]bool) []netip.Addr {
	return slices.DeleteFunc(slices.Collect(maps.Keys(from)), func(addr netip.Addr) bool { return other[addr] })
}

// syncServers visits every virtual server that the kernel has or should have.
func (b *Backend) syncServers(k *kernel) error {
	servers, err := k.servers()
	if err != nil {
		return err
	}
	for key := range b.frontends {
		for _, server := range b.serversOf(key) {
			servers[server] = true
		}
	}
	for server := range servers {
		if err := k.sync(server, b.frontendAt(server)); err != nil {
			return err
		}
	}
	return nil
}

// Verify implements backend.Backend. A glance looks at one virtual server, which is enough to notice a flush.
// Being thorough includes removing the targets that have drained, and following the host's addresses.
func (b *Backend) Verify(ctx context.Context, thorough bool) error {
	err := b.rules.Verify(ctx, thorough)
	if err == nil {
		err = b.verify(ctx, thorough)
	}
	b.loaded = err == nil
	return err
}

func (b *Backend) verify(ctx context.Context, thorough bool) error {
	if hostaddr.IPVSIndex() != b.link {
		return fmt.Errorf("the link %s was removed", hostaddr.IPVSLink)
	}
	k, err := open(b.host.IPv6, b.options)
	if err != nil {
		return err
	}
	defer k.Close()
	if !thorough {
		for key := range b.frontends {
			if !key.IsNodePort() {
				return k.expect(key)
			}
		}
		return nil
	}
	own, onLink, err := b.readAddresses()
	switch {
	case err != nil:
		return err
	case !maps.Equal(own, b.own):
		return b.writeAll(ctx, k)
	case !maps.Equal(onLink, b.bound):
		return fmt.Errorf("the link %s has other addresses than the %d of the Services", hostaddr.IPVSLink, len(b.bound))
	}
	if err = b.syncServers(k); k.writes > 0 {
		err = errors.Join(err, fmt.Errorf("IPVS differed in %d virtual or real servers", k.writes))
	}
	return err
}
