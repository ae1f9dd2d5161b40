package deployment

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/workload"
)

// The reasons of the Progressing condition, which kubectl and deployment tools read.
const (
	reasonCreated  = "NewReplicaSetCreated"
	reasonRefused  = "ReplicaSetCreateError"
	reasonUpdated  = "ReplicaSetUpdated"
	reasonDone     = "NewReplicaSetAvailable"
	reasonTimedOut = "ProgressDeadlineExceeded"
	reasonPaused   = "DeploymentPaused"
	reasonResumed  = "DeploymentResumed"
)

// status is a DeploymentStatus in the making.
type status struct {
	appsv1.DeploymentStatus
	now metav1.Time
}

func (s *status) condition(kind appsv1.DeploymentConditionType) *appsv1.DeploymentCondition {
	return workload.Find(s.Conditions, func(c *appsv1.DeploymentCondition) bool { return c.Type == kind })
}

// set changes a condition if its value or reason differs.
func (s *status) set(kind appsv1.DeploymentConditionType, value corev1.ConditionStatus, reason, message string) {
	if c := s.condition(kind); c == nil || c.Status != value || c.Reason != reason {
		s.touch(kind, value, reason, message)
	}
}

// touch changes a condition and its time of update in any case.
func (s *status) touch(kind appsv1.DeploymentConditionType, value corev1.ConditionStatus, reason, message string) {
	if s.condition(kind) == nil {
		s.Conditions = append(s.Conditions, appsv1.DeploymentCondition{Type: kind})
	}
	c := s.condition(kind)
	if c.Status != value {
		c.LastTransitionTime = s.now
	}
	c.Status, c.Reason, c.Message, c.LastUpdateTime = value, reason, message, s.now
}

func (s *status) remove(kind appsv1.DeploymentConditionType) {
	s.Conditions = slices.DeleteFunc(s.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Type == kind })
}

// report writes the status, and prunes the history once the rollout is over.
func (r *rollout) report() {
	d := r.d
	s := &status{now: r.Time()}
	s.ObservedGeneration, s.CollisionCount, s.Conditions = d.Generation, d.Status.CollisionCount, slices.Clone(d.Status.Conditions)
	var wanted int32
	var failure *appsv1.ReplicaSetCondition
	for _, set := range r.all {
		wanted += *set.Spec.Replicas
		s.Replicas += set.Status.Replicas
		s.ReadyReplicas += set.Status.ReadyReplicas
		s.AvailableReplicas += set.Status.AvailableReplicas
		if c := workload.Find(set.Status.Conditions, func(c *appsv1.ReplicaSetCondition) bool { return c.Type == appsv1.ReplicaSetReplicaFailure }); c != nil {
			failure = c
		}
	}
	s.UnavailableReplicas = max(wanted-s.AvailableReplicas, 0)

	next := *d
	if r.current != nil {
		if r.Refused == nil && r.current.Status.ObservedGeneration == 0 && len(r.old) == 0 && !r.Due(r.current.CreationTimestamp.Add(2*time.Second)) {
			return // its first status is about to come, and would outdate this one at once
		}
		s.UpdatedReplicas = r.current.Status.Replicas
		// The status subresource of a Deployment takes annotations too, and leaves its generation alone.
		next.Annotations = maps.Clone(d.Annotations)
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, revisionKey, r.current.Annotations[revisionKey])
	}

	if s.AvailableReplicas >= r.replicas-r.unavailable {
		s.set(appsv1.DeploymentAvailable, corev1.ConditionTrue, "MinimumReplicasAvailable", "Enough pods are available.")
	} else {
		s.set(appsv1.DeploymentAvailable, corev1.ConditionFalse, "MinimumReplicasUnavailable", "Too few pods are available.")
	}
	if failure != nil {
		s.set(appsv1.DeploymentReplicaFailure, failure.Status, failure.Reason, failure.Message)
	} else {
		s.remove(appsv1.DeploymentReplicaFailure)
	}
	done := r.current != nil && s.UpdatedReplicas == r.replicas && s.Replicas == r.replicas && s.AvailableReplicas == r.replicas
	r.progress(s, done, next.Annotations[revisionKey] != d.Annotations[revisionKey])

	next.Status = s.DeploymentStatus
	r.Status(d, &next)
	if (done || d.Spec.Paused) && d.DeletionTimestamp == nil {
		r.prune()
	}
}

// progress keeps the Progressing condition. Its time of update is the clock of the progress deadline.
func (r *rollout) progress(s *status, done, newRevision bool) {
	const kind = appsv1.DeploymentProgressing
	deadline := r.d.Spec.ProgressDeadlineSeconds
	if deadline == nil || *deadline == math.MaxInt32 {
		s.remove(kind)
		return
	}
	subject, was, before := "The rollout", "", r.d.Status
	if r.current != nil {
		subject = fmt.Sprintf("ReplicaSet %q", r.current.Name)
	}
	if c := s.condition(kind); c != nil {
		was = c.Reason
	}
	advanced := s.UpdatedReplicas > before.UpdatedReplicas || s.Replicas-s.UpdatedReplicas < before.Replicas-before.UpdatedReplicas ||
		s.ReadyReplicas > before.ReadyReplicas || s.AvailableReplicas > before.AvailableReplicas

	switch {
	case r.d.Spec.Paused:
		if was != reasonTimedOut {
			s.set(kind, corev1.ConditionUnknown, reasonPaused, "The Deployment is paused.")
		}
		return
	case r.Refused != nil && r.Refused.Verb == api.Create:
		s.set(kind, corev1.ConditionFalse, reasonRefused, "The new ReplicaSet cannot be created: "+r.Refused.Err.Error())
	case done && (newRevision || was != reasonDone):
		s.touch(kind, corev1.ConditionTrue, reasonDone, subject+" has rolled out.")
	case newRevision:
		s.touch(kind, corev1.ConditionTrue, reasonCreated, subject+" has started to roll out.")
	case was == reasonPaused:
		s.touch(kind, corev1.ConditionUnknown, reasonResumed, "The Deployment has been resumed.")
	case was == reasonDone && s.Replicas == s.UpdatedReplicas && r.current != nil:
		// Losing a pod, or scaling, after a rollout is not a rollout.
	case advanced || was == "" || was == reasonDone:
		s.touch(kind, corev1.ConditionTrue, reasonUpdated, subject+" is rolling out.")
	}
	if c := s.condition(kind); c.Reason != reasonDone && c.Reason != reasonRefused && r.Due(c.LastUpdateTime.Add(time.Duration(*deadline)*time.Second)) {
		s.set(kind, corev1.ConditionFalse, reasonTimedOut, fmt.Sprintf("%s has made no progress for %d seconds.", subject, *deadline))
	}
}
