package survey

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"kermo.dev/bootstrap/internal/doctor"
	"kermo.dev/bootstrap/internal/why"
	"kermo.dev/staging/kube"
)

const (
	maxTerminating = 5
	// pulse is how often a survey checks that the API still serves.
	pulse = time.Second
)

// Options shape a survey for doctor.
type Options struct {
	// Window is the time between the two readings of each daemon's metrics.
	Window   time.Duration
	Patience time.Duration
	// Nodes is how many nodes' kubelets and proxies are asked.
	Nodes int
}

// Cluster looks at the whole cluster through its API, and at this host if it is one of its nodes.
// configErr is why there is no config.
func Cluster(ctx context.Context, config *rest.Config, configErr error, o Options) *doctor.Snapshot {
	s := &doctor.Snapshot{Patience: o.Patience, APIError: configErr}
	s.Now = time.Now()
	var conn *kube.Conn
	if configErr == nil {
		s.Server = config.Host
		if s.APIError = rest.LoadTLSFiles(config); s.APIError == nil {
			conn, s.APIError = kube.NewConn(config)
		}
		if pair, err := tls.X509KeyPair(config.CertData, config.KeyData); err == nil {
			own := certificate("in your kubeconfig", pair.Leaf)
			own.Own = true
			s.Certificates = append(s.Certificates, own)
		}
	}
	host := thisHost(config)
	if host != nil {
		s.Certificates = append(s.Certificates, host.certificates()...)
	}
	if s.APIError == nil {
		// On a copy: what was read of an API that then failed would pass for the whole.
		whole := *s
		s.APIError = whileServed(ctx, conn, func(ctx context.Context) error { return throughAPI(ctx, config, conn, &whole, o) })
		if s.APIError == nil {
			return &whole
		}
	}
	probes := host.probes(config)
	if conn != nil && !slices.ContainsFunc(probes, func(p *probe) bool { return p.Kind == doctor.APIServer }) {
		probes = append(probes, throughKubeconfig(config, true))
	}
	newReader(ctx, conn, &s.Snapshot).measure(s, probes, 0)
	host.addLogs(s.Components)
	return s
}

func throughAPI(ctx context.Context, config *rest.Config, conn *kube.Conn, s *doctor.Snapshot, o Options) error {
	r := newReader(ctx, conn, &s.Snapshot)
	if err := r.clock(); err != nil {
		return err
	}
	r.everything()
	if err := r.Unread["nodes"]; err != nil { // no component can be found without them
		return err
	}
	r.measure(s, r.probes(config, s, o.Nodes), o.Window)
	for _, c := range s.Components {
		if c.After.Sum("kermo_etcd_ops_task_failing") > 0 {
			r.start(callTimeout, func(ctx context.Context) {
				c.Log = r.log(ctx, why.Container{Namespace: metav1.NamespaceSystem, Pod: c.Pod}, false)
			})
		}
	}
	r.wait()
	return nil
}

// whileServed runs work if the API serves, and ends it if that stops. Each of its lists would otherwise
// wait out a limit that is meant for a large cluster.
func whileServed(ctx context.Context, conn *kube.Conn, work func(context.Context) error) error {
	if err := serves(ctx, conn); err != nil {
		return err
	}
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	watcher.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pulse):
			}
			// One failure may be a single apiserver's, behind a balancer.
			if serves(ctx, conn) != nil {
				if err := serves(ctx, conn); err != nil {
					lose(err)
				}
			}
		}
	})
	err := work(ctx)
	return cmp.Or(context.Cause(ctx), err)
}

// serves reads one node, which takes both the caller's rights and etcd.
func serves(ctx context.Context, conn *kube.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	_, _, err := kube.For[corev1.Node](conn).List(ctx, metav1.ListOptions{Limit: 1})
	return err
}

