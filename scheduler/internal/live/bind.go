package live

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/scheduler/internal/core"
	"kermo.dev/staging/leader"
)

const (
	bindTimeout = 15 * time.Second
	// doubtTime is how long an unanswered request may live on: twice an API server's usual limit.
	doubtTime = 2 * time.Minute
	// bindTries is how often a binding is sent before the pod is told, and its room is won back.
	bindTries = 3
)

// errOvertaken means that the pod was bound or deleted by other means, which the watch will show.
var errOvertaken = errors.New("the pod no longer needs binding")

// bind carries out a decision. It is given a place among the calls, and gives it up.
func (s *Scheduler) bind(ctx, draining context.Context, d core.Decision, started time.Time) {
	var err error
	if len(d.Volumes) > 0 {
		s.endCall() // provisioning can take minutes
		if err = s.bindVolumes(ctx, d); !s.takeCall(ctx) {
			return
		}
	}
	if err == nil {
		err = s.bindPod(ctx, draining, d)
	} else {
		s.endCall()
	}
	switch {
	case err == nil:
		s.conclude(d)
		s.metrics.scheduled(d, started)
		s.event(d.Profile, d.Pod, corev1.EventTypeNormal, "Scheduled", "Successfully assigned "+d.Pod.Namespace+"/"+d.Pod.Name+" to "+d.Node)
	case errors.Is(err, errOvertaken):
		s.conclude(d)
	case ctx.Err() == nil:
		message := bindFailure(d, err)
		s.log.Warn(message, zap.String("namespace", d.Pod.Namespace), zap.String("pod", d.Pod.Name))
		s.metrics.attempted(d.Profile, "error", started)
		s.event(d.Profile, d.Pod, corev1.EventTypeWarning, "FailedScheduling", message)
		s.with(func(c *core.Core) { c.Unbound(d, message, time.Now()) })
	}
}

func bindFailure(d core.Decision, err error) string {
	return fmt.Sprintf("binding to %s failed: %v", d.Node, err)
}

func (s *Scheduler) conclude(d core.Decision) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.core.Concluded(d, time.Now())
}

func (s *Scheduler) stillBinding(d core.Decision) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.core.Binding(d)
}

// bindPod sends the binding until its outcome is known. While the term and ctx last, an error other
// than errOvertaken means that the pod is not bound and that nothing sent from here can still bind it.
func (s *Scheduler) bindPod(ctx, draining context.Context, d core.Decision) error {
	version := d.ResourceVersion
	var doubtEnds time.Time // of the bindings that were sent for that version
	for try, pause := 1, 100*time.Millisecond; ; try, pause = try+1, min(2*pause, 5*time.Second) {
		err := s.sendBinding(draining, d, version)
		if err == nil || errors.Is(err, leader.ErrLost) {
			return err
		}
		if mayHaveLanded(err) {
			doubtEnds = time.Now().Add(doubtTime)
			s.log.Warn("the outcome of a binding is unknown; its room stays reserved", zap.String("namespace", d.Pod.Namespace), zap.String("pod", d.Pod.Name), zap.Error(err))
		}
		// Even a refusal can be the answer to a repeat of a request that succeeded.
		pod, readErr := s.pods.In(d.Pod.Namespace).Get(ctx, d.Pod.Name)
		switch {
		case apierrors.IsNotFound(readErr):
			return errOvertaken
		case readErr != nil:
		case pod.UID == d.Pod.UID && pod.Spec.NodeName == d.Node:
			return nil
		case pod.UID != d.Pod.UID || pod.Spec.NodeName != "" || pod.DeletionTimestamp != nil:
			return errOvertaken
		case pod.ResourceVersion != version && try < bindTries:
			version, doubtEnds, pause = pod.ResourceVersion, time.Time{}, pause/2
		case pod.ResourceVersion != version, time.Now().After(doubtEnds):
			return err
		case try >= bindTries && s.fence(ctx, pod, bindFailure(d, err)) == nil:
			return err
		}
		if try >= bindTries {
			s.event(d.Profile, d.Pod, corev1.EventTypeWarning, "FailedScheduling", bindFailure(d, err))
		}
		if !sleep(ctx, pause) || !s.takeCall(ctx) {
			if time.Now().Before(doubtEnds) {
				s.inDoubt.Store(true)
			}
			return ctx.Err()
		}
		if !s.stillBinding(d) {
			s.endCall()
			return errOvertaken
		}
	}
}

// sendBinding is given a place among the calls, and gives it up.
func (s *Scheduler) sendBinding(ctx context.Context, d core.Decision, version string) error {
	defer s.endCall()
	// The version was read before this check, and so before any successor's fence.
	for !s.term.Valid() {
		if !sleep(ctx, 10*time.Millisecond) { // ctx is about to end, unless a renewal has just come in
			return leader.ErrLost
		}
	}
	ctx, cancel := context.WithTimeout(ctx, bindTimeout)
	defer cancel()
	return s.pods.In(d.Pod.Namespace).Subresource(ctx, http.MethodPost, d.Pod.Name, "binding", &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Pod.Namespace, Name: d.Pod.Name, UID: d.Pod.UID, ResourceVersion: version},
		Target:     corev1.ObjectReference{Kind: "Node", Name: d.Node},
	}, nil)
}

// mayHaveLanded reports whether a failed write may have been committed, or may yet be.
func mayHaveLanded(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		// A webhook that cannot be reached is a 500 too, but one from before the write.
		return status.ErrStatus.Code >= http.StatusInternalServerError && !strings.Contains(status.ErrStatus.Message, "failed calling webhook")
	}
	return !errors.Is(err, syscall.ECONNREFUSED)
}
