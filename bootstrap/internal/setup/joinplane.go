package setup

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/etcdmember"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
)

// takeCredentials gets the cluster's authorities, and issues this node's certificates from them.
func (h *host) takeCredentials(ctx context.Context, conn *kube.Conn) error {
	if h.settings.Cluster.ControlPlaneEndpoint == "" {
		return errors.New("the cluster was made without --control-plane-endpoint, so its nodes could never use a second apiserver")
	}
	plane, store := h.settings.Join.ControlPlane, h.store()
	if plane.CertificateKey != "" && store.RequireShared() != nil {
		uploaded, err := kube.For[corev1.Secret](conn).In(metav1.NamespaceSystem).Get(ctx, certsSecret)
		if apierrors.IsNotFound(err) {
			return errors.New("the cluster holds no uploaded certificates: run `kermoadm init phase upload-certs --upload-certs` on a control-plane node")
		} else if err != nil {
			return err
		}
		if err := store.Unseal(uploaded.Data, plane.CertificateKey); err != nil {
			return err
		}
	}
	if err := store.RequireShared(); err != nil {
		return err
	}
	// The credential that passes over all authorization stays on the first node.
	return h.ensureLeaves(slices.DeleteFunc(store.Leaves(h.Node.Name, plane.LocalAPIEndpoint), func(leaf pki.Leaf) bool {
		return leaf.Name == filepath.Base(layout.SuperAdminKubeconfig)
	}))
}

func (h *host) joinControlPlane(ctx context.Context) error {
	plane := h.controlPlane(h.settings.Join.ControlPlane.LocalAPIEndpoint)
	if h.DryRun {
		h.say("etcd", "would add a member at %s, unless etcd is external", plane.PeerURL())
		return h.writeStaticPods(plane.Daemons()...)
	}
	conn, err := kube.Connect(layout.AdminKubeconfig, "")
	if err != nil {
		return err
	}
	if h.settings.Cluster.Etcd.Local != nil {
		if err := h.joinEtcd(ctx, conn, plane); err != nil {
			return fmt.Errorf("joining etcd: %w", err)
		}
	}
	if err := h.writeStaticPods(plane.Daemons()...); err != nil {
		return err
	}
	if err := h.awaitStaticPods(ctx, plane.Daemons()...); err != nil {
		return err
	}
	return h.markControlPlane(ctx, conn)
}

func (h *host) joinEtcd(ctx context.Context, conn *kube.Conn, plane manifest.ControlPlane) error {
	h.say("etcd", "adding a member at %s", plane.PeerURL())
	hasData := h.has(filepath.Join(h.settings.Cluster.Etcd.Local.DataDir, "member"))
	var etcd *etcdmember.Client
	var peers []string
	err := retry.Until(ctx, h.Timeouts.Etcd.Duration, func(ctx context.Context) (err error) {
		if etcd, err = h.etcdClient(ctx, conn); err != nil {
			return err
		}
		started, err := etcd.Started(ctx, plane.PeerURL())
		if err != nil {
			return err
		}
		// A rebuilt host cannot take up its old membership: it has forgotten what it voted for.
		if started && !hasData && !h.has(layout.Manifest(manifest.Etcd)) {
			h.say("etcd", "replacing the member that this address had before")
			if err := etcd.Remove(ctx, plane.PeerURL()); err != nil {
				return err
			}
		}
		peers, err = etcd.Add(ctx, plane.PeerURL())
		return err
	})
	if err != nil {
		return err
	}
	if !h.has(layout.Manifest(manifest.Etcd)) {
		if err := h.writeStaticPods(plane.Etcd(peers)); err != nil {
			return err
		}
	}
	return retry.Until(ctx, h.Timeouts.Etcd.Duration, func(ctx context.Context) error { return etcd.Promote(ctx, plane.PeerURL()) })
}

// etcdClient reaches the members whose pods the API lists.
func (h *host) etcdClient(ctx context.Context, conn *kube.Conn) (*etcdmember.Client, error) {
	pods, _, err := kube.For[corev1.Pod](conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=etcd,tier=control-plane"})
	if err != nil {
		return nil, err
	}
	var endpoints []string
	for _, pod := range pods {
		if url := pod.Annotations[manifest.EtcdURLAnnotation]; url != "" {
			endpoints = append(endpoints, url)
		}
	}
	return etcdmember.New(h.store(), endpoints)
}
