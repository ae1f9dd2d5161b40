package local

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/local/hub"
	"kermo.dev/staging/kube"
)

// Files on a node's disk.
const (
	initConfig = "/etc/kermo/init.yaml"
	addonsMark = "/var/lib/kermo/addons-created"
	joinedMark = "/var/lib/kermo/joined"
)

// initSettings are those of a real cluster, less what would reach past a node to the whole
// machine. The user's file, if there is one, goes on top.
func initSettings(shape state, options Options) (settings *config.Settings, warnings []error, err error) {
	userConfig := options.Config
	settings = config.Default()
	cluster := &settings.Cluster
	cluster.ClusterName = "kermo"
	cluster.EncryptionAlgorithm = "ECDSA-P256"
	cluster.Networking.PodSubnet, cluster.Networking.ServiceSubnet = hub.PodRange.String(), hub.ServiceRange.String()
	settings.Init.LoadBalancerPool = []string{hub.NodeAddress(101+maxWorkers).String() + "-" + hub.NodeAddress(250).String()}
	if shape.ControlPlanes > 1 {
		cluster.Kermo.FloatingAddress = hub.FloatingAddress.String()
	}
	if shape.Workers == 0 {
		settings.Init.Node.Taints = []corev1.Taint{}
	}
	fixed, floating := cluster.Networking, cluster.Kermo.FloatingAddress
	if userConfig != "" {
		if warnings, err = settings.Load(userConfig); err != nil {
			return nil, nil, err
		}
	}
	endpoint := settings.Init.LocalAPIEndpoint
	if cluster.Networking.PodSubnet != fixed.PodSubnet || cluster.Networking.ServiceSubnet != fixed.ServiceSubnet ||
		endpoint != (config.Endpoint{BindPort: hub.APIPort}) || settings.Init.Node.Name != "" || settings.Init.DryRun || cluster.Kermo.FloatingAddress != floating {
		return nil, nil, fmt.Errorf("%s: a local cluster's address ranges, floatingAddress, localAPIEndpoint, node names and dryRun cannot be set", userConfig)
	}
	cluster.APIServer.CertSANs = append(cluster.APIServer.CertSANs, "127.0.0.1", "localhost")
	settings.Init.SkipPhases = append(settings.Init.SkipPhases, config.PhaseJoinCommand)
	settings.Kubelet = settings.Kubelet.Over(config.Component{
		"apiVersion": config.KubeletAPIVersion, "kind": "KubeletConfiguration",
		// The swap, the disk's fill and the OOM killer are the host's business.
		"failSwapOn":                  false,
		"oomScoreAdj":                 0,
		"imageGCHighThresholdPercent": 100,
		"evictionHard":                map[string]any{"memory.available": "100Mi"},
	})
	// Upstream's controller-manager approves no kubelet's serving certificate.
	if options.Overrides != "" && files.Exists(filepath.Join(options.Overrides, "images/controller-manager.tar")) {
		settings.Kubelet = settings.Kubelet.Over(config.Component{"serverTLSBootstrap": false})
	}
	settings.Proxy = settings.Proxy.Over(config.Component{
		"apiVersion": config.ProxyAPIVersion, "kind": "KubeProxyConfiguration",
		// The size of the connection table is one for the whole kernel.
		"conntrack": map[string]any{"maxPerCore": 0},
	})
	return settings, warnings, cluster.Validate()
}

func (c *Cluster) joined(n node) bool { return files.Exists(c.onDisk(n, joinedMark)) }

func (c *Cluster) initFirstNode(ctx context.Context, options Options) error {
	first := c.nodes()[0]
	if c.joined(first) {
		return nil
	}
	fmt.Fprintln(c.out, "running kermoadm init on", first.name)
	if options.Config != "" || !files.Exists(c.onDisk(first, initConfig)) {
		settings, warnings, err := initSettings(c.state, options)
		if err != nil {
			return err
		}
		for _, warning := range warnings {
			fmt.Fprintln(c.out, "warning:", warning)
		}
		data, err := settings.InitFile()
		if err != nil {
			return err
		}
		if err := files.Write(c.onDisk(first, initConfig), data, 0o600); err != nil {
			return err
		}
	}
	return c.provision(ctx, first, "kermoadm", "init", "--config", initConfig, "--skip-phases", config.PhaseDNS)
}

