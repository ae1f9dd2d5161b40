// Package hostaddr tells the host's own addresses from those that the proxy and netd put on it for Services.
package hostaddr

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// IPVSLink carries the addresses of IPVS's virtual servers. It has upstream's name, by which Calico knows the mode.
const IPVSLink = "kube-ipvs0"

// An Address is on one of the host's links.
type Address struct {
	netip.Prefix // the address, with the length of its subnet
	Link         int
	// Lent is set for an address that stands for a Service: it is on IPVSLink, or Lend added it.
	Lent bool
}

// These flags on an address without a subnet are the mark of Lend. They also keep the host from choosing it as a source.
const lentFlags = unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_DEPRECATED | unix.IFA_F_PERMANENT

// List returns all addresses but those for loopback and the link-local ones.
func List() (found []Address, err error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for try := 0; errors.Is(err, netlink.ErrDumpInterrupted) && try < 10; try++ {
		all, err = netlink.AddrList(nil, netlink.FAMILY_ALL)
	}
	if err != nil {
		return nil, fmt.Errorf("listing the host's addresses: %w", err)
	}
	virtual := IPVSIndex()
	for _, a := range all {
		addr, _ := netip.AddrFromSlice(a.IP)
		bits, _ := a.Mask.Size()
		prefix := netip.PrefixFrom(addr.Unmap(), bits)
		if prefix.Addr().IsGlobalUnicast() {
			found = append(found, Address{prefix, a.LinkIndex, a.LinkIndex == virtual || prefix.IsSingleIP() && a.Flags&lentFlags == lentFlags})
		}
	}
	return found, nil
}

// IPVSIndex returns the index of IPVSLink, or zero if the host has none.
func IPVSIndex() int {
	link, err := netlink.LinkByName(IPVSLink)
	if err != nil {
		return 0
	}
	return link.Attrs().Index
}

// Lend puts a Service's address on a link.
func Lend(link int, addr netip.Addr) error {
	a := single(addr)
	a.Flags, a.ValidLft = unix.IFA_F_NOPREFIXROUTE|unix.IFA_F_NODAD, math.MaxUint32 // and preferred for no time
	if err := netlink.AddrAdd(device(link), a); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding the address %s: %w", addr, err)
	}
	return nil
}

// Withdraw undoes Lend, if there is anything to undo.
func Withdraw(link int, addr netip.Addr) error {
	err := netlink.AddrDel(device(link), single(addr))
	if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("removing the address %s: %w", addr, err)
	}
	return nil
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

func single(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}}
}
