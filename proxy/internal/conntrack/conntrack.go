// Package conntrack removes the UDP flows that a change of front ends has made stale.
//
// A client that keeps sending from one port keeps its flow, and so its translation, alive for ever. TCP and SCTP
// need no such help, since their connections end.
package conntrack

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/proxy/internal/hostaddr"
	"kermo.dev/proxy/internal/service"
)

// A Cleaner works beside the rule writer, because reading a busy host's flows takes seconds.
type Cleaner struct {
	wake    chan struct{}
	mu      sync.Mutex
	pending map[service.Key]*service.Frontend // nil for a front end that is gone
}

// NewCleaner returns a cleaner that does nothing until Run.
func NewCleaner() *Cleaner {
	return &Cleaner{wake: make(chan struct{}, 1), pending: map[service.Key]*service.Frontend{}}
}

// Applied tells of changes that the kernel's rules now reflect. Any sooner, a stale flow could form again.
func (c *Cleaner) Applied(changes []service.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, change := range changes {
		if key := cmp.Or(change.New, change.Old).Key; key.Protocol == corev1.ProtocolUDP {
			c.pending[key] = change.New
		}
	}
	if len(c.pending) > 0 {
		select {
		case c.wake <- struct{}{}:
		default:
		}
	}
}

// Run cleans until ctx ends, and reports each pass. A failed pass is repeated.
func (c *Cleaner) Run(ctx context.Context, report func(deleted uint, err error)) {
	var retry <-chan time.Time
	work := map[service.Key]*service.Frontend{}
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wake:
		case <-retry:
		}
		c.mu.Lock()
		maps.Copy(work, c.pending)
		clear(c.pending)
		c.mu.Unlock()
		deleted, err := clean(work)
		report(deleted, err)
		if retry = nil; err != nil {
			retry = time.After(5 * time.Second)
		} else {
			clear(work)
		}
	}
}

func clean(frontends map[service.Key]*service.Frontend) (deleted uint, err error) {
	own, err := hostaddr.List()
	if err != nil {
		return 0, err
	}
	filter := staleFlows{frontends, map[netip.Addr]bool{}}
	for _, a := range own {
		if !a.Lent { // a Service's port may have the number of another's node port
			filter.local[a.Addr()] = true
		}
	}
	families := map[netlink.InetFamily]bool{}
	for key := range frontends {
		if key.Addr.Is4() {
			families[unix.AF_INET] = true
		} else {
			families[unix.AF_INET6] = true
		}
	}
	for family := range families {
		n, failure := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, filter)
		deleted, err = deleted+n, errors.Join(err, failure)
	}
	return deleted, err
}

type staleFlows struct {
	frontends map[service.Key]*service.Frontend
	local     map[netip.Addr]bool
}

// MatchConntrackFlow reports whether a flow to one of the front ends is answered by something that is not
// behind it. That includes flows that began before the front end did, and were never translated.
func (s staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	asked := addrPort(flow.Forward.DstIP, flow.Forward.DstPort)
	answers := addrPort(flow.Reverse.SrcIP, flow.Reverse.SrcPort)
	key := service.Key{Addr: asked.Addr(), Protocol: corev1.ProtocolUDP, Port: asked.Port()}
	f, found := s.frontends[key]
	if !found && (s.local[key.Addr] || key.Addr.IsLoopback()) {
		if key.Addr = netip.IPv4Unspecified(); asked.Addr().Is6() {
			key.Addr = netip.IPv6Unspecified()
		}
		f, found = s.frontends[key]
	}
	switch {
	case !found:
		return false
	case f == nil:
		return answers != asked
	}
	return !slices.Contains(f.Serving, answers)
}

func addrPort(ip net.IP, port uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr.Unmap(), port)
}
