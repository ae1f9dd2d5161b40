package config

import (
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	tokenutil "k8s.io/cluster-bootstrap/token/util"

	"kermo.dev/staging/version"
)

// Algorithms are the kinds of key that encryptionAlgorithm can name.
var Algorithms = []string{"RSA-2048", "RSA-3072", "RSA-4096", "ECDSA-P256", "ECDSA-P384"}

var (
	pinPattern        = regexp.MustCompile(`^sha256:[0-9a-fA-F]{64}$`)
	repositoryPattern = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9._:/-]*$`)
)

// problems gathers every fault, so that one run reports them all.
type problems []error

func (p *problems) unless(ok bool, format string, args ...any) {
	if !ok {
		*p = append(*p, fmt.Errorf(format, args...))
	}
}

// ValidateInit checks what init uses.
func (s *Settings) ValidateInit() error {
	var p problems
	p.run(s.Init.Run, PhasePreflight, PhaseAddons, PhaseProxy, PhaseDNS, PhaseNetd, PhaseStorage, PhaseMark, PhaseJoinCommand)
	p.endpoint(s.Init.LocalAPIEndpoint)
	p.certificateKey(s.Init.CertificateKey)
	p.cluster(s.Cluster)
	p.pool(s.Init.LoadBalancerPool)
	for _, token := range s.Init.BootstrapTokens {
		p = append(p, token.Validate())
	}
	if address, err := netip.ParseAddr(s.Init.LocalAPIEndpoint.AdvertiseAddress); err == nil {
		for text := range strings.SplitSeq(s.Cluster.Networking.PodSubnet+","+s.Cluster.Networking.ServiceSubnet, ",") {
			subnet, err := netip.ParsePrefix(text)
			p.unless(err != nil || !subnet.Contains(address), "this host's address %s lies in the pod or Service range %s: choose another range", address, subnet)
		}
	}
	return errors.Join(p...)
}

// ValidateJoin checks what join uses.
func (s *Settings) ValidateJoin() error {
	var p problems
	p.run(s.Join.Run, PhasePreflight, PhaseMark)
	discovery := s.Join.Discovery.BootstrapToken
	_, _, err := net.SplitHostPort(discovery.APIServerEndpoint)
	p.unless(err == nil && validEndpoint(discovery.APIServerEndpoint), "the apiserver's endpoint %q is not HOST:PORT", discovery.APIServerEndpoint)
	p.unless(tokenutil.IsValidBootstrapToken(discovery.Token) && tokenutil.IsValidBootstrapToken(s.Join.Discovery.TLSBootstrapToken),
		"--token: %s; `kermoadm token create --print-join-command` on a control-plane node makes one", tokenForm)
	p.unless(len(discovery.CACertHashes) > 0 || discovery.UnsafeSkipCAVerification,
		"--discovery-token-ca-cert-hash is missing: without it anyone who knows the token can pose as the cluster (--discovery-token-unsafe-skip-ca-verification accepts that)")
	for _, pin := range discovery.CACertHashes {
		p.unless(pinPattern.MatchString(pin), "--discovery-token-ca-cert-hash: %q is not sha256: and 64 hexadecimal digits", pin)
	}
	if plane := s.Join.ControlPlane; plane != nil {
		p.endpoint(plane.LocalAPIEndpoint)
		p.certificateKey(plane.CertificateKey)
	}
	return errors.Join(p...)
}

// Validate checks the settings that all nodes share.
func (c Cluster) Validate() error {
	var p problems
	p.cluster(c)
	return errors.Join(p...)
}

const tokenForm = "a token is 6 and 16 lower-case letters or digits, with a dot between"

// Validate checks a token's settings. Its messages never repeat the token.
func (t Token) Validate() error {
	p := problems{tokenutil.ValidateUsages(t.Usages)}
	p.unless(t.Token == "" || tokenutil.IsValidBootstrapToken(t.Token), tokenForm)
	p.unless(t.TTL == nil || t.TTL.Duration >= 0, "a token's time to live cannot be negative")
	for _, group := range t.Groups {
		p = append(p, tokenutil.ValidateBootstrapGroupName(group))
	}
	return errors.Join(p...)
}

func (p *problems) run(r Run, phases ...string) {
	p.unless(validName(r.Node.Name), "the node name %q is not a lower-case DNS name: set --node-name", r.Node.Name)
	p.unless(strings.HasPrefix(r.Node.CRISocket, "unix:///"), "--cri-socket: %q is not unix:///PATH", r.Node.CRISocket)
	p.args("kubeletExtraArgs", r.Node.KubeletExtraArgs)
	for _, arg := range r.Node.KubeletExtraArgs {
		p.unless(!strings.ContainsAny(arg.Value, " \t\n\"'\\"), "kubeletExtraArgs: the value of %s has a space, quote or backslash, which its environment file cannot carry", arg.Name)
	}
	for _, phase := range r.SkipPhases {
		p.unless(slices.Contains(phases, phase), "--skip-phases: %q is not one of %s", phase, strings.Join(phases, ", "))
	}
}

func (p *problems) args(field string, args []Arg) {
	for _, arg := range args {
		p.unless(arg.Name != "" && !strings.HasPrefix(arg.Name, "-"), "%s: %q is not a flag's name without its dashes", field, arg.Name)
	}
}

func (p *problems) endpoint(e Endpoint) {
	address, err := netip.ParseAddr(e.AdvertiseAddress)
	p.unless(err == nil && address.IsGlobalUnicast(), "--apiserver-advertise-address: %q is not an address that other hosts can reach", e.AdvertiseAddress)
	p.unless(e.BindPort > 0 && e.BindPort < 1<<16, "--apiserver-bind-port: %d is not a port", e.BindPort)
}

func (p *problems) certificateKey(key string) {
	raw, err := hex.DecodeString(key)
	p.unless(key == "" || err == nil && len(raw) == 32, "--certificate-key must be 64 hexadecimal digits: `kermoadm certs certificate-key` makes one")
}

func (p *problems) cluster(c Cluster) {
	level := version.Major + "." + version.Minor
	asked := strings.TrimPrefix(strings.TrimPrefix(c.KubernetesVersion, "stable-"), "v")
	p.unless(asked == level || strings.HasPrefix(asked, level+"."), "--kubernetes-version: Kermo implements %s, not %q", level, c.KubernetesVersion)
	p.unless(c.ControlPlaneEndpoint == "" || validEndpoint(c.ControlPlaneEndpoint), "--control-plane-endpoint: %q is not HOST or HOST:PORT", c.ControlPlaneEndpoint)
	p.unless(validName(c.Networking.DNSDomain), "--service-dns-domain: %q is not a DNS name", c.Networking.DNSDomain)
	p.unless(c.ClusterName != "", "clusterName is empty")
	p.unless(filepath.IsAbs(c.CertificatesDir), "--cert-dir: %q is not an absolute path", c.CertificatesDir)
	p.unless(repositoryPattern.MatchString(c.ImageRepository), "--image-repository: %q is not a registry and path", c.ImageRepository)
	p.unless(slices.Contains(Algorithms, c.EncryptionAlgorithm), "encryptionAlgorithm: %q is not one of %s", c.EncryptionAlgorithm, strings.Join(Algorithms, ", "))
	p.unless(c.CertificateValidity.Duration > 0 && c.CAValidity.Duration > 0, "certificateValidityPeriod and caCertificateValidityPeriod must be positive")
	p.names("--apiserver-cert-extra-sans", c.APIServer.CertSANs)
	p.networks(c.Networking)
	p.kermo(c)
	for _, daemon := range []Daemon{c.APIServer.Daemon, c.ControllerManager, c.Scheduler} {
		p.args("extraArgs", daemon.ExtraArgs)
		for _, volume := range daemon.ExtraVolumes {
			p.unless(validName(volume.Name) && filepath.IsAbs(volume.HostPath) && filepath.IsAbs(volume.MountPath),
				"extraVolumes: %q needs a DNS name, and an absolute hostPath and mountPath", volume.Name)
		}
	}
	p.unless((c.Etcd.Local == nil) != (c.Etcd.External == nil), "etcd must be either local or external")
	if local := c.Etcd.Local; local != nil {
		p.unless(filepath.IsAbs(local.DataDir), "etcd.local.dataDir: %q is not an absolute path", local.DataDir)
		p.args("etcd.local.extraArgs", local.ExtraArgs)
		p.names("etcd.local", slices.Concat(local.ServerCertSANs, local.PeerCertSANs))
	}
	if external := c.Etcd.External; external != nil {
		p.unless(len(external.Endpoints) > 0, "etcd.external.endpoints is empty")
		p.unless((external.CertFile == "") == (external.KeyFile == ""), "etcd.external needs both certFile and keyFile, or neither")
	}
}

func (p *problems) registries(registries []Registry) {
	seen := map[string]bool{}
	for _, registry := range registries {
		p.unless(validEndpoint(registry.Name) && !seen[registry.Name], "registries: %q is not HOST or HOST:PORT, or is there twice", registry.Name)
		seen[registry.Name] = true
		p.unless(registry.CA != "" || len(registry.Mirrors) > 0, "registries: %s has neither mirrors nor a ca", registry.Name)
		p.unless(registry.CA == "" || x509.NewCertPool().AppendCertsFromPEM([]byte(registry.CA)) && !strings.Contains(registry.CA, "PRIVATE KEY"),
			"registries: the ca of %s must be the text of certificates in PEM, and no key", registry.Name)
		for i, mirror := range registry.Mirrors {
			// Every node may read these settings.
			address, err := url.Parse(mirror)
			p.unless(err == nil && (address.Scheme == "https" || address.Scheme == "http") && address.Host != "" && address.User == nil,
				"registries: mirror %d of %s is not an https:// or http:// URL without a password", i+1, registry.Name)
		}
	}
}

func (p *problems) kermo(c Cluster) {
	p.registries(c.Kermo.Registries)
	if text := c.Kermo.FloatingAddress; text != "" {
		address, err := netip.ParseAddr(text)
		p.unless(err == nil && address.Is4() && address.IsGlobalUnicast(), "--floating-address: %q is not an IPv4 address that other hosts can reach", text)
	}
	p.unless(c.Kermo.RunAs == RunAsStaticPods || c.Kermo.RunAs == RunAsSystemd, "--run-as: %q is neither %s nor %s", c.Kermo.RunAs, RunAsStaticPods, RunAsSystemd)
	if c.Kermo.RunAs != RunAsSystemd {
		return
	}
	variables := slices.Concat(c.APIServer.ExtraEnvs, c.ControllerManager.ExtraEnvs, c.Scheduler.ExtraEnvs)
	if c.Etcd.Local != nil {
		variables = append(variables, c.Etcd.Local.ExtraEnvs...)
	}
	for _, variable := range variables {
		p.unless(variable.ValueFrom == nil, "extraEnvs: %s uses valueFrom, which only a pod can; with --run-as %s give it a value", variable.Name, RunAsSystemd)
	}
}

func (p *problems) pool(ranges []string) {
	for _, text := range ranges {
		from, to, two := strings.Cut(text, "-")
		if !two {
			to = from
		}
		first, _ := netip.ParseAddr(from)
		last, _ := netip.ParseAddr(to)
		if prefix, err := netip.ParsePrefix(text); err == nil && prefix == prefix.Masked() {
			first, last = prefix.Addr(), prefix.Addr()
		}
		p.unless(first.IsGlobalUnicast() && first.BitLen() == last.BitLen() && !last.Less(first),
			"--load-balancer-pool: %q is not a range such as 192.0.2.200-192.0.2.250 or 192.0.2.192/27", text)
	}
}

func (p *problems) names(field string, names []string) {
	for _, name := range names {
		p.unless(validHost(strings.TrimPrefix(name, "*.")), "%s: %q is neither an address nor a DNS name", field, name)
	}
}

func (p *problems) networks(n Networking) {
	services := p.subnets("--service-cidr", n.ServiceSubnet)
	for _, subnet := range services {
		p.unless(subnet.Addr().BitLen()-subnet.Bits() >= 4, "--service-cidr: %s has fewer than 16 addresses", subnet)
	}
	if n.PodSubnet == "" {
		return
	}
	for _, pods := range p.subnets("--pod-network-cidr", n.PodSubnet) {
		p.unless(!slices.ContainsFunc(services, pods.Overlaps), "the pod range %s overlaps the Service range %s", pods, n.ServiceSubnet)
	}
}

func (p *problems) subnets(flag, list string) []netip.Prefix {
	var subnets []netip.Prefix
	for text := range strings.SplitSeq(list, ",") {
		subnet, err := netip.ParsePrefix(text)
		p.unless(err == nil, "%s: %q is not a range such as 10.0.0.0/16", flag, text)
		if err == nil {
			subnets = append(subnets, subnet)
		}
	}
	p.unless(len(subnets) < 2 || len(subnets) == 2 && subnets[0].Addr().Is4() != subnets[1].Addr().Is4(), "%s takes one range of each IP family at most", flag)
	return subnets
}

func validName(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }
func validHost(host string) bool { return net.ParseIP(host) != nil || validName(strings.ToLower(host)) }

func validEndpoint(endpoint string) bool {
	host, port, err := net.SplitHostPort(endpoint)
	if err != nil {
		return validHost(endpoint)
	}
	number, err := strconv.ParseUint(port, 10, 16)
	return validHost(host) && err == nil && number > 0
}
