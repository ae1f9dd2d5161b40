// Package announce makes one node answer ARP, or neighbour discovery, for each address of a bare-metal load balancer.
//
// The nodes settle who that is on the link itself. The holder puts the address on its link, and says so every two
// seconds. When the others miss that they ask for the address, and the first whose questions stay unanswered takes it.
// It follows that:
//  1. Fail-over needs no apiserver.
//  2. A restart of netd moves nothing, since the holder's kernel goes on answering.
//  3. A node that comes back takes nothing back, so connections break once.
//  4. An address that some other host has is left to it.
package announce

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/proxy/internal/hostaddr"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/sysctl"
	"kermo.dev/staging/kube"
)

const (
	staggers     = 4  // the values of claim.stagger
	inspectEvery = 20 // ticks between looks at the host's addresses and rules
)

// An Announcer takes part for one node.
type Announcer struct {
	nodeName string
	log      *zap.Logger
	nodes    *kube.Informer[corev1.Node]
	services *kube.Informer[corev1.Service]
	changed  atomic.Bool
	holding  *prometheus.GaugeVec

	words     chan word
	addresses map[netip.Addr]*address
	wires     map[wireKey]*wire
	ownMACs   map[string]bool
	guard     nft.Rules
	running   sync.WaitGroup
	problem   string
}

// An address is a wish that lies in a subnet of one of the host's links.
type address struct {
	claim
	service   string
	wire      *wire
	endpoints *endpointCheck // nil if any node will do
}

type wireKey struct {
	link   int
	source netip.Addr
}

// New returns an announcer that does nothing until Run. The caller runs nodes.
func New(nodeName string, nodes *kube.Informer[corev1.Node], conn *kube.Conn, registry prometheus.Registerer, log *zap.Logger) *Announcer {
	a := &Announcer{
		nodeName: nodeName, log: log, nodes: nodes,
		services: kube.NewInformer(kube.For[corev1.Service](conn), kube.InformerOptions[corev1.Service]{
			FieldSelector: "spec.type=LoadBalancer",
			Transform:     func(svc *corev1.Service) { svc.Annotations, svc.ManagedFields = nil, nil },
		}),
		holding: promauto.With(registry).NewGaugeVec(prometheus.GaugeOpts{Name: "kermo_netd_balancer_address_held",
			Help: "1 for each load-balancer address that this node answers for."}, []string{"address"}),
		words: make(chan word, 1024), addresses: map[netip.Addr]*address{}, wires: map[wireKey]*wire{},
		guard: nft.Rules{Table: nft.NewTable("inet", "kermo-balancers")},
	}
	a.services.OnChange(func(_, _ *corev1.Service) { a.changed.Store(true) })
	return a
}

