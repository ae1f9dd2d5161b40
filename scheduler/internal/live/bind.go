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
)

const (
	bindTimeout = 15 * time.Second
	// doubtTime is how long an unanswered request may live on: twice an API server's usual limit.
	doubtTime = 2 * time.Minute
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
		s.metrics.scheduled(d, started)
		s.event(d.Profile, d.Pod, corev1.EventTypeNormal, "Scheduled", fmt.Sprintf("Successfully assigned %s/%s to %s", d.Pod.Namespace, d.Pod.Name, d.Node))
	case ctx.Err() == nil && !errors.Is(err, errOvertaken):
		message := fmt.Sprintf("binding to %s failed: %v", d.Node, err)
		s.log.Warn(message, zap.String("namespace", d.Pod.Namespace), zap.String("pod", d.Pod.Name))
		s.metrics.attempted(d.Profile, "error", started)
		s.event(d.Profile, d.Pod, corev1.EventTypeWarning, "FailedScheduling", message)
		s.with(func(c *core.Core) { c.Unbound(d.Pod.UID, message, time.Now()) })
	}
}

// bindPod sends the binding until its outcome is known. While ctx lasts, an error other than
// errOvertaken means that the pod is not bound and that nothing sent from here can still bind it.
func (s *Scheduler) bindPod(ctx, draining context.Context, d core.Decision) error {
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Pod.Namespace, Name: d.Pod.Name, UID: d.Pod.UID},
		Target:     corev1.ObjectReference{Kind: "Node", Name: d.Node},
	}
	var doubtEnds time.Time
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 5*time.Second) {
		call, cancel := context.WithTimeout(draining, bindTimeout)
		err := s.pods.In(d.Pod.Namespace).Subresource(call, http.MethodPost, d.Pod.Name, "binding", binding, nil)
		cancel()
		s.endCall()
		if err == nil {
			return nil
		}
		unknown := mayHaveLanded(err)
		if unknown {
			doubtEnds = time.Now().Add(doubtTime)
			s.log.Warn("the outcome of a binding is unknown; its room stays reserved", zap.String("namespace", d.Pod.Namespace), zap.String("pod", d.Pod.Name), zap.Error(err))
		}
		if !unknown {
			// Even a refusal can be the answer to a repeat of a request that succeeded.
			switch pod, readErr := s.pods.In(d.Pod.Namespace).Get(ctx, d.Pod.Name); {
			case apierrors.IsNotFound(readErr):
				return errOvertaken
			case readErr != nil:
			case pod.UID == d.Pod.UID && pod.Spec.NodeName == d.Node:
				return nil
			case pod.UID != d.Pod.UID || pod.Spec.NodeName != "":
				return errOvertaken
			case time.Now().After(doubtEnds):
				return err
			}
		}
		if !sleep(ctx, pause) || !s.takeCall(ctx) {
			if time.Now().Before(doubtEnds) {
				s.inDoubt.Store(true)
			}
			return ctx.Err()
		}
	}
}

// mayHaveLanded reports whether a failed write may have been committed, or may yet be.
func mayHaveLanded(err error) bool {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		// A webhook that cannot be reached is a 500 too, but one from before the write.
		return status.ErrStatus.Code >= http.StatusInternalServerError && !strings.Contains(status.ErrStatus.Message, "failed calling webhook")
	}
	return !errors.Is(err, syscall.ECONNREFUSED)
}
