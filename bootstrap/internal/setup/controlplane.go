package setup

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/probe"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/kube"
)

// crashLimit is how often a static pod may be restarted while we wait for it, before it is taken to be broken.
const crashLimit = 3

func (h *host) controlPlane(endpoint config.Endpoint, kubelet config.Component) manifest.ControlPlane {
	stores := []string{"/etc/ssl/certs", "/etc/pki/ca-trust", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates"}
	return manifest.ControlPlane{
		Cluster: h.settings.Cluster, Node: h.Node.Name, Endpoint: endpoint, VerifyKubelets: kubelet["serverTLSBootstrap"] == true,
		TrustStores:  slices.DeleteFunc(stores, func(path string) bool { return !files.Exists(path) }),
		NoEtcdEvents: !h.store().HasEtcdOpsUser(),
	}
}

// controlPlaneChecks leaves out those that an earlier run of ours would fail.
func (h *host) controlPlaneChecks(endpoint config.Endpoint) (checks []preflight.Check) {
	for _, server := range slices.Compact([]string{endpoint.HostPort(), h.settings.Cluster.Endpoint(endpoint)}) {
		checks = append(checks, preflight.Direct(server))
	}
	if floating := h.settings.Cluster.Kermo.FloatingAddress; floating != "" {
		checks = append(checks, preflight.FloatingAddress(floating, endpoint.AdvertiseAddress))
	}
	if !h.runs(manifest.APIServer) {
		checks = append(checks, preflight.Port(int(endpoint.BindPort)), preflight.Port(10257), preflight.Port(10259))
	}
	if etcd := h.settings.Cluster.Etcd.Local; etcd != nil {
		checks = append(checks, preflight.OwnAddress(endpoint.AdvertiseAddress))
		if !h.runs(manifest.Etcd) {
			checks = append(checks, preflight.Port(2379), preflight.Port(2380))
		}
		if !files.Exists(filepath.Join(h.settings.Cluster.CertificatesDir, pki.EtcdCA+".crt")) {
			checks = append(checks, preflight.EmptyFolder(etcd.DataDir))
		}
	}
	return checks
}

func (h *host) ensureLeaves(leaves []pki.Leaf) error {
	h.say("certs", "issuing the certificates and kubeconfigs that are missing")
	for _, leaf := range leaves {
		if err := h.store().Ensure(leaf); err != nil {
			return err
		}
	}
	return nil
}

func (h *host) asUnits() bool { return h.settings.Cluster.Kermo.RunAs == config.RunAsSystemd }

// runs reports whether a part of the control plane is installed, in either form.
func (h *host) runs(name string) bool {
	return files.Exists(layout.Manifest(name)) || h.supervisor != nil && h.supervisor.Has(name)
}

// startDaemons installs parts of the control plane, as static pods or as the units that stand for them.
func (h *host) startDaemons(ctx context.Context, pods ...*corev1.Pod) error {
	for _, pod := range pods {
		h.say("control-plane", "installing %s", pod.Name)
		if pod.Name == manifest.Etcd {
			if err := os.MkdirAll(h.root.Path(h.settings.Cluster.Etcd.Local.DataDir), 0o700); err != nil {
				return err
			}
		}
		install := h.writeStaticPod
		if h.asUnits() {
			install = h.startUnit
		}
		if err := install(ctx, pod); err != nil {
			return err
		}
	}
	return nil
}

func (h *host) writeStaticPod(_ context.Context, pod *corev1.Pod) error {
	data, err := yaml.Marshal(pod)
	if err != nil {
		return err
	}
	return h.create(layout.Manifest(pod.Name), data)
}

func (h *host) startUnit(ctx context.Context, pod *corev1.Pod) error {
	unit := manifest.Unit(pod)
	if h.DryRun {
		return h.create(service.SystemdPath(unit.Name), unit.Systemd())
	}
	// Like a manifest, a unit that is there may have been edited.
	if h.supervisor.Has(unit.Name) {
		if pid, err := h.supervisor.Process(ctx, unit.Name); err != nil || pid != 0 {
			return err
		}
		return h.supervisor.Restart(ctx, unit.Name)
	}
	for _, volume := range pod.Spec.Volumes {
		if *volume.HostPath.Type == corev1.HostPathDirectoryOrCreate {
			if err := os.MkdirAll(volume.HostPath.Path, 0o755); err != nil {
				return err
			}
		}
	}
	return h.enable(ctx, unit, filepath.Base(unit.Command[0]))
}

// recordSettings keeps what the agent, upgrade and reset must know while the API is away. It holds no token.
func (h *host) recordSettings(endpoint config.Endpoint) error {
	own := config.Default()
	own.Cluster, own.Init.LocalAPIEndpoint = h.settings.Cluster, endpoint
	own.Init.Node.Name, own.Init.Node.CRISocket = h.Node.Name, h.Node.CRISocket
	data, err := own.InitFile()
	if err != nil {
		return err
	}
	return h.create(layout.HostSettings, data)
}

func (h *host) startAgent(ctx context.Context) error {
	h.say("agent", "starting the agent, which renews this host's certificates")
	return h.enable(ctx, manifest.AgentUnit(), "kermoadm")
}

// awaitFloatingAddress keeps init from printing a join command that leads nowhere.
func (h *host) awaitFloatingAddress(ctx context.Context, port int32) error {
	floating := config.Endpoint{AdvertiseAddress: h.settings.Cluster.Kermo.FloatingAddress, BindPort: port}
	if floating.AdvertiseAddress == "" {
		return nil
	}
	h.say("agent", "waiting for the floating address %s", floating.AdvertiseAddress)
	conn, err := kube.Connect(layout.AdminKubeconfig, "https://"+floating.HostPort())
	if err != nil {
		return err
	}
	err = h.call(ctx, func(ctx context.Context) error {
		_, err := conn.GetRaw(ctx, "/readyz")
		return err
	})
	if err != nil {
		return fmt.Errorf("waiting for the floating address (see %s): %w", h.supervisor.Logs(manifest.AgentService), err)
	}
	return nil
}

// awaitDaemons waits until each passes its own probe.
func (h *host) awaitDaemons(ctx context.Context, pods ...*corev1.Pod) error {
	for _, pod := range pods {
		h.say("wait-control-plane", "waiting for %s", pod.Name)
		url, err := probe.URL(pod)
		if err != nil {
			return err
		}
		_, before := h.latestLog(pod)
		err = retry.Until(ctx, h.Timeouts.ControlPlane.Duration, func(ctx context.Context) error {
			err := probe.Get(ctx, url)
			if _, attempt := h.latestLog(pod); err != nil && attempt >= before+crashLimit {
				return retry.Final(fmt.Errorf("it keeps ending: %w", err))
			}
			return err
		})
		if log, _ := h.latestLog(pod); err != nil && h.asUnits() {
			return fmt.Errorf("%s is not healthy (see %s): %w", pod.Name, h.supervisor.Logs(pod.Name), err)
		} else if err != nil && log != "" {
			return fmt.Errorf("%s is not healthy: %w\n%s ends:\n%s", pod.Name, err, log, files.Tail(log, 8))
		} else if err != nil {
			return fmt.Errorf("%s never started: %w\nthe kubelet says why in %s", pod.Name, err, h.supervisor.Logs(manifest.KubeletService))
		}
	}
	return nil
}

// latestLog returns the newest log that a static pod has written to, and how many restarts came before it.
func (h *host) latestLog(pod *corev1.Pod) (path string, attempt int) {
	logs, _ := filepath.Glob(fmt.Sprintf("%s/%s_%s-%s_*/%[3]s/*.log", layout.PodLogs, pod.Namespace, pod.Name, h.Node.Name))
	var newest os.FileInfo
	for _, log := range logs {
		if info, err := os.Stat(log); err == nil && info.Size() > 0 && (newest == nil || info.ModTime().After(newest.ModTime())) {
			path, newest = log, info
		}
	}
	_, _ = fmt.Sscanf(filepath.Base(path), "%d.log", &attempt) // no log, no restarts
	return path, attempt
}

// markControlPlane sets the labels that a kubelet may not give itself.
func (h *host) markControlPlane(ctx context.Context, conn *kube.Conn) error {
	if h.Skips(config.PhaseMark) {
		return nil
	}
	h.say(config.PhaseMark, "labelling the node %s", h.Node.Name)
	patch := []byte(`{"metadata":{"labels":{"` + controlPlaneRole + `":"","node.kubernetes.io/exclude-from-external-load-balancers":""}}}`)
	err := retry.Until(ctx, h.Timeouts.Kubelet.Duration, func(ctx context.Context) error {
		_, err := kube.For[corev1.Node](conn).Patch(ctx, h.Node.Name, types.MergePatchType, patch)
		return err
	})
	if err != nil {
		return fmt.Errorf("waiting for the kubelet to register (see %s): %w", h.supervisor.Logs(manifest.KubeletService), err)
	}
	return nil
}
