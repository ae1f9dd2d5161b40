// Package daemonset runs one pod of each DaemonSet on every node that it fits, and rolls new templates out.
package daemonset

import (
	"maps"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/revision"
	"kermo.dev/controller-manager/internal/workload"
)

const (
	hashLabel       = appsv1.DefaultDaemonSetUniqueLabelKey
	generationLabel = "pod-template-generation"
	// shortestLife bounds the churn when a kubelet rejects every pod that it is given.
	shortestLife = 10 * time.Second
)

type controller struct {
	pods      workload.Children[*corev1.Pod]
	revisions workload.Children[*appsv1.ControllerRevision]
	nodes     cache.Of[*corev1.Node]
}

// Setup makes c the controller of DaemonSets.
func Setup(c *loop.Controller) {
	c.AnnouncePods = true
	selectorOf := func(ds *appsv1.DaemonSet) *metav1.LabelSelector { return ds.Spec.Selector }
	ctl := controller{
		pods:      workload.ChildrenOf[*appsv1.DaemonSet, *corev1.Pod](c, selectorOf),
		revisions: workload.ChildrenOf[*appsv1.DaemonSet, *appsv1.ControllerRevision](c, selectorOf),
		nodes:     loop.Read[*corev1.Node](c),
	}
	sets := loop.For(c, ctl.plan)
	sameTaint := func(a, b corev1.Taint) bool { return a.MatchTaint(&b) && a.Value == b.Value }
	ctl.nodes.OnChange(func(before, after *corev1.Node) {
		if before == nil || after == nil || !maps.Equal(before.Labels, after.Labels) || !slices.EqualFunc(before.Spec.Taints, after.Spec.Taints, sameTaint) {
			loop.EnqueueAll(c, sets.All())
		}
	})
}

// pass is one plan for one DaemonSet.
type pass struct {
	*loop.Plan
	ds       *appsv1.DaemonSet
	template *corev1.PodTemplateSpec
	hash     string
	status   appsv1.DaemonSetStatus

	rolling            bool
	surge, unavailable int // what is left of the rollout's limits
	// outdated holds the available old pods that are replaced as far as the limits allow.
	outdated []*corev1.Pod
	writes   int
}

func (c controller) plan(p *loop.Plan, ds *appsv1.DaemonSet) {
	pods, settled := c.pods.Claim(p, ds, ds.Spec.Selector, nil)
	if !settled || ds.DeletionTimestamp != nil {
		return
	}
	next := *ds
	history := revision.Sync(p, c.revisions, revision.Owner{
		Object: ds, Selector: ds.Spec.Selector, Template: &ds.Spec.Template, Collisions: ds.Status.CollisionCount, HashLabel: hashLabel,
	})
	if history.Collided {
		next.Status.CollisionCount = revision.Collided(ds.Status.CollisionCount)
		p.Status(ds, &next)
	} else if history.Latest == nil && p.Refused != nil {
		next.Status.Conditions = withFailure(p, ds.Status.Conditions)
		p.Status(ds, &next)
	}
	if history.Latest == nil {
		return
	}

	s := &pass{Plan: p, ds: ds, template: withDaemonTolerations(&ds.Spec.Template), hash: history.Latest.Labels[hashLabel]}
	byNode, used := map[string][]*corev1.Pod{}, map[string]bool{}
	for _, pod := range pods {
		if used[pod.Labels[hashLabel]] = true; pod.DeletionTimestamp == nil || !workload.Finished(pod) {
			byNode[nodeOf(pod)] = append(byNode[nodeOf(pod)], pod)
		}
	}
	fits := newFit(&s.template.Spec)
	var wanted []string
	for _, node := range c.nodes.All() {
		start, stay := fits(node)
		if start {
			wanted = append(wanted, node.Name)
			continue
		}
		if len(byNode[node.Name]) > 0 {
			s.status.NumberMisscheduled++
		}
		s.leave(byNode[node.Name], stay)
	}
	for _, pod := range pods { // the pod collector sees to those that were bound
		if pod.Spec.NodeName == "" && c.nodes.Get("", nodeOf(pod)) == nil {
			s.delete(pod)
		}
	}
	s.serve(wanted, byNode)

	if p.Settled() {
		s.status.ObservedGeneration, s.status.CollisionCount = ds.Generation, ds.Status.CollisionCount
		s.status.Conditions = withFailure(p, ds.Status.Conditions)
		next.Status = s.status
		p.Status(ds, &next)
		history.Prune(p, ds.Spec.RevisionHistoryLimit, func(r *appsv1.ControllerRevision) bool { return used[r.Labels[hashLabel]] })
	}
}

// leave handles a node that gets no new pod. If stay is set, one that is already running may remain.
func (s *pass) leave(pods []*corev1.Pod, stay bool) {
	for _, pod := range pods {
		if !stay || workload.Finished(pod) {
			s.delete(pod)
		}
	}
}

