// Package layout says where a node keeps its files, which is where kubeadm keeps them, and where
// Kermo's programs are.
package layout

import (
	"os"
	"path/filepath"
)

// A node's files.
const (
	Kubernetes = "/etc/kubernetes"
	Manifests  = Kubernetes + "/manifests"
	PKI        = Kubernetes + "/pki"

	AdminKubeconfig      = Kubernetes + "/admin.conf"
	SuperAdminKubeconfig = Kubernetes + "/super-admin.conf"
	ControllerKubeconfig = Kubernetes + "/controller-manager.conf"
	SchedulerKubeconfig  = Kubernetes + "/scheduler.conf"
	KubeletKubeconfig    = Kubernetes + "/kubelet.conf"
	BootstrapKubeconfig  = Kubernetes + "/bootstrap-kubelet.conf"
	AgentKubeconfig      = Kubernetes + "/agent.conf"
	EtcdOpsKubeconfig    = Kubernetes + "/etcd-ops.conf"

	// HostSettings is what a control-plane host was made with, for use without the API.
	HostSettings = Kubernetes + "/kermoadm.yaml"
	// StoppedEtcd is etcd's manifest between `kermoadm restore stop` and the restore.
	StoppedEtcd = Kubernetes + "/etcd-stopped.yaml"
	// RestoreMark says which restore was begun, so that only the same command goes on from it.
	RestoreMark = Kubernetes + "/restoring"

	Kubelet           = "/var/lib/kubelet"
	KubeletConfig     = Kubelet + "/config.yaml"
	KubeletFlags      = Kubelet + "/kubeadm-flags.env"
	KubeletClientCert = Kubelet + "/pki/kubelet-client-current.pem"

	EtcdData      = "/var/lib/etcd"
	EtcdSnapshots = "/var/lib/kermo/etcd-snapshots"
	CNIPlugins    = "/opt/cni/bin"
	PodLogs       = "/var/log/pods"

	// Bin holds the programs that the host's units run. Only `kermoadm upgrade` replaces them, so
	// installing a newer package changes nothing that runs.
	Bin = "/var/lib/kermo/bin"
	// Changes holds what it takes to undo the last upgrade, or the adoption, of each component.
	Changes = "/var/lib/kermo/changes"
	// APIServers is where a host's daemons remember every apiserver.
	APIServers = "/var/lib/kermo/apiservers"
	// YieldLock is held by whoever wants the agent to leave the floating address to another host.
	YieldLock = "/run/kermo/yield.lock"
	// LocalPrograms is the installation on a node of a local cluster. It never changes.
	LocalPrograms = "/opt/kermo"
)

// Manifest is the file of a static pod.
func Manifest(component string) string { return Manifests + "/" + component + ".yaml" }

// Root is the folder that stands for "/": empty on a real run, and a scratch folder on a dry one.
type Root string

// Path returns where a node's file is.
func (r Root) Path(path string) string { return string(r) + path }

// Programs returns the folder of this program. The other programs are beside it, with the
// images under images/ and the CNI plugins under cni/: so in bin/, and so where they are installed.
func Programs() (string, error) {
	self, err := os.Executable()
	return filepath.Dir(self), err
}
