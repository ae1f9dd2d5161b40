package settings

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/kube-proxy/config/v1alpha1"

	"kermo.dev/proxy/internal/backend/ipvs"
	"kermo.dev/proxy/internal/nodeinfo"
)

// A Mode names a back end.
type Mode string

// The modes.
const (
	NFTables Mode = "nftables"
	IPTables Mode = "iptables"
	IPVS     Mode = "ipvs"
)

// Settings is what the proxy acts on.
type Settings struct {
	NodeName, Kubeconfig, Master string
	NodeAddress                  netip.Addr // if valid, it replaces the Node object's main address

	Mode                      Mode
	Mark                      uint32
	MasqueradeAll             bool
	SyncPeriod, MinSyncPeriod time.Duration
	IPVS                      ipvs.Options

	// One of these tells pods' packets from others, or none does.
	ClusterRanges   []netip.Prefix
	NodeRanges      bool
	PodInterface    string
	InterfacePrefix bool

	NodePortsOnPrimary bool
	NodePortRanges     []netip.Prefix // for a family that has none, all addresses serve
	LocalhostNodePorts bool

	HealthAddress, MetricsAddress string
	HardFail, Profiling           bool
	OOMScoreAdj                   int
	Conntrack                     v1alpha1.KubeProxyConntrackConfiguration
	Verbosity                     int
	FeatureGates                  map[string]bool
}

// A checker gathers complaints, each placed at its flag or at its line of the file.
type checker struct {
	place    func(field, flag, cause string) error
	problems []error
}

func (k *checker) fail(field, flag, format string, args ...any) {
	k.problems = append(k.problems, k.place(field, flag, fmt.Sprintf(format, args...)))
}

// Load returns the settings, and warnings about what has no effect.
func (f *Flags) Load() (s Settings, warnings []error, err error) {
	c := f.config
	k := &checker{place: func(_, flag, cause string) error { return fmt.Errorf("--%s: %s", flag, cause) }}
	if f.file == "" {
		// There are no flags for nftables: it shares those of iptables.
		t := c.IPTables
		c.NFTables = v1alpha1.KubeProxyNFTablesConfiguration{
			MasqueradeBit: t.MasqueradeBit, MasqueradeAll: t.MasqueradeAll, SyncPeriod: t.SyncPeriod, MinSyncPeriod: t.MinSyncPeriod}
		if f.configFlags.Changed("iptables-localhost-nodeports") && *t.LocalhostNodePorts && c.Mode != "iptables" {
			warnings = append(warnings, errors.New("--iptables-localhost-nodeports has no effect without --proxy-mode=iptables"))
		}
	} else {
		fromFile, doc, fileWarnings, err := readFile(f.file)
		if err != nil {
			return s, nil, err
		}
		c, warnings = fromFile, fileWarnings
		k.place = func(field, _, cause string) error { return doc.Problem(field, "%s", cause) }
		f.configFlags.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				warnings = append(warnings, fmt.Errorf("--%s has no effect: --config replaces it", flag.Name))
			}
		})
	}
	s = Settings{
		Kubeconfig: c.ClientConnection.Kubeconfig, Master: f.master,
		HealthAddress:  k.listenAddress("healthzBindAddress", "healthz-bind-address", c.HealthzBindAddress, 10256),
		MetricsAddress: k.listenAddress("metricsBindAddress", "metrics-bind-address", c.MetricsBindAddress, 10249),
		HardFail:       c.BindAddressHardFail, Profiling: c.EnableProfiling, OOMScoreAdj: int(*c.OOMScoreAdj),
		Conntrack: c.Conntrack, Verbosity: int(c.Logging.Verbosity), FeatureGates: c.FeatureGates,
	}
	if addr, err := netip.ParseAddr(c.BindAddress); err != nil {
		k.fail("bindAddress", "bind-address", "%q is not an IP address", c.BindAddress)
	} else if !addr.IsUnspecified() {
		s.NodeAddress = addr
	}
	k.mode(&s, &c)
	k.ipvs(&s, c.IPVS)
	k.podDetection(&s, &c)
	k.nodePorts(&s, &c)
	s.NodeName, err = nodeinfo.Name(cmp.Or(f.config.HostnameOverride, c.HostnameOverride))
	return s, warnings, errors.Join(append(k.problems, err)...)
}

func (k *checker) listenAddress(field, flag, text string, port uint16) string {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(addr, port).String()
	}
	if _, err := netip.ParseAddrPort(text); err != nil && text != "" {
		k.fail(field, flag, "%q is not an IP address with an optional port", text)
	}
	return text
}

