package setup

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
)

// crashLimit is how often a static pod may be restarted while we wait for it, before it is taken to be broken.
const crashLimit = 3

func (h *host) controlPlane(endpoint config.Endpoint) manifest.ControlPlane {
	stores := []string{"/etc/ssl/certs", "/etc/pki/ca-trust", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates"}
	return manifest.ControlPlane{
		Cluster: h.settings.Cluster, Node: h.Node.Name, Endpoint: endpoint,
		TrustStores: slices.DeleteFunc(stores, func(path string) bool { return !files.Exists(path) }),
	}
}

// controlPlaneChecks leaves out those that an earlier run of ours would fail.
func (h *host) controlPlaneChecks(endpoint config.Endpoint) (checks []preflight.Check) {
	if !files.Exists(layout.Manifest(manifest.APIServer)) {
		checks = append(checks, preflight.Port(int(endpoint.BindPort)), preflight.Port(10257), preflight.Port(10259))
	}
	if etcd := h.settings.Cluster.Etcd.Local; etcd != nil {
		checks = append(checks, preflight.OwnAddress(endpoint.AdvertiseAddress))
		if !files.Exists(layout.Manifest(manifest.Etcd)) {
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

func (h *host) writeStaticPods(pods ...*corev1.Pod) error {
	for _, pod := range pods {
		h.say("control-plane", "writing the static pod %s", pod.Name)
		if pod.Name == manifest.Etcd {
			if err := os.MkdirAll(h.root.Path(h.settings.Cluster.Etcd.Local.DataDir), 0o700); err != nil {
				return err
			}
		}
		data, err := yaml.Marshal(pod)
		if err != nil {
			return err
		}
		if err := h.create(layout.Manifest(pod.Name), data); err != nil {
			return err
		}
	}
	return nil
}

// awaitStaticPods waits until each pod passes its own probe.
func (h *host) awaitStaticPods(ctx context.Context, pods ...*corev1.Pod) error {
	// Like the kubelet's probes, these carry nothing and trust the answer with nothing.
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}
	for _, pod := range pods {
		h.say("wait-control-plane", "waiting for %s", pod.Name)
		probe := pod.Spec.Containers[0].LivenessProbe
		if ready := pod.Spec.Containers[0].ReadinessProbe; ready != nil {
			probe = ready
		}
		get := probe.HTTPGet
		url := strings.ToLower(string(get.Scheme)) + "://" + net.JoinHostPort(get.Host, get.Port.String()) + get.Path
		_, before := h.latestLog(pod)
		err := retry.Until(ctx, h.Timeouts.ControlPlane.Duration, func(ctx context.Context) error {
			err := answersOK(ctx, client, url)
			if _, attempt := h.latestLog(pod); err != nil && attempt >= before+crashLimit {
				return retry.Final(fmt.Errorf("it keeps ending: %w", err))
			}
			return err
		})
		if log, _ := h.latestLog(pod); err != nil && log != "" {
			return fmt.Errorf("%s is not healthy: %w\n%s ends:\n%s", pod.Name, err, log, files.Tail(log, 8))
		} else if err != nil {
			return fmt.Errorf("%s never started: %w\nthe kubelet says why in %s", pod.Name, err, h.supervisor.Logs(manifest.KubeletService))
		}
	}
	return nil
}

func answersOK(ctx context.Context, client *http.Client, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", url, response.Status)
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
