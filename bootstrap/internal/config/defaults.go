package config

import (
	"cmp"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/staging/version"
)

// Defaults that other packages refer to.
const (
	DefaultAPIPort    = 6443
	DefaultCRISocket  = "unix:///var/run/containerd/containerd.sock"
	DefaultRepository = "localhost/kermo"
	DefaultTokenTTL   = 24 * time.Hour
)

// The phases that can be skipped.
const (
	PhasePreflight   = "preflight"
	PhaseAddons      = "addon"
	PhaseProxy       = "addon/kube-proxy"
	PhaseDNS         = "addon/coredns"
	PhaseStorage     = "addon/storage"
	PhaseNetd        = "addon/netd"
	PhaseMark        = "mark-control-plane"
	PhaseJoinCommand = "show-join-command"
)

// Default returns the settings that need no look at the host.
func Default() *Settings {
	const year = 365 * 24 * time.Hour
	run := Run{
		Node: Node{CRISocket: DefaultCRISocket},
		Timeouts: Timeouts{
			ControlPlane: metav1.Duration{Duration: 4 * time.Minute},
			Kubelet:      metav1.Duration{Duration: 4 * time.Minute},
			API:          metav1.Duration{Duration: time.Minute},
			Etcd:         metav1.Duration{Duration: 2 * time.Minute},
			TLSBootstrap: metav1.Duration{Duration: 5 * time.Minute},
			Discovery:    metav1.Duration{Duration: 5 * time.Minute},
		},
	}
	return &Settings{
		Init: Init{TypeMeta: typeOf("InitConfiguration"), Run: run, LocalAPIEndpoint: Endpoint{BindPort: DefaultAPIPort}},
		Join: Join{TypeMeta: typeOf("JoinConfiguration"), Run: run},
		Cluster: Cluster{
			TypeMeta:            typeOf("ClusterConfiguration"),
			ClusterName:         "kubernetes",
			KubernetesVersion:   version.Kubernetes,
			Networking:          Networking{ServiceSubnet: "10.96.0.0/12", DNSDomain: "cluster.local"},
			Etcd:                Etcd{Local: &LocalEtcd{DataDir: layout.EtcdData}},
			CertificatesDir:     layout.PKI,
			ImageRepository:     DefaultRepository,
			EncryptionAlgorithm: "RSA-2048",
			CertificateValidity: metav1.Duration{Duration: year},
			CAValidity:          metav1.Duration{Duration: 10 * year},
			Kermo:               Kermo{TypeMeta: metav1.TypeMeta{APIVersion: KermoAPIVersion, Kind: KermoKind}, RunAs: RunAsStaticPods},
		},
	}
}

func typeOf(kind string) metav1.TypeMeta { return metav1.TypeMeta{APIVersion: APIVersion, Kind: kind} }

// Skips reports whether the operator asked to leave a phase out.
func (r Run) Skips(phase string) bool {
	parent, _, _ := strings.Cut(phase, "/")
	return slices.Contains(r.SkipPhases, phase) || slices.Contains(r.SkipPhases, parent)
}

// HostPort is the endpoint as ADDRESS:PORT.
func (e Endpoint) HostPort() string {
	return net.JoinHostPort(e.AdvertiseAddress, strconv.Itoa(int(e.BindPort)))
}

// Endpoint returns the HOST:PORT at which nodes reach the API.
func (c Cluster) Endpoint(local Endpoint) string {
	if _, _, err := net.SplitHostPort(c.ControlPlaneEndpoint); err == nil {
		return c.ControlPlaneEndpoint
	}
	local.AdvertiseAddress = cmp.Or(c.ControlPlaneEndpoint, local.AdvertiseAddress)
	return local.HostPort()
}

// Image returns the full name of one of Kermo's images.
func (c Cluster) Image(name string) string {
	return c.ImageRepository + "/" + name + ":" + version.Kermo
}

// ClientFolder holds the certificate of the daemon with this kubeconfig. A pod is given the folder,
// since it would never see a single file being replaced.
func (c Cluster) ClientFolder(kubeconfig string) string {
	return filepath.Join(c.CertificatesDir, strings.TrimSuffix(filepath.Base(kubeconfig), ".conf"))
}

// APIAddress is the address of the kubernetes Service. The settings must be valid.
func (n Networking) APIAddress() netip.Addr { return n.serviceAddress(1) }

// DNSAddress is the address of the kube-dns Service. The settings must be valid.
func (n Networking) DNSAddress() netip.Addr { return n.serviceAddress(10) }

func (n Networking) serviceAddress(index int) netip.Addr {
	first, _, _ := strings.Cut(n.ServiceSubnet, ",")
	address := netip.MustParsePrefix(first).Masked().Addr()
	for range index {
		address = address.Next()
	}
	return address
}

// Over returns the fields of c laid over those of base, at every depth.
func (c Component) Over(base Component) Component {
	merged := Component{}
	maps.Copy(merged, base)
	for name, value := range c {
		top, topIsObject := value.(map[string]any)
		bottom, bottomIsObject := base[name].(map[string]any)
		if topIsObject && bottomIsObject {
			value = map[string]any(Component(top).Over(bottom))
		}
		merged[name] = value
	}
	return merged
}

// Flags renders the defaults in order of name, and then the operator's, which replace any default of the same name.
func Flags(defaults map[string]string, extra []Arg) []string {
	var flags []string
	for _, name := range slices.Sorted(maps.Keys(defaults)) {
		if defaults[name] != "" && !slices.ContainsFunc(extra, func(arg Arg) bool { return arg.Name == name }) {
			flags = append(flags, "--"+name+"="+defaults[name])
		}
	}
	for _, arg := range extra {
		flags = append(flags, "--"+arg.Name+"="+arg.Value)
	}
	return flags
}
