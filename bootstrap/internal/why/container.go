package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// recently is for how long a restart counts against a container that runs again.
const recently = 5 * time.Minute

func (s *Snapshot) containers(pod *corev1.Pod) (causes []Cause) {
	specs := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		c := container{s, pod, first(specs, func(c corev1.Container) bool { return c.Name == status.Name }), status}
		causes = append(causes, c.explain()...)
	}
	return causes
}

type container struct {
	*Snapshot
	pod    *corev1.Pod
	spec   corev1.Container
	status corev1.ContainerStatus
}

// Crash returns the exit that explains a container's present state, or nil. previous tells whether its
// log is that of the run before the current one.
func Crash(status corev1.ContainerStatus, now time.Time) (end *corev1.ContainerStateTerminated, previous bool) {
	if end := status.State.Terminated; end != nil {
		if end.ExitCode == 0 {
			return nil, false
		}
		return end, false
	}
	if end := status.LastTerminationState.Terminated; end != nil && (status.State.Waiting != nil || now.Sub(end.FinishedAt.Time) < recently) {
		return end, true
	}
	return nil, false
}

func (c container) explain() []Cause {
	name := c.spec.Name
	switch waiting := ptr.Deref(c.status.State.Waiting, corev1.ContainerStateWaiting{}); waiting.Reason {
	case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError", "RegistryUnavailable":
		return c.imagePull(waiting)
	case "CreateContainerConfigError":
		return cause("ContainerConfig", "the configuration of container "+name+" cannot be put together",
			"Create the ConfigMap, Secret or key that the message names, or correct the pod. The kubelet tries again by itself.", waiting.Message)
	case "CreateContainerError", "RunContainerError", "PostStartHookError":
		return cause("CannotStart", "container "+name+" cannot be started", "Correct its command, mounts, hook or security settings.", waiting.Reason+": "+waiting.Message)
	}
	if end, previous := Crash(c.status, c.Now); end != nil && (c.status.State.Running == nil || c.status.RestartCount > 1 || !c.status.Ready) {
		return c.ended(end, previous)
	}
	if c.status.State.Running == nil || c.status.Ready {
		return nil
	}
	kind, probe := "readiness", c.spec.ReadinessProbe
	if c.spec.StartupProbe != nil && !ptr.Deref(c.status.Started, false) {
		kind, probe = "startup", c.spec.StartupProbe
	}
	if probe == nil {
		return nil
	}
	e := c.probeFailure(kind)
	due := c.status.State.Running.StartedAt.Add(time.Duration(probe.InitialDelaySeconds+probe.PeriodSeconds*probe.FailureThreshold) * time.Second)
	if e == nil && c.Now.Before(due) {
		return passing("Starting", fmt.Sprintf("container %s has not passed its %s probe yet", name, kind), "the probe: "+describeProbe(probe))
	}
	return cause("Probe", fmt.Sprintf("the %s probe of container %s fails", kind, name),
		"Correct the probe, or find out why the program fails it: "+kubectl(c.pod, "logs %s -c %s", c.pod.Name, name)+".", "the probe: "+describeProbe(probe), c.quote(e))
}

func (c container) ownEvent(match func(*corev1.Event) bool) *corev1.Event {
	return c.event(c.pod, func(e *corev1.Event) bool {
		return strings.HasSuffix(e.InvolvedObject.FieldPath, "{"+c.spec.Name+"}") && match(e)
	})
}

func (c container) probeFailure(kind string) *corev1.Event {
	return c.ownEvent(func(e *corev1.Event) bool {
		return e.Reason == "Unhealthy" && strings.Contains(strings.ToLower(e.Message), kind+" probe")
	})
}