// addDNS comes once every node is Ready: before, both of its pods would land on the first.
func (c *Cluster) addDNS(ctx context.Context) error {
	first := c.nodes()[0]
	if files.Exists(c.onDisk(first, addonsMark)) {
		return nil
	}
	if _, err := c.output(ctx, first, nil, "kermoadm", "init", "phase", "addon", "all", "--config", initConfig); err != nil {
		return err
	}
	return files.Write(c.onDisk(first, addonsMark), nil, 0o644)
}

// provision runs init or join on a node, and remembers that it finished.
func (c *Cluster) provision(ctx context.Context, n node, args ...string) error {
	path := c.path(logsFolder, n.name, "kermoadm.log")
	log, err := openLog(path)
	if err != nil {
		return err
	}
	defer log.Close()
	if err := c.Exec(ctx, n.name, Streams{Out: log, Err: log}, args...); err != nil {
		return fmt.Errorf("kermoadm %s failed on %s:\n%s", args[1], n.name, files.Tail(path, 12))
	}
	return files.Write(c.onDisk(n, joinedMark), nil, 0o644)
}

func (c *Cluster) joinOtherNodes(ctx context.Context) error {
	first := c.nodes()[0]
	var planes, workers []node
	for _, n := range c.nodes() {
		if c.joined(n) {
			continue
		} else if n.controlPlane {
			planes = append(planes, n)
		} else {
			workers = append(workers, n)
		}
	}
	if len(planes)+len(workers) == 0 {
		return nil
	}
	if err := c.await(ctx, apiReady); err != nil {
		return err
	}
	command, err := c.output(ctx, first, nil, "kermoadm", "token", "create", "--ttl=1h", "--print-join-command")
	if err != nil {
		return err
	}
	// etcd takes one new member at a time.
	for _, n := range planes {
		fmt.Fprintln(c.out, "running kermoadm join --control-plane on", n.name)
		uploaded, err := c.output(ctx, first, nil, "kermoadm", "init", "phase", "upload-certs", "--upload-certs")
		if err != nil {
			return err
		}
		key := uploaded[strings.LastIndex(uploaded, "\n")+1:]
		if err := c.provision(ctx, n, strings.Fields(command+" --control-plane --certificate-key "+key)...); err != nil {
			return err
		}
	}
	var group errgroup.Group
	group.SetLimit(8)
	for _, n := range workers {
		fmt.Fprintln(c.out, "running kermoadm join on", n.name)
		group.Go(func() error { return c.provision(ctx, n, strings.Fields(command)...) })
	}
	return group.Wait()
}

// writeKubeconfig points the first node's admin.conf at the host's port for the API. A kubeconfig
// that is there keeps what the user has added to it, such as a default namespace.
func (c *Cluster) writeKubeconfig() error {
	if _, err := c.publish(hub.APIPort); err != nil {
		return err
	}
	admin, err := kube.ReadKubeconfig(c.onDisk(c.nodes()[0], layout.AdminKubeconfig))
	if err != nil {
		return err
	}
	kubeconfig, err := kube.ReadKubeconfig(c.Kubeconfig())
	if err != nil {
		kubeconfig = admin
	}
	server, current := c.server(), err == nil
	for name, cluster := range admin.Clusters {
		current = current && kubeconfig.Clusters[name] != nil && kubeconfig.Clusters[name].Server == server
		cluster.Server = server
		kubeconfig.Clusters[name] = cluster
	}
	for name, user := range admin.AuthInfos {
		current = current && kubeconfig.AuthInfos[name] != nil && bytes.Equal(kubeconfig.AuthInfos[name].ClientCertificateData, user.ClientCertificateData)
		kubeconfig.AuthInfos[name] = user
	}
	if current {
		return nil
	}
	data, err := clientcmd.Write(*kubeconfig)
	if err != nil {
		return err
	}
	return errors.Join(files.Write(c.Kubeconfig(), data, 0o600), giveToCaller(c.Kubeconfig()))
}

func (c *Cluster) server() string {
	return fmt.Sprintf("https://127.0.0.1:%d", c.state.Ports[hub.APIPort])
}
