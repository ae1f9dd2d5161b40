package live

import (
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/scheduler/internal/core"
)

const (
	// fenceTime bounds how long a new leader puts off scheduling, once it has listed the pods to fence.
	fenceTime  = 30 * time.Second
	fenceTries = 3
)

// fence changes an unbound pod, so that no binding for the given version of it can land any more. It
// fails with a conflict if the pod has changed already. An empty message keeps the one that the pod has.
func (s *Scheduler) fence(ctx context.Context, pod *corev1.Pod, message string) error {
	var old corev1.PodCondition
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			old = c
		}
	}
	now := metav1.Now().Rfc3339Copy()
	if now.Equal(&old.LastProbeTime) { // a write that changes nothing makes no new version
		now.Time = now.Add(time.Second)
	}
	condition := object{"type": corev1.PodScheduled, "status": corev1.ConditionFalse, "lastProbeTime": now}
	if old.Type == "" {
		condition["lastTransitionTime"] = now
		condition["reason"], condition["message"] = corev1.PodReasonSchedulerError, "the scheduler was replaced, and the new one has yet to try this pod"
	}
	if message != "" {
		condition["reason"], condition["message"] = corev1.PodReasonSchedulerError, message
	}
	ref := core.Ref{Namespace: pod.Namespace, Name: pod.Name}
	return s.patchStatus(ctx, ref, object{"resourceVersion": pod.ResourceVersion}, object{"conditions": []object{condition}})
}

// fenceLastLeader makes every binding that an earlier leader sent either land now or fail. It gives
// up on pods that cannot be written to, as they must not hold up all the others.
func (s *Scheduler) fenceLastLeader(ctx context.Context) {
	pods := s.listToFence(ctx)
	limited, cancel := context.WithTimeout(ctx, fenceTime)
	defer cancel()
	var group errgroup.Group
	var missed atomic.Int64
	group.SetLimit(maxCalls)
	for _, pod := range pods {
		group.Go(func() error {
			for try := 1; ; try++ {
				err := s.fence(limited, pod, "")
				if err == nil || movedOn(err) {
					return nil
				}
				if try == fenceTries || !sleep(limited, 200*time.Millisecond) {
					missed.Add(1)
					return err
				}
			}
		})
	}
	if err := group.Wait(); err != nil && ctx.Err() == nil {
		s.log.Warn("cannot rule out late bindings from the last leader; one could overfill a node", zap.Int64("pods", missed.Load()), zap.Error(err))
	}
}

// listToFence tries until it succeeds or ctx ends: nothing can be scheduled without a list anyway.
func (s *Scheduler) listToFence(ctx context.Context) []*corev1.Pod {
	for {
		var pods []*corev1.Pod
		_, err := s.pods.Each(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=," + UnfinishedPods.FieldSelector}, func(pod *corev1.Pod) {
			if s.core.NeedsFence(pod) {
				pods = append(pods, &corev1.Pod{
					ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, ResourceVersion: pod.ResourceVersion},
					Status:     corev1.PodStatus{Conditions: pod.Status.Conditions},
				})
			}
		})
		if err == nil {
			return pods
		}
		if !sleep(ctx, time.Second) {
			return nil
		}
		s.log.Warn("cannot list the pending pods; retrying", zap.Error(err))
	}
}
