// Package statefulset keeps the numbered pods of StatefulSets, and their claims.
//
// A pod's name is its ordinal, so the apiserver itself keeps an ordinal from having two pods: a
// replacement is created only when its predecessor is gone, and no pod is ever deleted by force.
package statefulset

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/revision"
	"kermo.dev/controller-manager/internal/workload"
)

const revisionLabel = appsv1.StatefulSetRevisionLabel

type controller struct {
	pods      workload.Children[*corev1.Pod]
	revisions workload.Children[*appsv1.ControllerRevision]
	claims    cache.Of[*corev1.PersistentVolumeClaim]
}

// Setup makes c the controller of StatefulSets.
func Setup(c *loop.Controller) {
	c.AnnouncePods = true
	selectorOf := func(set *appsv1.StatefulSet) *metav1.LabelSelector { return set.Spec.Selector }
	ctl := controller{
		pods:      workload.ChildrenOf[*appsv1.StatefulSet, *corev1.Pod](c, selectorOf),
		revisions: workload.ChildrenOf[*appsv1.StatefulSet, *appsv1.ControllerRevision](c, selectorOf),
		claims:    loop.Read[*corev1.PersistentVolumeClaim](c),
	}
	sets := loop.For(c, ctl.plan)
	ctl.pods.OnChange(func(before, after *corev1.Pod) { // a stranger's pod may have held the name
		if after == nil {
			if name, _ := split(before.Name); sets.Get(before.Namespace, name) != nil {
				c.Enqueue(api.Named[*appsv1.StatefulSet](before.Namespace, name))
			}
		}
	})
	ctl.claims.OnEither(func(claim *corev1.PersistentVolumeClaim) {
		stem, _ := split(claim.Name)
		loop.EnqueueAll(c, sets.Filter(claim.Namespace, func(set *appsv1.StatefulSet) bool { return strings.HasSuffix(stem, "-"+set.Name) }))
	})
}

// split takes the ordinal off a name. The stem is empty if it has none.
func split(name string) (stem string, ordinal int) {
	i := strings.LastIndexByte(name, '-')
	ordinal, err := strconv.Atoi(name[i+1:])
	if i < 0 || err != nil || strconv.Itoa(ordinal) != name[i+1:] {
		return "", 0
	}
	return name[:i], ordinal
}

// pass is one plan for one StatefulSet.
type pass struct {
	controller
	*loop.Plan
	set             *appsv1.StatefulSet
	current, update *appsv1.ControllerRevision
	byOrdinal       map[int]*corev1.Pod
	// The set's ordinals are first to end-1. Those from updateFrom on are to have the update revision.
	first, end, updateFrom int
	ordered                bool
}

func (c controller) plan(p *loop.Plan, set *appsv1.StatefulSet) {
	pods, settled := c.pods.Claim(p, set, set.Spec.Selector, func(pod *corev1.Pod) bool {
		stem, _ := split(pod.Name)
		return stem == set.Name
	})
	if !settled {
		return
	}
	next := *set
	history := revision.Sync(p, c.revisions, revision.Owner{
		Object: set, Selector: set.Spec.Selector, Template: &set.Spec.Template,
		Collisions: cmp.Or(set.Status.CollisionCount, new(int32(0))), HashLabel: "controller.kubernetes.io/hash",
	})
	if history.Collided {
		next.Status.CollisionCount = revision.Collided(set.Status.CollisionCount)
		p.Status(set, &next)
	} else if history.Latest == nil && p.Refused != nil {
		next.Status.Conditions = withFailure(p, set.Status.Conditions)
		p.Status(set, &next)
	}
	if history.Latest == nil {
		return
	}

	s := &pass{controller: c, Plan: p, set: set, current: history.Latest, update: history.Latest, byOrdinal: map[int]*corev1.Pod{}}
	if i := slices.IndexFunc(history.All, func(r *appsv1.ControllerRevision) bool { return r.Name == set.Status.CurrentRevision }); i >= 0 {
		s.current = history.All[i]
	}
	if set.Spec.Ordinals != nil {
		s.first = int(set.Spec.Ordinals.Start)
	}
	s.end, s.updateFrom, s.ordered = s.first+int(*set.Spec.Replicas), s.first, set.Spec.PodManagementPolicy != appsv1.ParallelPodManagement
	if rolling := set.Spec.UpdateStrategy.RollingUpdate; rolling != nil && rolling.Partition != nil {
		s.updateFrom += int(*rolling.Partition)
	}
	used := map[string]bool{s.current.Name: true}
	for _, pod := range pods {
		_, ordinal := split(pod.Name)
		s.byOrdinal[ordinal], used[pod.Labels[revisionLabel]] = pod, true
	}

	if set.DeletionTimestamp == nil && s.ownClaims() && s.grow() && s.shrink() {
		s.roll()
	}
	if status := s.status(pods); p.Settled() {
		next.Status = status
		p.Status(set, &next)
		history.Prune(p, set.Spec.RevisionHistoryLimit, func(r *appsv1.ControllerRevision) bool { return used[r.Name] })
	}
}

func (s *pass) wanted(ordinal int) bool { return ordinal >= s.first && ordinal < s.end }

