package netd

import (
	"context"
	"reflect"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/proxy/internal/policy"
	"kermo.dev/proxy/internal/routes"
	"kermo.dev/staging/kube"
)

// A view is what netd knows of the API. Pods and namespaces are watched only from the first NetworkPolicy on:
// until then no node needs to hear of every pod.
type view struct {
	nodes      *kube.Informer[corev1.Node]
	policies   *kube.Informer[networkingv1.NetworkPolicy]
	pods       *kube.Informer[corev1.Pod]
	namespaces *kube.Informer[corev1.Namespace]

	changed                     chan struct{}
	nodesChanged, policyChanged atomic.Bool
	watchingPods                bool
	running                     sync.WaitGroup
}

func newView(conn *kube.Conn) *view {
	v := &view{changed: make(chan struct{}, 1)}
	v.nodes = follow(conn, v, &v.nodesChanged, func(n *corev1.Node) {
		var labels map[string]string
		if value, excluded := n.Labels[corev1.LabelNodeExcludeBalancers]; excluded {
			labels = map[string]string{corev1.LabelNodeExcludeBalancers: value}
		}
		*n = corev1.Node{
			ObjectMeta: identity(n.ObjectMeta, labels),
			Spec:       corev1.NodeSpec{PodCIDR: n.Spec.PodCIDR, PodCIDRs: n.Spec.PodCIDRs},
			Status:     corev1.NodeStatus{Addresses: n.Status.Addresses},
		}
	})
	v.policies = follow(conn, v, &v.policyChanged, func(p *networkingv1.NetworkPolicy) { p.ObjectMeta = identity(p.ObjectMeta, nil) })
	v.namespaces = follow(conn, v, &v.policyChanged, func(n *corev1.Namespace) { n.ObjectMeta = identity(n.ObjectMeta, n.Labels) })
	v.pods = follow(conn, v, &v.policyChanged, func(p *corev1.Pod) {
		ports := policy.NamedPorts(p)
		*p = corev1.Pod{
			ObjectMeta: identity(p.ObjectMeta, p.Labels),
			Spec:       corev1.PodSpec{NodeName: p.Spec.NodeName, HostNetwork: p.Spec.HostNetwork},
			Status:     corev1.PodStatus{Phase: p.Status.Phase, PodIPs: p.Status.PodIPs},
		}
		if len(ports) > 0 {
			p.Spec.Containers = []corev1.Container{{Ports: ports}}
		}
	})
	v.nodesChanged.Store(true)
	return v
}

func identity(m metav1.ObjectMeta, labels map[string]string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Name, UID: m.UID, ResourceVersion: m.ResourceVersion,
		CreationTimestamp: m.CreationTimestamp, Labels: labels}
}

type object[T any] interface {
	*T
	metav1.Object
}

// follow returns an informer that raises flag when what trim keeps of an object changes.
func follow[T any, P object[T]](conn *kube.Conn, v *view, flag *atomic.Bool, trim func(*T)) *kube.Informer[T] {
	informer := kube.NewInformer(kube.For[T](conn), kube.InformerOptions[T]{Transform: trim})
	informer.OnChange(func(old, now *T) {
		if old != nil && now != nil {
			renumbered := *old
			P(&renumbered).SetResourceVersion(P(now).GetResourceVersion())
			if reflect.DeepEqual(&renumbered, now) {
				return
			}
		}
		v.raise(flag)
	})
	return informer
}

func (v *view) raise(flag *atomic.Bool) {
	flag.Store(true)
	select {
	case v.changed <- struct{}{}:
	default:
	}
}

// start returns once nodes and policies are known.
func (v *view) start(ctx context.Context) error {
	v.running.Go(func() { v.nodes.Run(ctx) })
	v.running.Go(func() { v.policies.Run(ctx) })
	return kube.WaitForSync(ctx, v.nodes, v.policies)
}

// cluster returns the input for compiling policies. While it is not complete the old rules must stay.
func (v *view) cluster(ctx context.Context, self routes.Node) (c policy.Cluster, complete bool) {
	c = policy.Cluster{NodeName: self.Name, PodRanges: self.PodRanges, Policies: v.policies.List()}
	if len(c.Policies) == 0 {
		return c, true
	}
	if !v.watchingPods {
		v.watchingPods = true
		v.running.Go(func() { v.pods.Run(ctx) })
		v.running.Go(func() { v.namespaces.Run(ctx) })
		v.running.Go(func() {
			if kube.WaitForSync(ctx, v.pods, v.namespaces) == nil {
				v.raise(&v.policyChanged)
			}
		})
	}
	if !v.pods.HasSynced() || !v.namespaces.HasSynced() {
		return c, false
	}
	c.Pods, c.Namespaces = v.pods.List(), v.namespaces.List()
	return c, true
}
