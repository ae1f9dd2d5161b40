package pods

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
)

// circumstances is what a status holds beyond the view.
type circumstances struct {
	Before  corev1.PodStatus
	Over    bool
	Runtime string // the scheme of container IDs
	HostIPs []string
	// Pending is why a resize has not been granted, if it has not.
	Pending *corev1.PodCondition
}

// statusOf returns the kubelet's part of a pod's status. The phase turns terminal only once
// nothing runs, since that is when the scheduler hands the pod's room to others.
func statusOf(v view, in circumstances) corev1.PodStatus {
	s := corev1.PodStatus{
		ObservedGeneration: v.Pod.Generation, QOSClass: cgroup.QOS(v.Pod),
		StartTime: cmp.Or(in.Before.StartTime, ptr.To(stamp(v.Now))),
		PodIP:     in.Before.PodIP, PodIPs: in.Before.PodIPs,
	}
	for _, ip := range in.HostIPs {
		s.HostIP, s.HostIPs = in.HostIPs[0], append(s.HostIPs, corev1.HostIP{IP: ip})
	}
	if live := v.Seen.Live(); v.Pod.Spec.HostNetwork {
		setPodIPs(&s, in.HostIPs, in.HostIPs)
	} else if live != nil {
		setPodIPs(&s, live.IPs, in.HostIPs)
	} else if v.End == nil {
		setPodIPs(&s, nil, nil) // the address may soon be another pod's
	}

	s.Phase = corev1.PodRunning
	succeeded := true
	for spec, r := range members(v.Pod) {
		status := containerStatus(v, in, spec, r)
		switch r {
		case roleInit, roleSidecar:
			s.InitContainerStatuses = append(s.InitContainerStatuses, status)
		case roleEphemeral:
			s.EphemeralContainerStatuses = append(s.EphemeralContainerStatuses, status)
		case roleApp:
			s.ContainerStatuses = append(s.ContainerStatuses, status)
			if status.State.Waiting != nil && status.LastTerminationState.Terminated == nil {
				s.Phase = corev1.PodPending
			}
			succeeded = succeeded && status.State.Terminated != nil && status.State.Terminated.ExitCode == 0
		}
	}
	slices.SortFunc(s.ContainerStatuses, func(a, b corev1.ContainerStatus) int { return cmp.Compare(a.Name, b.Name) })
	if in.Over {
		if s.Phase = corev1.PodFailed; v.End.Verdict != nil {
			s.Reason, s.Message = v.End.Verdict.Reason, v.End.Verdict.Message
		} else if succeeded {
			s.Phase = corev1.PodSucceeded
		}
	}
	s.Conditions = conditions(v, in, &s)
	return s
}

// setPodIPs puts first the address of the node's own first family.
func setPodIPs(s *corev1.PodStatus, ips, hostIPs []string) {
	s.PodIP, s.PodIPs = "", nil
	for _, ip := range ips[:min(len(ips), 2)] {
		s.PodIPs = append(s.PodIPs, corev1.PodIP{IP: ip})
	}
	if len(s.PodIPs) == 2 && len(hostIPs) > 0 && strings.Contains(ips[0], ":") != strings.Contains(hostIPs[0], ":") {
		slices.Reverse(s.PodIPs)
	}
	if len(ips) > 0 {
		s.PodIP = s.PodIPs[0].IP
	}
}

