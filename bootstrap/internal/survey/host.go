package survey

import (
	"crypto/x509"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/doctor"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/pki"
)

// A host is the machine that doctor runs on. A nil one has nothing to report.
type host struct {
	name  string
	store pki.Store
}

// thisHost returns nil unless the machine is a node of the cluster that the kubeconfig names, or of
// any cluster if there is no kubeconfig.
func thisHost(caller *rest.Config) *host {
	own, err := certutil.CertsFromFile(layout.PKI + "/ca.crt")
	if err != nil {
		return nil
	}
	if caller != nil {
		trusted, _ := certutil.ParseCertsPEM(caller.CAData) // none, if it trusts the system's authorities
		if !slices.ContainsFunc(trusted, func(ca *x509.Certificate) bool { return slices.ContainsFunc(own, ca.Equal) }) {
			return nil
		}
	}
	name, _ := os.Hostname() // it is only shown
	return &host{strings.ToLower(name), pki.Store{Cluster: config.Default().Cluster, Now: time.Now()}}
}

func certificate(name string, c *x509.Certificate) doctor.Certificate {
	return doctor.Certificate{Name: name, Expires: c.NotAfter, Lifetime: c.NotAfter.Sub(c.NotBefore), Authority: c.IsCA}
}

func (h *host) certificates() (all []doctor.Certificate) {
	if os.Geteuid() != 0 {
		return nil // only root may read the keys
	}
	add := func(path string, read func() (*x509.Certificate, error)) {
		if !files.Exists(path) {
			return
		}
		if c, err := read(); err != nil {
			all = append(all, doctor.Certificate{Name: path + " on " + h.name, Problem: err.Error()})
		} else {
			all = append(all, certificate(path+" on "+h.name, c))
		}
	}
	for _, leaf := range h.store.Leaves("", config.Endpoint{}) {
		add(h.store.Location(leaf), func() (*x509.Certificate, error) { return h.store.Read(leaf) })
	}
	for _, name := range h.store.Authorities() {
		add(h.store.Path(name+".crt"), func() (*x509.Certificate, error) { return h.store.Authority(name) })
	}
	add(layout.KubeletKubeconfig, func() (*x509.Certificate, error) {
		pair, err := pki.KubeconfigPair(layout.KubeletKubeconfig)
		return pair.Leaf, err
	})
	return all
}

// probes go by the host's certificates for what should run on it, since a lost manifest may be the fault.
func (h *host) probes(caller *rest.Config) (probes []*probe) {
	if h == nil {
		return nil
	}
	kinds := []string{doctor.Kubelet}
	if files.Exists(h.store.Path("etcd/server.crt")) {
		kinds = append(kinds, doctor.Etcd)
	}
	if files.Exists(h.store.Path("apiserver.crt")) {
		kinds = append(kinds, doctor.APIServer)
	}
	if files.Exists(layout.Manifest(doctor.EtcdOps)) {
		kinds = append(kinds, doctor.EtcdOps)
	}
	for _, kind := range kinds {
		probes = append(probes, &probe{Component: &doctor.Component{Kind: kind, Node: h.name}, get: onLoopback(caller, kind, ports[kind].port, nil), direct: true})
	}
	return probes
}

// addLogs says of each daemon that is down that it has no manifest, or else how its log ends.
func (h *host) addLogs(components []*doctor.Component) {
	if h == nil {
		return
	}
	for _, c := range components {
		if c.Down == "" || c.Kind == doctor.Kubelet {
			continue
		}
		manifests, _ := filepath.Glob(layout.Manifest("*")) // the patterns are well-formed
		if len(manifests) > 0 && !slices.Contains(manifests, layout.Manifest(c.Kind)) {
			c.Absent = layout.Manifest(c.Kind) + " does not exist, and the daemon's port is closed"
			continue
		}
		logs, _ := filepath.Glob(filepath.Join(layout.PodLogs, "kube-system_"+c.Kind+"-*", c.Kind, "*.log"))
		c.Log = endOfNewest(logs)
	}
}

func endOfNewest(paths []string) (lines []string) {
	const tail = 8 << 10
	var newest os.FileInfo
	var path string
	for _, candidate := range paths {
		if info, err := os.Stat(candidate); err == nil && info.Size() > 0 && (newest == nil || info.ModTime().After(newest.ModTime())) {
			newest, path = info, candidate
		}
	}
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.NewSectionReader(file, max(newest.Size()-tail, 0), tail)) // a part is evidence too
	for _, line := range lastLines(string(text)) {
		// The runtime puts the time, the stream and a mark before each line.
		fields := strings.SplitN(line, " ", 4)
		lines = append(lines, fields[len(fields)-1])
	}
	return lines
}
