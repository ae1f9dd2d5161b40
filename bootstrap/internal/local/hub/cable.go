package hub

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/local/namespace"
)

// Every cluster has the same addresses, since each has a network of its own.
var (
	NodeRange    = netip.MustParsePrefix("10.199.0.0/24")
	PodRange     = netip.MustParsePrefix("10.244.0.0/16")
	ServiceRange = netip.MustParsePrefix("10.96.0.0/12")
	// Gateway is the hub's own address: the nodes' router and name server.
	Gateway = NodeAddress(1)
	// FloatingAddress is the one that the agents of several control-plane nodes pass between them.
	FloatingAddress = NodeAddress(10)
)

const (
	bridgeName = "switch"
	nodeLink   = "eth0"
)

// NodeAddress returns the address with the given last byte in NodeRange.
func NodeAddress(host int) netip.Addr {
	address := NodeRange.Addr().As4()
	address[3] = byte(host)
	return netip.AddrFrom4(address)
}

// A machine keeps its hardware address across power cuts, so that its neighbours' caches stay right.
func hardwareAddress(address netip.Addr) net.HardwareAddr {
	return append(net.HardwareAddr{0x02, 0x4b}, address.AsSlice()...)
}

// bringUp configures a link of the calling thread's network namespace, and its loopback.
func bringUp(name string, address netip.Addr) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	subnet := &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(NodeRange.Bits(), 32)}
	return errors.Join(
		netlink.AddrAdd(link, &netlink.Addr{IPNet: subnet}),
		netlink.LinkSetUp(link),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
	)
}

func makeSwitch() error {
	if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: bridgeName, HardwareAddr: hardwareAddress(Gateway)}}); err != nil {
		return fmt.Errorf("making a bridge: %w", err)
	}
	// Both settings belong to this namespace alone. A switch must not filter what it carries; and
	// a router with nowhere to send a packet says so at once, where a mere host would drop it.
	if err := os.WriteFile("/proc/sys/net/bridge/bridge-nf-call-iptables", []byte("0"), 0); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0); err != nil {
		return err
	}
	return bringUp(bridgeName, Gateway)
}

// Plug connects the network namespace of the process pid to the switch, as its eth0.
func (c Client) Plug(name string, address netip.Addr, pid int) error {
	node, err := namespace.Of(pid, "net")
	if err != nil {
		return err
	}
	defer node.Close()
	err = c.inside(func() error {
		bridge, err := netlink.LinkByName(bridgeName)
		if err != nil {
			return err
		}
		cable := netlink.NewVeth(netlink.NewLinkAttrs())
		cable.Name, cable.MasterIndex, cable.Flags = name, bridge.Attrs().Index, net.FlagUp
		cable.PeerName, cable.PeerHardwareAddr, cable.PeerNamespace = nodeLink, hardwareAddress(address), netlink.NsFd(node[0].Fd())
		if err := netlink.LinkAdd(cable); err != nil {
			return err
		}
		// The alias tells the hub who is at the other end.
		return netlink.LinkSetAlias(cable, address.String())
	})
	if err != nil {
		return fmt.Errorf("connecting %s to the switch: %w", name, err)
	}
	return node.Do(func() error {
		if err := bringUp(nodeLink, address); err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Gw: Gateway.AsSlice()})
	})
}

// Unplug removes a node's cable, if it has one.
func (c Client) Unplug(name string) error {
	err := c.onCable(name, netlink.LinkDel)
	// The kernel removes the cable itself when the node's namespace ends.
	if errors.As(err, &netlink.LinkNotFoundError{}) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// Cut takes the carrier from a node's link.
func (c Client) Cut(name string) error { return c.onCable(name, netlink.LinkSetDown) }

// Heal gives the carrier back.
func (c Client) Heal(name string) error { return c.onCable(name, netlink.LinkSetUp) }

func (c Client) onCable(name string, change func(netlink.Link) error) error {
	return c.inside(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		return change(link)
	})
}