func containerStatus(v view, in circumstances, spec *corev1.Container, r role) corev1.ContainerStatus {
	before := findStatus(&in.Before, spec.Name)
	s := corev1.ContainerStatus{Name: spec.Name, Image: spec.Image, Started: ptr.To(false)}
	for _, m := range spec.VolumeMounts {
		status := corev1.VolumeMountStatus{Name: m.Name, MountPath: m.MountPath, ReadOnly: m.ReadOnly}
		if m.ReadOnly {
			status.RecursiveReadOnly = ptr.To(corev1.RecursiveReadOnlyDisabled)
			if ptr.Deref(m.RecursiveReadOnly, "") == corev1.RecursiveReadOnlyEnabled {
				status.RecursiveReadOnly = m.RecursiveReadOnly
			}
		}
		s.VolumeMounts = append(s.VolumeMounts, status)
	}
	waiting := &corev1.ContainerStateWaiting{Reason: "ContainerCreating"}
	held, isHeld := v.Holds[spec.Name]
	if isHeld {
		waiting = &corev1.ContainerStateWaiting{Reason: held.Reason, Message: held.Message}
	} else if len(v.Pod.Spec.InitContainers) > 0 {
		waiting.Reason = "PodInitializing"
	}
	c := v.Seen.Latest(spec.Name)
	if c == nil {
		s.State.Waiting = waiting
		return s
	}

	s.ContainerID, s.RestartCount = in.Runtime+"://"+c.ID, c.Restarts
	s.Image, s.ImageID = cmp.Or(c.Image, spec.Image), c.ImageRef
	if c.User != nil {
		s.User = &corev1.ContainerUser{Linux: &corev1.LinuxContainerUser{UID: c.User.Uid, GID: c.User.Gid, SupplementalGroups: c.User.SupplementalGroups}}
	}
	if r != roleEphemeral {
		s.AllocatedResources, s.Resources = spec.Resources.Requests, &spec.Resources
		if cpu, memory := v.resized(c, spec); (cpu || memory) && before.Resources != nil {
			s.Resources = before.Resources
		}
	}
	if previous := v.Seen.Run(spec.Name, 1); previous != nil && previous.State == cri.Exited {
		s.LastTerminationState.Terminated = terminated(in.Runtime, previous)
	} else if last := before.LastTerminationState.Terminated; last != nil && last.ContainerID != s.ContainerID {
		s.LastTerminationState.Terminated = last
	}

	hooking := v.Starting == spec.Name && spec.Lifecycle != nil && spec.Lifecycle.PostStart != nil
	switch {
	case c.State == cri.Running && !hooking:
		s.State.Running = &corev1.ContainerStateRunning{StartedAt: stamp(c.Started)}
		verdict := v.Probes[c.ID]
		s.Started, s.Ready = ptr.To(verdict.Started), verdict.Ready && v.inLive(c) && (r == roleApp || r == roleSidecar)
	case c.State != cri.Exited:
		s.State.Waiting = waiting
	default:
		s.State.Terminated = terminated(in.Runtime, c)
		s.Ready = r == roleInit && c.ExitCode == 0
		if !v.restarts(c, r) {
			break
		}
		wait, _ := v.backOff(c, spec)
		if wait > 0 && !isHeld {
			waiting = &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: fmt.Sprintf("back-off %v before the container is restarted", wait)}
		}
		if wait > 0 || isHeld {
			s.LastTerminationState, s.State = s.State, corev1.ContainerState{Waiting: waiting}
		}
	}
	return s
}

func terminated(runtime string, c *cri.Container) *corev1.ContainerStateTerminated {
	return &corev1.ContainerStateTerminated{
		ExitCode: c.ExitCode, Reason: c.Reason, Message: c.Message,
		StartedAt: stamp(c.Started), FinishedAt: stamp(c.Finished), ContainerID: runtime + "://" + c.ID,
	}
}

// findStatus returns a container's status, or an empty one.
func findStatus(s *corev1.PodStatus, name string) corev1.ContainerStatus {
	for _, list := range [][]corev1.ContainerStatus{s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses} {
		if i := slices.IndexFunc(list, func(c corev1.ContainerStatus) bool { return c.Name == name }); i >= 0 {
			return list[i]
		}
	}
	return corev1.ContainerStatus{}
}

// withVanished adds the runs that the last status knows of and the runtime does not, so that
// removing a container neither resets its restart count nor runs a finished job again.
func withVanished(seen cri.Snapshot, pod *corev1.Pod, before *corev1.PodStatus, now time.Time) cri.Snapshot {
	for spec := range members(pod) {
		s := findStatus(before, spec.Name)
		end := s.State.Terminated
		if s.State.Waiting != nil {
			end = s.LastTerminationState.Terminated
		} else if s.State.Running != nil {
			end = &corev1.ContainerStateTerminated{
				ExitCode: 137, Reason: "ContainerStatusUnknown", Message: "The container vanished from the runtime",
				StartedAt: s.State.Running.StartedAt, FinishedAt: stamp(now),
			}
		}
		if latest := seen.Latest(spec.Name); end == nil || latest != nil && latest.Restarts >= s.RestartCount {
			continue
		}
		seen.Containers = append([]*cri.Container{{
			ID: cri.IDOf(s.ContainerID), Name: spec.Name, State: cri.Exited, Restarts: s.RestartCount, Image: s.Image, ImageRef: s.ImageID,
			Started: end.StartedAt.Time, Finished: end.FinishedAt.Time, ExitCode: end.ExitCode, Reason: end.Reason, Message: end.Message,
		}}, seen.Containers...)
	}
	return seen
}

// stamp cuts a time to what the API stores, so that statuses compare equal after a round trip.
func stamp(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }
