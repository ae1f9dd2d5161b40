package setup

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/discovery"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
)

// Join makes this host a node of an existing cluster. It changes nothing before it trusts that cluster.
func Join(ctx context.Context, settings *config.Settings, out io.Writer) error {
	if err := completeJoin(settings); err != nil {
		return err
	}
	join := settings.Join
	h, err := newHost(settings, join.Run, out)
	if err != nil {
		return err
	}
	defer h.close()

	h.say("discovery", "verifying the cluster at %s", join.Discovery.BootstrapToken.APIServerEndpoint)
	// Only a warning: a distant site may well reach the cluster through a proxy.
	if err := preflight.Direct(join.Discovery.BootstrapToken.APIServerEndpoint).Run(); err != nil {
		h.warn(err)
	}
	cluster, err := discovery.Discover(ctx, join.Discovery, h.Timeouts.Discovery.Duration)
	if err != nil {
		return err
	}
	conn, err := kube.NewConn(&rest.Config{
		Host: cluster.Server, BearerToken: join.Discovery.TLSBootstrapToken, TLSClientConfig: rest.TLSClientConfig{CAData: cluster.Authority},
	})
	if err != nil {
		return err
	}
	kubelet, err := h.fetchSettings(ctx, conn)
	if err != nil {
		return err
	}
	if err := h.checkMayJoin(ctx, conn, cluster); err != nil {
		return err
	}
	checks := swapChecks(kubelet)
	if join.ControlPlane != nil {
		checks = append(checks, h.controlPlaneChecks(join.ControlPlane.LocalAPIEndpoint)...)
	}
	if err := h.preflight(ctx, checks); err != nil {
		return err
	}
	if join.ControlPlane != nil {
		if err := h.takeCredentials(ctx, conn); err != nil {
			return err
		}
	}
	if err := h.prepareRuntime(ctx); err != nil {
		return err
	}
	if err := h.bootstrapKubelet(ctx, cluster, kubelet); err != nil {
		return err
	}
	if join.ControlPlane != nil {
		if err := h.joinControlPlane(ctx, kubelet); err != nil {
			return err
		}
	}
	if !h.DryRun {
		fmt.Fprintf(out, "\n%s has joined the cluster.\n", h.Node.Name)
	}
	return nil
}

func completeJoin(settings *config.Settings) error {
	join := &settings.Join
	join.Node.Name = nodeName(join.Node)
	join.Discovery.TLSBootstrapToken = cmp.Or(join.Discovery.TLSBootstrapToken, join.Discovery.BootstrapToken.Token)
	if join.ControlPlane != nil {
		if err := CompleteEndpoint(&join.ControlPlane.LocalAPIEndpoint); err != nil {
			return err
		}
	}
	return settings.ValidateJoin()
}

// fetchSettings reads the cluster's settings, and returns its kubelets' configuration.
func (h *host) fetchSettings(ctx context.Context, conn *kube.Conn) (kubelet config.Component, err error) {
	var warnings []error
	err = h.call(ctx, func(ctx context.Context) (err error) {
		if warnings, err = FetchCluster(ctx, conn, h.settings); err != nil {
			return err
		}
		stored, err := kube.For[corev1.ConfigMap](conn).In(metav1.NamespaceSystem).Get(ctx, "kubelet-config")
		if err != nil {
			return fmt.Errorf("reading the kubelets' configuration: %w", err)
		}
		return yaml.Unmarshal([]byte(stored.Data["kubelet"]), &kubelet)
	})
	h.warn(warnings...)
	return h.settings.Kubelet.Over(kubelet), err
}

// checkMayJoin refuses to take this host from another cluster, or a name from another host.
func (h *host) checkMayJoin(ctx context.Context, conn *kube.Conn, cluster discovery.Cluster) error {
	path := h.store().Path(pki.ClusterCA + ".crt")
	if known, err := os.ReadFile(path); err == nil {
		if !bytes.Contains(cluster.Authority, bytes.TrimSpace(known)) {
			return fmt.Errorf("%s is the CA of another cluster: run `kermoadm reset` first", path)
		}
		if h.has(layout.KubeletConfig) {
			return nil // an earlier run got this far, so a node of our name is us
		}
	}
	return h.call(ctx, func(ctx context.Context) error {
		node, err := kube.For[corev1.Node](conn).Get(ctx, h.Node.Name)
		if apierrors.IsNotFound(err) {
			return nil
		} else if err != nil {
			return err
		}
		if NodeReady(node) {
			return retry.Final(fmt.Errorf("the cluster has a Ready node named %s: choose another --node-name, or delete that node", node.Name))
		}
		return nil
	})
}

// NodeReady reports whether a node's Ready condition is true.
func NodeReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(condition corev1.NodeCondition) bool {
		return condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue
	})
}

// bootstrapKubelet lends the kubelet the token, until it has traded it for a certificate.
func (h *host) bootstrapKubelet(ctx context.Context, cluster discovery.Cluster, kubelet config.Component) error {
	lent, err := pki.Kubeconfig(h.settings.Cluster.ClusterName, cluster.Server, cluster.Authority,
		"tls-bootstrap-token-user", &clientcmdapi.AuthInfo{Token: h.settings.Join.Discovery.TLSBootstrapToken})
	if err != nil {
		return err
	}
	if err := files.Write(h.store().Path(pki.ClusterCA+".crt"), cluster.Authority, 0o644); err != nil {
		return err
	}
	if err := files.Write(h.root.Path(layout.BootstrapKubeconfig), lent, 0o600); err != nil {
		return err
	}
	// A kubelet whose certificate expired looks for a token only when it starts.
	if h.has(layout.KubeletKubeconfig) && !h.store().KubeletHasIdentity() {
		if err := h.supervisor.Disable(ctx, manifest.KubeletService); err != nil {
			return err
		}
	}
	if err := h.startKubelet(ctx, kubelet, h.settings.Join.ControlPlane != nil); err != nil || h.DryRun {
		return err
	}
	h.say("kubelet-start", "waiting for the kubelet to get its certificate and register")
	err = retry.Until(ctx, h.Timeouts.TLSBootstrap.Duration, func(ctx context.Context) error {
		conn, err := kube.Connect(layout.KubeletKubeconfig, "")
		if err != nil {
			return fmt.Errorf("it has no certificate yet: %w", err)
		}
		defer conn.Reconnect()
		_, err = kube.For[corev1.Node](conn).Get(ctx, h.Node.Name)
		return err
	})
	if err != nil {
		return fmt.Errorf("waiting for the kubelet (see %s, and `kubectl get csr`): %w", h.supervisor.Logs(manifest.KubeletService), err)
	}
	return files.Remove(layout.BootstrapKubeconfig)
}
