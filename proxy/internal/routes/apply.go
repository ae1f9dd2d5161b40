package routes

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kermo.dev/proxy/internal/sysctl"
)

const (
	protocol   = 107  // marks the routes as ours: ip route show proto 107
	lastResort = 4096 // a metric that any other route to the same range beats
)

// FindUnderlay returns the link that carries address.
func FindUnderlay(address netip.Addr) (Underlay, error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return Underlay{}, fmt.Errorf("listing the host's addresses: %w", err)
	}
	for _, own := range all {
		if addrOf(own.IP) != address {
			continue
		}
		link, err := netlink.LinkByIndex(own.LinkIndex)
		if err != nil {
			return Underlay{}, fmt.Errorf("reading the link of %s: %w", address, err)
		}
		underlay := Underlay{Address: address, Name: link.Attrs().Name, Index: own.LinkIndex, MTU: link.Attrs().MTU}
		for _, a := range all {
			if a.LinkIndex == own.LinkIndex {
				underlay.Subnets = append(underlay.Subnets, prefixOf(a.IPNet).Masked())
			}
		}
		return underlay, nil
	}
	return Underlay{}, fmt.Errorf("no link of this host has the node's address %s: check the kubelet's --node-ip", address)
}

// Forward makes the kernel route packets in the families of ranges.
func Forward(ranges []netip.Prefix, underlay Underlay) (err error) {
	for _, prefix := range ranges {
		if prefix.Addr().Is4() {
			err = errors.Join(err, sysctl.Set("net/ipv4/ip_forward", 1))
			continue
		}
		// At its default, a forwarding host stops heeding router advertisements, and loses its default route.
		heed := "net/ipv6/conf/" + underlay.Name + "/accept_ra"
		if now, _ := sysctl.Get(heed); now == 1 {
			err = errors.Join(err, sysctl.Set(heed, 2))
		}
		err = errors.Join(err, sysctl.Set("net/ipv6/conf/all/forwarding", 1))
	}
	return err
}

// Apply makes the kernel's routes lead to the peers' pods, and no others. What is already right is not touched,
// and trouble with one peer does not keep the others from being routed.
func Apply(self Node, peers []Node, cluster []netip.Prefix, underlay Underlay, tunneling Tunneling) error {
	hops, problems := plan(self, peers, underlay, tunneling)
	tunnel, err := applyTunnel(self, hops, underlay)
	problems = append(problems, err)

	wanted := map[routeKey]bool{}
	for _, prefix := range cluster {
		// A packet for a pod that is gone must not follow the default route out of the cluster.
		wanted[routeKey{to: prefix}] = true
	}
	for _, h := range hops {
		if !h.tunneled {
			wanted[routeKey{h.pods, h.node, underlay.Index}] = true
		} else if tunnel != 0 {
			wanted[routeKey{h.pods, h.pods.Addr(), tunnel}] = true
		}
	}
	found, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: protocol}, netlink.RT_FILTER_PROTOCOL)
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	for _, route := range found {
		key := routeKey{to: prefixOf(route.Dst)}
		if route.Type != unix.RTN_UNREACHABLE {
			key.via, key.link = addrOf(route.Gw), route.LinkIndex
		}
		if wanted[key] {
			delete(wanted, key)
		} else if err := netlink.RouteDel(&route); err != nil {
			problems = append(problems, fmt.Errorf("deleting the route to %s: %w", key.to, err))
		}
	}
	for key := range wanted {
		if err := netlink.RouteReplace(key.route(tunnel)); err != nil {
			problems = append(problems, fmt.Errorf("adding the route to %s: %w", key.to, err))
		}
	}
	return errors.Join(problems...)
}

// A routeKey without a gateway stands for an unreachable route.
type routeKey struct {
	to   netip.Prefix
	via  netip.Addr
	link int
}

func (k routeKey) route(tunnel int) *netlink.Route {
	route := &netlink.Route{Dst: netOf(k.to), Protocol: protocol}
	if !k.via.IsValid() {
		route.Type, route.Priority = unix.RTN_UNREACHABLE, lastResort
		return route
	}
	route.Gw, route.LinkIndex = k.via.AsSlice(), k.link
	if k.link == tunnel {
		route.SetFlag(netlink.FLAG_ONLINK)
	}
	return route
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func prefixOf(network *net.IPNet) netip.Prefix {
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(addrOf(network.IP), bits)
}

func netOf(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
