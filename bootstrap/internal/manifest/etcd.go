package manifest

import (
	"net"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
)

// PeerURL is where other etcd members reach this node's.
func (c ControlPlane) PeerURL() string {
	return "https://" + net.JoinHostPort(c.Endpoint.AdvertiseAddress, "2380")
}

// ClientURL is where other hosts reach this node's etcd.
func (c ControlPlane) ClientURL() string {
	return "https://" + net.JoinHostPort(c.Endpoint.AdvertiseAddress, "2379")
}

// etcdLiveness reads nothing: a read waits for a defragmentation, which a kill would only make start again.
const etcdLiveness = "/livez?exclude=serializable_read"

// Etcd returns etcd's static pod. It joins the members of initialCluster, or founds a cluster if that is empty.
func (c ControlPlane) Etcd(initialCluster string) *corev1.Pod {
	etcd := c.Cluster.Etcd.Local
	clientURL := c.ClientURL()
	flags := map[string]string{
		"advertise-client-urls":          clientURL,
		"cert-file":                      c.pki("etcd/server.crt"),
		"client-cert-auth":               "true",
		"data-dir":                       etcd.DataDir,
		"feature-gates":                  "InitialCorruptCheck=true",
		"initial-advertise-peer-urls":    c.PeerURL(),
		"initial-cluster":                c.Node + "=" + c.PeerURL(),
		"key-file":                       c.pki("etcd/server.key"),
		"listen-client-urls":             "https://127.0.0.1:2379," + clientURL,
		"listen-metrics-urls":            "http://127.0.0.1:2381",
		"listen-peer-urls":               c.PeerURL(),
		"name":                           c.Node,
		"peer-cert-file":                 c.pki("etcd/peer.crt"),
		"peer-client-cert-auth":          "true",
		"peer-key-file":                  c.pki("etcd/peer.key"),
		"peer-trusted-ca-file":           c.pki("etcd/ca.crt"),
		"trusted-ca-file":                c.pki("etcd/ca.crt"),
		"watch-progress-notify-interval": "5s",
	}
	if initialCluster != "" {
		flags["initial-cluster"], flags["initial-cluster-state"] = initialCluster, "existing"
	}
	data := folder("etcd-data", etcd.DataDir)
	data.ReadOnly = false
	return staticPod{
		name: Etcd, program: "etcd", image: c.Cluster.Image("etcd"), cpu: "100m", memory: "100Mi",
		flags: flags, volumes: []config.Volume{data, folder("etcd-certs", c.pki("etcd"))},
		extra:       config.Daemon{ExtraArgs: etcd.ExtraArgs, ExtraEnvs: etcd.ExtraEnvs},
		annotations: map[string]string{EtcdURLAnnotation: clientURL},
		health:      health{scheme: corev1.URISchemeHTTP, host: loopback, port: 2381, live: etcdLiveness, ready: "/readyz"},
	}.pod()
}

// EtcdOps returns the static pod that takes etcd's snapshots and keeps it from filling up.
func (c ControlPlane) EtcdOps() *corev1.Pod {
	snapshots := folder("snapshots", layout.EtcdSnapshots)
	snapshots.ReadOnly = false
	ops := staticPod{
		name: EtcdOps, program: "kermo-etcd-ops run", image: c.Cluster.Image("etcd-ops"), cpu: "10m",
		flags: map[string]string{
			"endpoints":    "https://127.0.0.1:2379",
			"cacert":       c.pki("etcd/ca.crt"),
			"cert":         c.pki("etcd/healthcheck-client.crt"),
			"key":          c.pki("etcd/healthcheck-client.key"),
			"snapshot-dir": layout.EtcdSnapshots,
		},
		volumes: append([]config.Volume{snapshots, folder("etcd-certs", c.pki("etcd"))}, c.trustVolumes()...), // for S3
		health:  health{scheme: corev1.URISchemeHTTP, host: loopback, port: 2383, live: "/livez"},
	}
	if !c.NoEtcdEvents {
		ops.flags["kubeconfig"], ops.flags["hostname-override"] = layout.EtcdOpsKubeconfig, c.Node
		ops.volumes = append(ops.volumes, kubeconfigVolume(layout.EtcdOpsKubeconfig), folder("client-cert", c.Cluster.ClientFolder(layout.EtcdOpsKubeconfig)))
	}
	return ops.pod()
}