// Run works until ctx ends, and leaves the addresses in place.
func (a *Announcer) Run(ctx context.Context) {
	defer a.running.Wait()
	a.running.Go(func() { a.services.Run(ctx) })
	if kube.WaitForSync(ctx, a.services, a.nodes) != nil {
		return
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for ticks := 0; ; {
		select {
		case <-ctx.Done():
			clear(a.addresses)
			a.report(a.closeIdleWires())
			return
		case w := <-a.words:
			a.hear(w)
		case <-ticker.C:
			if a.changed.Swap(false) || ticks == 0 || ticks%inspectEvery == 0 && len(a.services.List()) > 0 {
				a.report(a.sync(ctx))
			}
			ticks++
			for range len(a.words) {
				a.hear(<-a.words)
			}
			a.report(a.advance())
		}
	}
}

func (a *Announcer) report(err error) {
	if err != nil && err.Error() != a.problem && !errors.Is(err, context.Canceled) {
		a.problem = err.Error()
		a.log.Warn("cannot announce a load balancer's address; trying again", zap.Error(err))
	}
}

func (a *Announcer) hear(w word) {
	switch s := a.addresses[w.addr]; {
	case s == nil || s.wire.link != w.link:
	case w.holder == nil:
		s.left()
	case !a.ownMACs[string(w.holder)]:
		s.heard(w.holder, s.wire.mac)
	}
}

// advance takes each claim one tick further.
func (a *Announcer) advance() (err error) {
	plugged := map[*wire]bool{}
	for _, w := range a.wires {
		link, err := netlink.LinkByIndex(w.link)
		plugged[w] = err == nil && link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0
	}
	for addr, s := range a.addresses {
		fit := plugged[s.wire] && (s.held || a.guard.Current()) && (s.endpoints == nil || s.endpoints.healthy.Load())
		step, failure := s.next(fit), error(nil)
		switch step {
		case take:
			if failure = hostaddr.Lend(s.wire.link, addr); failure != nil {
				s.claim = newClaim(false, s.stagger)
				break
			}
			a.log.Info("answering for a load balancer", zap.Stringer("address", addr), zap.String("service", s.service))
			a.holding.WithLabelValues(addr.String()).Set(1)
		case release:
			a.log.Info("leaving a load balancer to another host", zap.Stringer("address", addr), zap.Bool("thisNodeCouldServe", fit))
			failure = a.withdraw(s.wire.link, addr)
		}
		if failure == nil && step != wait && plugged[s.wire] {
			failure = s.wire.say(step, addr)
		}
		err = errors.Join(err, failure)
	}
	return err
}

func (a *Announcer) withdraw(link int, addr netip.Addr) error {
	a.holding.DeleteLabelValues(addr.String())
	return hostaddr.Withdraw(link, addr)
}

// sync brings the claims in line with the API, and with what the kernel holds.
func (a *Announcer) sync(ctx context.Context) error {
	onHost, err := hostaddr.List()
	if err != nil {
		a.changed.Store(true)
		return err
	}
	virtual, held := hostaddr.IPVSIndex(), map[netip.Addr]int{}
	var own []hostaddr.Address
	for _, h := range onHost {
		if !h.Lent {
			own = append(own, h)
		} else if h.Link != virtual {
			held[h.Addr()] = h.Link
		}
	}
	before := a.addresses
	a.addresses = map[netip.Addr]*address{}
	for addr, wish := range wishes(a.nodeName, a.nodes.List(), a.services.List()) {
		near := slices.IndexFunc(own, func(h hostaddr.Address) bool { return h.Contains(addr) })
		if near < 0 || slices.ContainsFunc(own, func(h hostaddr.Address) bool { return h.Addr() == addr }) {
			continue
		}
		w, failure := a.wireTo(own[near])
		if err = errors.Join(err, failure); failure != nil {
			continue
		}
		s, holds := before[addr], held[addr] == w.link
		if s == nil {
			s = &address{}
		}
		if s.wire != w || s.held != holds {
			s.claim = newClaim(holds, int(crc32.ChecksumIEEE([]byte(a.nodeName+addr.String()))>>8%staggers))
		}
		a.holding.DeleteLabelValues(addr.String())
		if s.service, s.wire, a.addresses[addr] = wish.service, w, s; holds {
			a.holding.WithLabelValues(addr.String()).Set(1)
			delete(held, addr)
		}
		a.check(ctx, s, wish.check)
		delete(before, addr)
	}
	for _, s := range before {
		a.check(ctx, s, netip.AddrPort{})
	}
	for addr, link := range held {
		err = errors.Join(err, a.withdraw(link, addr))
	}
	return errors.Join(err, a.closeIdleWires(), a.prepareHost(ctx, virtual != 0))
}

// check starts, moves or ends the asking for a Service's endpoints. A holder stays one until it hears otherwise.
func (a *Announcer) check(ctx context.Context, s *address, at netip.AddrPort) {
	if s.endpoints != nil && s.endpoints.at != at {
		s.endpoints.stop()
		s.endpoints = nil
	}
	if s.endpoints == nil && at.IsValid() {
		ctx, stop := context.WithCancel(ctx)
		c := &endpointCheck{at: at, stop: stop}
		c.healthy.Store(s.held)
		s.endpoints = c
		a.running.Go(func() { c.run(ctx) })
	}
}

func (a *Announcer) wireTo(own hostaddr.Address) (*wire, error) {
	key := wireKey{own.Link, own.Addr()}
	if w := a.wires[key]; w != nil {
		return w, nil
	}
	link, err := net.InterfaceByIndex(own.Link)
	if err != nil {
		return nil, fmt.Errorf("reading the link of %s: %w", own.Addr(), err)
	}
	w, err := openWire(link, own.Addr())
	if err != nil {
		return nil, err
	}
	a.wires[key] = w
	a.running.Go(func() {
		w.listen(func(said word) {
			select {
			case a.words <- said:
			default: // as if the link had lost it
			}
		})
	})
	return w, nil
}

func (a *Announcer) closeIdleWires() (err error) {
	idle := maps.Clone(a.wires)
	for _, s := range a.addresses {
		delete(idle, wireKey{s.wire.link, s.wire.source})
	}
	for key, w := range idle {
		delete(a.wires, key)
		err = errors.Join(err, w.socket.Close())
	}
	return err
}

// prepareHost closes the host's own ports on the addresses, and sees to it that only a holder answers for them.
func (a *Announcer) prepareHost(ctx context.Context, ipvs bool) error {
	links, err := net.Interfaces()
	a.ownMACs = map[string]bool{}
	for _, link := range links {
		a.ownMACs[string(link.HardwareAddr)] = true // two links may share a switch
		for _, w := range a.wires {
			if w.link != link.Index {
				continue
			}
			if len(link.HardwareAddr) == len(w.mac) {
				w.mac = link.HardwareAddr
			}
			if ipvs && w.source.Is4() { // in that mode, every node has every address
				err = errors.Join(err, sysctl.StrictARP(link.Name))
			}
		}
	}
	_ = a.guard.Verify(true) // if it was tampered with, Apply writes it whole
	return errors.Join(err, a.guard.Apply(ctx, guardRules(slices.Collect(maps.Keys(a.addresses)))))
}

// guardRules come after the proxy, which in every mode has by then taken the packets for the Service's ports.
func guardRules(addresses []netip.Addr) (part nft.Part) {
	if len(addresses) == 0 {
		return part
	}
	const opening = "meta l4proto { tcp, udp, sctp } ct state new "
	part.Sets = []nft.Set{{Name: "addresses-ip", Spec: "type ipv4_addr"}, {Name: "addresses-ip6", Spec: "type ipv6_addr"}}
	part.Chains = []nft.Chain{
		// TCP gets a reset: ICMP errors are rate-limited, and an IPv6 client may heed one only on its second SYN.
		{Name: "refuse", Rules: []string{"meta l4proto tcp reject with tcp reset", "reject"}},
		{Name: "input", Hook: "type filter hook input priority 110", Rules: []string{
			opening + "ip daddr @addresses-ip goto refuse", opening + "ip6 daddr @addresses-ip6 goto refuse"}},
	}
	for _, addr := range addresses {
		set := part.Sets[0]
		if addr.Is6() {
			set = part.Sets[1]
		}
		part.Elements = append(part.Elements, nft.Element{Set: set.Name, Key: addr.String()})
	}
	return part
}
