package routes

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// applyTunnel returns the tunnel's link index, or zero if there is none. It exists only while a hop needs it.
//
// Each node's end has the first address of the node's pod range, which no pod is given. Peers route to that
// address, know its hardware address from a permanent neighbour entry, and its node from a forwarding entry.
func applyTunnel(self Node, hops []hop, underlay Underlay) (int, error) {
	hops = slices.DeleteFunc(slices.Clone(hops), func(h hop) bool { return !h.tunneled })
	link, err := tunnelLink(underlay, len(hops) > 0)
	if err != nil {
		return 0, fmt.Errorf("setting up the link %s, which takes the vxlan module and UDP port %d: %w", TunnelName, TunnelPort, err)
	}
	if link == nil {
		return 0, nil
	}
	index := link.Attrs().Index
	var neighbours, forwarding []netlink.Neigh
	for _, h := range hops {
		entry := netlink.Neigh{LinkIndex: index, State: netlink.NUD_PERMANENT, IP: h.pods.Addr().AsSlice(), HardwareAddr: tunnelMAC(h.node)}
		neighbours = append(neighbours, entry)
		entry.Family, entry.Flags, entry.IP = unix.AF_BRIDGE, netlink.NTF_SELF, h.node.AsSlice()
		forwarding = append(forwarding, entry)
	}
	err = errors.Join(setAddresses(link, self.PodRanges),
		setNeighbours(index, netlink.FAMILY_ALL, neighbours), setNeighbours(index, unix.AF_BRIDGE, forwarding))
	if err != nil {
		err = fmt.Errorf("setting up the link %s: %w", TunnelName, err)
	}
	return index, err
}

func tunnelLink(underlay Underlay, needed bool) (netlink.Link, error) {
	want := &netlink.Vxlan{
		LinkAttrs: netlink.NewLinkAttrs(),
		VxlanId:   TunnelID, Port: TunnelPort, SrcAddr: underlay.Address.AsSlice(), UDPCSum: true,
	}
	want.Name, want.MTU, want.HardwareAddr = TunnelName, underlay.PodMTU(Auto), tunnelMAC(underlay.Address)

	link, err := netlink.LinkByName(TunnelName)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); err != nil && !missing {
		return nil, err
	}
	if link != nil && (!needed || !bytes.Equal(link.Attrs().HardwareAddr, want.HardwareAddr)) {
		if err := netlink.LinkDel(link); err != nil {
			return nil, err
		}
		link = nil
	}
	if !needed {
		return nil, nil
	}
	if link == nil {
		if err := netlink.LinkAdd(want); err != nil {
			return nil, err
		}
		link = want
	}
	if link.Attrs().MTU != want.MTU {
		if err := netlink.LinkSetMTU(link, want.MTU); err != nil {
			return nil, err
		}
	}
	return link, netlink.LinkSetUp(link)
}

func setAddresses(link netlink.Link, podRanges []netip.Prefix) error {
	found, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	wanted := map[netip.Addr]bool{}
	for _, pods := range podRanges {
		wanted[pods.Addr()] = true
	}
	for _, a := range found {
		if addr := addrOf(a.IP); wanted[addr] {
			delete(wanted, addr)
		} else if !addr.IsLinkLocalUnicast() {
			err = errors.Join(err, netlink.AddrDel(link, &a))
		}
	}
	for addr := range wanted {
		err = errors.Join(err, netlink.AddrReplace(link, &netlink.Addr{IPNet: netOf(netip.PrefixFrom(addr, addr.BitLen())), Flags: unix.IFA_F_NODAD}))
	}
	return err
}

func setNeighbours(index, family int, entries []netlink.Neigh) error {
	identity := func(n netlink.Neigh) string { return n.IP.String() + " " + n.HardwareAddr.String() }
	wanted := map[string]netlink.Neigh{}
	for _, entry := range entries {
		wanted[identity(entry)] = entry
	}
	found, err := netlink.NeighList(index, family)
	for _, entry := range found {
		if entry.State&netlink.NUD_PERMANENT == 0 {
			continue
		}
		if _, ok := wanted[identity(entry)]; ok {
			delete(wanted, identity(entry))
		} else {
			err = errors.Join(err, netlink.NeighDel(&entry))
		}
	}
	for _, entry := range wanted {
		err = errors.Join(err, netlink.NeighSet(&entry))
	}
	return err
}
