package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/token"
	"kermo.dev/staging/kube"
)

// InitOptions are the choices that the configuration file has no field for.
type InitOptions struct {
	UploadCerts bool
	HideToken   bool
	HideKey     bool
}

// Init makes this host the first node of a cluster.
func Init(ctx context.Context, settings *config.Settings, options InitOptions, out io.Writer) error {
	if err := completeInit(settings, options); err != nil {
		return err
	}
	h, err := newHost(settings, settings.Init.Run, out)
	if err != nil {
		return err
	}
	defer h.close()
	endpoint, kubelet := settings.Init.LocalAPIEndpoint, manifest.KubeletConfig(settings)
	plane := h.controlPlane(endpoint, kubelet)
	pods := plane.Daemons()
	if settings.Cluster.Etcd.Local != nil {
		pods = append([]*corev1.Pod{plane.Etcd(""), plane.EtcdOps()}, pods...)
	}

	if h.has(layout.KubeletKubeconfig) && !h.has(layout.SuperAdminKubeconfig) && !h.has(layout.AdminKubeconfig) {
		return errors.New("this host is a worker of a cluster already: run `kermoadm reset` first")
	}
	if err := h.preflight(ctx, append(h.controlPlaneChecks(endpoint), swapChecks(kubelet)...)); err != nil {
		return err
	}
	if err := h.prepareRuntime(ctx); err != nil {
		return err
	}
	if err := h.makeCredentials(endpoint); err != nil {
		return err
	}
	if err := h.recordSettings(endpoint); err != nil {
		return err
	}
	if err := h.startDaemons(ctx, pods...); err != nil {
		return err
	}
	if err := h.startKubelet(ctx, kubelet, true); err != nil {
		return err
	}
	sets := append([]string{manifest.Access, manifest.Configs}, h.addons()...)
	if settings.Cluster.Kermo.FloatingAddress != "" {
		sets = append(sets, manifest.Agent)
	}
	if settings.Cluster.Etcd.Local != nil {
		sets = append(sets, manifest.EtcdEvents)
	}
	if h.DryRun {
		return h.createSets(ctx, nil, sets)
	}
	if err := h.awaitDaemons(ctx, pods...); err != nil {
		return err
	}
	// Directly, since a balancer in front may not have seen this apiserver yet.
	conn, err := kube.Connect(layout.SuperAdminKubeconfig, "https://"+endpoint.HostPort())
	if err != nil {
		return err
	}
	if err := h.createSets(ctx, conn, sets); err != nil {
		return err
	}
	if err := h.startAgent(ctx); err != nil {
		return err
	}
	if err := h.openForJoining(ctx, conn, options); err != nil {
		return err
	}
	if err := h.markControlPlane(ctx, conn); err != nil {
		return err
	}
	if err := h.awaitFloatingAddress(ctx, endpoint.BindPort); err != nil {
		return err
	}
	return h.sayWhatNext(options)
}

func completeInit(settings *config.Settings, options InitOptions) (err error) {
	first := &settings.Init
	first.Node.Name = nodeName(first.Node)
	if options.UploadCerts && first.CertificateKey == "" {
		first.CertificateKey = pki.NewCertificateKey()
	}
	if len(first.BootstrapTokens) == 0 {
		first.BootstrapTokens = []config.Token{{}}
	}
	for i := range first.BootstrapTokens {
		if first.BootstrapTokens[i], err = token.WithDefaults(first.BootstrapTokens[i]); err != nil {
			return err
		}
	}
	if err := CompleteEndpoint(&first.LocalAPIEndpoint); err != nil {
		return err
	}
	if cluster := &settings.Cluster; cluster.ControlPlaneEndpoint == "" && cluster.Kermo.FloatingAddress != "" {
		cluster.ControlPlaneEndpoint = config.Endpoint{AdvertiseAddress: cluster.Kermo.FloatingAddress, BindPort: first.LocalAPIEndpoint.BindPort}.HostPort()
	}
	return settings.ValidateInit()
}

func (h *host) makeCredentials(endpoint config.Endpoint) error {
	store := h.store()
	leaves := store.Leaves(h.Node.Name, endpoint)
	if err := store.RefuseOrphans(leaves); err != nil {
		return err
	}
	if err := store.EnsureAuthorities(); err != nil {
		return err
	}
	if err := h.ensureLeaves(leaves); err != nil {
		return err
	}
	return store.EnsureKubelet(h.Node.Name, "https://"+endpoint.HostPort())
}

