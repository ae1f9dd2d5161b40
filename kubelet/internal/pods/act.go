package pods

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/image"
	"kermo.dev/kubelet/internal/logs"
)

// take starts a step. Cancelling it cuts short pulls, hooks and API calls, but never a call that
// changes the runtime: that would leave something half made.
func (w *worker) take(ctx context.Context, v view, s step) {
	ctx, cancel := context.WithCancel(ctx)
	w.running, w.cancel = &s, cancel
	pod := *v.Pod
	pod.Status = w.status
	limits := w.m.Cgroups.Limits(&pod)
	var start starter
	var inPlace []*cri.Container
	switch s.Verb {
	case startContainer:
		start = starter{m: w.m, pod: &pod, step: s, seen: v.Seen, volumes: w.volumes.ready, target: w.target("", s.Spec)}
	case resize:
		inPlace = slices.DeleteFunc(v.unresized(), func(c *cri.Container) bool { return !v.resizesInPlace(c) })
	}
	w.spawn(func() func() {
		defer cancel()
		var reason string
		var err error
		firm := context.WithoutCancel(ctx)
		switch s.Verb {
		case releaseSandbox:
			err = w.m.releaseSandbox(firm, &pod, s.ID)
		case runSandbox:
			err = w.m.runSandbox(ctx, &pod, uint32(s.Attempt), limits)
		case startContainer:
			reason, err = start.run(ctx)
		case resize:
			err = w.m.resize(firm, &pod, inPlace, limits)
		case removeContainer:
			err = w.m.removeContainer(firm, &pod, s.Container)
		case removeSandbox:
			_, err = w.m.Runtime.RemovePodSandbox(firm, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: s.ID})
		}
		cancelled := ctx.Err() != nil
		return func() {
			w.running, w.cancel = nil, nil
			// The runtime reports new resources under an unchanged state, so ask about these again.
			w.seen.Containers = slices.DeleteFunc(slices.Clone(w.seen.Containers), func(c *cri.Container) bool {
				return slices.ContainsFunc(inPlace, func(resized *cri.Container) bool { return resized.ID == c.ID })
			})
			if err == nil {
				w.succeed(s, limits)
			} else if !cancelled {
				w.failStep(s, reason, err)
			}
		}
	})
}

func (w *worker) succeed(s step, limits cgroup.Limits) {
	delete(w.holds, s.hold())
	switch s.Verb {
	case releaseSandbox:
		w.released[s.ID] = true
	case runSandbox:
		w.limits = &limits
		w.holds[holdSandbox] = hold{Until: time.Now().Add(time.Second)} // paces a sandbox that dies at once
	case resize:
		w.limits = &limits
		// A runtime that takes an update and goes on reporting the old values must not make us spin.
		w.holds[holdResize] = hold{Until: time.Now().Add(time.Second)}
	}
}

func (w *worker) failStep(s step, reason string, err error) {
	w.fail(s.hold(), reason, err)
	if s.Verb != startContainer {
		return
	}
	w.m.Events.Container(w.pod, s.Spec.Name).Warn("Failed", "%s: %v", reason, err)
	if h := w.holds[s.hold()]; reason == image.ReasonPull {
		// Registries count our attempts, so these pauses are longer.
		h.Until = time.Now().Add(min(firstBackOff<<min(h.Failures-1, 10), 5*time.Minute))
		if h.Failures > 1 {
			h.Reason = image.ReasonBackOff
		}
		w.holds[s.hold()] = h
	}
}

// prepare sets up or refreshes the pod's volumes and its checkpoint when that is due, and says when it next is.
func (w *worker) prepare(ctx context.Context, now time.Time) time.Time {
	state := &w.volumes
	if state.cancel != nil {
		return time.Time{}
	}
	if !state.dirty && (state.again.IsZero() || state.again.After(now)) {
		return state.again
	}
	ctx, cancel := context.WithCancel(ctx)
	state.dirty, state.cancel = false, cancel
	pod, before := w.pod, state.ready
	w.spawn(func() func() {
		defer cancel()
		ready, again, err := w.m.Volumes.Sync(ctx, pod, before)
		incomplete := w.m.Objects.Preload(ctx, pod)
		cancelled := ctx.Err() != nil
		return func() {
			state.ready, state.again, state.done, state.cancel = ready, again, true, nil
			switch {
			case cancelled || err == nil && incomplete == nil:
				delete(w.holds, holdPrepare)
				return
			case err != nil && w.life.end != nil: // no event: sources are often deleted along with their pod
			case err != nil:
				w.m.Events.Pod(pod).Warn("FailedMount", "Setting up %v", err)
			default:
				err = fmt.Errorf("completing the checkpoint for --offline-restart: %w", incomplete)
			}
			w.fail(holdPrepare, "", err)
			state.again = w.holds[holdPrepare].Until
		}
	})
	return time.Time{}
}