func (c container) imagePull(waiting corev1.ContainerStateWaiting) []Cause {
	// While the kubelet backs off, only an event may still have the registry's answer.
	e := c.ownEvent(func(e *corev1.Event) bool { return e.Reason == "Failed" && !strings.HasPrefix(e.Message, "Error: ") })
	evidence := cmp.Or(c.quote(e), waiting.Reason+": "+waiting.Message)
	has := func(words ...string) bool {
		return slices.ContainsFunc(words, func(w string) bool { return strings.Contains(strings.ToLower(evidence), w) })
	}
	next := "Check the image's name, and that node " + c.pod.Spec.NodeName + " can reach the registry."
	switch {
	case waiting.Reason == "ErrImageNeverPull":
		next = "Load the image on node " + c.pod.Spec.NodeName + ", or change imagePullPolicy from Never."
	case waiting.Reason == "InvalidImageName" || has("not found", "manifest unknown"):
		next = "Correct the image's name or tag, or push it."
	case has("unauthorized", "denied", "forbidden", "authorization failed"):
		next = "Give the pod or its service account an imagePullSecret for that registry, and check the image's name."
	case has("x509", "certificate"):
		next = "Put the registry's CA in /etc/containerd/certs.d on the nodes."
	}
	return cause("ImagePull", "the image "+c.spec.Image+" cannot be pulled", next, evidence, c.quote(c.event(c.pod, because("FailedToRetrieveImagePullSecret"))))
}

func (c container) ended(end *corev1.ContainerStateTerminated, previous bool) []Cause {
	name := c.spec.Name
	exit := fmt.Sprintf("it ended %s with status %d (%s); restarts: %d", c.Ago(end.FinishedAt.Time), end.ExitCode, end.Reason, c.status.RestartCount)
	logs := kubectl(c.pod, "logs %s -c %s", c.pod.Name, name)
	if previous {
		logs = kubectl(c.pod, "logs %s -c %s --previous", c.pod.Name, name)
	}
	if end.Reason == "OOMKilled" {
		limit := "it has no memory limit, so the node or the pod ran out"
		if memory := c.spec.Resources.Limits.Memory(); !memory.IsZero() {
			limit = "its memory limit is " + memory.String()
		}
		return cause("OOMKilled", "container "+name+" runs out of memory", "Raise its memory request and limit, or make it use less.", exit, limit)
	}
	if end.Reason == "StartError" {
		return cause("CannotStart", "container "+name+" cannot be started", "Correct its command, mounts, hook or security settings.", end.Message)
	}
	// A probe kills by signal. A program that chose to exit fails its probes too, but not because of them.
	if signalled := end.ExitCode == 0 || end.ExitCode == 137 || end.ExitCode == 143; signalled || c.killedByProbe(end) {
		probes := []*corev1.Probe{c.spec.LivenessProbe, c.spec.StartupProbe}
		for i, kind := range []string{"liveness", "startup"} {
			if e := c.probeFailure(kind); probes[i] != nil && e != nil && !lastSeen(e).Before(end.StartedAt.Time) {
				return cause("Probe", fmt.Sprintf("the %s probe of container %s fails, so the kubelet restarts it", kind, name),
					"Correct the probe or give it more time, or find out why the program fails it: "+logs+".", "the probe: "+describeProbe(probes[i]), c.quote(e), exit)
			}
		}
	}
	evidence := []string{exit, strings.TrimSpace(end.Message)}
	for _, line := range c.Logs[Container{c.pod.Namespace, c.pod.Name, name}] {
		evidence = append(evidence, "log: "+line)
	}
	if end.ExitCode == 0 {
		return cause("Exits", "container "+name+" finishes, but is meant to keep running", "Keep its program in the foreground, or run it as a Job.", evidence...)
	}
	return cause("Crash", fmt.Sprintf("container %s exits with status %d", name, end.ExitCode), "Read its log: "+logs+".", evidence...)
}

func (c container) killedByProbe(end *corev1.ContainerStateTerminated) bool {
	e := c.ownEvent(func(e *corev1.Event) bool { return e.Reason == "Killing" && strings.Contains(e.Message, "probe") })
	return e != nil && !lastSeen(e).Before(end.StartedAt.Time)
}

func describeProbe(p *corev1.Probe) string {
	var action string
	switch {
	case p.HTTPGet != nil:
		action = fmt.Sprintf("GET %s on port %s", p.HTTPGet.Path, &p.HTTPGet.Port)
	case p.TCPSocket != nil:
		action = "a connection to port " + p.TCPSocket.Port.String()
	case p.GRPC != nil:
		action = fmt.Sprint("a gRPC health check on port ", p.GRPC.Port)
	case p.Exec != nil:
		action = fmt.Sprintf("the command %q", p.Exec.Command)
	}
	return fmt.Sprintf("%s, every %ds, with a timeout of %ds", action, p.PeriodSeconds, p.TimeoutSeconds)
}
