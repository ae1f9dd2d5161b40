// Package disruption works out how many pods each PodDisruptionBudget can spare. When it cannot tell, the answer is none.
package disruption

import (
	"fmt"
	"maps"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

// evictionTimeout is how long an eviction may take to delete its pod before it counts as called off.
const evictionTimeout = 2 * time.Minute

type budget = policyv1.PodDisruptionBudget

type controller struct {
	caches *cache.Set
	pods   cache.Labelled[*corev1.Pod]
}

// Setup makes c the controller of budgets. Its keys are budgets, and pods that are marked for disruption.
func Setup(c *loop.Controller) {
	budgets, pods := loop.Watch[*budget](c), loop.Read[*corev1.Pod](c)
	ctl := controller{c.Caches(), pods.ByLabel()}
	pods.OnEither(func(pod *corev1.Pod) {
		loop.EnqueueAll(c, budgets.Filter(pod.Namespace, func(b *budget) bool { return workload.Selects(b.Spec.Selector, pod) }))
		if pendingDisruption(pod) != nil {
			c.Enqueue(api.RefOf(pod))
		}
	})
	for _, owners := range []*cache.Store{
		loop.Read[*appsv1.Deployment](c).Store, loop.Read[*appsv1.ReplicaSet](c).Store,
		loop.Read[*appsv1.StatefulSet](c).Store, loop.Read[*corev1.ReplicationController](c).Store,
	} {
		owners.OnChange(func(before, after api.Object) {
			if before != nil && after != nil && sizeOf(before) != sizeOf(after) {
				loop.EnqueueAll(c, budgets.In(after.GetNamespace()))
			}
		})
	}
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Resource == pods.Store.Resource {
			planPod(p, pods.Get(key.Namespace, key.Name))
		} else if b := budgets.Get(key.Namespace, key.Name); b != nil {
			ctl.plan(p, b)
		}
	}
}

func pendingDisruption(pod *corev1.Pod) *corev1.PodCondition {
	if pod == nil || !workload.Active(pod) {
		return nil
	}
	if c := workload.Condition(pod, corev1.DisruptionTarget); c != nil && c.Status == corev1.ConditionTrue && c.Reason != corev1.PodReasonTerminationByKubelet {
		return c
	}
	return nil
}

// planPod takes the mark off a pod whose deletion never came, so that a later failure is not blamed on it.
func planPod(p *loop.Plan, pod *corev1.Pod) {
	if c := pendingDisruption(pod); c != nil && p.Due(c.LastTransitionTime.Add(evictionTimeout)) {
		p.Patch(pod, workload.WithCondition(pod, corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionFalse}, p.Time()), "status")
	}
}

func (c controller) plan(p *loop.Plan, b *budget) {
	next := b.DeepCopy()
	status := &next.Status
	condition := metav1.Condition{
		Type: policyv1.DisruptionAllowedCondition, Status: metav1.ConditionFalse, Reason: policyv1.InsufficientPodsReason,
		ObservedGeneration: b.Generation, LastTransitionTime: p.Time(),
	}
	if err := c.tally(p, b, status); err != nil {
		p.Fail(err)
		status.DisruptionsAllowed, condition.Reason, condition.Message = 0, policyv1.SyncFailedReason, err.Error()
	} else if status.DisruptionsAllowed > 0 {
		condition.Status, condition.Reason = metav1.ConditionTrue, policyv1.SufficientPodsReason
	}
	meta.SetStatusCondition(&status.Conditions, condition)
	p.Status(b, next)
}

func (c controller) tally(p *loop.Plan, b *budget, status *policyv1.PodDisruptionBudgetStatus) error {
	selector, err := metav1.LabelSelectorAsSelector(b.Spec.Selector)
	if err != nil {
		return fmt.Errorf("spec.selector: %w", err)
	}
	pods := c.pods.Select(b.Namespace, selector)
	expected, least, most := len(pods), b.Spec.MinAvailable, b.Spec.MaxUnavailable
	if most != nil || least != nil && least.Type == intstr.String {
		if expected, err = c.expected(p, pods); err != nil {
			return err
		}
	}
	var desired int
	if most != nil {
		desired, err = intstr.GetScaledValueFromIntOrPercent(most, expected, true)
		desired = max(expected-desired, 0)
	} else if least != nil {
		desired, err = intstr.GetScaledValueFromIntOrPercent(least, expected, true)
	}

	// The apiserver lists the pods that it has let an eviction through for, which the cache may yet show as healthy.
	evicted := map[string]bool{}
	status.CurrentHealthy = 0
	for _, pod := range workload.Where(pods, workload.Active) {
		if at, ok := status.DisruptedPods[pod.Name]; ok && !p.Due(at.Add(evictionTimeout)) {
			evicted[pod.Name] = true
		} else if workload.Ready(pod) {
			status.CurrentHealthy++
		}
	}
	maps.DeleteFunc(status.DisruptedPods, func(name string, _ metav1.Time) bool { return !evicted[name] })
	status.ObservedGeneration, status.ExpectedPods, status.DesiredHealthy, status.DisruptionsAllowed = b.Generation, int32(expected), int32(desired), 0
	if expected > 0 {
		status.DisruptionsAllowed = max(status.CurrentHealthy-status.DesiredHealthy, 0)
	}
	return err
}

// expected sums the sizes of the pods' owners.
func (c controller) expected(p *loop.Plan, pods []*corev1.Pod) (total int, _ error) {
	visited := map[types.UID]bool{}
	for _, pod := range pods {
		owner := metav1.GetControllerOfNoCopy(pod)
		if owner == nil {
			p.Warn("UnmanagedPods", "Pod %s has no controller, so it adds nothing to the expected number", pod.Name)
			continue
		}
		if set, ok := c.cached(pod.Namespace, owner).(*appsv1.ReplicaSet); ok && api.ResourceFor[*appsv1.Deployment]().Owns(metav1.GetControllerOfNoCopy(set)) {
			owner = metav1.GetControllerOfNoCopy(set)
		}
		if visited[owner.UID] {
			continue
		}
		visited[owner.UID] = true
		size := sizeOf(c.cached(pod.Namespace, owner))
		if size < 0 {
			scale, _, err := workload.ReadScale(p, c.caches, api.OwnerKind(owner), pod.Namespace, owner.Name)
			if err != nil {
				return 0, fmt.Errorf("the owner of pod %s: %w", pod.Name, err)
			}
			size = scale.Spec.Replicas
		}
		total += int(size)
	}
	return total, nil
}

func (c controller) cached(namespace string, owner *metav1.OwnerReference) api.Object {
	for _, resource := range api.Builtin {
		if store := c.caches.Store(resource.GroupResource()); store != nil && resource.Owns(owner) {
			if obj := store.Get(namespace, owner.Name); obj != nil && obj.GetUID() == owner.UID {
				return obj
			}
		}
	}
	return nil
}

// sizeOf returns spec.replicas, or -1 for what has none.
func sizeOf(owner api.Object) int32 {
	switch owner := owner.(type) {
	case *appsv1.Deployment:
		return *owner.Spec.Replicas
	case *appsv1.ReplicaSet:
		return *owner.Spec.Replicas
	case *appsv1.StatefulSet:
		return *owner.Spec.Replicas
	case *corev1.ReplicationController:
		return *owner.Spec.Replicas
	}
	return -1
}
