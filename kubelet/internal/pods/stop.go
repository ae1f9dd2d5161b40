package pods

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/drain"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/kubelet/internal/probe"
)

// leastGrace is what a container gets between SIGTERM and SIGKILL even when its time is up.
const leastGrace = 2 * time.Second

// lifecycle is how far a pod's end has come. Each stage follows the one before.
type lifecycle struct {
	end     *ending
	over    bool // nothing runs
	cleared bool // volumes and cgroup are gone; containers and logs stay for the user
	purged  bool // nothing is left
	busy    bool // on the way to one of the last two
}

type stopTask struct {
	deadline time.Time
	cancel   context.CancelFunc // nil once it has returned
}

// checkEnd begins the pod's end, or hastens it, if anything asks for that.
func (w *worker) checkEnd(ctx context.Context, mail mailbox, now time.Time) {
	pod := w.pod
	grace := seconds(pod.Spec.TerminationGracePeriodSeconds)
	if pod.DeletionGracePeriodSeconds != nil {
		grace = seconds(pod.DeletionGracePeriodSeconds)
	}
	first := w.life.end == nil
	switch deadline := activeDeadline(pod, &w.status); {
	case mail.verdict != nil:
		if mail.verdict.Grace != nil {
			grace = min(grace, *mail.verdict.Grace)
		}
		w.end(now, grace, mail.verdict)
	case pod.DeletionTimestamp != nil:
		if w.end(now, grace, nil); first {
			w.drain(ctx, grace/2)
		}
	case mail.removed || terminal(pod.Status.Phase):
		w.end(now, grace, nil)
	case first && !deadline.IsZero() && !deadline.After(now):
		verdict := &Verdict{Reason: "DeadlineExceeded", Message: "The pod ran for longer than its activeDeadlineSeconds"}
		w.m.Events.Pod(pod).Normal(verdict.Reason, "%s", verdict.Message)
		w.end(now, grace, verdict)
	}
}

func (w *worker) end(now time.Time, grace time.Duration, verdict *Verdict) {
	if end := w.life.end; end != nil {
		if deadline := now.Add(grace); deadline.Before(end.Deadline) {
			end.Deadline = deadline
		}
		return
	}
	w.life.end = &ending{Deadline: now.Add(grace), Verdict: verdict}
	if w.cancel != nil {
		w.cancel()
	}
}

// activeDeadline is when a pod's time runs out, or zero.
func activeDeadline(pod *corev1.Pod, status *corev1.PodStatus) time.Time {
	if pod.Spec.ActiveDeadlineSeconds == nil || status.StartTime == nil {
		return time.Time{}
	}
	return status.StartTime.Add(seconds(pod.Spec.ActiveDeadlineSeconds))
}

// drain holds back the signals of a deleted pod that is serving, and has not arranged that itself.
func (w *worker) drain(ctx context.Context, limit time.Duration) {
	live, services := w.seen.Live(), w.m.Objects.Selecting(w.pod)
	if !w.m.Drain || live == nil || len(services) == 0 || !isTrue(&w.status, corev1.PodReady) {
		return
	}
	for spec := range members(w.pod) {
		if spec.Lifecycle != nil && spec.Lifecycle.PreStop != nil {
			return
		}
	}
	udp := slices.ContainsFunc(services, func(s *corev1.Service) bool {
		return slices.ContainsFunc(s.Spec.Ports, func(p corev1.ServicePort) bool { return p.Protocol == corev1.ProtocolUDP })
	})
	ownNetwork := !w.pod.Spec.HostNetwork
	w.life.end.Draining = true
	w.spawn(func() func() {
		// Where the pod's connections cannot be told from the node's, it waits the least time.
		arrivals := func() int64 { return 0 }
		if pid, err := w.m.Runtime.SandboxPID(ctx, live.ID); err != nil {
			w.log.Warn("cannot watch the pod's connections", zap.Error(err))
		} else if ownNetwork {
			arrivals = func() int64 { return drain.Arrivals(pid, udp) - w.connections.Load() }
		}
		drain.Wait(ctx, limit, arrivals)
		return func() { w.life.end.Draining = false }
	})
}

// stopAll starts the planned stops that are not under way, or whose deadline has moved up.
func (w *worker) stopAll(ctx context.Context, a *actions, now time.Time) {
	planned := map[string]bool{}
	for _, s := range a.Stop {
		planned[s.Container.ID] = true
		earlier := w.stopping[s.Container.ID]
		switch {
		case earlier == nil:
		case earlier.cancel == nil && w.holds[holdStop].Until.After(now):
			a.wakeAt(w.holds[holdStop].Until)
			continue
		case earlier.cancel == nil:
			if earlier.deadline.Before(s.Deadline) {
				s.Deadline = earlier.deadline
			}
		case s.Deadline.Before(earlier.deadline):
			earlier.cancel()
		default:
			continue
		}
		w.stopOne(ctx, s, earlier == nil)
	}
	for id, task := range w.stopping {
		if !planned[id] && task.cancel == nil {
			delete(w.stopping, id)
		}
	}
}

