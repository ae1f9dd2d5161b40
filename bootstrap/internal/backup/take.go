package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"time"

	"filippo.io/age"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/version"
)

// Take writes a backup of this host's cluster to path.
func Take(ctx context.Context, path string, recipients []age.Recipient, out io.Writer) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a file: name the file to write", path)
	}
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	apiserver, err := installed(manifest.APIServer)
	if err != nil {
		return fmt.Errorf("a backup is taken on a control-plane host: %w", err)
	}
	settings, err := w.settings(ctx)
	if err != nil {
		return err
	}
	c := &contents{Description: Description{Format: format, Taken: time.Now().UTC().Truncate(time.Second), Version: version.Full}}
	if c.Node, err = os.Hostname(); err != nil {
		return err
	}
	if err := c.gather(settings, endpointOf(apiserver)); err != nil {
		return err
	}

	access := []string{"--endpoints=" + flagOf(apiserver, "etcd-servers")}
	for ours, theirs := range map[string]string{"cacert": "etcd-cafile", "cert": "etcd-certfile", "key": "etcd-keyfile"} {
		access = append(access, "--"+ours+"="+onHost(apiserver, flagOf(apiserver, theirs)))
	}
	members, err := etcdOps[[]struct {
		ClientURLs []string `json:"clientURLs"`
		Healthy    bool     `json:"healthy"`
	}](ctx, append(access, "member", "list")...)
	if err != nil {
		return err
	}
	current := false
	for _, member := range members {
		c.Members, current = append(c.Members, member.ClientURLs...), current || member.Healthy
	}
	if !current {
		c.Omissions = append(c.Omissions, "the last writes, perhaps: etcd had no quorum")
	}
	snapshot, err := etcdOps[snapshotInfo](ctx, append(access, "snapshot", "save", w.snapshot())...)
	if err != nil {
		return err
	}
	if err := c.write(path, w.snapshot(), recipients); err != nil {
		return err
	}
	w.say("Saved %s.", path)
	c.describe(out, snapshot)
	return nil
}

func endpointOf(apiserver *corev1.Pod) config.Endpoint {
	port, err := strconv.ParseUint(flagOf(apiserver, "secure-port"), 10, 16)
	if err != nil {
		port = config.DefaultAPIPort
	}
	return config.Endpoint{AdvertiseAddress: flagOf(apiserver, "advertise-address"), BindPort: int32(port)}
}

// settings are the cluster's, or without the API, this host's.
func (w *workshop) settings(ctx context.Context) (*config.Settings, error) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	settings := config.Default()
	warnings, err := fetchSettings(ctx, settings)
	for _, warning := range warnings {
		w.say("warning: %v", warning)
	}
	if err == nil {
		return settings, nil
	}
	w.say("warning: using this host's settings: %v", err)
	return hostSettings()
}

func fetchSettings(ctx context.Context, settings *config.Settings) (warnings []error, err error) {
	conn, err := kube.Connect(layout.AdminKubeconfig, "")
	if err != nil {
		return nil, err
	}
	if warnings, err = setup.FetchCluster(ctx, conn, settings); err != nil {
		return nil, err
	}
	kubelet, err := kube.For[corev1.ConfigMap](conn).In(metav1.NamespaceSystem).Get(ctx, "kubelet-config")
	if err != nil {
		return nil, fmt.Errorf("reading the kubelets' configuration: %w", err)
	}
	return warnings, yaml.Unmarshal([]byte(kubelet.Data["kubelet"]), &settings.Kubelet)
}

// gather takes the settings as this host's daemons really have them, and the files that go with those.
func (c *contents) gather(settings *config.Settings, endpoint config.Endpoint) error {
	cluster := &settings.Cluster
	c.Server = "https://" + cluster.Endpoint(endpoint)
	var etcd, etcdOps config.Daemon
	if local := cluster.Etcd.Local; local != nil {
		etcd = config.Daemon{ExtraArgs: local.ExtraArgs, ExtraEnvs: local.ExtraEnvs}
	}
	daemons := map[string]*config.Daemon{
		manifest.APIServer: &cluster.APIServer.Daemon, manifest.ControllerManager: &cluster.ControllerManager,
		manifest.Scheduler: &cluster.Scheduler, manifest.Etcd: &etcd, manifest.EtcdOps: &etcdOps,
	}
	store := pki.Store{Cluster: *cluster}
	paths := store.SharedPaths()
	for _, pod := range podsOf(settings, c.Node, endpoint) {
		live, err := installed(pod.Name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		daemon := daemons[pod.Name]
		*daemon = withEdits(*daemon, live, pod, endpoint.AdvertiseAddress)
		paths = append(paths, filesNamed(live, daemon.ExtraArgs)...)
		for _, edit := range unitEdits(live) {
			c.Omissions = append(c.Omissions, edit+", and any file named there: put the daemons' flags in the settings' extraArgs")
		}
	}
	if local := cluster.Etcd.Local; local != nil {
		local.ExtraArgs, local.ExtraEnvs = etcd.ExtraArgs, etcd.ExtraEnvs
	}
	for _, flag := range etcdOps.ExtraArgs {
		c.Omissions = append(c.Omissions, fmt.Sprintf("on a new host, kermo-etcd-ops's --%s=%s: add it to the manifest again", flag.Name, flag.Value))
	}
	// A new host gets certificates for its own name and address.
	for _, leaf := range store.Leaves(c.Node, endpoint) {
		paths = slices.DeleteFunc(paths, func(path string) bool { return path == store.Location(leaf) })
	}
	if err := c.addFiles(paths); err != nil {
		return err
	}
	var err error
	saved := config.Settings{Init: config.Default().Init, Cluster: *cluster, Kubelet: manifest.KubeletConfig(settings)}
	c.settings, err = saved.InitFile()
	return err
}

func (c *contents) addFiles(paths []string) error {
	for _, path := range slices.Compact(slices.Sorted(slices.Values(paths))) {
		info, err := os.Stat(path)
		switch {
		case errors.Is(err, fs.ErrNotExist): // such as the key of an outside CA
			c.Omissions = append(c.Omissions, path+", which was not on the host")
		case err != nil:
			return err
		case info.Size() > maxEntry:
			c.Omissions = append(c.Omissions, path+", which is too large for configuration")
		default:
			data, err := os.ReadFile(path)
			if err != nil {
				return err
			}
			c.files = append(c.files, file{path, info.Mode().Perm(), data})
		}
	}
	return nil
}

func (c *contents) describe(out io.Writer, snapshot snapshotInfo) {
	fmt.Fprintf(out, "It is of the cluster at %s, taken on %s at %s by Kermo %s.\nIt holds %d keys of etcd at revision %d, the settings, and:\n",
		c.Server, c.Node, c.Taken.Format(time.RFC3339), c.Version, snapshot.Keys, snapshot.Revision)
	for _, f := range c.files {
		fmt.Fprintln(out, " ", f.path)
	}
	for _, omission := range c.Omissions {
		fmt.Fprintln(out, "warning: it lacks", omission)
	}
}
