package network

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netns"

	"kermo.dev/test/internal/harness"
)

// A host is a network namespace: a node, a pod, or a client outside the cluster.
type host struct {
	name  string
	ns    netns.NsHandle
	addrs [2]netip.Addr // IPv4, IPv6
}

func newHost(t testing.TB, name string) *host {
	t.Helper()
	h := &host{name: name}
	harness.Must(t, onOwnThread(func() (err error) {
		if h.ns, err = netns.New(); err != nil {
			return err
		}
		return os.WriteFile("/proc/sys/net/ipv6/conf/default/accept_dad", []byte("0"), 0)
	}))
	t.Cleanup(func() { h.ns.Close() })
	h.ip(t, "link set lo up")
	return h
}

// onOwnThread runs f on a thread that ends with it, so that f may change its namespace.
func onOwnThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if syscall.Gettid() == syscall.Getpid() { // the main thread never ends, and /proc/self shows its namespace
			defer runtime.UnlockOSThread()
			done <- onOwnThread(f)
			return
		}
		done <- f()
	}()
	return <-done
}

func (h *host) inside(f func() error) error {
	return onOwnThread(func() error {
		if err := netns.Set(h.ns); err != nil {
			return err
		}
		return f()
	})
}

func (h *host) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), h.ns) }

func (h *host) command(args ...string) *exec.Cmd {
	return exec.Command("nsenter", append([]string{"--net=" + h.path()}, args...)...)
}

func (h *host) process(t testing.TB, args ...string) *harness.Process {
	return harness.NewProcess(t, "nsenter", h.command(args...).Args[1:]...)
}

func (h *host) run(t testing.TB, args ...string) string {
	t.Helper()
	return output(t, h.command(args...), "")
}

func (h *host) ip(t testing.TB, commands ...string) {
	t.Helper()
	output(t, h.command("ip", "-batch", "-"), strings.Join(commands, "\n")+"\n")
}

func output(t testing.TB, cmd *exec.Cmd, input string) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s%s", cmd.Args, err, out, &stderr)
	}
	return string(out)
}

// serve answers on TCP and UDP with the host's name and the client's address. A datagram's answer is padded
// to the datagram's size.
func (h *host) serve(t testing.TB, port uint16) {
	t.Helper()
	for _, addr := range h.addrs {
		var stream net.Listener
		var datagrams *net.UDPConn
		harness.Must(t, h.inside(func() (err error) {
			if stream, err = net.Listen("tcp", at(addr, port)); err == nil {
				datagrams, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
			}
			return err
		}))
		t.Cleanup(func() { stream.Close(); datagrams.Close() })
		go func() {
			for {
				conn, err := stream.Accept()
				if err != nil {
					return
				}
				fmt.Fprintln(conn, h.name, conn.RemoteAddr().(*net.TCPAddr).IP)
				conn.Close()
			}
		}()
		go func() {
			buffer := make([]byte, 2000)
			for {
				n, from, err := datagrams.ReadFromUDP(buffer)
				if err != nil {
					return
				}
				_, _ = datagrams.WriteToUDP(fmt.Appendf(nil, "%-*s", n, h.name+" "+from.IP.String()), from) // the client sees a loss
			}
		}()
	}
}

func at(addr netip.Addr, port uint16) string { return netip.AddrPortFrom(addr, port).String() }

// An answer says which server was reached, and whom it saw.
type answer struct{ server, client string }

// How long to wait for an answer that must come, for one that is polled for, and for one that must not come.
var (
	surely  = 20 * time.Second
	likely  = time.Second
	silence = 150 * time.Millisecond
)

func (h *host) dial(protocol, address string, limit time.Duration) (conn net.Conn, err error) {
	err = h.inside(func() error { conn, err = net.DialTimeout(protocol, address, limit); return err })
	return conn, err
}

// ask makes a new connection.
func (h *host) ask(protocol, address string, limit time.Duration) (answer, error) {
	conn, err := h.dial(protocol, address, limit)
	if err != nil {
		return answer{}, err
	}
	defer conn.Close()
	return exchange(conn, 1, limit)
}

func exchange(conn net.Conn, size int, limit time.Duration) (a answer, err error) {
	if err := conn.SetDeadline(time.Now().Add(limit)); err != nil {
		return a, err
	}
	if _, datagram := conn.(*net.UDPConn); datagram {
		if _, err := conn.Write(make([]byte, size)); err != nil {
			return a, err
		}
	}
	buffer := make([]byte, 2000)
	n, err := io.ReadAtLeast(conn, buffer, size)
	if err == nil {
		_, err = fmt.Sscan(string(buffer[:n]), &a.server, &a.client)
	}
	return a, err
}

// reaches waits until new connections reach all of the servers and no other, and returns the last answer of each.
func (h *host) reaches(t testing.TB, protocol, address string, servers ...*pod) (answers map[string]answer) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("%s reaches its servers at %s/%s", h.name, address, protocol), func() error {
		answers = map[string]answer{}
		for range 8 * len(servers) {
			a, err := h.ask(protocol, address, likely)
			if err != nil {
				return err
			}
			answers[a.server] = a
		}
		for _, server := range servers {
			if _, reached := answers[server.name]; !reached || len(answers) != len(servers) {
				return fmt.Errorf("reached %v", answers)
			}
		}
		return nil
	})
	return answers
}

// seenAs checks the source address that a server sees.
func seenAs(t testing.TB, a answer, want ...netip.Addr) {
	t.Helper()
	for _, addr := range want {
		if a.client == addr.String() {
			return
		}
	}
	t.Errorf("%s saw the client as %s, want one of %v", a.server, a.client, want)
}

// isRefused wants the refusal before TCP sends its second SYN, a second after the first.
func (h *host) isRefused(t testing.TB, protocol, address string) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("%s is refused at %s/%s", h.name, address, protocol), func() error {
		// A datagram that the host's own rules reject fails on sending.
		if a, err := h.ask(protocol, address, likely/2); !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.EPERM) {
			return errors.Join(fmt.Errorf("got %v", a), err)
		}
		return nil
	})
}

func (h *host) isDropped(t testing.TB, protocol, address string) {
	t.Helper()
	harness.Eventually(t, fmt.Sprintf("%s hears nothing from %s/%s", h.name, address, protocol), func() error {
		if a, err := h.ask(protocol, address, silence); !os.IsTimeout(err) {
			return errors.Join(fmt.Errorf("got %v", a), err)
		}
		return nil
	})
}
