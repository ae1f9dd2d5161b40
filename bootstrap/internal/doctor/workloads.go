package doctor

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/why"
)

const (
	longQueue = 100
	longItem  = 5 * time.Minute
	// maxExplained bounds the work for each kind of object in a large cluster that is badly broken.
	maxExplained = 500
)

func (e *exam) queues() {
	var deepest Sample
	for _, c := range e.measured(ControllerManager) {
		for _, queue := range c.After["workqueue_depth"] {
			name := queue.Labels["name"]
			if deepest.Labels == nil || queue.Value > deepest.Value {
				deepest = queue
			}
			before, running := c.Before.Sum("workqueue_depth", "name", name), seconds(c.After.Sum("workqueue_longest_running_processor_seconds", "name", name))
			if before >= longQueue && queue.Value > 0.9*before || running > longItem {
				e.find(Warning, "Queue", "the controller-manager's queue "+name+" is backed up", "Look for errors in its log, for slow webhooks, and at --kube-api-qps and its --concurrent flags.",
					fmt.Sprintf("it went from %.0f to %.0f items just now; the oldest in work has taken %s", before, queue.Value, running.Round(time.Second)))
			}
		}
	}
	for _, c := range e.measured(Scheduler) {
		before, after := c.Before.Sum("scheduler_pending_pods", "queue", "active"), c.After.Sum("scheduler_pending_pods", "queue", "active")
		if before >= longQueue && after > 0.9*before {
			e.find(Warning, "Queue", "the scheduler's queue is backed up", "Look for errors in its log, and for slow webhooks on bindings.", fmt.Sprintf("it went from %.0f to %.0f pods just now", before, after))
		}
	}
	if deepest.Value > 0 {
		e.state("Queues", "the longest is %s, with %.0f", deepest.Labels["name"], deepest.Value)
	} else if deepest.Labels != nil {
		e.state("Queues", "all empty")
	}
}

// troubles gathers the causes of many objects' trouble, to report each cause once.
type troubles struct{ system, tenants []why.Cause }

func (t *troubles) add(kind string, o metav1.Object, state string, causes []why.Cause) {
	name := o.GetName()
	if o.GetNamespace() != "" {
		name = o.GetNamespace() + "/" + name
	}
	for _, c := range causes {
		if c.Trail = append([]string{kind + " " + name + " " + state}, c.Trail...); o.GetNamespace() == metav1.NamespaceSystem {
			t.system = append(t.system, c)
		} else {
			t.tenants = append(t.tenants, c)
		}
	}
}

// reportAll leaves out what has been reported already, such as the node that the pods were on.
func (e *exam) reportAll(t troubles) {
	for i, causes := range [][]why.Cause{t.system, t.tenants} {
		for _, c := range why.Merge(causes) {
			if !c.Passing && !slices.ContainsFunc(e.report.Findings, func(f Finding) bool {
				return f.Reason == c.Reason && (f.Summary == c.Summary && (f.Severity == Fault || i == 1) || c.Reason == "NoLeader")
			}) {
				e.adopt([]Severity{Fault, Warning}[i], c)
			}
		}
	}
}

func (e *exam) overdue(since time.Time) bool { return e.Now.Sub(since) >= e.Patience }

// troubledSince is when a pod that is not ready last got worse.
func troubledSince(pod *corev1.Pod) time.Time {
	if pod.DeletionTimestamp != nil {
		return pod.DeletionTimestamp.Time
	}
	// A container that keeps crashing is ready for a moment each time.
	if slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running == nil && c.RestartCount > 2 }) {
		return pod.CreationTimestamp.Time
	}
	if i := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady }); i >= 0 {
		return pod.Status.Conditions[i].LastTransitionTime.Time
	}
	return pod.CreationTimestamp.Time
}

func (e *exam) pods() {
	if e.Unread["pods"] != nil {
		return
	}
	var t troubles
	var ready, pending, unready int
	for _, pod := range e.Pods {
		switch {
		case why.Finished(pod) && pod.DeletionTimestamp == nil:
			continue
		case why.Ready(pod):
			ready++
			continue
		case pod.Status.Phase == corev1.PodPending:
			pending++
		default:
			unready++
		}
		component := pod.Namespace == metav1.NamespaceSystem && slices.ContainsFunc(e.Components, func(c *Component) bool { return c.Pod == pod.Name })
		if !component && pending+unready <= maxExplained && e.overdue(troubledSince(pod)) {
			state, causes := e.Pod(pod)
			t.add("Pod", pod, state, causes)
		}
	}
	e.uncreated(&t)
	e.state("Pods", "%d ready, %d pending, %d not ready", ready, pending, unready)
	e.reportAll(t)
}

