// Package hub is the network of one local cluster: a switch in a namespace of its own, and the
// process that carries connections between it and the host.
//
// The namespace has no link to the host. Connections come in from ports on the host's loopback,
// and, unless the cluster is offline, go out through sockets that the hub opens on the host. So a
// cluster changes none of the host's links, routes, rules or sysctls, and ends with this process.
package hub

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"

	"kermo.dev/bootstrap/internal/control"
	"kermo.dev/bootstrap/internal/local/cgroup"
	"kermo.dev/bootstrap/internal/local/namespace"
)

// APIPort is where apiservers listen.
const APIPort = 6443

// Config is what a hub is started with.
type Config struct {
	Cluster string // the name of the cluster's cgroup
	Socket  string
	Offline bool
	// Floating makes the host's port for the API lead to FloatingAddress and nowhere else, as a real client's would.
	Floating bool
}

type hub struct {
	host      namespace.Set
	floating  bool
	published map[uint16]uint16 // a port of the nodes, to the host's
}

// Run is the hub process. It was started in a new network namespace, and host is the one that it left.
func Run(config Config, host *os.File) error {
	groups, err := cgroup.Mounted()
	if err != nil {
		return err
	}
	if err := errors.Join(groups.Join(config.Cluster, "hub"), makeSwitch()); err != nil {
		return err
	}
	h := &hub{host: namespace.Set{host}, floating: config.Floating, published: map[uint16]uint16{}}
	if !config.Offline {
		if err := h.openUplink(); err != nil {
			return err
		}
	}
	return control.Serve(config.Socket, func(request control.Request) (string, error) {
		var port, preferred uint16
		if _, err := fmt.Sscanf(request.Object, "%d %d", &port, &preferred); err != nil || request.Verb != "publish" {
			return "", fmt.Errorf("unknown request %v", request)
		}
		hostPort, err := h.publish(port, preferred)
		return strconv.Itoa(int(hostPort)), err
	})
}

func (h *hub) publish(port, preferred uint16) (uint16, error) {
	if hostPort, done := h.published[port]; done {
		return hostPort, nil
	}
	var listener net.Listener
	err := h.host.Do(func() (err error) {
		if listener, err = net.Listen("tcp4", fmt.Sprintf("127.0.0.1:%d", preferred)); err != nil {
			listener, err = net.Listen("tcp4", "127.0.0.1:0")
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	if port == APIPort && h.floating {
		go relayAll(listener, toFloatingAddress)
	} else {
		go relayAll(listener, toAnyNode(port))
	}
	h.published[port] = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	return h.published[port], nil
}

// dialFromHost connects from the host's network namespace. The address must be a literal one:
// for a name, Go would dial on other goroutines, which are outside it.
func (h *hub) dialFromHost(ctx context.Context, network string, address netip.AddrPort) (conn net.Conn, err error) {
	err = h.host.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address.String())
		return err
	})
	return conn, err
}

// Client reaches a running hub through its socket.
type Client struct{ Socket string }

// Running reports whether the hub is alive.
func (c Client) Running() bool {
	_, alive := control.Owner(c.Socket)
	return alive
}

// Publish makes a TCP port of the nodes reachable on the host's loopback, at the preferred port if
// that is free, and returns the port that it took. Asking again gives the same answer.
func (c Client) Publish(port, preferred int) (int, error) {
	result, err := control.Call(c.Socket, control.Request{Verb: "publish", Object: fmt.Sprint(port, preferred)})
	if err != nil {
		return 0, fmt.Errorf("publishing port %d: %w", port, err)
	}
	return strconv.Atoi(result)
}

func (c Client) inside(work func() error) error {
	pid, alive := control.Owner(c.Socket)
	if !alive {
		return errors.New("the cluster's network is not running: run `kermoadm local up`")
	}
	network, err := namespace.Of(pid, "net")
	if err != nil {
		return err
	}
	defer network.Close()
	return network.Do(work)
}