// serve handles the nodes that should each have a pod.
func (s *pass) serve(nodes []string, byNode map[string][]*corev1.Pod) {
	strategy := s.ds.Spec.UpdateStrategy
	if s.rolling = strategy.Type == appsv1.RollingUpdateDaemonSetStrategyType && strategy.RollingUpdate != nil; s.rolling {
		// The apiserver has checked both values; one that is absent counts as 0.
		s.surge, _ = intstr.GetScaledValueFromIntOrPercent(strategy.RollingUpdate.MaxSurge, len(nodes), true)
		s.unavailable, _ = intstr.GetScaledValueFromIntOrPercent(strategy.RollingUpdate.MaxUnavailable, len(nodes), true)
	}
	surging := s.surge > 0
	for _, node := range nodes {
		pods := byNode[node]
		slices.SortStableFunc(pods, func(a, b *corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
		s.count(pods)
		for _, pod := range workload.Where(pods, workload.Finished) {
			if s.Due(pod.CreationTimestamp.Add(shortestLife)) {
				s.Warn("FailedDaemonPod", "Pod %s on node %s has ended, and is replaced", pod.Name, node)
				s.delete(pod)
			}
		}
		if surging {
			s.serveWithSurge(node, pods)
		} else {
			s.serveInPlace(node, pods)
		}
	}
	for i, pod := range s.outdated {
		if surging && i < s.surge {
			s.create(nodeOf(pod))
		} else if !surging && i < s.unavailable {
			s.delete(pod)
		}
	}
}

// serveInPlace starts a node's new pod only when its old one is gone.
func (s *pass) serveInPlace(node string, pods []*corev1.Pod) {
	if len(pods) == 0 {
		s.create(node)
	}
	pod := s.keepFirst(workload.Where(pods, workload.Active))
	available := pod != nil && s.available(pod)
	if !available {
		s.unavailable--
	}
	switch {
	case pod == nil || s.updated(pod) || !s.rolling:
	case available:
		s.outdated = append(s.outdated, pod)
	default: // it goes beyond the limit only because it is down, which must still be so
		s.Delete(pod, loop.Unchanged)
	}
}

// serveWithSurge stops a node's old pod only when its new one is available.
func (s *pass) serveWithSurge(node string, pods []*corev1.Pod) {
	live := workload.Where(pods, workload.Active)
	fresh := s.keepFirst(workload.Where(live, s.updated))
	old := s.keepFirst(workload.Where(live, func(pod *corev1.Pod) bool { return !s.updated(pod) }))
	switch {
	case fresh == nil && len(live) > 1: // an earlier surge, which counts until its extra pod has been deleted
		s.surge--
	case fresh == nil && slices.ContainsFunc(pods, workload.Finished):
	case fresh == nil && (old == nil || !s.available(old)):
		s.create(node)
	case fresh == nil:
		s.outdated = append(s.outdated, old)
	case old != nil:
		s.surge--
		if s.available(fresh) || !workload.Ready(old) {
			s.Delete(old, loop.Unchanged)
		}
	}
}

// keepFirst deletes all but one of the pods, and returns that one: the oldest, or the oldest that is ready.
func (s *pass) keepFirst(pods []*corev1.Pod) *corev1.Pod {
	if len(pods) == 0 {
		return nil
	}
	keep := pods[max(slices.IndexFunc(pods, workload.Ready), 0)]
	for _, pod := range pods {
		if pod != keep {
			s.Delete(pod, loop.Unchanged) // it may since have become the only one that is ready
		}
	}
	return keep
}

func (s *pass) available(pod *corev1.Pod) bool {
	return workload.Available(s.Plan, pod, s.ds.Spec.MinReadySeconds)
}

func (s *pass) updated(pod *corev1.Pod) bool {
	generation := s.ds.Annotations[appsv1.DeprecatedTemplateGeneration]
	return pod.Labels[hashLabel] == s.hash || generation != "" && pod.Labels[generationLabel] == generation
}

// count adds a node that should have a pod to the status. Its oldest pod stands for it.
func (s *pass) count(pods []*corev1.Pod) {
	s.status.DesiredNumberScheduled++
	if len(pods) > 0 {
		s.status.CurrentNumberScheduled++
		if workload.Ready(pods[0]) {
			s.status.NumberReady++
		}
		if s.available(pods[0]) {
			s.status.NumberAvailable++
		}
		if s.updated(pods[0]) {
			s.status.UpdatedNumberScheduled++
		}
	}
	s.status.NumberUnavailable = s.status.DesiredNumberScheduled - s.status.NumberAvailable
}

func (s *pass) create(node string) {
	if s.writes++; s.writes > workload.Burst {
		return
	}
	pod := workload.NewPod(s.ds, s.template)
	pod.Labels[hashLabel] = s.hash
	if generation := s.ds.Annotations[appsv1.DeprecatedTemplateGeneration]; generation != "" {
		pod.Labels[generationLabel] = generation
	}
	pod.Spec.Affinity = pinnedTo(node, pod.Spec.Affinity)
	s.Create(pod)
}

func (s *pass) delete(pod *corev1.Pod) {
	if pod.DeletionTimestamp == nil {
		s.Delete(pod)
	}
}

func withFailure(p *loop.Plan, conditions []appsv1.DaemonSetCondition) []appsv1.DaemonSetCondition {
	isFailure := func(c appsv1.DaemonSetCondition) bool { return c.Type == workload.ReplicaFailure }
	return workload.WithFailure(p, conditions, isFailure, func(reason, message string) appsv1.DaemonSetCondition {
		return appsv1.DaemonSetCondition{Type: workload.ReplicaFailure, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastTransitionTime: p.Time()}
	})
}