// addons lists those that the settings ask for.
func (h *host) addons() (wanted []string) {
	cluster := h.settings.Cluster
	if !cluster.Proxy.Disabled && !h.Skips(config.PhaseProxy) {
		wanted = append(wanted, manifest.Proxy)
	}
	if cluster.Networking.PodSubnet != "" && !h.Skips(config.PhaseNetd) {
		wanted = append(wanted, manifest.Netd)
	}
	if !cluster.DNS.Disabled && !h.Skips(config.PhaseDNS) {
		wanted = append(wanted, manifest.DNS)
	}
	if len(h.settings.Init.LoadBalancerPool) > 0 && !h.Skips(config.PhaseAddons) {
		wanted = append(wanted, manifest.Cloud)
	}
	if !h.Skips(config.PhaseStorage) {
		wanted = append(wanted, manifest.Storage)
	}
	return wanted
}

// Addon creates what is missing of one add-on, or of "all" that the settings ask for.
func Addon(ctx context.Context, settings *config.Settings, name string, out io.Writer) error {
	if err := completeInit(settings, InitOptions{}); err != nil {
		return err
	}
	h := &host{Run: settings.Init.Run, settings: settings, out: out}
	if name == manifest.MetricsServer {
		return h.addMetricsServer(ctx)
	}
	sets := h.addons()
	if name != "all" {
		if !slices.Contains(sets, name) {
			return fmt.Errorf("these settings leave %s out: it is disabled or skipped, or it lacks its --pod-network-cidr or --load-balancer-pool", name)
		}
		sets = []string{name}
	}
	conn, err := kube.Connect(layout.AdminKubeconfig, "")
	if err != nil {
		return err
	}
	return h.createSets(ctx, conn, sets)
}

func (h *host) openForJoining(ctx context.Context, conn *kube.Conn, options InitOptions) error {
	for _, bootstrap := range h.settings.Init.BootstrapTokens {
		err := h.call(ctx, func(ctx context.Context) error {
			_, err := putSecret(ctx, conn, token.Secret(bootstrap, time.Now()))
			return err
		})
		if err != nil {
			return fmt.Errorf("creating a bootstrap token: %w", err)
		}
	}
	if !options.UploadCerts {
		return nil
	}
	h.say("upload-certs", "storing the authorities, encrypted, for %v", certsTTL)
	return h.call(ctx, func(ctx context.Context) error {
		return UploadCerts(ctx, conn, h.store(), h.settings.Init.CertificateKey)
	})
}

// JoinCommand is what to run on another host.
func JoinCommand(endpoint, token, pin string) string {
	return fmt.Sprintf("kermoadm join %s --token %s --discovery-token-ca-cert-hash %s", endpoint, token, pin)
}

func (h *host) sayWhatNext(options InitOptions) error {
	first, cluster := h.settings.Init, h.settings.Cluster
	fmt.Fprintf(h.out, "\nThe control plane is running. To use it as root:\n\n  export KUBECONFIG=%s\n", layout.AdminKubeconfig)
	if cluster.Networking.PodSubnet == "" || h.Skips(config.PhaseNetd) {
		fmt.Fprint(h.out, "\nNodes stay NotReady until you install a pod network. Kermo's own comes with --pod-network-cidr.\n")
	}
	if h.Skips(config.PhaseJoinCommand) {
		return nil
	}
	authority, err := h.store().Authority(pki.ClusterCA)
	if err != nil {
		return err
	}
	bootstrap, key := first.BootstrapTokens[0].Token, first.CertificateKey
	if options.HideToken {
		bootstrap = "TOKEN"
	}
	if options.HideKey {
		key = "KEY"
	}
	join := JoinCommand(cluster.Endpoint(first.LocalAPIEndpoint), bootstrap, pki.Pin(authority))
	if options.UploadCerts && cluster.ControlPlaneEndpoint != "" {
		fmt.Fprintf(h.out, "\nTo add a control-plane node within two hours, run on it as root:\n\n  %s --control-plane --certificate-key %s\n", join, key)
	}
	fmt.Fprintf(h.out, "\nTo add a worker, run on it as root:\n\n  %s\n", join)
	return nil
}
