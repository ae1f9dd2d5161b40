package ipvs

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	libipvs "github.com/moby/ipvs"
	"github.com/sirupsen/logrus"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kermo.dev/proxy/internal/hostaddr"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/service"
	"kermo.dev/proxy/internal/sysctl"
)

// Options are the operator's settings.
type Options struct {
	Scheduler string
	// Exclude holds the addresses of virtual servers that are someone else's.
	Exclude   []netip.Prefix
	StrictARP bool
	// A timeout of zero is left as it is.
	TCPTimeout, TCPFinTimeout, UDPTimeout time.Duration
}

// probeMark belongs to a virtual server that exists for a moment, to learn what the kernel can do.
const probeMark = 0x6b6d6f00

// Available returns an error that names what is missing if the mode cannot be used for a family on this host.
func Available(ipv6 bool, options Options) error {
	logrus.SetOutput(io.Discard) // the library would log, in a format of its own, that there is no modprobe
	k, err := open(ipv6, options)
	if err != nil {
		return err
	}
	defer k.Close()
	if _, err := netlink.GenlFamilyGet("IPVS"); err != nil {
		return fmt.Errorf("the kernel has no IPVS: load the ip_vs module on the host, or choose another mode: %w", err)
	}
	probe := k.virtual(service.Key{})
	probe.FWMark = probeMark
	switch err := k.NewService(probe); {
	case errors.Is(err, unix.ENOENT):
		return fmt.Errorf("the kernel has no IPVS scheduler %q: check the name, or load the ip_vs_%[1]s module on the host", options.Scheduler)
	case err != nil && !errors.Is(err, unix.EEXIST):
		return fmt.Errorf("IPVS takes no virtual server of this family, or CAP_NET_ADMIN is missing: %w", err)
	}
	if err := k.DelService(probe); err != nil {
		return fmt.Errorf("removing a trial virtual server: %w", err)
	}
	if _, err := makeLink(); err != nil {
		return err
	}
	return nft.Available()
}

// Tune sets the kernel settings that the mode depends on.
func Tune(options Options) error {
	_, _ = netlink.GenlFamilyGet("IPVS") // asking loads the module, which has the settings; without it they fail below
	err := errors.Join(
		sysctl.Set("net/ipv4/vs/conntrack", 1),          // or nothing could be masqueraded
		sysctl.Set("net/ipv4/vs/expire_nodest_conn", 1), // a removed target's flows move to another
		sysctl.Set("net/ipv4/vs/conn_reuse_mode", 1))    // a new connection from an old port is scheduled anew
	if options.StrictARP {
		err = errors.Join(err, sysctl.StrictARP("all"))
	}
	return err
}

// prepare readies the kernel for virtual servers, and returns the index of their link.
func (k *kernel) prepare() (link int, err error) {
	if err := Tune(k.Options); err != nil {
		return 0, err
	}
	if err := k.SetConfig(&libipvs.Config{TimeoutTCP: k.TCPTimeout, TimeoutTCPFin: k.TCPFinTimeout, TimeoutUDP: k.UDPTimeout}); err != nil {
		return 0, fmt.Errorf("setting the timeouts of IPVS: %w", err)
	}
	return makeLink()
}

func makeLink() (index int, err error) {
	link := &netlink.Dummy{LinkAttrs: netlink.NewLinkAttrs()}
	link.Name, link.Flags = hostaddr.IPVSLink, net.FlagUp
	if err := netlink.LinkAdd(link); err != nil && !errors.Is(err, unix.EEXIST) {
		return 0, fmt.Errorf("making the link %s, which takes the dummy module: %w", link.Name, err)
	}
	return hostaddr.IPVSIndex(), nil
}

// Remove deletes the virtual servers and the link of this back end, or of upstream's proxy in IPVS mode.
// On a host without that link, virtual servers are someone else's.
func Remove(options Options) error {
	link := hostaddr.IPVSIndex()
	if link == 0 {
		return nil
	}
	logrus.SetOutput(io.Discard)
	if _, err := netlink.GenlFamilyGet("IPVS"); err == nil {
		if err := errors.Join(removeServers(false, options), removeServers(true, options)); err != nil {
			return err
		}
	}
	if err := netlink.LinkDel(&netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Index: link}}); err != nil {
		return fmt.Errorf("removing the link %s: %w", hostaddr.IPVSLink, err)
	}
	return nil
}

func removeServers(ipv6 bool, options Options) error {
	k, err := open(ipv6, options)
	if err != nil {
		return err
	}
	defer k.Close()
	servers, err := k.servers()
	for server := range servers {
		err = errors.Join(err, k.sync(server, nil))
	}
	return err
}
