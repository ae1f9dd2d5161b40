package pods

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/probe"
	"kermo.dev/kubelet/internal/runconfig"
	"kermo.dev/kubelet/internal/volume"
)

// Why a container waits, as kubectl shows it.
const (
	reasonConfig    = "CreateContainerConfigError"
	reasonCreate    = "CreateContainerError"
	reasonRun       = "RunContainerError"
	reasonPostStart = "PostStartHookError"
)

// starter takes one container from its image to the end of its postStart hook.
type starter struct {
	m       *Manager
	pod     *corev1.Pod
	step    step
	seen    cri.Snapshot
	volumes volume.Set
	target  probe.Target
}

func (s starter) run(ctx context.Context) (reason string, err error) {
	m, spec := s.m, s.step.Spec
	events := m.Events.Container(s.pod, spec.Name)
	if s.step.Container != nil {
		s.target.ID = s.step.Container.ID
	} else if s.target.ID, reason, err = s.create(ctx); err != nil {
		return reason, err
	}
	if _, err := m.Runtime.StartContainer(context.WithoutCancel(ctx), &runtimeapi.StartContainerRequest{ContainerId: s.target.ID}); err != nil {
		return reasonRun, errors.New(cri.Message(err))
	}
	m.Metrics.started(s.pod, spec.Name)
	events.Normal("Started", "Started container %s", spec.Name)
	if spec.Lifecycle == nil || spec.Lifecycle.PostStart == nil {
		return "", nil
	}
	err = s.target.Hook(ctx, spec.Lifecycle.PostStart)
	if err == nil || ctx.Err() != nil {
		return "", nil
	}
	events.Warn("FailedPostStartHook", "The postStart hook failed: %v", err)
	deadline := time.Now().Add(seconds(s.pod.Spec.TerminationGracePeriodSeconds))
	return reasonPostStart, errors.Join(fmt.Errorf("postStart hook: %w", err), m.stopContainer(ctx, events, s.target, spec.Lifecycle.PreStop, deadline))
}

func (s starter) create(ctx context.Context) (id, reason string, err error) {
	m, spec := s.m, s.step.Spec
	sandbox, err := m.sandboxConfig(s.pod, s.seen.Live().Attempt)
	if err != nil {
		return "", reasonConfig, err
	}
	run := runconfig.Run{Pod: s.pod, Spec: spec, Volumes: s.volumes, Restarts: s.step.Attempt, Crashes: s.step.Crashes}
	if run.Image, reason, err = m.Images.Ensure(ctx, s.pod, spec, sandbox); err != nil {
		return "", reason, err
	}
	for _, e := range s.pod.Spec.EphemeralContainers {
		if e.Name == spec.Name && e.TargetContainerName != "" {
			target := s.seen.Latest(e.TargetContainerName)
			if target == nil || target.State != cri.Running {
				return "", reasonConfig, fmt.Errorf("the target container %s is not running", e.TargetContainerName)
			}
			run.PIDTarget = target.ID
		}
	}
	config, err := m.Builder.Container(ctx, run)
	if err == nil {
		err = errors.Join(m.Devices.Attach(ctx, s.pod, spec, config), ctx.Err())
	}
	if errors.Is(err, runconfig.ErrTooLarge) {
		return "", reasonCreate, err
	} else if err != nil {
		return "", reasonConfig, err
	}
	reply, err := m.Runtime.CreateContainer(context.WithoutCancel(ctx), &runtimeapi.CreateContainerRequest{PodSandboxId: s.step.ID, Config: config, SandboxConfig: sandbox})
	if err != nil {
		return "", reasonCreate, errors.New(cri.Message(err))
	}
	m.Events.Container(s.pod, spec.Name).Normal("Created", "Created container %s", spec.Name)
	if err := os.Symlink(filepath.Join(sandbox.LogDirectory, config.LogPath), m.Dirs.LogLink(s.pod, spec.Name, reply.ContainerId)); err != nil {
		m.Log.Warn("log shippers may miss a container", zap.Error(err))
	}
	return reply.ContainerId, "", nil
}
