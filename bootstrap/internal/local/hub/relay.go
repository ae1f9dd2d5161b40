package hub

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
)

const (
	dialTimeout     = 30 * time.Second
	nodeDialTimeout = 2 * time.Second
)

// A route opens the far side of a connection that came in.
type route func(ctx context.Context, client net.Conn) (net.Conn, error)

func relayAll(listener net.Listener, open route) {
	for {
		client, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			log.Print(err) // out of descriptors, until some connection ends
			time.Sleep(time.Second)
			continue
		}
		go relay(client.(*net.TCPConn), open)
	}
}

func relay(client *net.TCPConn, open route) {
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	conn, err := open(ctx, client)
	cancel()
	if err != nil {
		_ = client.SetLinger(0) // a reset is the nearest thing to the refusal that we met
		return
	}
	server := conn.(*net.TCPConn)
	defer server.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		pour(client, server)
	}()
	pour(server, client)
	<-done
}

// pour passes an orderly end on as one, and ends both directions on a failure.
func pour(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil || to.CloseWrite() != nil {
		to.Close()
		from.Close()
	}
}

// toAnyNode leads to the first node that is plugged in and accepts a connection on the port.
func toAnyNode(port uint16) route {
	return func(ctx context.Context, _ net.Conn) (net.Conn, error) {
		links, err := netlink.LinkList()
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, err
		}
		var nodes []netip.Addr
		for _, link := range links {
			if address, err := netip.ParseAddr(link.Attrs().Alias); err == nil && link.Attrs().Flags&net.FlagUp != 0 {
				nodes = append(nodes, address)
			}
		}
		slices.SortFunc(nodes, netip.Addr.Compare)
		dialer := net.Dialer{Timeout: nodeDialTimeout, KeepAliveConfig: noticeDeadNode}
		for _, node := range nodes {
			if conn, err := dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(node, port).String()); err == nil {
				return conn, nil
			}
		}
		return nil, errors.New("no node answers")
	}
}

func toFloatingAddress(ctx context.Context, _ net.Conn) (net.Conn, error) {
	dialer := net.Dialer{KeepAliveConfig: noticeDeadNode}
	return dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(FloatingAddress, APIPort).String())
}

// A node that loses power sends nothing, and a client's watch would wait on it for ever.
var noticeDeadNode = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5}
