package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/etcdmember"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/kube"
)

// PhaseRemoveMember is the step of Reset that can be skipped.
const PhaseRemoveMember = "remove-etcd-member"

// Reset takes this host out of its cluster, and deletes what init or join left on it.
func Reset(ctx context.Context, settings *config.Settings, run config.Run, out io.Writer) error {
	h, err := newHost(settings, run, out)
	if err != nil {
		return err
	}
	defer h.close()
	// That kubelet would start the pods again, and an adopted one would be left without its program.
	if files.Exists(layout.KubeletKubeconfig) && service.SystemdStarts(ctx, "kubelet") && !files.Exists(service.SystemdPath(manifest.KubeletService)) {
		return errors.New("kubelet.service runs this node, so kermoadm did not make it: run `kermoadm adopt --undo` if anything was adopted, and then `kubeadm reset`")
	}
	if own, err := config.LoadFile(layout.HostSettings); err == nil {
		if settings.Cluster.CertificatesDir != layout.PKI {
			own.Cluster.CertificatesDir = settings.Cluster.CertificatesDir
		}
		settings, h.settings = own, own
	}
	etcd, err := h.etcdFlags()
	if err != nil {
		return err
	}
	// The manifests name etcd's data, so they go after it; the certificates are needed longest.
	folders := []string{layout.Kubelet, layout.Changes, layout.APIServers, layout.Manifests, settings.Cluster.CertificatesDir}
	if etcd["data-dir"] != "" {
		folders = slices.Insert(folders, 0, etcd["data-dir"])
	}
	if h.DryRun {
		h.say("reset", "would stop the kubelet and its pods, leave etcd, delete the kubeconfigs in %s and empty %s", layout.Kubernetes, strings.Join(folders, ", "))
		return nil
	}

	if peerURL := etcd["initial-advertise-peer-urls"]; peerURL != "" && !h.Skips(PhaseRemoveMember) {
		if err := h.leaveEtcd(ctx, peerURL, etcd["advertise-client-urls"]); err != nil {
			return fmt.Errorf("leaving etcd (--skip-phases=%s goes on, and leaves the member listed): %w", PhaseRemoveMember, err)
		}
	}
	h.say("reset", "stopping the kubelet and its pods")
	// The agent goes first: it would renew what is being deleted.
	for _, unit := range []string{
		manifest.AgentService, manifest.KubeletService, manifest.Scheduler, manifest.ControllerManager, manifest.APIServer, manifest.EtcdOps, manifest.Etcd,
	} {
		if unit != manifest.KubeletService && !h.supervisor.Has(unit) {
			continue
		}
		if err := h.supervisor.Disable(ctx, unit); err != nil {
			return err
		}
	}
	if _, err := cri.Name(ctx, h.Node.CRISocket); err != nil {
		h.warn(fmt.Errorf("no runtime answers at %s, so its containers are left as they are", h.Node.CRISocket))
	} else if err := cri.RemovePods(ctx, h.Node.CRISocket); err != nil {
		return err
	}
	for _, folder := range folders {
		h.say("reset", "emptying %s", folder)
		if err := empty(folder); err != nil {
			return err
		}
	}
	for _, path := range []string{
		layout.AdminKubeconfig, layout.SuperAdminKubeconfig, layout.ControllerKubeconfig,
		layout.SchedulerKubeconfig, layout.KubeletKubeconfig, layout.BootstrapKubeconfig, layout.AgentKubeconfig, layout.HostSettings,
		layout.EtcdOpsKubeconfig, layout.StoppedEtcd, layout.RestoreMark,
	} {
		if err := files.Remove(path); err != nil {
			return err
		}
	}
	// So that the next init or join runs the programs of its own release. containerd goes on running.
	programs, _ := filepath.Glob(layout.Bin + "/*")
	for _, program := range programs {
		if !slices.Contains(manifest.RuntimePrograms, filepath.Base(program)) {
			if err := files.Remove(program); err != nil {
				return err
			}
		}
	}
	fmt.Fprint(out, "\nThis host is reset. Delete its Node with kubectl. containerd, /etc/cni/net.d and etcd's snapshots stay; routes and packet rules go at the next boot.\n")
	return nil
}

// etcdFlags returns those of this host's etcd, if it has one.
func (h *host) etcdFlags() (map[string]string, error) {
	flags, pod := map[string]string{}, &corev1.Pod{}
	paths := []string{layout.Manifest(manifest.Etcd), layout.StoppedEtcd}
	if found := slices.IndexFunc(paths, files.Exists); found >= 0 {
		if _, err := configfile.Load(paths[found], pod); err != nil {
			return nil, err
		}
	} else if h.asUnits() && h.settings.Cluster.Etcd.Local != nil {
		pod = manifest.ControlPlane{Cluster: h.settings.Cluster, Endpoint: h.settings.Init.LocalAPIEndpoint}.Etcd("")
	}
	for _, container := range pod.Spec.Containers {
		for _, word := range slices.Concat(container.Command, container.Args) {
			name, value, _ := strings.Cut(strings.TrimPrefix(word, "--"), "=")
			flags[name] = value
		}
	}
	// The flag is a path in the container.
	hostPath := ""
	for _, volume := range pod.Spec.Volumes {
		if volume.Name == "etcd-data" && volume.HostPath != nil {
			hostPath = volume.HostPath.Path
		}
	}
	flags["data-dir"] = hostPath
	return flags, nil
}

func (h *host) leaveEtcd(ctx context.Context, peerURL, clientURL string) error {
	h.say("reset", "leaving etcd")
	member := etcdmember.Member{Programs: h.programs, Store: h.store(), PeerURL: peerURL, Endpoints: strings.Split(clientURL, ",")}
	// Our own member may be down, and will be once it is removed.
	if conn, err := kube.Connect(layout.AdminKubeconfig, ""); err == nil {
		asking, cancel := context.WithTimeout(ctx, 10*time.Second)
		others, _ := h.etcdEndpoints(asking, conn) // without the API, our own will have to do
		cancel()
		member.Endpoints = slices.Compact(slices.Sorted(slices.Values(append(member.Endpoints, others...))))
	}
	// There may be no cluster at all, as after a failed init.
	if err := member.Reachable(ctx); err != nil {
		h.warn(fmt.Errorf("no etcd member answers; if others are left, they still list %s: %w", peerURL, err))
		return ctx.Err()
	}
	return member.Remove(ctx)
}

// empty deletes what is in a folder, and never across a mount: a pod's volume may be someone's data.
func empty(folder string) error {
	folder, err := filepath.EvalSymlinks(folder)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if strings.Count(folder, "/") < 2 && !files.Exists(filepath.Join(folder, "member")) {
		return fmt.Errorf("refusing to empty the top-level folder %s", folder)
	}
	for {
		mounts, err := mountinfo.GetMounts(func(mount *mountinfo.Info) (skip, stop bool) {
			return !strings.HasPrefix(mount.Mountpoint, folder+"/"), false
		})
		if err != nil {
			return err
		}
		if len(mounts) == 0 {
			break
		}
		last := mounts[len(mounts)-1].Mountpoint
		if err := unix.Unmount(last, 0); err != nil {
			return fmt.Errorf("unmounting %s: %w", last, err)
		}
	}
	entries, err := os.ReadDir(folder)
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(folder, entry.Name())))
	}
	return err
}
