package pods

import (
	"context"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/logs"
	"kermo.dev/kubelet/internal/probe"
	"kermo.dev/kubelet/internal/runconfig"
)

func (w *worker) observe(ctx context.Context) error {
	seen, err := w.m.Runtime.Observe(ctx, w.pod.UID, w.seen)
	if err != nil {
		return err
	}
	ids := map[string]bool{}
	var ended []*cri.Container
	for _, c := range seen.Containers {
		ids[c.ID] = true
		if c.State == cri.Exited && !slices.Contains(w.seen.Containers, c) {
			parts := slices.DeleteFunc([]string{c.Message, lastWords(ctx, c)}, func(s string) bool { return s == "" })
			c.Message = strings.Join(parts, ": ") // nobody else has c yet
			ended = append(ended, c)
		}
	}
	// What the first look counts is from before this kubelet.
	if watched := len(w.seen.Sandboxes) > 0; len(ended) > 0 || !watched {
		kills := w.m.Cgroups.PastOOMKills(w.pod)
		nameOOMKills(ended, watched && kills > w.oomKills, &w.status)
		w.oomKills = kills
	}
	for _, s := range seen.Sandboxes {
		ids[s.ID] = true
	}
	gone := func(id string, _ bool) bool { return !ids[id] }
	maps.DeleteFunc(w.replaced, gone)
	maps.DeleteFunc(w.released, gone)
	w.seen = seen
	return nil
}

// lastWords returns a container's termination message or, if it asked for that, the end of its log.
func lastWords(ctx context.Context, c *cri.Container) string {
	const longestMessage, longestLog, logLines = 4096, 2048, 80
	if f, err := os.Open(c.MessageFile); err == nil {
		defer f.Close()
		_, _ = f.Seek(-longestMessage, io.SeekEnd) // a shorter file is read from its start
		if text, _ := io.ReadAll(io.LimitReader(f, longestMessage)); len(text) > 0 {
			return strings.ToValidUTF8(string(text), "?")
		}
	}
	if c.ExitCode == 0 || c.Annotations[cri.AnnotationMessagePolicy] != string(corev1.TerminationMessageFallbackToLogsOnError) {
		return ""
	}
	var tail strings.Builder
	_ = logs.Copy(ctx, &tail, c.LogPath, logs.Options{Tail: logLines}) // a container that never started has no log
	return strings.ToValidUTF8(tail.String()[max(tail.Len()-longestLog, 0):], "?")
}

// announce records the events that follow from a change of status.
func (w *worker) announce(before *corev1.PodStatus) {
	oomKilled := func(s corev1.ContainerStatus) string {
		for _, end := range []*corev1.ContainerStateTerminated{s.State.Terminated, s.LastTerminationState.Terminated} {
			if end != nil && end.Reason == reasonOOMKilled {
				return end.ContainerID
			}
		}
		return ""
	}
	backingOff := func(s corev1.ContainerStatus) bool {
		return s.State.Waiting != nil && s.State.Waiting.Reason == "CrashLoopBackOff"
	}
	for spec := range members(w.pod) {
		old, now := findStatus(before, spec.Name), findStatus(&w.status, spec.Name)
		if id := oomKilled(now); id != "" && id != oomKilled(old) {
			cause := "the node or the pod ran out of memory"
			if limit := spec.Resources.Limits.Memory(); !limit.IsZero() {
				cause = "its memory limit is " + limit.String()
			}
			w.m.Events.Container(w.pod, spec.Name).Warn(reasonOOMKilled, "The kernel killed container %s for lack of memory: %s", spec.Name, cause)
		}
		if backingOff(now) && (!backingOff(old) || old.ContainerID != now.ContainerID) {
			w.m.Events.Container(w.pod, spec.Name).Warn("BackOff", "Container %s keeps exiting; waiting before the next restart", spec.Name)
		}
	}
	if before.Phase == corev1.PodPending && w.status.Phase == corev1.PodRunning {
		w.m.Metrics.PodStart.Observe(time.Since(w.born).Seconds())
		w.m.Metrics.worked("create", w.born)
	}
}

// syncProbers keeps one prober for each running container whose postStart hook has ended.
func (w *worker) syncProbers(ctx context.Context, seen cri.Snapshot) {
	running := map[string]bool{}
	for _, c := range seen.Containers {
		spec, _ := member(w.pod, c.Name)
		if c.State != cri.Running || spec == nil {
			continue
		}
		running[c.ID] = true
		starting := w.running != nil && w.running.Verb == startContainer && w.running.Spec.Name == c.Name
		if w.probers[c.ID] == nil && !starting {
			w.probers[c.ID] = w.startProber(ctx, c, spec)
		}
	}
	for id, p := range w.probers {
		if !running[id] {
			p.Stop()
			delete(w.probers, id)
		} else if w.life.end != nil || w.stopping[id] != nil {
			p.Ending()
		}
	}
}

func (w *worker) startProber(ctx context.Context, c *cri.Container, spec *corev1.Container) *probe.Prober {
	spec = spec.DeepCopy()
	for _, p := range []*corev1.Probe{spec.StartupProbe, spec.LivenessProbe, spec.ReadinessProbe} {
		if p != nil && p.Exec != nil {
			p.Exec.Command = runconfig.ExpandCommand(p.Exec.Command, spec)
		}
	}
	// A restart of the kubelet must not flip readiness: go on from the last status.
	known := probe.State{Unsure: c.Started.Before(w.born)}
	if last := findStatus(&w.status, c.Name); cri.IDOf(last.ContainerID) == c.ID && last.State.Running != nil {
		known = probe.State{Started: ptr.Deref(last.Started, false), Ready: last.Ready}
	}
	p := &probe.Prober{Target: w.target(c.ID, spec), Spec: spec, Since: c.Started, Events: w.m.Events.Container(w.pod, c.Name), Changed: w.poke}
	p.Start(ctx, known)
	return p
}

// target says how probes and hooks reach a container. spec may be nil.
func (w *worker) target(id string, spec *corev1.Container) probe.Target {
	t := probe.Target{Runtime: w.m.Runtime, ID: id, Connections: &w.connections}
	if spec != nil {
		t.Ports = spec.Ports
	}
	var addresses corev1.PodStatus
	hostIPs := w.m.HostIPs()
	if live := w.seen.Live(); w.pod.Spec.HostNetwork {
		setPodIPs(&addresses, hostIPs, hostIPs)
	} else if live != nil {
		setPodIPs(&addresses, live.IPs, hostIPs)
	}
	t.IP = addresses.PodIP
	return t
}
