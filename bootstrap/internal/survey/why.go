package survey

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/why"
	"kermo.dev/staging/kube"
)

// Around reads what a trail from the target can lead to: its namespace, the cluster's nodes and
// volumes, and the namespaces of the webhooks and APIs that are in the way.
func Around(ctx context.Context, conn *kube.Conn, target why.Target) (*why.Snapshot, error) {
	r := newReader(ctx, conn, &why.Snapshot{})
	if err := r.clock(); err != nil {
		return nil, err
	}
	namespace := target.Namespace
	switch target.Kind.Resource {
	case "nodes":
		// Its pod network's agent may be in any namespace.
		each(r, "pods", kube.For[corev1.Pod](conn), func(pod *corev1.Pod) {
			if pod.Spec.NodeName == target.Name {
				r.Pods = append(r.Pods, pod)
			}
		})
	case "namespaces":
		namespace = target.Name
		// A tenant may often read its own namespace, but list none.
		ns, err := kube.For[corev1.Namespace](conn).Get(ctx, namespace)
		if err != nil {
			return nil, err
		}
		r.Namespaces = append(r.Namespaces, ns)
		if ns.DeletionTimestamp != nil {
			r.leftovers([]string{namespace})
		}
		fallthrough
	default:
		r.namespace(namespace)
	}
	list(r, "nodes", "", &r.Nodes)
	r.surroundings()
	r.wait()
	r.crashLogs(relevantFirst(r.Pods, target.Name))
	r.wait()

	// A first answer shows which webhooks and APIs are in the way. The caller meets its error again.
	draft, _ := why.Explain(r.Snapshot, target)
	var others []string
	follow := func(name string, service *why.ServiceRef) {
		if service != nil && slices.ContainsFunc(draft.Causes, func(c why.Cause) bool { return strings.Contains(c.Summary, " "+name+" ") }) {
			others = append(others, service.Namespace)
		}
	}
	for _, hook := range r.Webhooks {
		follow(hook.Name, hook.Service)
	}
	for _, api := range r.APIServices {
		follow(api.Name, api.Spec.Service)
	}
	slices.Sort(others)
	for _, other := range slices.Compact(others) {
		if other != namespace {
			r.namespace(other)
		}
	}
	r.wait()
	return r.Snapshot, ctx.Err()
}

// relevantFirst puts the pods that are named after the target first, so that theirs are among the logs that are read.
func relevantFirst(pods why.List[*corev1.Pod], name string) why.List[*corev1.Pod] {
	return append(pods.Where(func(p *corev1.Pod) bool { return strings.HasPrefix(p.Name, name) }), pods...)
}

func (r *reader) namespace(name string) {
	list(r, "pods", name, &r.Pods)
	list(r, "events", name, &r.Events)
	list(r, "replicasets", name, &r.ReplicaSets)
	list(r, "jobs", name, &r.Jobs)
	r.servicesAndOwners(name)
}

func (r *reader) servicesAndOwners(namespace string) {
	list(r, "services", namespace, &r.Services)
	list(r, "endpointslices", namespace, &r.Slices)
	list(r, "persistentvolumeclaims", namespace, &r.Claims)
	list(r, "deployments", namespace, &r.Deployments)
	list(r, "statefulsets", namespace, &r.StatefulSets)
	list(r, "daemonsets", namespace, &r.DaemonSets)
}

func (r *reader) surroundings() {
	list(r, "persistentvolumes", "", &r.Volumes)
	list(r, "storageclasses", "", &r.Classes)
	list(r, "leases", metav1.NamespaceSystem, &r.Leases)
	list(r, "leases", corev1.NamespaceNodeLease, &r.Leases)
	r.extensions()
}
