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

// frontends holds nil for a front end that is gone.
type frontends map[service.Key]*service.Frontend

func (fs frontends) note(changes []service.Change) {
	for _, change := range changes {
		if key := cmp.Or(change.New, change.Old).Key; key.Protocol == corev1.ProtocolUDP {
			fs[key] = change.New
		}
	}
}

// A Cleaner works beside the rule writer, because reading a busy host's flows takes seconds.
type Cleaner struct {
	wake    chan struct{}
	mu      sync.Mutex
	writing frontends // on their way into the kernel
	pending frontends // in the kernel, and waiting for the next pass
}

// NewCleaner returns a cleaner that does nothing until Run.
func NewCleaner() *Cleaner {
	return &Cleaner{wake: make(chan struct{}, 1), writing: frontends{}, pending: frontends{}}
}

// Writing tells of changes that are about to be written, so that a pass under way spares the flows that form by them.
func (c *Cleaner) Writing(changes []service.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writing.note(changes)
}

// Applied tells of changes that the kernel's rules now reflect. Any sooner, a stale flow could form again.
func (c *Cleaner) Applied(changes []service.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pending.note(changes)
	for _, change := range changes {
		delete(c.writing, cmp.Or(change.New, change.Old).Key)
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
	work := frontends{}
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wake:
		case <-retry:
		}
		c.take(work)
		deleted, err := c.clean(work)
		report(deleted, err)
		if retry = nil; err != nil {
			retry = time.After(5 * time.Second)
		} else {
			clear(work)
		}
	}
}

func (c *Cleaner) take(work frontends) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.Copy(work, c.pending)
	clear(c.pending)
}

func (c *Cleaner) clean(work frontends) (deleted uint, err error) {
	own, err := hostaddr.List()
	if err != nil {
		return 0, err
	}
	filter := staleFlows{c, work, map[netip.Addr]bool{}}
	for _, a := range own {
		if !a.Lent { // a Service's port may have the number of another's node port
			filter.local[a.Addr()] = true
		}
	}
	families := map[netlink.InetFamily]bool{}
	for key := range work {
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
	cleaner *Cleaner
	work    frontends
	local   map[netip.Addr]bool
}

// MatchConntrackFlow reports whether a flow to one of the pass's front ends is stale. The rules go on changing
// during a pass, and a flow that suits the newer ones is left to the pass that they will get.
func (s staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	asked := addrPort(flow.Forward.DstIP, flow.Forward.DstPort)
	answers := addrPort(flow.Reverse.SrcIP, flow.Reverse.SrcPort)
	if f, found := s.find(s.work, asked); !found || suits(f, asked, answers) {
		return false
	}
	s.cleaner.mu.Lock()
	defer s.cleaner.mu.Unlock()
	for _, newer := range []frontends{s.cleaner.pending, s.cleaner.writing} {
		if f, found := s.find(newer, asked); found && suits(f, asked, answers) {
			return false
		}
	}
	return true
}

func (s staleFlows) find(among frontends, asked netip.AddrPort) (f *service.Frontend, found bool) {
	key := service.Key{Addr: asked.Addr(), Protocol: corev1.ProtocolUDP, Port: asked.Port()}
	if f, found = among[key]; !found && (s.local[key.Addr] || key.Addr.IsLoopback()) {
		if key.Addr = netip.IPv4Unspecified(); asked.Addr().Is6() {
			key.Addr = netip.IPv6Unspecified()
		}
		f, found = among[key]
	}
	return f, found
}

// suits reports whether a flow is answered by something behind the front end. One that began before the front
// end did, and was never translated, is not.
func suits(f *service.Frontend, asked, answers netip.AddrPort) bool {
	if f == nil {
		return answers == asked
	}
	return slices.Contains(f.Serving, answers)
}

func addrPort(ip net.IP, port uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr.Unmap(), port)
}