func (m *Manager) sandboxConfig(pod *corev1.Pod, attempt uint32) (*runtimeapi.PodSandboxConfig, error) {
	if err := unsupported(pod); err != nil {
		return nil, err
	}
	return m.Builder.Sandbox(pod, attempt)
}

func (m *Manager) runSandbox(ctx context.Context, pod *corev1.Pod, attempt uint32, limits cgroup.Limits) (err error) {
	defer func() {
		if err != nil && ctx.Err() == nil {
			m.Events.Pod(pod).Warn("FailedCreatePodSandBox", "Creating the pod's sandbox: %s", cri.Message(err))
		}
	}()
	config, err := m.sandboxConfig(pod, attempt)
	if err != nil {
		return err
	}
	handler, err := m.Objects.RuntimeHandler(ctx, pod)
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(m.Dirs.Pod(pod.UID), 0o750), os.MkdirAll(config.LogDirectory, 0o755), m.Cgroups.Ensure(ctx, pod, limits)); err != nil {
		return err
	}
	if attempt > 0 {
		m.Events.Pod(pod).Normal("SandboxChanged", "The pod's last sandbox is gone; making a new one")
	}
	firm, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*m.Runtime.Timeout) // it may have to pull the pause image
	defer cancel()
	_, err = m.Runtime.RunPodSandbox(firm, &runtimeapi.RunPodSandboxRequest{Config: config, RuntimeHandler: handler})
	return err
}

func (m *Manager) releaseSandbox(ctx context.Context, pod *corev1.Pod, id string) error {
	_, err := m.Runtime.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	if err = cri.IgnoreGone(err); err != nil {
		m.Events.Pod(pod).Warn("FailedKillPod", "Tearing down the pod's sandbox: %s", cri.Message(err))
	}
	return err
}

// removeContainer takes the files first, since only the runtime's record leads to them.
func (m *Manager) removeContainer(ctx context.Context, pod *corev1.Pod, c *cri.Container) error {
	err := os.RemoveAll(m.Dirs.LogLink(pod, c.Name, c.ID))
	if filepath.Dir(filepath.Dir(c.LogPath)) == m.Dirs.Logs(pod) {
		err = errors.Join(err, logs.Remove(c.LogPath))
	}
	if filepath.Dir(c.MessageFile) == m.Dirs.Pod(pod.UID, "containers", c.Name) {
		err = errors.Join(err, os.RemoveAll(c.MessageFile))
	}
	if err != nil {
		return err
	}
	_, err = m.Runtime.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: c.ID})
	return cri.IgnoreGone(err)
}

// resize brings the cgroups of containers, and of their pod, to the pod's resources.
func (m *Manager) resize(ctx context.Context, pod *corev1.Pod, containers []*cri.Container, limits cgroup.Limits) error {
	if len(containers) > 0 {
		// The kernel wants no child above its parent, so the pod's caps are off while the containers'
		// move. Each container stays within its own meanwhile.
		open := limits
		open.CPUQuota, open.Memory = 0, 0
		if err := m.Cgroups.Ensure(ctx, pod, open); err != nil {
			return err
		}
	}
	var errs []error
	for _, c := range containers {
		spec, _ := member(pod, c.Name)
		errs = append(errs, m.resizeContainer(ctx, c, m.Builder.Resources(pod, spec)))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return m.Cgroups.Ensure(ctx, pod, limits)
}

func (m *Manager) resizeContainer(ctx context.Context, c *cri.Container, want *runtimeapi.LinuxContainerResources) error {
	if limit := want.MemoryLimitInBytes; limit > 0 && limit != c.Resources.MemoryLimitInBytes {
		reply, err := m.Runtime.ContainerStats(ctx, &runtimeapi.ContainerStatsRequest{ContainerId: c.ID})
		if err != nil {
			return err
		}
		if used := reply.GetStats().GetMemory().GetWorkingSetBytes().GetValue(); used >= uint64(limit) {
			return fmt.Errorf("container %s uses %d bytes, more than its new memory limit", c.Name, used)
		}
	}
	if want.CpuQuota == 0 && c.Resources.CpuQuota > 0 {
		want.CpuQuota = -1 // in an update, zero means unchanged
	}
	if _, err := m.Runtime.UpdateContainerResources(ctx, &runtimeapi.UpdateContainerResourcesRequest{ContainerId: c.ID, Linux: want}); err != nil {
		return fmt.Errorf("resizing container %s: %s", c.Name, cri.Message(err))
	}
	return nil
}
