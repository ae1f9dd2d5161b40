package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/staging/kube"
)

const newHostMark = "new host "

// onNewHost lays down what init never replaces, the authorities and the data, and leaves the rest to init.
func (r restoration) onNewHost(ctx context.Context) error {
	if files.Exists(layout.KubeletKubeconfig) && !files.Exists(layout.AdminKubeconfig) {
		return errors.New("this host is a worker: run `kermoadm reset` first")
	}
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	first := &r.settings.Init
	first.Run, first.LocalAPIEndpoint = r.Run, r.Endpoint
	first.Node.Name = cmp.Or(first.Node.Name, strings.ToLower(hostname))
	// The data has the add-ons, and lacks those that were not wanted.
	first.SkipPhases = []string{config.PhaseAddons}
	if err := setup.CompleteEndpoint(&first.LocalAPIEndpoint); err != nil {
		return err
	}
	if err := r.settings.ValidateInit(); err != nil {
		return err
	}
	if err := r.prepareNewHost(ctx); err != nil {
		return err
	}
	if err := setup.Init(ctx, r.settings, setup.InitOptions{}, r.out); err != nil {
		return fmt.Errorf("%w\nThe data is in place; the same command goes on from here", err)
	}
	server := "https://" + r.settings.Cluster.Endpoint(first.LocalAPIEndpoint)
	if server != r.contents.Server {
		if err := r.repoint(ctx, server); err != nil {
			return err
		}
		r.say("\nThe API has moved from %s to %s. On each other node, change the server in %s and restart the kubelet; its pods go on.",
			r.contents.Server, server, layout.KubeletKubeconfig)
	}
	r.say("\nThe cluster is restored. Delete the Nodes of the hosts that are gone.")
	if len(r.contents.Members) > 1 {
		r.say("On each other new control-plane host, run `kermoadm restore files`, and then the join command with --control-plane.")
	}
	return files.Remove(layout.RestoreMark)
}

func (r restoration) prepareNewHost(ctx context.Context) error {
	if r.SkipEtcd {
		return r.writeFiles(r.missing)
	}
	first := r.settings.Init
	m := member{
		name: first.Node.Name, dataDir: r.settings.Cluster.Etcd.Local.DataDir,
		peerURLs: manifest.ControlPlane{Endpoint: first.LocalAPIEndpoint}.PeerURL(),
	}
	mark := newHostMark + strings.Join([]string{r.digest, m.name, m.peerURLs}, " ")
	switch {
	case inProgress(mark) && files.Exists(m.dataDir+"/member"):
		return nil
	case runs(manifest.Etcd):
		return errors.New("a restore with other data, another name or another address was begun here: repeat that, or run `kermoadm reset`")
	}
	return r.layDown(ctx, m, mark)
}

// repoint gives the new server to the add-ons that cannot use the kubernetes Service, and to nodes that join.
func (r restoration) repoint(ctx context.Context, server string) error {
	conn, err := kube.Connect(layout.AdminKubeconfig, "")
	if err != nil {
		return err
	}
	for _, user := range []struct{ namespace, name string }{
		{metav1.NamespacePublic, "cluster-info"}, {metav1.NamespaceSystem, "kube-proxy"}, {metav1.NamespaceSystem, "kermo-netd"},
	} {
		err := retry.Until(ctx, r.Run.Timeouts.API.Duration, func(ctx context.Context) error {
			configMaps, pods := kube.For[corev1.ConfigMap](conn).In(user.namespace), kube.For[corev1.Pod](conn).In(user.namespace)
			stored, err := configMaps.Get(ctx, user.name)
			if apierrors.IsNotFound(err) {
				return nil
			} else if err != nil {
				return err
			}
			for key, text := range stored.Data {
				stored.Data[key] = strings.ReplaceAll(text, "server: "+r.contents.Server+"\n", "server: "+server+"\n")
			}
			if _, err := configMaps.Update(ctx, stored); err != nil {
				return err
			}
			stale, _, err := pods.List(ctx, metav1.ListOptions{LabelSelector: "k8s-app=" + user.name})
			for _, pod := range stale {
				if failure := pods.Delete(ctx, pod.Name, metav1.DeleteOptions{}); !apierrors.IsNotFound(failure) {
					err = errors.Join(err, failure)
				}
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("giving %s the new address: %w", user.name, err)
		}
	}
	return nil
}
