package upgrade

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	apiversion "k8s.io/apimachinery/pkg/version"

	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/staging/kube"
)

// turnLease is held by the one control-plane node that may change.
const turnLease = "kermo-upgrade"

func (h *Host) awaitAPI(ctx context.Context) error {
	return retry.Until(ctx, apiPatience, func(ctx context.Context) error {
		_, err := h.conn.GetRaw(ctx, "/readyz")
		if apierrors.IsUnauthorized(err) {
			return retry.Final(err)
		}
		return err
	})
}

// takeTurn keeps the other control-plane nodes from changing. The Lease never expires: a node that
// did not give it back may be half changed, and down.
func (h *Host) takeTurn(ctx context.Context) (giveBack func(), err error) {
	if !h.controlPlane {
		return func() {}, nil
	}
	leases := kube.For[coordinationv1.Lease](h.conn).In(metav1.NamespaceSystem)
	lease, err := leases.Create(ctx, &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Name: turnLease, Namespace: metav1.NamespaceSystem},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &h.node, AcquireTime: new(metav1.NowMicro())},
	})
	if apierrors.IsAlreadyExists(err) {
		lease, err = leases.Get(ctx, turnLease)
	}
	if err != nil {
		return nil, err
	}
	if holder := lease.Spec.HolderIdentity; holder != nil && *holder != h.node {
		return nil, turnTaken(*holder)
	}
	return func() {
		if unfinished, _ := filepath.Glob(journalOf("*").path(pending)); len(unfinished) > 0 {
			return
		}
		err := retry.Until(context.WithoutCancel(ctx), apiPatience, func(ctx context.Context) error {
			err := leases.Delete(ctx, turnLease, *metav1.NewPreconditionDeleteOptions(string(lease.UID)))
			if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
				return nil
			}
			return err
		})
		if err != nil {
			h.say("warning: delete the Lease %s in kube-system, for which the other control-plane nodes wait: %v", turnLease, err)
		}
	}, nil
}

type turnTaken string

func (t turnTaken) Error() string {
	return fmt.Sprintf("%s is being changed: wait, or finish or undo that change there. If that host is gone: kubectl -n kube-system delete lease %s", string(t), turnLease)
}

// levels asks every apiserver by its own address. On a worker, they are all that it may ask.
func (h *Host) levels(ctx context.Context, component string) (levels, error) {
	l := levels{apiservers: map[string]string{}, kubelets: map[string]string{}, etcd: map[string]string{}}
	if component == "etcd" {
		var status struct {
			Members []struct{ Name, Version string }
		}
		// It fails unless every member is healthy: without this one, the others are the quorum.
		output, err := h.etcdOps(ctx, "status", "--top=0", "--output=json")
		if err == nil {
			err = json.Unmarshal(output, &status)
		}
		for _, member := range status.Members {
			l.etcd[member.Name] = member.Version
		}
		return l, err
	}
	servers, err := setup.APIServers(ctx, h.conn)
	if err != nil {
		return l, err
	}
	for _, server := range servers {
		if l.apiservers[server.AdvertiseAddress], err = h.versionAt(ctx, server.HostPort()); err != nil {
			return l, err
		}
	}
	if component != "apiserver" {
		return l, nil
	}
	nodes, _, err := kube.For[corev1.Node](h.conn).List(ctx, metav1.ListOptions{})
	for _, node := range nodes {
		if level := node.Status.NodeInfo.KubeletVersion; level != "" {
			l.kubelets[node.Name] = level
		}
	}
	return l, err
}

func (h *Host) versionAt(ctx context.Context, server string) (string, error) {
	conn, err := kube.Connect(h.kubeconfig, "https://"+server)
	if err != nil {
		return "", err
	}
	defer conn.Reconnect()
	var info apiversion.Info
	body, err := conn.GetRaw(ctx, "/version")
	if err == nil {
		err = json.Unmarshal(body, &info)
	}
	return info.GitVersion, err
}

// etcdOps finds etcd by the apiserver's manifest, and has to be told if there is none.
func (h *Host) etcdOps(ctx context.Context, args ...string) ([]byte, error) {
	command := exec.CommandContext(ctx, h.release.path("kermo-etcd-ops"), args...)
	if store := (pki.Store{Cluster: h.settings.Cluster}); !files.Exists(layout.Manifest(manifest.APIServer)) {
		endpoints, authority, cert, key := "https://127.0.0.1:2379", store.Path("etcd/ca.crt"), store.Path("etcd/healthcheck-client.crt"), store.Path("etcd/healthcheck-client.key")
		if etcd := h.settings.Cluster.Etcd.External; etcd != nil {
			endpoints, authority, cert, key = strings.Join(etcd.Endpoints, ","), etcd.CAFile, etcd.CertFile, etcd.KeyFile
		}
		command.Args = append(command.Args, "--endpoints="+endpoints, "--cacert="+authority, "--cert="+cert, "--key="+key)
	}
	var complaints bytes.Buffer
	command.Stderr = &complaints
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("`kermo-etcd-ops %s` failed: %w: %s", args[0], err, bytes.TrimSpace(complaints.Bytes()))
	}
	return output, nil
}

// takeSnapshot takes one for each run, before its first change.
func (h *Host) takeSnapshot(ctx context.Context) error {
	if !h.controlPlane || h.snapshot != "" {
		return nil
	}
	path := filepath.Join(layout.EtcdSnapshots, "before-change-"+time.Now().UTC().Format("20060102T150405Z")+".db")
	if err := os.MkdirAll(layout.EtcdSnapshots, 0o700); err != nil {
		return err
	}
	if _, err := h.etcdOps(ctx, "snapshot", "save", path); err != nil {
		return err
	}
	h.snapshot = path
	h.say("[snapshot] saved etcd to %s", path)
	return nil
}

// loadImages gives the runtime those of the release that it lacks, and tells the cluster so.
func (h *Host) loadImages(ctx context.Context) error {
	archives, _ := filepath.Glob(h.release.path("images/*.tar"))
	var images []string
	for _, archive := range archives {
		image, err := h.release.image(strings.TrimSuffix(filepath.Base(archive), ".tar"))
		if err != nil {
			return err
		}
		images = append(images, image)
		if present, err := cri.HasImage(ctx, h.socket, image); err != nil {
			return err
		} else if present {
			continue
		}
		h.say("[images] loading %s", image)
		if err := cri.Load(ctx, string(h.release), h.socket, archive); err != nil {
			return errors.Join(err, errors.New("kermoadm loads images only into containerd: into another runtime, load them yourself first"))
		}
	}
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, imagesAnnotation, strings.Join(images, ","))
	_, err := kube.For[corev1.Node](h.conn).Patch(ctx, h.node, types.MergePatchType, patch)
	return err
}
