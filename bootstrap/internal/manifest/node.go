package manifest

import (
	"fmt"
	"path/filepath"
	"strings"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/service"
)

// The host's services.
const (
	KubeletService    = "kermo-kubelet"
	ContainerdService = "containerd"
	AgentService      = "kermo-agent"
)

type object = map[string]any

// KubeletConfig is the configuration that every node's kubelet starts from.
func KubeletConfig(settings *config.Settings) config.Component {
	cluster := settings.Cluster
	return settings.Kubelet.Over(config.Component{
		"apiVersion": config.KubeletAPIVersion,
		"kind":       "KubeletConfiguration",
		"authentication": object{
			"anonymous": object{"enabled": false},
			"webhook":   object{"enabled": true},
			"x509":      object{"clientCAFile": filepath.Join(cluster.CertificatesDir, "ca.crt")},
		},
		"authorization":      object{"mode": "Webhook"},
		"cgroupDriver":       "systemd",
		"clusterDNS":         []string{cluster.Networking.DNSAddress().String()},
		"clusterDomain":      cluster.Networking.DNSDomain,
		"healthzBindAddress": loopback,
		"healthzPort":        10248,
		"rotateCertificates": true,
		"serverTLSBootstrap": true,
		"staticPodPath":      layout.Manifests,
	})
}

// KubeletFlags is the environment file with this node's own flags.
func KubeletFlags(defaults map[string]string, extra []config.Arg) []byte {
	return fmt.Appendf(nil, "KUBELET_KUBEADM_ARGS=\"%s\"\n", strings.Join(config.Flags(defaults, extra), " "))
}

const searchPath = layout.Bin + ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// RuntimePrograms make up containerd, and are upgraded together.
var RuntimePrograms = []string{"containerd", "containerd-shim-runc-v2", "runc"}

// AgentUnit renews a control-plane host's certificates, and holds the floating address.
func AgentUnit() service.Unit {
	return service.Unit{
		Name: AgentService, Description: "Kermo's control-plane agent", Path: searchPath, Notifies: true,
		Command: []string{filepath.Join(layout.Bin, "kermoadm"), "agent"},
	}
}

// KubeletUnit runs the kubelet.
func KubeletUnit() service.Unit {
	return service.Unit{
		Name: KubeletService, Description: "Kermo's node agent", After: ContainerdService, Path: searchPath,
		Environment:      []string{failOver.Name + "=" + failOver.Value},
		EnvironmentFiles: []string{layout.KubeletFlags, "/etc/default/kubelet"},
		Command: []string{
			filepath.Join(layout.Bin, "kermo-kubelet"),
			"--bootstrap-kubeconfig=" + layout.BootstrapKubeconfig, "--kubeconfig=" + layout.KubeletKubeconfig, "--config=" + layout.KubeletConfig,
			"$KUBELET_KUBEADM_ARGS", "$KUBELET_EXTRA_ARGS",
		},
	}
}

// ContainerdEnvironment is the place for an HTTP proxy.
const ContainerdEnvironment = "/etc/default/containerd"

// ContainerdUnit runs containerd.
func ContainerdUnit() service.Unit {
	return service.Unit{
		Name: ContainerdService, Description: "containerd, as installed by kermoadm", Path: searchPath, KeepsChildren: true, Notifies: true,
		EnvironmentFiles: []string{ContainerdEnvironment},
		Command:          []string{filepath.Join(layout.Bin, "containerd")},
	}
}

// ContainerdConfig is /etc/containerd/config.toml. restrictOOM is for a host that may not lower OOM scores.
// By default containerd samples every container each second, for CPU rates that the kubelet works out itself.
func ContainerdConfig(systemdCgroups, restrictOOM bool) []byte {
	return fmt.Appendf(nil, `version = 3

[plugins.'io.containerd.cri.v1.images']
  pinned_images.sandbox = '%s'
  registry.config_path = '/etc/containerd/certs.d'

[plugins.'io.containerd.cri.v1.runtime']
  restrict_oom_score_adj = %t
  stats_collect_period = '1m'
  containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
  containerd.runtimes.runc.options.SystemdCgroup = %t
`, config.Default().Cluster.Image("pause"), restrictOOM, systemdCgroups)
}
