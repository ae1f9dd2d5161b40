package pki

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"

	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
)

// AdminGroup may do everything, through a binding that can be taken away.
const AdminGroup = "kubeadm:cluster-admins"

// AgentUser is who the agents are when they elect the holder of the floating address.
const AgentUser = "kermo:agent"

// EtcdOpsUser is who the daemons beside etcd are when they write Events.
const EtcdOpsUser = "kermo:etcd-ops"

// Leaf is one certificate of a control-plane node.
type Leaf struct {
	Name      string // as `certs renew` takes it
	Authority string

	file       string // under the certificates' folder, without .crt and .key
	kubeconfig string // or else the kubeconfig that holds it
	server     string // which points here
	pair       string // if set, the kubeconfig only names this file, which a running daemon reads again
	template   x509.Certificate
}

var (
	forClient = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}
	forServer = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	forBoth   = slices.Concat(forServer, forClient)
)

func client(name string, groups ...string) x509.Certificate {
	return x509.Certificate{Subject: pkix.Name{CommonName: name, Organization: groups}, ExtKeyUsage: forClient}
}

func server(name string, usage []x509.ExtKeyUsage, hosts ...string) x509.Certificate {
	template := x509.Certificate{Subject: pkix.Name{CommonName: name}, ExtKeyUsage: usage}
	for _, host := range slices.Compact(slices.Sorted(slices.Values(hosts))) {
		if address := net.ParseIP(host); address != nil {
			template.IPAddresses = append(template.IPAddresses, address)
		} else if host != "" {
			template.DNSNames = append(template.DNSNames, strings.ToLower(host))
		}
	}
	return template
}

// Leaves lists the certificates of the control-plane node with this name and endpoint.
func (s Store) Leaves(node string, local config.Endpoint) []Leaf {
	cluster := s.Cluster
	shared := cluster.Endpoint(local)
	sharedHost, _, _ := net.SplitHostPort(shared)
	apiHosts := append([]string{
		node, local.AdvertiseAddress, sharedHost, cluster.Kermo.FloatingAddress, cluster.Networking.APIAddress().String(),
		"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + cluster.Networking.DNSDomain,
	}, cluster.APIServer.CertSANs...)

	var leaves []Leaf
	inFiles := func(file, authority string, template x509.Certificate) {
		leaves = append(leaves, Leaf{Name: strings.ReplaceAll(file, "/", "-"), Authority: authority, file: file, template: template})
	}
	inKubeconfig := func(path, endpoint string, template x509.Certificate) {
		leaves = append(leaves, Leaf{Name: filepath.Base(path), Authority: ClusterCA, kubeconfig: path, server: "https://" + endpoint, template: template})
	}
	forDaemon := func(path, user string) {
		inKubeconfig(path, local.HostPort(), client(user))
		leaves[len(leaves)-1].pair = filepath.Join(cluster.ClientFolder(path), "client.pem")
	}
	inFiles("apiserver", ClusterCA, server("kube-apiserver", forServer, apiHosts...))
	inFiles("apiserver-kubelet-client", ClusterCA, client("kube-apiserver-kubelet-client", AdminGroup))
	inFiles("front-proxy-client", FrontProxyCA, client("front-proxy-client"))
	if etcd := cluster.Etcd.Local; etcd != nil {
		hosts := []string{node, local.AdvertiseAddress, "localhost", "127.0.0.1", "::1"}
		inFiles("apiserver-etcd-client", EtcdCA, client("kube-apiserver-etcd-client"))
		inFiles("etcd/server", EtcdCA, server(node, forBoth, slices.Concat(hosts, etcd.ServerCertSANs)...))
		inFiles("etcd/peer", EtcdCA, server(node, forBoth, slices.Concat(hosts, etcd.PeerCertSANs)...))
		inFiles("etcd/healthcheck-client", EtcdCA, client("kube-etcd-healthcheck-client"))
	}
	inKubeconfig(layout.AdminKubeconfig, shared, client("kubernetes-admin", AdminGroup))
	inKubeconfig(layout.SuperAdminKubeconfig, shared, client("kubernetes-super-admin", "system:masters"))
	forDaemon(layout.ControllerKubeconfig, "system:kube-controller-manager")
	forDaemon(layout.SchedulerKubeconfig, "system:kube-scheduler")
	if cluster.Kermo.FloatingAddress != "" {
		forDaemon(layout.AgentKubeconfig, AgentUser)
	}
	if s.HasEtcdOpsUser() {
		forDaemon(layout.EtcdOpsKubeconfig, EtcdOpsUser)
	}
	return leaves
}

