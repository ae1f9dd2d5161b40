package resources

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/pflag"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"kermo.dev/apiserver/internal/resources/core/streams"
	"kermo.dev/apiserver/internal/resources/upkeep"
)

// Options are the flags that concern the built-in kinds.
type Options struct {
	// BindAddress and SecurePort are where the server listens. The caller sets them from its own flags.
	BindAddress net.IP
	SecurePort  int

	allowPrivileged  bool
	eventTTL         time.Duration
	serviceRanges    string
	nodePorts        utilnet.PortRange
	advertiseAddress net.IP
	reconciler       string
	serviceNodePort  int32
	kubelet          streams.Options
}

// AddFlags declares the flags, under upstream's names.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	o.nodePorts = utilnet.PortRange{Base: 30000, Size: 2768}
	fs.BoolVar(&o.allowPrivileged, "allow-privileged", false, "Accept privileged containers.")
	fs.DurationVar(&o.eventTTL, "event-ttl", time.Hour, "How long an Event is kept after its last write.")
	fs.StringVar(&o.serviceRanges, "service-cluster-ip-range", "10.0.0.0/24", "The range of Services' addresses; for dual stack, one of each family with a comma between.")
	fs.Var(&o.nodePorts, "service-node-port-range", "The ports that Services can take on every node.")
	fs.IPVar(&o.advertiseAddress, "advertise-address", nil, "The address at which the cluster reaches this server. By default --bind-address, or that of the default route.")
	fs.StringVar(&o.reconciler, "endpoint-reconciler-type", "lease", `How the kubernetes Service learns of the apiservers: "lease", or "none" to leave its endpoints alone.`)
	fs.Int32Var(&o.serviceNodePort, "kubernetes-service-node-port", 0, "If not 0, the kubernetes Service is created with this node port.")
	fs.StringVar(&o.kubelet.CertFile, "kubelet-client-certificate", "", "The certificate to present to kubelets.")
	fs.StringVar(&o.kubelet.KeyFile, "kubelet-client-key", "", "The key of --kubelet-client-certificate.")
	fs.StringVar(&o.kubelet.CAFile, "kubelet-certificate-authority", "", "The authority that signs kubelets' serving certificates. Without it they are not verified.")
	fs.StringSliceVar(&o.kubelet.AddressTypes, "kubelet-preferred-address-types", []string{"Hostname", "InternalDNS", "InternalIP", "ExternalDNS", "ExternalIP"},
		"The types of a node's addresses at which to reach its kubelet, the best first.")
	fs.Int32Var(&o.kubelet.Port, "kubelet-port", 10250, "The port of a kubelet that does not report its own.")
	fs.DurationVar(&o.kubelet.Timeout, "kubelet-timeout", 5*time.Second, "How long connecting to a kubelet may take.")
}

// cluster checks the flags that describe the cluster and this server's place in it.
func (o *Options) cluster() (c upkeep.Cluster, err error) {
	c.Port, c.NodePort = int32(o.SecurePort), o.serviceNodePort
	if c.Ranges, err = parseRanges(o.serviceRanges); err != nil {
		return c, fmt.Errorf("--service-cluster-ip-range=%s: %w", o.serviceRanges, err)
	}
	if o.nodePorts.Size == 0 || o.nodePorts.Base == 0 {
		return c, fmt.Errorf("--service-node-port-range=%s: needs ports from 1 up, as in 30000-32767", &o.nodePorts)
	}
	if c.NodePort != 0 && !o.nodePorts.Contains(int(c.NodePort)) {
		return c, fmt.Errorf("--kubernetes-service-node-port=%d is outside --service-node-port-range=%s", c.NodePort, &o.nodePorts)
	}
	switch o.reconciler {
	case "none":
	case "lease":
		c.Address, err = o.address(c.Ranges[0])
	default:
		err = fmt.Errorf(`--endpoint-reconciler-type=%s: must be "lease" or "none"`, o.reconciler)
	}
	return c, err
}

func parseRanges(list string) (ranges []netip.Prefix, err error) {
	for text := range strings.SplitSeq(list, ",") {
		r, err := netip.ParsePrefix(strings.TrimSpace(text))
		switch {
		case err != nil:
			return nil, err
		case r.Addr().BitLen()-r.Bits() < 2:
			return nil, fmt.Errorf("%s has no room for a Service", r)
		case len(ranges) == 2 || len(ranges) == 1 && ranges[0].Addr().Is4() == r.Addr().Is4():
			return nil, fmt.Errorf("%s is one too many: there can be one range for IPv4 and one for IPv6", r)
		}
		ranges = append(ranges, r.Masked())
	}
	return ranges, nil
}

func (o *Options) address(primary netip.Prefix) (netip.Addr, error) {
	ip, err := o.advertised()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("finding this host's address (set --advertise-address): %w", err)
	}
	address, _ := netip.AddrFromSlice(ip)
	switch address = address.Unmap(); {
	case !address.IsGlobalUnicast():
		return address, fmt.Errorf("pods cannot reach the advertised address %s: set another --advertise-address, or --endpoint-reconciler-type=none", address)
	case address.Is4() != primary.Addr().Is4():
		return address, fmt.Errorf("the advertised address %s must be of the same family as the first Service range, %s", address, primary)
	}
	return address, nil
}

// Advertised returns the address at which the cluster reaches this server, or the loopback address
// of a host that has no other.
func (o *Options) Advertised() net.IP {
	if ip, err := o.advertised(); err == nil {
		return ip
	}
	return net.IPv4(127, 0, 0, 1)
}

func (o *Options) advertised() (net.IP, error) {
	if o.advertiseAddress != nil && !o.advertiseAddress.IsUnspecified() {
		return o.advertiseAddress, nil
	}
	return utilnet.ResolveBindAddress(o.BindAddress)
}
