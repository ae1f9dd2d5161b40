package local

import (
	"context"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/local/machine"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/setup"
	"kermo.dev/staging/kube"
)

const readyTimeout = 4 * time.Minute

// A check says what is not ready yet.
type check func(context.Context, *kube.Conn) error

// await uses the node's own admin.conf: the user may have pointed DIR/kubeconfig at someone else.
func (c *Cluster) await(ctx context.Context, checks ...check) error {
	conn, err := kube.Connect(c.onDisk(c.nodes()[0], layout.AdminKubeconfig), c.server())
	if err != nil {
		return err
	}
	err = retry.Until(ctx, readyTimeout, func(ctx context.Context) error {
		for _, check := range checks {
			if err := check(ctx, conn); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("the cluster is not ready: %w", err)
	}
	return nil
}

func (c *Cluster) awaitReady(ctx context.Context) error {
	fmt.Fprintln(c.out, "waiting for the nodes and the add-ons")
	// In this order, the first complaint is nearest to the cause: a node is not Ready without netd.
	if err := c.await(ctx, apiReady, daemonSetsReady, c.nodesReady); err != nil {
		return err
	}
	if err := c.addDNS(ctx); err != nil {
		return err
	}
	return c.await(ctx, dnsReady, takesPods)
}

func apiReady(ctx context.Context, conn *kube.Conn) error {
	_, err := conn.GetRaw(ctx, "/readyz")
	return err
}

func (c *Cluster) nodesReady(ctx context.Context, conn *kube.Conn) error {
	for _, n := range c.nodes() {
		node, err := kube.For[corev1.Node](conn).Get(ctx, n.name)
		if err != nil {
			return err
		}
		if err := c.reportIsCurrent(n, node); err != nil {
			return err
		}
		if !setup.NodeReady(node) {
			return fmt.Errorf("%s is not Ready: `kubectl describe node %[1]s` says why", n.name)
		}
		// A pod placed before this taint has gone from every node would crowd onto the others.
		if slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Key == corev1.TaintNodeNotReady || taint.Key == corev1.TaintNodeUnreachable
		}) {
			return fmt.Errorf("%s is Ready, but the controller-manager has not lifted its taint", n.name)
		}
	}
	return nil
}

// After a power cut, a Node goes on saying Ready until its kubelet or the controller-manager corrects it.
func (c *Cluster) reportIsCurrent(n node, reported *corev1.Node) error {
	pid, err := c.initOf(n)
	if err != nil {
		return retry.Final(err)
	}
	boot, err := machine.BootID(pid)
	if err == nil && reported.Status.NodeInfo.BootID != boot {
		err = fmt.Errorf("the kubelet of %s has not reported since the node started", n.name)
	}
	return err
}

func daemonSetsReady(ctx context.Context, conn *kube.Conn) error {
	pods, _, err := kube.For[corev1.Pod](conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "k8s-app in (kube-proxy,kermo-netd)"})
	if err != nil {
		return err
	}
	for _, pod := range pods {
		for _, container := range pod.Status.ContainerStatuses {
			if waiting := container.State.Waiting; waiting != nil {
				return fmt.Errorf("the pod %s on %s is waiting: %s %s", pod.Name, pod.Spec.NodeName, waiting.Reason, waiting.Message)
			}
		}
		if pod.Status.Phase != corev1.PodRunning {
			return fmt.Errorf("the pod %s is %s", pod.Name, pod.Status.Phase)
		}
	}
	return nil
}

func dnsReady(ctx context.Context, conn *kube.Conn) error {
	deployments, _, err := kube.For[appsv1.Deployment](conn).In(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "k8s-app=kube-dns"})
	for _, dns := range deployments {
		if dns.Status.AvailableReplicas < *dns.Spec.Replicas {
			return fmt.Errorf("%d of the %d pods of %s are available", dns.Status.AvailableReplicas, *dns.Spec.Replicas, dns.Name)
		}
	}
	return err
}

func takesPods(ctx context.Context, conn *kube.Conn) error {
	_, err := kube.For[corev1.ServiceAccount](conn).In(metav1.NamespaceDefault).Get(ctx, "default")
	return err
}