// HasEtcdOpsUser reports whether that certificate is here or can be issued. Events are not worth turning away a host
// that brings kubeadm's set of certificates from an outside CA.
func (s Store) HasEtcdOpsUser() bool {
	outside := files.Exists(s.Path(ClusterCA+".crt")) && !files.Exists(s.Path(ClusterCA+".key"))
	return s.Cluster.Etcd.Local != nil && (!outside || files.Exists(s.Root.Path(layout.EtcdOpsKubeconfig)))
}

// Location returns the file that holds the leaf's certificate.
func (s Store) Location(leaf Leaf) string {
	if leaf.kubeconfig != "" {
		return s.Root.Path(leaf.kubeconfig)
	}
	return s.Path(leaf.file + ".crt")
}

// Read returns the leaf's certificate, after checking that its key belongs to it.
func (s Store) Read(leaf Leaf) (*x509.Certificate, error) {
	var pair tls.Certificate
	var err error
	if leaf.kubeconfig != "" {
		pair, err = s.kubeconfigPair(leaf)
	} else {
		pair, err = tls.LoadX509KeyPair(s.Location(leaf), s.Path(leaf.file+".key"))
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", s.Location(leaf), err)
	}
	return pair.Leaf, nil
}

// Ensure issues the leaf, unless one is there that is in date and has every name that is needed.
// One from another authority is an error: it belongs to a cluster whose CA is missing.
func (s Store) Ensure(leaf Leaf) error {
	if !files.Exists(s.Location(leaf)) {
		return s.issue(leaf, leaf.template)
	}
	existing, err := s.Read(leaf)
	if err != nil {
		return fmt.Errorf("%w; delete it to have it issued again", err)
	}
	if err := s.checkIssuer(leaf, existing); err != nil {
		return fmt.Errorf("%w: restore that authority, or run `kermoadm reset`", err)
	}
	template := leaf.template
	template.DNSNames, template.IPAddresses = slices.Clone(existing.DNSNames), slices.Clone(existing.IPAddresses)
	for _, name := range leaf.template.DNSNames {
		if !slices.Contains(template.DNSNames, name) {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	for _, address := range leaf.template.IPAddresses {
		if !slices.ContainsFunc(template.IPAddresses, address.Equal) {
			template.IPAddresses = append(template.IPAddresses, address)
		}
	}
	complete := len(template.DNSNames) == len(existing.DNSNames) && len(template.IPAddresses) == len(existing.IPAddresses)
	if complete && s.Now.After(existing.NotBefore) && s.Now.Before(existing.NotAfter) {
		return nil
	}
	return s.issue(leaf, template)
}

func (s Store) checkIssuer(leaf Leaf, certificate *x509.Certificate) error {
	authorities, err := certutil.CertsFromFile(s.Path(leaf.Authority + ".crt"))
	if err == nil && !slices.ContainsFunc(authorities, func(ca *x509.Certificate) bool { return certificate.CheckSignatureFrom(ca) == nil }) {
		err = fmt.Errorf("%s was not issued by %s", s.Location(leaf), s.Path(leaf.Authority+".crt"))
	}
	return err
}

// Renew issues the leaf again with the subject and names that it has now, expired or not.
func (s Store) Renew(leaf Leaf) error {
	existing, err := s.Read(leaf)
	if err != nil {
		return err
	}
	return s.issue(leaf, x509.Certificate{
		Subject: existing.Subject, ExtKeyUsage: existing.ExtKeyUsage, DNSNames: existing.DNSNames, IPAddresses: existing.IPAddresses,
	})
}

// A leaf in two files keeps its key, so that a daemon that reloads them never sees a pair that does not match.
func (s Store) issue(leaf Leaf, template x509.Certificate) error {
	if leaf.kubeconfig != "" {
		return s.issueKubeconfig(leaf, template)
	}
	key, err := s.ensureKey(s.Path(leaf.file + ".key"))
	if err != nil {
		return err
	}
	certificate, err := s.sign(leaf.Authority, template, key)
	if err != nil {
		return err
	}
	return files.Write(s.Location(leaf), certificate, 0o644)
}

// RefuseOrphans fails if a leaf is there whose authority is not: making a new one would strand the cluster's other nodes.
func (s Store) RefuseOrphans(leaves []Leaf) error {
	for _, leaf := range leaves {
		if authority := s.Path(leaf.Authority + ".crt"); files.Exists(s.Location(leaf)) && !files.Exists(authority) {
			return errors.New(s.Location(leaf) + " is there, but its authority " + authority + " is not: restore it, or run `kermoadm reset`")
		}
	}
	return nil
}
