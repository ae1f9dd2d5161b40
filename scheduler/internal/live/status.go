package live

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/scheduler/internal/core"
)

// object is a part of a patch.
type object = map[string]any

func (s *Scheduler) patchStatus(ctx context.Context, pod core.Ref, metadata, status object) error {
	patch, err := json.Marshal(object{"metadata": metadata, "status": status})
	if err == nil {
		_, err = s.pods.In(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, "status")
	}
	return err
}

// movedOn reports whether a write failed because its pod is no longer the one that it was meant for.
func movedOn(err error) bool { return apierrors.IsNotFound(err) || apierrors.IsConflict(err) }

// report writes why pods have no node, until ctx ends.
func (s *Scheduler) report(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.reports:
		}
		var r core.Report
		var ok bool
		if s.with(func(c *core.Core) { r, ok = c.NextReport() }); !ok {
			continue
		}
		condition := object{"type": corev1.PodScheduled, "status": corev1.ConditionFalse, "reason": r.Reason, "message": r.Message}
		if r.First {
			condition["lastTransitionTime"] = metav1.Now()
		}
		status := object{"conditions": []object{condition}, "nominatedNodeName": nil}
		if r.Nominated != "" {
			status["nominatedNodeName"] = r.Nominated
		}
		err := s.patchStatus(ctx, r.Pod, object{"resourceVersion": r.ResourceVersion}, status)
		if err != nil && !movedOn(err) && sleep(ctx, time.Second) {
			s.log.Warn("cannot write why a pod is pending; retrying", zap.String("namespace", r.Pod.Namespace), zap.String("pod", r.Pod.Name), zap.Error(err))
			s.with(func(c *core.Core) { c.Unreported(r.Pod) })
		}
	}
}

// evict deletes the victims of a preemption. It is given a place among the calls, and gives it up.
func (s *Scheduler) evict(ctx context.Context, d core.Decision) {
	defer s.endCall()
	defer s.conclude(d)
	s.metrics.preemptions.Inc()
	s.metrics.victims.Observe(float64(len(d.Victims)))
	for i, victim := range d.Victims {
		if err := s.evictOne(ctx, d, victim); err != nil && ctx.Err() == nil {
			message := fmt.Sprintf("cannot evict a pod from %s to make room: %v", d.Nominated, err)
			s.log.Warn(message, zap.String("namespace", d.Pod.Namespace), zap.String("pod", d.Pod.Name))
			s.with(func(c *core.Core) { c.Spared(d.Pod.UID, d.Victims[i:], message, time.Now()) })
			return
		}
	}
}

func (s *Scheduler) evictOne(ctx context.Context, d core.Decision, victim core.Ref) error {
	pods := s.pods.In(victim.Namespace)
	pod, err := pods.Get(ctx, victim.Name)
	if apierrors.IsNotFound(err) || err == nil && (pod.UID != victim.UID || pod.DeletionTimestamp != nil) {
		return nil
	} else if err != nil {
		return err
	}
	// Jobs' failure policies tell a disruption from a failure by this condition.
	err = s.patchStatus(ctx, victim, object{"uid": victim.UID}, object{"conditions": []object{{
		"type": corev1.DisruptionTarget, "status": corev1.ConditionTrue, "reason": corev1.PodReasonPreemptionByScheduler,
		"message": d.Profile + ": evicted to make room for a pod of higher priority", "lastTransitionTime": metav1.Now(),
	}}})
	if err == nil {
		err = pods.Delete(ctx, victim.Name, *metav1.NewPreconditionDeleteOptions(string(victim.UID)))
	}
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	// The UID, because the victim's owner may have no right to know the other pod's name.
	s.event(d.Profile, victim, corev1.EventTypeNormal, "Preempted", fmt.Sprintf("Preempted by pod %s on node %s", d.Pod.UID, d.Nominated))
	return nil
}