func (w *worker) stopOne(ctx context.Context, s stop, first bool) {
	c := s.Container
	spec, _ := member(w.pod, c.Name)
	events, target := w.m.Events.Container(w.pod, c.Name), w.target(c.ID, spec)
	// The container carries its own hook, so that it runs even when the pod is no longer known.
	var hook *corev1.LifecycleHandler
	if first {
		events.Normal("Killing", "Stopping container %s: %s", c.Name, s.Why)
		if text := c.Annotations[cri.AnnotationPreStop]; text != "" && c.State == cri.Running {
			if err := json.Unmarshal([]byte(text), &hook); err != nil {
				events.Warn("FailedPreStopHook", "The preStop hook cannot be read: %v", err)
			}
		}
	}
	w.replaced[c.ID] = w.replaced[c.ID] || s.Replace
	ctx, cancel := context.WithCancel(ctx)
	task := &stopTask{deadline: s.Deadline, cancel: cancel}
	w.stopping[c.ID] = task
	w.spawn(func() func() {
		defer cancel()
		err := w.m.stopContainer(ctx, events, target, hook, s.Deadline)
		cancelled := ctx.Err() != nil
		return func() {
			if task.cancel = nil; err != nil && !cancelled {
				events.Warn("FailedKillPod", "Stopping container %s: %s", c.Name, cri.Message(err))
				w.fail(holdStop, "", err)
			} else if err == nil {
				w.holds[holdStop] = hold{Until: time.Now().Add(time.Second)} // in case the runtime still lists it as alive
			}
		}
	})
}

// stopContainer runs the hook, if any, then has the runtime send SIGTERM, and SIGKILL at the deadline.
func (m *Manager) stopContainer(ctx context.Context, events event.Subject, target probe.Target, hook *corev1.LifecycleHandler, deadline time.Time) error {
	if hook != nil && time.Now().Before(deadline) {
		limited, cancel := context.WithDeadline(ctx, deadline)
		err := target.Hook(limited, hook)
		cancel()
		if err != nil && ctx.Err() == nil {
			events.Warn("FailedPreStopHook", "The preStop hook failed: %v", err)
		}
	}
	grace := max(time.Until(deadline), leastGrace)
	ctx, cancel := context.WithTimeout(ctx, grace+m.Runtime.Timeout)
	defer cancel()
	_, err := m.Runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: target.ID, Timeout: int64(math.Ceil(grace.Seconds()))})
	return cri.IgnoreGone(err)
}

// windUp takes a pod in which nothing runs through its last stages, and says when to try again.
func (w *worker) windUp(ctx context.Context, mail mailbox, now time.Time) time.Time {
	if until := w.holds[holdTidy].Until; until.After(now) {
		return until
	}
	pod, seen, verdict := w.pod, w.seen, w.life.end.Verdict
	var work func() error
	var stage *bool
	switch {
	case w.life.busy:
		return time.Time{}
	case !w.life.cleared:
		stage, work = &w.life.cleared, func() error { return w.m.clear(ctx, pod) }
	case !w.life.purged && (mail.removed || mail.purge || pod.DeletionTimestamp != nil || verdict != nil && verdict.Purge):
		stage, work = &w.life.purged, func() error { return w.m.purge(ctx, pod, seen) }
	default:
		return time.Time{}
	}
	w.life.busy = true
	w.spawn(func() func() {
		err := work()
		return func() {
			if w.life.busy, *stage = false, err == nil; err != nil {
				w.m.Events.Pod(pod).Warn("FailedCleanUp", "Cleaning up after the pod: %v", err)
				w.fail(holdTidy, "", err)
			}
		}
	})
	return time.Time{}
}

func (m *Manager) clear(ctx context.Context, pod *corev1.Pod) error {
	// The cgroup goes first: removing it ends any stray process that still uses a volume.
	if err := errors.Join(m.Cgroups.Remove(ctx, pod.UID), m.Volumes.TearDown(ctx, pod.UID)); err != nil {
		return err
	}
	return errors.Join(m.Devices.Release(pod.UID), m.Objects.Forget(pod.UID))
}

func (m *Manager) purge(ctx context.Context, pod *corev1.Pod, seen cri.Snapshot) error {
	// A record that the runtime will not give up is left to Sweep. Waiting for it would keep the pod's files, and
	// keep a static pod from coming back under the same UID.
	kept := false
	for _, c := range seen.Containers {
		if err := m.removeContainer(ctx, pod, c); cri.IsRefusal(err) {
			kept = true
			m.Events.Pod(pod).Warn("FailedCleanUp", "The runtime keeps the ended container %s; restarting the runtime frees it: %s", c.Name, cri.Message(err))
		} else if err != nil {
			return err
		}
	}
	for _, s := range seen.Sandboxes {
		_, err := m.Runtime.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: s.ID})
		if cri.IgnoreGone(err) != nil && !kept {
			return err
		}
	}
	return errors.Join(os.RemoveAll(m.Dirs.Logs(pod)), mounts.Remove(m.Dirs.Pod(pod.UID)))
}
