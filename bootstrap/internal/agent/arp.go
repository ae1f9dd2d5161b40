package agent

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// arpHeader starts a packet about Ethernet and IPv4. The operation, the sender's two addresses and the target's follow.
var arpHeader = []byte{0, unix.ARPHRD_ETHER, 0x08, 0x00, 6, 4}

const arpSize = 28

// arpProtocol is in network order.
var arpProtocol = binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP))

// neighbours speaks ARP. Its socket is -1 until first used.
type neighbours struct{ socket int }

func (n *neighbours) close() {
	if n.socket >= 0 {
		_ = unix.Close(n.socket) // nothing is buffered
	}
}

// claimed reports whether another host on the link has said, since the last call, that it has the address.
func (n *neighbours) claimed(a address) (claimed bool, err error) {
	if n.socket < 0 {
		if n.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, int(arpProtocol)); err != nil {
			return false, fmt.Errorf("opening a packet socket: %w", err)
		}
	}
	link, _, err := a.link()
	if err != nil {
		return false, err
	}
	packet := make([]byte, arpSize)
	for range 4096 { // more than the socket holds, and so an end to a storm
		size, from, err := unix.Recvfrom(n.socket, packet, 0)
		if errors.Is(err, unix.EAGAIN) {
			break
		} else if err != nil {
			return false, fmt.Errorf("listening for ARP: %w", err)
		}
		if source, ok := from.(*unix.SockaddrLinklayer); ok && source.Ifindex == link.Attrs().Index {
			claimed = claimed || claims(packet[:size], a.floating, link.Attrs().HardwareAddr)
		}
	}
	return claimed, nil
}

// claims reports whether a packet's sender has the address, and is not the host with own.
func claims(packet []byte, address netip.Addr, own net.HardwareAddr) bool {
	return len(packet) >= arpSize && bytes.HasPrefix(packet, arpHeader) && bytes.Equal(packet[14:18], address.AsSlice()) && !bytes.Equal(packet[8:14], own)
}

// announce broadcasts an announcement (RFC 5227), which corrects the neighbours' caches.
func (n *neighbours) announce(a address) error {
	link, _, err := a.link()
	if err != nil {
		return err
	}
	hardware, nobody := link.Attrs().HardwareAddr, make(net.HardwareAddr, 6)
	if len(hardware) != len(nobody) {
		return fmt.Errorf("%s is no Ethernet link, so its neighbours cannot be told of %s", link.Attrs().Name, a.floating)
	}
	everyone := &unix.SockaddrLinklayer{Protocol: arpProtocol, Ifindex: link.Attrs().Index, Halen: 6, Addr: [8]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}}
	request := slices.Concat(arpHeader, []byte{0, 1}, hardware, a.floating.AsSlice(), nobody, a.floating.AsSlice())
	if err := unix.Sendto(n.socket, request, 0, everyone); err != nil {
		return fmt.Errorf("announcing %s on %s: %w", a.floating, link.Attrs().Name, err)
	}
	return nil
}
