// Package manifest turns settings into what a cluster is made of: static pods, the daemons'
// configuration, and API objects. It reads and writes nothing.
package manifest

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
)

// The static pods go by upstream's names, which tools and dashboards look for.
const (
	Etcd              = "etcd"
	APIServer         = "kube-apiserver"
	ControllerManager = "kube-controller-manager"
	Scheduler         = "kube-scheduler"
	EtcdOps           = "kermo-etcd-ops"
)

// EtcdURLAnnotation on an etcd pod is how a joining node finds the members.
const EtcdURLAnnotation = "kubeadm.kubernetes.io/etcd.advertise-client-urls"

const loopback = "127.0.0.1"

// ControlPlane describes one control-plane node.
type ControlPlane struct {
	Cluster  config.Cluster
	Node     string
	Endpoint config.Endpoint
	// TrustStores are the host's folders of public CA certificates.
	TrustStores []string
	// VerifyKubelets is for a cluster that signs its kubelets' serving certificates.
	VerifyKubelets bool
	// NoEtcdEvents is for a host that has no certificate for kermo-etcd-ops to write them with.
	NoEtcdEvents bool
}

func (c ControlPlane) pki(file string) string { return filepath.Join(c.Cluster.CertificatesDir, file) }

// Daemons returns the static pods of the apiserver, the controller-manager and the scheduler.
func (c ControlPlane) Daemons() []*corev1.Pod {
	return []*corev1.Pod{c.apiserver().pod(), c.controllerManager().pod(), c.scheduler().pod()}
}

func (c ControlPlane) apiserver() staticPod {
	flags := map[string]string{
		"advertise-address":                  c.Endpoint.AdvertiseAddress,
		"allow-privileged":                   "true",
		"authorization-mode":                 "Node,RBAC",
		"client-ca-file":                     c.pki("ca.crt"),
		"enable-admission-plugins":           "NodeRestriction",
		"enable-bootstrap-token-auth":        "true",
		"etcd-cafile":                        c.pki("etcd/ca.crt"),
		"etcd-certfile":                      c.pki("apiserver-etcd-client.crt"),
		"etcd-keyfile":                       c.pki("apiserver-etcd-client.key"),
		"etcd-servers":                       "https://127.0.0.1:2379",
		"kubelet-client-certificate":         c.pki("apiserver-kubelet-client.crt"),
		"kubelet-client-key":                 c.pki("apiserver-kubelet-client.key"),
		"kubelet-preferred-address-types":    "InternalIP,ExternalIP,Hostname",
		"proxy-client-cert-file":             c.pki("front-proxy-client.crt"),
		"proxy-client-key-file":              c.pki("front-proxy-client.key"),
		"requestheader-allowed-names":        "front-proxy-client",
		"requestheader-client-ca-file":       c.pki("front-proxy-ca.crt"),
		"requestheader-extra-headers-prefix": "X-Remote-Extra-",
		"requestheader-group-headers":        "X-Remote-Group",
		"requestheader-username-headers":     "X-Remote-User",
		"secure-port":                        strconv.Itoa(int(c.Endpoint.BindPort)),
		"service-account-issuer":             "https://kubernetes.default.svc." + c.Cluster.Networking.DNSDomain,
		"service-account-key-file":           c.pki("sa.pub"),
		"service-account-signing-key-file":   c.pki("sa.key"),
		"service-cluster-ip-range":           c.Cluster.Networking.ServiceSubnet,
		"tls-cert-file":                      c.pki("apiserver.crt"),
		"tls-private-key-file":               c.pki("apiserver.key"),
	}
	if c.VerifyKubelets {
		flags["kubelet-certificate-authority"] = c.pki("ca.crt")
	}
	volumes := c.certificateVolumes()
	if etcd := c.Cluster.Etcd.External; etcd != nil {
		flags["etcd-servers"] = strings.Join(etcd.Endpoints, ",")
		flags["etcd-cafile"], flags["etcd-certfile"], flags["etcd-keyfile"] = etcd.CAFile, etcd.CertFile, etcd.KeyFile
		for _, file := range []string{etcd.CAFile, etcd.CertFile, etcd.KeyFile} {
			if file != "" && !slices.ContainsFunc(volumes, func(v config.Volume) bool { return strings.HasPrefix(file, v.HostPath+"/") }) {
				volumes = append(volumes, folder("etcd-certs-"+strconv.Itoa(len(volumes)), filepath.Dir(file)))
			}
		}
	}
	// The apiserver refuses to be given both.
	if slices.ContainsFunc(c.Cluster.APIServer.ExtraArgs, func(arg config.Arg) bool { return arg.Name == "authorization-config" }) {
		delete(flags, "authorization-mode")
	}
	return staticPod{
		name: APIServer, program: "kermo-apiserver", image: c.Cluster.Image("apiserver"), cpu: "250m",
		flags: flags, volumes: volumes, extra: c.Cluster.APIServer.Daemon,
		annotations: map[string]string{"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": c.Endpoint.HostPort()},
		health:      health{scheme: corev1.URISchemeHTTPS, host: c.Endpoint.AdvertiseAddress, port: c.Endpoint.BindPort, live: "/livez", ready: "/readyz"},
	}
}