// uncreated finds the pods that cannot be created, which show only in a condition of their owner.
func (e *exam) uncreated(t *troubles) {
	explained := 0
	due := func(since metav1.Time) bool {
		explained++
		return explained <= maxExplained && e.overdue(since.Time)
	}
	own := func(kind string, o metav1.Object) func(string, []why.Cause) {
		return func(state string, causes []why.Cause) {
			t.add(kind, o, state, slices.DeleteFunc(causes, func(c why.Cause) bool { return len(c.Trail) > 0 }))
		}
	}
	for _, set := range e.ReplicaSets {
		if c := set.Status.Conditions; len(c) > 0 && due(c[0].LastTransitionTime) {
			own("ReplicaSet", set)(e.ReplicaSet(set))
		}
	}
	for _, set := range e.StatefulSets {
		if c := set.Status.Conditions; len(c) > 0 && due(c[0].LastTransitionTime) {
			own("StatefulSet", set)(e.StatefulSet(set))
		}
	}
	for _, set := range e.DaemonSets {
		if c := set.Status.Conditions; len(c) > 0 && due(c[0].LastTransitionTime) {
			own("DaemonSet", set)(e.DaemonSet(set))
		}
	}
	for _, job := range e.Jobs {
		if c := why.JobRefusal(job); c.Type != "" && due(c.LastTransitionTime) {
			own("Job", job)(e.Job(job))
		}
	}
}

func (e *exam) services() {
	if e.Unread["services"] != nil || e.Unread["endpointslices"] != nil {
		return
	}
	endpoints := e.Endpoints()
	var t troubles
	var empty []string
	for _, service := range e.Services {
		// A headless Service without a selector is often only a name.
		onlyName := service.Spec.ExternalName != "" || service.Spec.ClusterIP == corev1.ClusterIPNone && len(service.Spec.Selector) == 0
		if onlyName || endpoints[why.ServiceRef{Namespace: service.Namespace, Name: service.Name}] > 0 {
			continue
		}
		if empty = append(empty, service.Namespace+"/"+service.Name); len(empty) <= maxExplained && e.overdue(service.CreationTimestamp.Time) {
			state, causes := e.Service(service)
			t.add("Service", service, state, slices.DeleteFunc(causes, func(c why.Cause) bool {
				return c.Reason == "ScaledToZero" && service.Namespace != metav1.NamespaceSystem
			}))
		}
	}
	e.state("Services", "%d%s", len(e.Services), listed("; without endpoints: ", empty))
	e.reportAll(t)
}

func (e *exam) namespaces() {
	var t troubles
	for _, ns := range e.Namespaces {
		if ns.DeletionTimestamp != nil && e.overdue(ns.DeletionTimestamp.Time) {
			state, causes := e.Namespace(ns)
			t.add("Namespace", ns, state, causes)
		}
	}
	e.reportAll(t)
}

func (e *exam) proxies() {
	var fullest *Component
	var highest float64
	for _, c := range e.measured(Proxy) {
		if synced := c.After["kubeproxy_sync_proxy_rules_last_timestamp_seconds"]; len(synced) > 0 &&
			c.rise("kubeproxy_sync_proxy_rules_nftables_sync_failures_total")+c.rise("kubeproxy_sync_proxy_rules_iptables_restore_failures_total") > 0 {
			e.find(Fault, "ProxyRules", c.String()+" cannot write its rules", "Read its log: `kubectl -n kube-system logs "+c.Pod+"`.", "they were last right "+e.Ago(unixTime(synced[0].Value)))
		}
		entries, limit := c.After.Sum("kermo_proxy_conntrack_entries"), c.After.Sum("kermo_proxy_conntrack_entries_limit")
		if limit == 0 {
			continue
		}
		share := entries / limit
		if fullest == nil || share > highest {
			fullest, highest = c, share
		}
		const next = "Raise conntrack.maxPerCore in the proxy's configuration, or find the pod that opens the connections: `conntrack -L` on that node."
		if evidence := fmt.Sprintf("%.0f of %.0f entries are in use", entries, limit); share >= 0.95 {
			e.find(Fault, "Conntrack", "the conntrack table of "+c.Node+" is full, so new connections are dropped", next, evidence)
		} else if share >= 0.75 {
			e.find(Warning, "Conntrack", "the conntrack table of "+c.Node+" is filling up", next, evidence)
		}
	}
	if fullest != nil {
		e.state("Conntrack", "at most %.1f%% used, on %s", 100*highest, fullest.Node)
	}
}
