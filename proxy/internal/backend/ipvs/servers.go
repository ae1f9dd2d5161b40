package ipvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	libipvs "github.com/moby/ipvs"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/proxy/internal/service"
)

// Flags of a virtual server.
const (
	flagHashed   = 0x02 // set by the kernel
	flagFallback = 0x08 // sh and mh: pass over a target of weight 0, in place of failing the connection
	flagPort     = 0x10 // sh and mh: hash the client's port too
)

var (
	schedulerFlags = map[string]uint32{"sh": flagFallback, "mh": flagFallback | flagPort}
	protocols      = map[corev1.Protocol]uint16{
		corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP}
)

// A kernel is an open line to the virtual servers of one family.
type kernel struct {
	*libipvs.Handle
	Options
	ipv6   bool
	writes int // apart from the removal of targets that had drained
}

func open(ipv6 bool, options Options) (*kernel, error) {
	handle, err := libipvs.New("")
	if err != nil {
		return nil, fmt.Errorf("opening a netlink socket for IPVS: %w", err)
	}
	return &kernel{Handle: handle, Options: options, ipv6: ipv6}, nil
}

func (k *kernel) family() uint16 {
	if k.ipv6 {
		return unix.AF_INET6
	}
	return unix.AF_INET
}

func (k *kernel) virtual(key service.Key) *libipvs.Service {
	server := &libipvs.Service{
		AddressFamily: k.family(), Address: key.Addr.AsSlice(), Protocol: protocols[key.Protocol], Port: key.Port,
		SchedName: k.Scheduler, Flags: schedulerFlags[k.Scheduler], Netmask: 0xffffffff,
	}
	if k.ipv6 {
		server.Netmask = 128
	}
	return server
}

// servers returns the virtual servers that are the proxy's to keep or remove.
func (k *kernel) servers() (map[service.Key]bool, error) {
	all, err := k.GetServices()
	if err != nil {
		return nil, fmt.Errorf("listing the virtual servers: %w", err)
	}
	found := map[service.Key]bool{}
	for _, server := range all {
		addr := addrOf(server.Address)
		excluded := slices.ContainsFunc(k.Exclude, func(p netip.Prefix) bool { return p.Contains(addr) })
		for name, number := range protocols {
			if server.Protocol == number && server.AddressFamily == k.family() && server.FWMark == 0 && !excluded {
				found[service.Key{Addr: addr, Protocol: name, Port: server.Port}] = true
			}
		}
	}
	return found, nil
}

func (k *kernel) expect(key service.Key) error {
	if _, err := k.GetService(k.virtual(key)); err != nil {
		return fmt.Errorf("looking for the virtual server %s: %w", key, err)
	}
	return nil
}

// sync makes one virtual server stand for f, or removes it if f is nil.
func (k *kernel) sync(key service.Key, f *service.Frontend) error {
	want := k.virtual(key)
	have, err := k.GetService(want)
	switch absent := errors.Is(err, unix.ESRCH); {
	case absent && f == nil:
		return nil
	case absent:
		err = k.wrote(k.NewService(want))
	case err != nil:
	case f == nil:
		err = k.wrote(k.DelService(want))
	case have.SchedName != want.SchedName || have.Flags&^flagHashed != want.Flags:
		err = k.wrote(k.UpdateService(want))
	}
	if err == nil && f != nil {
		err = k.syncTargets(want, f)
	}
	if err != nil {
		return fmt.Errorf("writing the virtual server %s: %w", key, err)
	}
	return nil
}

func (k *kernel) syncTargets(server *libipvs.Service, f *service.Frontend) error {
	listed, err := k.GetDestinations(server)
	if err != nil {
		return err
	}
	others := make(map[netip.AddrPort]*libipvs.Destination, len(listed))
	for _, d := range listed {
		others[netip.AddrPortFrom(addrOf(d.Address), d.Port)] = d
	}
	// The new ones first, so that the scheduler always has a choice.
	for _, target := range f.Targets {
		want := &libipvs.Destination{AddressFamily: k.family(), Address: target.Addr().AsSlice(), Port: target.Port(), Weight: 1}
		if have := others[target.AddrPort]; have == nil {
			err = k.wrote(k.NewDestination(server, want))
		} else if have.Weight != 1 || have.ConnectionFlags&libipvs.ConnFwdMask != libipvs.ConnFwdMasq {
			err = k.wrote(k.UpdateDestination(server, want))
		}
		if err != nil {
			return fmt.Errorf("target %s: %w", target, err)
		}
		delete(others, target.AddrPort)
	}
	for target, d := range others {
		switch udp := f.Protocol == corev1.ProtocolUDP; {
		case udp && !slices.Contains(f.Serving, target):
			err = k.wrote(k.DelDestination(server, d))
		case d.Weight != 0: // even if it is idle: a connection may have come since it was listed
			d.Weight = 0
			err = k.wrote(k.UpdateDestination(server, d))
		case d.ActiveConnections+d.InactiveConnections == 0:
			err = k.DelDestination(server, d)
		}
		if err != nil {
			return fmt.Errorf("former target %s: %w", target, err)
		}
	}
	return nil
}

func (k *kernel) wrote(err error) error {
	k.writes++
	return err
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
