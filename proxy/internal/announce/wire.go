package announce

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A word is what a neighbour said about an address: that it holds it or, without a hardware address, that none does.
type word struct {
	link   int
	addr   netip.Addr
	holder net.HardwareAddr
}

// A wire speaks ARP, or IPv6's neighbour discovery, on one link.
type wire struct {
	link   int
	mac    net.HardwareAddr
	source netip.Addr // the host's own address there
	socket *os.File
}

const (
	solicitation, advertisement = 135, 136
	sourceOption, targetOption  = 1, 2
	routerFlag, solicitedFlag   = 0x80, 0x40
	overrideFlag                = 0x20
)

// arpStart says: Ethernet, IPv4, and the lengths of their addresses.
var arpStart = []byte{0, 1, 8, 0, 6, 4}

func openWire(link *net.Interface, source netip.Addr) (*wire, error) {
	if len(link.HardwareAddr) != 6 {
		return nil, fmt.Errorf("%s is not an Ethernet link", link.Name)
	}
	w := &wire{link: link.Index, mac: link.HardwareAddr, source: source}
	domain, kind, protocol := unix.AF_PACKET, unix.SOCK_DGRAM, 0
	if source.Is6() {
		domain, kind, protocol = unix.AF_INET6, unix.SOCK_RAW, unix.IPPROTO_ICMPV6
	}
	fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, fmt.Errorf("opening a raw socket, which takes CAP_NET_RAW: %w", err)
	}
	if source.Is4() {
		err = unix.Bind(fd, w.broadcast())
	} else {
		err = errors.Join(unix.BindToDevice(fd, link.Name), unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255))
	}
	if w.socket = os.NewFile(uintptr(fd), link.Name); err != nil {
		return nil, errors.Join(fmt.Errorf("binding a raw socket to %s: %w", link.Name, err), w.socket.Close())
	}
	return w, nil
}

func (w *wire) broadcast() unix.Sockaddr {
	return &unix.SockaddrLinklayer{
		Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP)),
		Ifindex:  w.link, Halen: 6, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff},
	}
}

// say sends the packet for a step. Each is one that any host may send, and that the neighbours understand.
func (w *wire) say(s step, addr netip.Addr) error {
	if addr.Is4() {
		sender := addr
		switch s {
		case ask:
			sender = w.source
		case release:
			sender = netip.IPv4Unspecified() // a probe, from which nobody learns anything
		}
		return w.send(slices.Concat(arpStart, []byte{0, 1}, w.mac, sender.AsSlice(), make([]byte, 6), addr.AsSlice()), w.broadcast())
	}
	to := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(w.link)}
	message := func(kind, flags byte, option ...byte) []byte { // the kernel fills in the checksum
		return slices.Concat([]byte{kind, 0, 0, 0, flags, 0, 0, 0}, addr.AsSlice(), option)
	}
	switch s {
	case ask:
		to.Addr[11], to.Addr[12] = 1, 0xff // the group of those whose address ends like this one
		copy(to.Addr[13:], addr.AsSlice()[13:])
		return w.send(append(message(solicitation, 0, sourceOption, 1), w.mac...), to)
	case release:
		return w.send(message(advertisement, routerFlag), to)
	default:
		return w.send(append(message(advertisement, routerFlag|overrideFlag, targetOption, 1), w.mac...), to)
	}
}

func (w *wire) send(packet []byte, to unix.Sockaddr) (failure error) {
	raw, err := w.socket.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { failure = unix.Sendto(int(fd), packet, 0, to) })
	}
	if err = errors.Join(err, failure); err != nil {
		return fmt.Errorf("sending on %s: %w", w.socket.Name(), err)
	}
	return nil
}

// listen passes on what the neighbours say until the socket is closed.
func (w *wire) listen(hear func(word)) {
	buffer, parse := make([]byte, 1500), parseARP
	if w.source.Is6() {
		parse = parseAdvertisement
	}
	for {
		n, err := w.socket.Read(buffer)
		if errors.Is(err, os.ErrClosed) {
			return
		} else if err != nil { // the link went down
			time.Sleep(tick)
		} else if addr, holder := parse(buffer[:n]); addr.IsValid() {
			hear(word{w.link, addr, bytes.Clone(holder)})
		}
	}
}

func parseARP(packet []byte) (addr netip.Addr, holder net.HardwareAddr) {
	if len(packet) < 28 || !bytes.HasPrefix(packet, arpStart) {
		return addr, nil
	}
	if sender := netip.AddrFrom4([4]byte(packet[14:])); !sender.IsUnspecified() {
		return sender, packet[8:14]
	}
	return netip.AddrFrom4([4]byte(packet[24:])), nil
}

func parseAdvertisement(packet []byte) (addr netip.Addr, holder net.HardwareAddr) {
	switch {
	case len(packet) < 24 || packet[0] != advertisement:
	case len(packet) >= 32 && packet[24] == targetOption:
		return netip.AddrFrom16([16]byte(packet[8:])), packet[26:32]
	case packet[4]&solicitedFlag == 0:
		return netip.AddrFrom16([16]byte(packet[8:])), nil
	}
	return addr, nil
}
