package proxier

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/proxy/internal/backend"
	"kermo.dev/proxy/internal/backend/iptables"
	"kermo.dev/proxy/internal/backend/ipvs"
	"kermo.dev/proxy/internal/backend/nftables"
	"kermo.dev/proxy/internal/nft"
	"kermo.dev/proxy/internal/nodeinfo"
	"kermo.dev/proxy/internal/service"
	"kermo.dev/proxy/internal/settings"
	"kermo.dev/proxy/internal/sysctl"
)

type facts struct {
	service.Node
	podRanges []netip.Prefix
	leaving   bool
}

func factsOf(node *corev1.Node, s settings.Settings) facts {
	addresses := nodeinfo.Addresses(node)
	if s.NodeAddress.IsValid() {
		addresses = slices.DeleteFunc(addresses, func(a netip.Addr) bool { return a.Is6() == s.NodeAddress.Is6() })
		addresses = append(addresses, s.NodeAddress)
	}
	return facts{
		Node:      service.Node{Name: s.NodeName, Zone: node.Labels[corev1.LabelTopologyZone], Addresses: addresses, MasqueradeAll: s.MasqueradeAll},
		podRanges: nodeinfo.PodRanges(node),
		leaving: node.DeletionTimestamp != nil ||
			slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == "ToBeDeletedByClusterAutoscaler" }),
	}
}

func hostOf(f facts, s settings.Settings, ipv6 bool) backend.Host {
	host := backend.Host{
		IPv6: ipv6, Mark: s.Mark, PodRange: nodeinfo.OfFamily(s.ClusterRanges, ipv6),
		PodInterface: s.PodInterface, InterfacePrefix: s.InterfacePrefix,
		LocalhostNodePorts: !ipv6 && servesLocalhost(s),
	}
	if s.NodeRanges {
		host.PodRange = nodeinfo.OfFamily(f.podRanges, ipv6)
	}
	ranges := s.NodePortRanges
	if s.NodePortsOnPrimary {
		for _, addr := range f.Addresses {
			ranges = append(ranges, netip.PrefixFrom(addr, addr.BitLen()))
		}
	} else {
		ranges = withOpenFamilies(ranges)
	}
	host.NodePortRanges = slices.DeleteFunc(ranges, func(p netip.Prefix) bool { return p.Addr().Is6() != ipv6 })
	return host
}

// withOpenFamilies returns a copy of ranges, with all addresses of a family that has none.
func withOpenFamilies(ranges []netip.Prefix) []netip.Prefix {
	ranges = slices.Clone(ranges)
	for _, everything := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
		if !nodeinfo.OfFamily(ranges, everything.Is6()).IsValid() {
			ranges = append(ranges, netip.PrefixFrom(everything, 0))
		}
	}
	return ranges
}

func servesLocalhost(s settings.Settings) bool {
	return s.LocalhostNodePorts && !s.NodePortsOnPrimary && slices.ContainsFunc(withOpenFamilies(s.NodePortRanges),
		func(p netip.Prefix) bool { return p.Contains(netip.AddrFrom4([4]byte{127, 0, 0, 1})) })
}

func newBackend(s settings.Settings, host backend.Host) backend.Backend {
	switch s.Mode {
	case settings.IPTables:
		return iptables.New(host)
	case settings.IPVS:
		return ipvs.New(host, s.IPVS)
	default:
		return nftables.New(host)
	}
}

func available(ctx context.Context, s settings.Settings, ipv6 bool) error {
	if _, err := os.Stat("/proc/net/if_inet6"); ipv6 && err != nil {
		return errors.New("the kernel has no IPv6")
	}
	var err error
	switch s.Mode {
	case settings.IPTables:
		err = iptables.Available(ctx, ipv6)
	case settings.IPVS:
		err = ipvs.Available(ipv6, s.IPVS)
	default:
		err = nft.Available()
	}
	if err != nil {
		return fmt.Errorf("the %s mode cannot work here: %w", s.Mode, err)
	}
	return nil
}

// RemoveRules removes the rules of every mode, Kermo's and upstream's.
func RemoveRules(ctx context.Context, s settings.Settings) error {
	return removeOtherModes(ctx, "", s, nil)
}

// removeOtherModes leaves only the rules that the stacks write in the mode keep.
func removeOtherModes(ctx context.Context, keep settings.Mode, s settings.Settings, stacks []*stack) (err error) {
	if keep != settings.IPVS {
		err = ipvs.Remove(s.IPVS) // before the rules that guard its addresses
	}
	for _, ipv6 := range []bool{false, true} {
		if keep != settings.NFTables && keep != settings.IPVS {
			err = errors.Join(err, nftables.Remove(ctx, ipv6))
		}
		if keep != settings.IPTables {
			err = errors.Join(err, iptables.Remove(ctx, ipv6))
		}
	}
	if keep == settings.IPTables {
		for _, stack := range stacks {
			err = errors.Join(err, iptables.RemoveFromOtherEngine(ctx, stack.ipv6, stack.host.LocalhostNodePorts))
		}
	}
	return err
}

// Tune sets the kernel's settings. Services work without them, so each failure is a warning at most: a
// container may not write some, and only the first network namespace may size the connection table.
func Tune(s settings.Settings) (failures []error) {
	set := func(name string, value int) {
		if value <= 0 {
			return
		}
		if err := sysctl.Set(name, value); err != nil {
			failures = append(failures, err)
		}
	}
	const prefix = "net/netfilter/nf_conntrack_"
	c := s.Conntrack
	if now, _ := sysctl.Get(prefix + "max"); *c.MaxPerCore > 0 {
		if size := max(int(*c.MaxPerCore)*runtime.NumCPU(), int(*c.Min)); size > now {
			set(prefix+"max", size)
			if buckets, _ := sysctl.Get(prefix + "buckets"); buckets < size/4 && len(failures) == 0 {
				set(prefix+"buckets", size/4)
			}
		}
	}
	set(prefix+"tcp_timeout_established", int(c.TCPEstablishedTimeout.Seconds()))
	set(prefix+"tcp_timeout_close_wait", int(c.TCPCloseWaitTimeout.Seconds()))
	set(prefix+"udp_timeout", int(c.UDPTimeout.Seconds()))
	set(prefix+"udp_timeout_stream", int(c.UDPStreamTimeout.Seconds()))
	if c.TCPBeLiberal {
		set(prefix+"tcp_be_liberal", 1)
	}
	if s.Mode == settings.IPVS {
		if err := ipvs.Tune(s.IPVS); err != nil {
			failures = append(failures, err)
		}
	}
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(s.OOMScoreAdj)), 0); err != nil {
		failures = append(failures, err)
	}
	return failures
}
