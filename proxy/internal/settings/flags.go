// Package settings reads the proxy's flags and KubeProxyConfiguration into one checked form.
package settings

import (
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"

	"kermo.dev/staging/daemon"
)

// Flags is the command line.
type Flags struct {
	Cleanup, InitOnly bool

	file, master string
	config       v1alpha1.KubeProxyConfiguration
	configFlags  *pflag.FlagSet // those that a file replaces
}

// Declare adds upstream's flags.
func (f *Flags) Declare(all *pflag.FlagSet) {
	c := &f.config
	setDefaults(c)
	all.StringVar(&f.file, "config", "", "KubeProxyConfiguration file; it replaces all flags but --hostname-override, --master, --cleanup and --init-only")
	all.StringVar(&f.master, "master", "", "URL of the API server, in place of the kubeconfig's")
	all.StringVar(&c.HostnameOverride, "hostname-override", "", "name of this node, if it is not the host's name")
	all.BoolVar(&f.Cleanup, "cleanup", false, "remove the rules of every mode, and exit")
	all.BoolVar(&f.InitOnly, "init-only", false, "set the kernel settings that need full privileges, and exit")

	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	duration := func(d *metav1.Duration, name, usage string) { fs.DurationVar(&d.Duration, name, d.Duration, usage) }
	fs.StringVar(&c.ClientConnection.Kubeconfig, "kubeconfig", "", "kubeconfig file; without it, the pod's service account is used")
	fs.StringVar((*string)(&c.Mode), "proxy-mode", "", "nftables (the default), iptables or ipvs")
	fs.StringVar(&c.BindAddress, "bind-address", c.BindAddress, "the node's main address, in place of the one in its Node object")
	fs.StringVar(&c.HealthzBindAddress, "healthz-bind-address", c.HealthzBindAddress, "address of /healthz, /livez and /readyz; empty for none")
	fs.StringVar(&c.MetricsBindAddress, "metrics-bind-address", c.MetricsBindAddress, "address of /metrics; empty for none")
	fs.BoolVar(&c.BindAddressHardFail, "bind-address-hard-fail", false, "exit if one of those addresses is taken, in place of trying again")
	fs.BoolVar(&c.EnableProfiling, "profiling", false, "serve /debug/pprof and /debug/flags/v on the metrics address")
	fs.StringVar(&c.ClusterCIDR, "cluster-cidr", "", "the pods' address range, or one of each family")
	fs.StringVar((*string)(&c.DetectLocalMode), "detect-local-mode", "", "how pods' packets are known: ClusterCIDR (the default), NodeCIDR, BridgeInterface or InterfaceNamePrefix")
	fs.StringVar(&c.DetectLocal.BridgeInterface, "pod-bridge-interface", "", "the pods' bridge, for BridgeInterface")
	fs.StringVar(&c.DetectLocal.InterfaceNamePrefix, "pod-interface-name-prefix", "", "the start of the pods' interface names, for InterfaceNamePrefix")
	fs.StringSliceVar(&c.NodePortAddresses, "nodeport-addresses", nil, `ranges of the node's addresses that serve node ports, or "primary"`)
	fs.BoolVar(&c.IPTables.MasqueradeAll, "masquerade-all", false, "masquerade all connections to cluster IPs")
	fs.Int32Var(c.IPTables.MasqueradeBit, "iptables-masquerade-bit", *c.IPTables.MasqueradeBit, "bit of the packet mark that asks for masquerading")
	fs.BoolVar(c.IPTables.LocalhostNodePorts, "iptables-localhost-nodeports", true, "serve node ports on 127.0.0.1 too, in iptables mode")
	duration(&c.IPTables.SyncPeriod, "iptables-sync-period", "time between thorough checks of the kernel's rules")
	duration(&c.IPTables.MinSyncPeriod, "iptables-min-sync-period", "least time between two writes of rules")
	fs.StringVar(&c.IPVS.Scheduler, "ipvs-scheduler", "", "how IPVS picks an endpoint: rr (the default), lc, sh, mh or another of the kernel's schedulers")
	fs.StringSliceVar(&c.IPVS.ExcludeCIDRs, "ipvs-exclude-cidrs", nil, "ranges in which virtual servers that are no Service's are left alone")
	fs.BoolVar(&c.IPVS.StrictARP, "ipvs-strict-arp", false, "keep the host from answering ARP for Services' addresses")
	duration(&c.IPVS.SyncPeriod, "ipvs-sync-period", "time between thorough checks of IPVS, which also remove the endpoints that have drained")
	duration(&c.IPVS.MinSyncPeriod, "ipvs-min-sync-period", "least time between two writes to IPVS")
	duration(&c.IPVS.TCPTimeout, "ipvs-tcp-timeout", "how long IPVS keeps an idle TCP connection; 0 leaves it alone")
	duration(&c.IPVS.TCPFinTimeout, "ipvs-tcpfin-timeout", "the same after a FIN")
	duration(&c.IPVS.UDPTimeout, "ipvs-udp-timeout", "the same for a UDP flow")
	fs.Int32Var(c.OOMScoreAdj, "oom-score-adj", *c.OOMScoreAdj, "the process's oom_score_adj")
	fs.Int32Var(c.Conntrack.MaxPerCore, "conntrack-max-per-core", *c.Conntrack.MaxPerCore, "connections to track for each core; 0 leaves the limit alone")
	fs.Int32Var(c.Conntrack.Min, "conntrack-min", *c.Conntrack.Min, "connections to track at least")
	fs.BoolVar(&c.Conntrack.TCPBeLiberal, "conntrack-tcp-be-liberal", false, "track TCP packets that are outside the window")
	duration(c.Conntrack.TCPEstablishedTimeout, "conntrack-tcp-timeout-established", "how long an idle TCP connection is tracked; 0 leaves it alone")
	duration(c.Conntrack.TCPCloseWaitTimeout, "conntrack-tcp-timeout-close-wait", "the same in state CLOSE_WAIT")
	duration(&c.Conntrack.UDPTimeout, "conntrack-udp-timeout", "the same for an unanswered UDP flow")
	duration(&c.Conntrack.UDPStreamTimeout, "conntrack-udp-timeout-stream", "the same for an answered UDP flow")
	f.configFlags = fs
	all.AddFlagSet(fs)
}

const (
	fewCalls   = "the proxy only lists and watches, in protobuf"
	noRelisted = "watches are followed without listing again"
)

// Unsupported lists upstream's other flags.
var Unsupported = []daemon.Unsupported{{
	Flags: []string{"kube-api-burst", "kube-api-qps", "kube-api-content-type"}, Reason: fewCalls,
}, {
	Flags: []string{"config-sync-period"}, Reason: noRelisted,
}, {
	Flags: []string{"boot-id-file", "machine-id-file"}, Reason: "the proxy reads neither",
}, {
	Flags: []string{"write-config-to"}, Refuse: true, Reason: "the proxy would run, and not write a file and exit",
}}

// Gates are upstream's proxy features, as Kermo has them.
var Gates = map[string]bool{
	"NFTablesProxyMode": true, "LoadBalancerIPMode": true, "KubeProxyDrainingTerminatingNodes": true,
	"ServiceTrafficDistribution": true, "PreferSameTrafficDistribution": true, "TopologyAwareHints": true,
}