func (s *pass) healthy(pod *corev1.Pod) bool {
	return pod != nil && workload.Active(pod) && workload.Available(s.Plan, pod, s.set.Spec.MinReadySeconds)
}

// grow creates the missing pods, and reports whether the next step may be taken.
func (s *pass) grow() bool {
	missing := 0
	for ordinal := s.first; ordinal < s.end && missing < workload.Burst; ordinal++ {
		switch pod := s.byOrdinal[ordinal]; {
		case pod == nil:
			if missing++; s.provideClaims(ordinal, nil) {
				s.create(ordinal)
			}
		case pod.DeletionTimestamp != nil:
		case workload.Finished(pod):
			s.Delete(pod)
		case pod.Labels[appsv1.StatefulSetPodNameLabel] != pod.Name:
			next := pod.DeepCopy()
			next.Labels[appsv1.StatefulSetPodNameLabel], next.Labels[appsv1.PodIndexLabel] = pod.Name, strconv.Itoa(ordinal)
			s.Patch(pod, next)
		case pod.Status.Phase == corev1.PodPending:
			s.provideClaims(ordinal, pod)
		}
		if s.ordered && !s.healthy(s.byOrdinal[ordinal]) {
			return false
		}
	}
	return true
}

// shrink deletes the pods outside the set's ordinals, highest first, and reports whether the next step may be taken.
func (s *pass) shrink() bool {
	surplus := slices.DeleteFunc(slices.Sorted(maps.Keys(s.byOrdinal)), s.wanted)
	for _, ordinal := range slices.Backward(surplus) {
		if pod := s.byOrdinal[ordinal]; pod.DeletionTimestamp == nil {
			s.Delete(pod)
		}
		if s.ordered {
			return false
		}
	}
	return true
}

// roll replaces the highest outdated pod, once all above it are healthy.
func (s *pass) roll() {
	if s.set.Spec.UpdateStrategy.Type == appsv1.OnDeleteStatefulSetStrategyType {
		return
	}
	for ordinal := s.end - 1; ordinal >= s.updateFrom; ordinal-- {
		pod := s.byOrdinal[ordinal]
		if pod != nil && workload.Active(pod) && pod.Labels[revisionLabel] != s.update.Name {
			s.Delete(pod)
			return
		}
		if !s.healthy(pod) {
			return
		}
	}
}

func (s *pass) podName(ordinal int) string { return fmt.Sprintf("%s-%d", s.set.Name, ordinal) }

func (s *pass) create(ordinal int) {
	if holder := s.pods.Get(s.set.Namespace, s.podName(ordinal)); holder != nil && holder.DeletionTimestamp != nil {
		return
	}
	from := s.update
	if ordinal < s.updateFrom {
		from = s.current
	}
	template, err := revision.Template(from)
	if err != nil {
		s.Fail(err)
		return
	}
	pod := workload.NewPod(s.set, template)
	pod.Name = s.podName(ordinal)
	pod.Spec.Hostname, pod.Spec.Subdomain = pod.Name, s.set.Spec.ServiceName
	pod.Labels[revisionLabel], pod.Labels[appsv1.StatefulSetPodNameLabel], pod.Labels[appsv1.PodIndexLabel] = from.Name, pod.Name, strconv.Itoa(ordinal)
	pod.Spec.Volumes = s.volumes(ordinal, template.Spec.Volumes)
	s.Create(pod)
}

func (s *pass) status(pods []*corev1.Pod) appsv1.StatefulSetStatus {
	status := appsv1.StatefulSetStatus{
		ObservedGeneration: s.set.Generation, Replicas: int32(len(pods)), CurrentRevision: s.current.Name, UpdateRevision: s.update.Name,
		CollisionCount: cmp.Or(s.set.Status.CollisionCount, new(int32(0))),
	}
	for _, pod := range pods {
		if workload.Ready(pod) {
			status.ReadyReplicas++
		}
		if workload.Available(s.Plan, pod, s.set.Spec.MinReadySeconds) {
			status.AvailableReplicas++
		}
		if pod.DeletionTimestamp == nil && pod.Labels[revisionLabel] == s.current.Name {
			status.CurrentReplicas++
		}
		if pod.DeletionTimestamp == nil && pod.Labels[revisionLabel] == s.update.Name {
			status.UpdatedReplicas++
		}
	}
	if size := *s.set.Spec.Replicas; status.Replicas == size && status.UpdatedReplicas == size && status.ReadyReplicas == size {
		status.CurrentRevision, status.CurrentReplicas = status.UpdateRevision, size
	}
	status.Conditions = withFailure(s.Plan, s.set.Status.Conditions)
	return status
}

func withFailure(p *loop.Plan, conditions []appsv1.StatefulSetCondition) []appsv1.StatefulSetCondition {
	isFailure := func(c appsv1.StatefulSetCondition) bool { return c.Type == workload.ReplicaFailure }
	return workload.WithFailure(p, conditions, isFailure, func(reason, message string) appsv1.StatefulSetCondition {
		return appsv1.StatefulSetCondition{Type: workload.ReplicaFailure, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastTransitionTime: p.Time()}
	})
}
