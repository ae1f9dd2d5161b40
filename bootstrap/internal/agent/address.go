package agent

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// address is the floating one, on the link that has the host's own.
type address struct {
	floating netip.Addr
	beside   string
}

func (a address) link() (link netlink.Link, present bool, err error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, false, err
	}
	find := func(text string) int {
		return slices.IndexFunc(assigned, func(other netlink.Addr) bool { return other.IP.String() == text })
	}
	own := find(a.beside)
	if own < 0 {
		return nil, false, fmt.Errorf("no link has this host's address %s", a.beside)
	}
	link, err = netlink.LinkByIndex(assigned[own].LinkIndex)
	return link, find(a.floating.String()) >= 0, err
}

func (a address) present() (bool, error) {
	_, present, err := a.link()
	return present, err
}

// As a /32 it brings no route, so the host's own connections do not start from it.
func (a address) alone() *netlink.Addr {
	return &netlink.Addr{IPNet: netlink.NewIPNet(a.floating.AsSlice())}
}

// add assigns the address for a time, or prolongs that.
func (a address) add(lifetime time.Duration) error {
	link, _, err := a.link()
	if err != nil {
		return err
	}
	leased := a.alone()
	leased.ValidLft, leased.PreferedLft = int(lifetime.Seconds()), int(lifetime.Seconds())
	if err := netlink.AddrReplace(link, leased); err != nil {
		return fmt.Errorf("adding %s to %s: %w", a.floating, link.Attrs().Name, err)
	}
	return nil
}

func (a address) remove() error {
	link, present, err := a.link()
	if err != nil || !present {
		return err
	}
	if err := netlink.AddrDel(link, a.alone()); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("removing %s from %s: %w", a.floating, link.Attrs().Name, err)
	}
	return nil
}