// everything keeps of healthy objects only what the Services' checks need, so that a large cluster fits.
func (r *reader) everything() {
	healthy := map[types.UID]bool{}
	r.surroundings()
	r.servicesAndOwners("")
	list(r, "nodes", "", &r.Nodes)
	list(r, "namespaces", "", &r.Namespaces)
	each(r, "replicasets", kube.For[appsv1.ReplicaSet](r.conn), func(set *appsv1.ReplicaSet) {
		if set.Status.ReadyReplicas < ptr.Deref(set.Spec.Replicas, 1) {
			r.ReplicaSets = append(r.ReplicaSets, set)
		}
	})
	each(r, "jobs", kube.For[batchv1.Job](r.conn), func(job *batchv1.Job) {
		if why.JobRefusal(job).Type != "" {
			r.Jobs = append(r.Jobs, job)
		}
	})
	each(r, "pods", kube.For[corev1.Pod](r.conn), func(pod *corev1.Pod) {
		if (why.Ready(pod) || why.Finished(pod) && pod.DeletionTimestamp == nil) && pod.Namespace != metav1.NamespaceSystem {
			healthy[pod.UID] = true
			pod.ManagedFields, pod.Annotations, pod.Status = nil, nil, corev1.PodStatus{Phase: pod.Status.Phase, Conditions: pod.Status.Conditions}
			for i, c := range pod.Spec.Containers {
				pod.Spec.Containers[i] = corev1.Container{Name: c.Name, Ports: c.Ports}
			}
		}
		r.Pods = append(r.Pods, pod)
	})
	r.wait()
	each(r, "events", kube.For[corev1.Event](r.conn), func(e *corev1.Event) {
		if !healthy[e.InvolvedObject.UID] {
			e.ManagedFields = nil
			r.Events = append(r.Events, e)
		}
	})
	r.crashLogs(r.Pods.Where(func(p *corev1.Pod) bool { return !why.Ready(p) }))
	r.wait()
	var terminating []string
	for _, ns := range r.Namespaces {
		if ns.DeletionTimestamp != nil && len(terminating) < maxTerminating {
			terminating = append(terminating, ns.Name)
		}
	}
	r.leftovers(terminating)
}

// probes finds the components by their pods.
func (r *reader) probes(config *rest.Config, s *doctor.Snapshot, maxNodes int) (probes []*probe) {
	system := r.Pods.Where(func(p *corev1.Pod) bool { return p.Namespace == metav1.NamespaceSystem && p.Spec.HostNetwork })
	// Any kubelet can create a mirror pod with any label, but cannot give its node this one. So the
	// caller's credentials go to no daemon of a worker.
	planes := r.Nodes.Where(func(n *corev1.Node) bool {
		_, labelled := n.Labels["node-role.kubernetes.io/control-plane"]
		return labelled
	})
	for _, kind := range doctor.ControlPlane {
		var found []*probe
		anywhere := false
		for _, node := range planes {
			p := &probe{Component: &doctor.Component{Kind: kind, Node: node.Name, Absent: "the other control-plane nodes have its pod, and this one has none"}}
			if pod := system.Get(metav1.NamespaceSystem, kind+"-"+node.Name); pod != nil {
				p, anywhere = throughPod(config, kind, pod), true
			}
			found = append(found, p)
		}
		if anywhere {
			probes = append(probes, found...)
		} else if kind == doctor.APIServer {
			probes = append(probes, throughKubeconfig(config, false))
		} else if kind != doctor.EtcdOps {
			s.Notes = append(s.Notes, "no static pod of "+kind+" was found, so its metrics were not read")
		}
	}
	asked := map[string]bool{}
	for _, node := range r.Nodes {
		p := &probe{Component: &doctor.Component{Kind: doctor.Kubelet, Node: node.Name}}
		if len(asked) < maxNodes {
			asked[node.Name] = true
			p.get = func(ctx context.Context, path string) ([]byte, error) {
				return r.conn.GetRaw(ctx, "/api/v1/nodes/"+node.Name+"/proxy"+path)
			}
		}
		probes = append(probes, p)
	}
	if len(asked) < len(r.Nodes) {
		s.Notes = append(s.Notes, fmt.Sprintf("the kubelets and proxies of only %d nodes were asked: see --nodes", len(asked)))
	}
	for _, pod := range system {
		if kind := pod.Labels["k8s-app"]; (kind == doctor.Proxy || kind == doctor.Netd) && pod.DeletionTimestamp == nil && pod.Spec.NodeName != "" {
			p := throughPod(config, kind, pod)
			if !asked[p.Node] {
				p.get = nil
			}
			probes = append(probes, p)
		}
	}
	return probes
}