func (k *checker) mode(s *Settings, c *v1alpha1.KubeProxyConfiguration) {
	section, bit := "iptables", *c.IPTables.MasqueradeBit
	period, periodFlag := "iptables.syncPeriod", "iptables-sync-period"
	s.MasqueradeAll, s.SyncPeriod, s.MinSyncPeriod = c.IPTables.MasqueradeAll, c.IPTables.SyncPeriod.Duration, c.IPTables.MinSyncPeriod.Duration
	switch s.Mode = NFTables; c.Mode {
	case "": // upstream means iptables by it, so that is the section which the operator wrote
		s.MasqueradeAll = s.MasqueradeAll || c.NFTables.MasqueradeAll
	case "iptables":
		s.Mode = IPTables
	case "nftables":
		section, bit, period = "nftables", *c.NFTables.MasqueradeBit, "nftables.syncPeriod"
		s.MasqueradeAll, s.SyncPeriod, s.MinSyncPeriod = c.NFTables.MasqueradeAll, c.NFTables.SyncPeriod.Duration, c.NFTables.MinSyncPeriod.Duration
	case "ipvs": // it masquerades by the settings of iptables
		s.Mode, period, periodFlag = IPVS, "ipvs.syncPeriod", "ipvs-sync-period"
		s.SyncPeriod, s.MinSyncPeriod = c.IPVS.SyncPeriod.Duration, c.IPVS.MinSyncPeriod.Duration
	default:
		k.fail("mode", "proxy-mode", "%q is not nftables, iptables or ipvs", c.Mode)
	}
	if bit < 0 || bit > 31 {
		k.fail(section+".masqueradeBit", "iptables-masquerade-bit", "%d is not between 0 and 31", bit)
	} else {
		s.Mark = 1 << bit
	}
	if s.SyncPeriod <= 0 || s.MinSyncPeriod > s.SyncPeriod {
		k.fail(period, periodFlag, "%v must be positive, and no less than the minimum period of %v", s.SyncPeriod, s.MinSyncPeriod)
	}
}

var schedulerName = regexp.MustCompile(`^[a-z]{1,15}$`)

// ipvs reads that section in every mode: the others need to know which virtual servers not to remove.
func (k *checker) ipvs(s *Settings, c v1alpha1.KubeProxyIPVSConfiguration) {
	timeout := func(field, flag string, d time.Duration) time.Duration {
		if d != 0 && d < time.Second {
			k.fail("ipvs."+field, flag, "%v must be 0, or a second or more", d)
		}
		return d
	}
	s.IPVS = ipvs.Options{
		Scheduler: cmp.Or(c.Scheduler, "rr"), StrictARP: c.StrictARP,
		TCPTimeout:    timeout("tcpTimeout", "ipvs-tcp-timeout", c.TCPTimeout.Duration),
		TCPFinTimeout: timeout("tcpFinTimeout", "ipvs-tcpfin-timeout", c.TCPFinTimeout.Duration),
		UDPTimeout:    timeout("udpTimeout", "ipvs-udp-timeout", c.UDPTimeout.Duration),
	}
	if !schedulerName.MatchString(s.IPVS.Scheduler) {
		k.fail("ipvs.scheduler", "ipvs-scheduler", "%q is not a scheduler's name, such as rr or lc", c.Scheduler)
	}
	for _, text := range c.ExcludeCIDRs {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
			s.IPVS.Exclude = append(s.IPVS.Exclude, prefix)
		} else {
			k.fail("ipvs.excludeCIDRs", "ipvs-exclude-cidrs", "%q is not an address range", text)
		}
	}
}

var interfaceName = regexp.MustCompile(`^[\w.@-]{1,15}$`)

func (k *checker) podDetection(s *Settings, c *v1alpha1.KubeProxyConfiguration) {
	ranges, err := nodeinfo.ParseClusterCIDR(c.ClusterCIDR)
	if err != nil {
		k.fail("clusterCIDR", "cluster-cidr", "%v", err)
	}
	byInterface := func(field, flag, name string) {
		if s.PodInterface = name; !interfaceName.MatchString(name) {
			k.fail(field, flag, "%s needs an interface's name here, and %q is none", c.DetectLocalMode, name)
		}
	}
	switch c.DetectLocalMode {
	case "", "ClusterCIDR":
		s.ClusterRanges = ranges
	case "NodeCIDR":
		s.NodeRanges = true
	case "BridgeInterface":
		byInterface("detectLocal.bridgeInterface", "pod-bridge-interface", c.DetectLocal.BridgeInterface)
	case "InterfaceNamePrefix":
		s.InterfacePrefix = true
		byInterface("detectLocal.interfaceNamePrefix", "pod-interface-name-prefix", c.DetectLocal.InterfaceNamePrefix)
	default:
		k.fail("detectLocalMode", "detect-local-mode", "%q is not ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix", c.DetectLocalMode)
	}
}

func (k *checker) nodePorts(s *Settings, c *v1alpha1.KubeProxyConfiguration) {
	// With no mode named upstream serves all addresses, and a swap must not close any.
	s.NodePortsOnPrimary = len(c.NodePortAddresses) == 0 && c.Mode == "nftables"
	for _, text := range c.NodePortAddresses {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil {
			s.NodePortRanges = append(s.NodePortRanges, prefix.Masked())
		} else if text == "primary" && len(c.NodePortAddresses) == 1 {
			s.NodePortsOnPrimary = true
		} else {
			k.fail("nodePortAddresses", "nodeport-addresses", `%q is not an address range, or "primary" standing alone`, text)
		}
	}
	s.LocalhostNodePorts = s.Mode == IPTables && *c.IPTables.LocalhostNodePorts
}
