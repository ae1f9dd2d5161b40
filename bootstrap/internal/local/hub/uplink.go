package hub

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	dnsPort    = 53
	dnsTimeout = 3 * time.Second
	dnsQueries = 256 // in flight at once
)

// The cluster's own ranges stop at the edge, as do addresses that mean something else on the host.
const uplinkRules = `table ip kermo-uplink {
	chain out {
		type nat hook prerouting priority dstnat
		ip daddr != { %s, %s, %s, 0.0.0.0/8, 127.0.0.0/8, 169.254.0.0/16, 224.0.0.0/3 } meta l4proto tcp redirect to :%d
	}
}
`

// openUplink gives the nodes TCP and DNS through the host. Anything else meets a router with no route.
func (h *hub) openUplink() error {
	out, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(Gateway, 0)))
	if err != nil {
		return err
	}
	nft := exec.Command("nft", "-f", "-")
	nft.Stdin = strings.NewReader(fmt.Sprintf(uplinkRules, NodeRange, PodRange, ServiceRange, out.Addr().(*net.TCPAddr).Port))
	if output, err := nft.CombinedOutput(); err != nil {
		return fmt.Errorf("loading the uplink's rule with nft (install nftables, or use --offline): %w: %s", err, bytes.TrimSpace(output))
	}
	go relayAll(out, h.toOriginalDestination)

	nameServer := netip.AddrPortFrom(Gateway, dnsPort)
	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(nameServer))
	if err != nil {
		return err
	}
	go relayAll(streams, h.toNameServer)
	datagrams, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(nameServer))
	if err != nil {
		return err
	}
	go h.forwardQueries(datagrams)
	return nil
}

func (h *hub) toOriginalDestination(ctx context.Context, client net.Conn) (net.Conn, error) {
	raw, err := client.(*net.TCPConn).SyscallConn()
	if err != nil {
		return nil, err
	}
	// The option's value is a sockaddr_in. This getter is the one with room for it.
	var value *unix.IPv6Mreq
	var failure error
	err = raw.Control(func(fd uintptr) {
		value, failure = unix.GetsockoptIPv6Mreq(int(fd), unix.SOL_IP, unix.SO_ORIGINAL_DST)
	})
	if err := errors.Join(err, failure); err != nil {
		return nil, err
	}
	address := netip.AddrFrom4([4]byte(value.Multiaddr[4:8]))
	if address == Gateway {
		return nil, errors.New("the connection was not redirected")
	}
	return h.dialFromHost(ctx, "tcp", netip.AddrPortFrom(address, binary.BigEndian.Uint16(value.Multiaddr[2:4])))
}

func (h *hub) toNameServer(ctx context.Context, _ net.Conn) (net.Conn, error) {
	for _, server := range hostNameServers() {
		attempt, cancel := context.WithTimeout(ctx, dnsTimeout)
		conn, err := h.dialFromHost(attempt, "tcp", server)
		cancel()
		if err == nil {
			return conn, nil
		}
	}
	return nil, errors.New("no name server answers")
}

func (h *hub) forwardQueries(socket *net.UDPConn) {
	slots := make(chan struct{}, dnsQueries)
	for {
		query := make([]byte, 4096)
		size, client, err := socket.ReadFromUDPAddrPort(query)
		if err != nil {
			log.Print("DNS has stopped: ", err)
			return
		}
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			for _, server := range hostNameServers() {
				if answer, err := h.ask(server, query[:size]); err == nil {
					_, _ = socket.WriteToUDPAddrPort(answer, client) // the client asks again if it is lost
					return
				}
			}
		}()
	}
}

func (h *hub) ask(server netip.AddrPort, query []byte) ([]byte, error) {
	conn, err := h.dialFromHost(context.Background(), "udp", server)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(dnsTimeout)); err != nil {
		return nil, err
	}
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	answer := make([]byte, 1<<16)
	size, err := conn.Read(answer)
	return answer[:size], err
}

// hostNameServers reads the file anew each time, since a laptop changes networks. As for the C
// library, no server means the host itself.
func hostNameServers() []netip.AddrPort {
	var servers []netip.AddrPort
	config, _ := os.ReadFile("/etc/resolv.conf")
	for line := range strings.Lines(string(config)) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == "nameserver" {
			if address, err := netip.ParseAddr(words[1]); err == nil {
				servers = append(servers, netip.AddrPortFrom(address, dnsPort))
			}
		}
	}
	if len(servers) == 0 {
		servers = append(servers, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), dnsPort))
	}
	return servers
}