func (c ControlPlane) controllerManager() staticPod {
	flags := clientFlags(layout.ControllerKubeconfig)
	flags["client-ca-file"] = c.pki("ca.crt")
	flags["cluster-name"] = c.Cluster.ClusterName
	flags["cluster-signing-cert-file"] = c.pki("ca.crt")
	flags["cluster-signing-key-file"] = c.pki("ca.key")
	flags["controllers"] = "*,bootstrapsigner,tokencleaner"
	flags["requestheader-client-ca-file"] = c.pki("front-proxy-ca.crt")
	flags["root-ca-file"] = c.pki("ca.crt")
	flags["service-account-private-key-file"] = c.pki("sa.key")
	flags["use-service-account-credentials"] = "true"
	if network := c.Cluster.Networking; network.PodSubnet != "" {
		flags["allocate-node-cidrs"] = "true"
		flags["cluster-cidr"] = network.PodSubnet
		flags["service-cluster-ip-range"] = network.ServiceSubnet
	}
	return staticPod{
		name: ControllerManager, program: "kermo-controller-manager", image: c.Cluster.Image("controller-manager"), cpu: "200m", failsOver: true,
		flags: flags, volumes: append(c.certificateVolumes(), kubeconfigVolume(layout.ControllerKubeconfig)), extra: c.Cluster.ControllerManager,
		health: health{scheme: corev1.URISchemeHTTPS, host: loopback, port: 10257, live: "/healthz"},
	}
}

func (c ControlPlane) scheduler() staticPod {
	return staticPod{
		name: Scheduler, program: "kermo-scheduler", image: c.Cluster.Image("scheduler"), cpu: "100m", failsOver: true,
		flags: clientFlags(layout.SchedulerKubeconfig), extra: c.Cluster.Scheduler,
		volumes: []config.Volume{kubeconfigVolume(layout.SchedulerKubeconfig), folder("client-cert", c.Cluster.ClientFolder(layout.SchedulerKubeconfig))},
		health:  health{scheme: corev1.URISchemeHTTPS, host: loopback, port: 10259, live: "/livez", ready: "/readyz"},
	}
}

func clientFlags(kubeconfig string) map[string]string {
	return map[string]string{
		"authentication-kubeconfig": kubeconfig,
		"authorization-kubeconfig":  kubeconfig,
		"bind-address":              loopback,
		"kubeconfig":                kubeconfig,
		"leader-elect":              "true",
	}
}

func (c ControlPlane) certificateVolumes() []config.Volume {
	return append([]config.Volume{folder("k8s-certs", c.Cluster.CertificatesDir)}, c.trustVolumes()...)
}

// trustVolumes give a pod the public CAs, which no image has.
func (c ControlPlane) trustVolumes() (volumes []config.Volume) {
	for _, store := range c.TrustStores {
		volumes = append(volumes, folder(strings.ReplaceAll(store[1:], "/", "-"), store))
	}
	return volumes
}

func folder(name, path string) config.Volume {
	return config.Volume{Name: name, HostPath: path, MountPath: path, ReadOnly: true, PathType: corev1.HostPathDirectoryOrCreate}
}

func kubeconfigVolume(path string) config.Volume {
	return config.Volume{Name: "kubeconfig", HostPath: path, MountPath: path, ReadOnly: true, PathType: corev1.HostPathFileOrCreate}
}
