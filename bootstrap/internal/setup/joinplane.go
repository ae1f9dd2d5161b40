package setup

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/etcdmember"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/staging/kube"
)

// takeCredentials gets the cluster's authorities, and issues this node's certificates from them.
func (h *host) takeCredentials(ctx context.Context, conn *kube.Conn) error {
	if h.settings.Cluster.ControlPlaneEndpoint == "" {
		return errors.New("the cluster was made without --control-plane-endpoint or --floating-address, so its nodes could never use a second apiserver")
	}
	plane, store := h.settings.Join.ControlPlane, h.store()
	if _, port, err := net.SplitHostPort(h.settings.Cluster.ControlPlaneEndpoint); err == nil && h.settings.Cluster.Kermo.FloatingAddress != "" && port != fmt.Sprint(plane.LocalAPIEndpoint.BindPort) {
		return fmt.Errorf("the floating address leads to port %s of the host that holds it: set --apiserver-bind-port to that", port)
	}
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

func (h *host) joinControlPlane(ctx context.Context, kubelet config.Component) error {
	plane := h.controlPlane(h.settings.Join.ControlPlane.LocalAPIEndpoint, kubelet)
	if err := h.recordSettings(plane.Endpoint); err != nil {
		return err
	}
	if h.DryRun {
		h.say("etcd", "would add a member at %s, unless etcd is external", plane.PeerURL())
		return h.startDaemons(ctx, plane.Daemons()...)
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
	if err := h.startDaemons(ctx, plane.Daemons()...); err != nil {
		return err
	}
	if err := h.awaitDaemons(ctx, plane.Daemons()...); err != nil {
		return err
	}
	if err := h.startAgent(ctx); err != nil {
		return err
	}
	return h.markControlPlane(ctx, conn)
}

func (h *host) joinEtcd(ctx context.Context, conn *kube.Conn, plane manifest.ControlPlane) error {
	h.say("etcd", "adding a member at %s", plane.PeerURL())
	member := etcdmember.Member{Programs: h.programs, Store: h.store(), Name: h.Node.Name, PeerURL: plane.PeerURL()}
	err := h.call(ctx, func(ctx context.Context) (err error) {
		member.Endpoints, err = h.etcdEndpoints(ctx, conn)
		return err
	})
	if err != nil {
		return err
	}
	// The manifest or unit is written only once the member is registered.
	if !h.runs(manifest.Etcd) {
		if h.has(filepath.Join(h.settings.Cluster.Etcd.Local.DataDir, "member")) {
			return fmt.Errorf("%s holds a member's data, but etcd's manifest or unit is gone: restore that file, or move the data away", h.settings.Cluster.Etcd.Local.DataDir)
		}
		initialCluster, err := member.Add(ctx)
		if err != nil {
			return err
		}
		if err := h.startDaemons(ctx, plane.Etcd(initialCluster)); err != nil {
			return err
		}
	}
	if err := member.Promote(ctx, h.Timeouts.Etcd.Duration); err != nil {
		return err
	}
	return h.startDaemons(ctx, plane.EtcdOps())
}

// etcdEndpoints returns those of the members whose pods the API lists. Units have no pods, but each runs beside an apiserver.
func (h *host) etcdEndpoints(ctx context.Context, conn *kube.Conn) (endpoints []string, err error) {
	if h.asUnits() {
		servers, err := APIServers(ctx, conn)
		for _, server := range servers {
			endpoints = append(endpoints, manifest.ControlPlane{Endpoint: server}.ClientURL())
		}
		return endpoints, err
	}
	pods, _, err := kube.For[corev1.Pod](conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=etcd,tier=control-plane"})
	for _, pod := range pods {
		if url := pod.Annotations[manifest.EtcdURLAnnotation]; url != "" {
			endpoints = append(endpoints, url)
		}
	}
	if err == nil && len(endpoints) == 0 {
		err = errors.New("the cluster lists no etcd pod")
	}
	return endpoints, err
}
