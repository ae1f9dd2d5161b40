package pods

import (
	"cmp"
	"iter"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/probe"
	"kermo.dev/kubelet/internal/runconfig"
	"kermo.dev/staging/podspec"
)

// view is all that plan and statusOf look at. They change none of it.
type view struct {
	Pod  *corev1.Pod
	Seen cri.Snapshot
	Now  time.Time

	// End is set once the pod must stop for good.
	End *ending
	// Prepared says that volumes are ready; Admissible, that the network is too and that no
	// earlier pod of the name is in the way.
	Prepared, Admissible bool
	// Starting is the container whose start, with its hook, is under way.
	Starting string
	Probes   map[string]probe.State // by container ID
	// Replaced holds the containers that we stopped in order to start them again.
	Replaced map[string]bool
	// Released holds the dead sandboxes whose network is known to be torn down.
	Released map[string]bool
	// Holds keep failed steps from being tried again at once.
	Holds map[string]hold
	// Resources gives a container's wanted cgroup settings; StaleLimits says that the pod's own differ.
	Resources   func(*corev1.Container) *runtimeapi.LinuxContainerResources
	StaleLimits bool
	MaxBackOff  time.Duration
}

type ending struct {
	Deadline time.Time
	// Draining holds back the signals while connections still come.
	Draining bool
	// Verdict is why the kubelet itself ended the pod, if it did.
	Verdict *Verdict
}

// Verdict is the kubelet's reason for failing a pod.
type Verdict struct {
	Reason, Message string
	// Disruption marks a failure that is the node's doing and not the pod's.
	Disruption bool
	// Purge removes the containers and logs at once, to free their disk space.
	Purge bool
	// Grace, if not nil, shortens the pod's own grace period.
	Grace *time.Duration
}

type hold struct {
	Reason, Message string
	Until           time.Time
	Failures        int
}

// Keys of Holds besides container names, which cannot contain a slash.
const (
	holdSandbox = "/sandbox"
	holdRelease = "/release"
	holdResize  = "/resize"
	holdTidy    = "/tidy"
	holdPrepare = "/prepare"
	holdStop    = "/stop"
	holdObserve = "/observe"
)

type role int

const (
	roleInit role = iota
	roleSidecar
	roleApp
	roleEphemeral
)

// members yields a pod's containers in the order of their starts.
func members(pod *corev1.Pod) iter.Seq2[*corev1.Container, role] {
	return func(yield func(*corev1.Container, role) bool) {
		inits, apps, i := len(pod.Spec.InitContainers), len(pod.Spec.Containers), 0
		for c := range podspec.Containers(&pod.Spec) {
			r := roleEphemeral
			switch {
			case i < inits && podspec.IsSidecar(c):
				r = roleSidecar
			case i < inits:
				r = roleInit
			case i < inits+apps:
				r = roleApp
			}
			if i++; !yield(c, r) {
				return
			}
		}
	}
}

// member finds a container by name. The result is nil for a name that the pod does not have.
func member(pod *corev1.Pod, name string) (*corev1.Container, role) {
	for c, r := range members(pod) {
		if c.Name == name {
			return c, r
		}
	}
	return nil, roleApp
}

// inLive reports whether a container belongs to the live sandbox.
func (v view) inLive(c *cri.Container) bool {
	live := v.Seen.Live()
	return c != nil && live != nil && c.SandboxID == live.ID
}

// interrupted reports whether a container ended through the kubelet's doing and not its own: it
// was replaced, or a kubelet died in the middle of starting it.
func (v view) interrupted(c *cri.Container) bool {
	return v.Replaced[c.ID] || c.Reason == "StartError" && strings.Contains(c.Message, "context canceled")
}

// restarts reports whether an exited container is to run again in the same sandbox.
func (v view) restarts(c *cri.Container, r role) bool {
	policy := v.Pod.Spec.RestartPolicy
	switch {
	case r == roleEphemeral || v.End != nil:
		return false
	case r == roleSidecar || v.interrupted(c):
		return true
	case r == roleApp && policy == corev1.RestartPolicyAlways:
		return true
	}
	return c.ExitCode != 0 && policy != corev1.RestartPolicyNever
}

// finished reports whether the pod has run its course: an init container failed for good, or all
// regular containers have ended for good.
func (v view) finished() bool {
	for spec, r := range members(v.Pod) {
		c := v.Seen.Latest(spec.Name)
		done := c != nil && c.State == cri.Exited && !v.restarts(c, r)
		if r == roleInit && done && c.ExitCode != 0 {
			return true
		}
		if r == roleApp && !done {
			return false
		}
	}
	return true
}

// initialized counts the init containers and sidecars that the live sandbox has got past. A later
// container in it proves that all before were passed, whatever has become of them since.
func (v view) initialized() int {
	inits := v.Pod.Spec.InitContainers
	for _, spec := range v.Pod.Spec.Containers {
		if v.inLive(v.Seen.Latest(spec.Name)) {
			return len(inits)
		}
	}
	for i := len(inits) - 1; i >= 0; i-- {
		c := v.Seen.Latest(inits[i].Name)
		if !v.inLive(c) {
			continue
		}
		passed := c.State == cri.Exited && c.ExitCode == 0 && !v.interrupted(c)
		if podspec.IsSidecar(&inits[i]) {
			passed = c.State == cri.Running && v.Probes[c.ID].Started
		}
		if passed {
			return i + 1
		}
		return i
	}
	return 0
}

const (
	firstBackOff = 10 * time.Second
	// stableRun is how long a container must have run for its earlier crashes to be forgiven.
	stableRun = 10 * time.Minute
)

// backOff returns how long an exited container waits, and the count of crashes that its next run
// carries. The first restart is immediate; so is one with a new image or in a new sandbox.
func (v view) backOff(c *cri.Container, spec *corev1.Container) (wait time.Duration, crashes int32) {
	if !v.inLive(c) || c.Hash != cri.Hash(spec) || v.needsRestartToResize(c, spec) {
		return 0, 0
	}
	if c.Crashes == 0 || !c.Started.IsZero() && c.Finished.Sub(c.Started) > stableRun {
		return 0, 1
	}
	return min(firstBackOff<<min(c.Crashes-1, 10), v.MaxBackOff), c.Crashes + 1
}

// resized reports in which resources a container differs from its specification. A runtime that
// does not report resources shows no difference.
func (v view) resized(c *cri.Container, spec *corev1.Container) (cpu, memory bool) {
	if c.Resources == nil {
		return false, false
	}
	have, want := c.Resources, v.Resources(spec)
	return have.CpuShares != want.CpuShares || v.cpuLimitMoved(c, spec, want), have.MemoryLimitInBytes != want.MemoryLimitInBytes
}

// cpuLimitMoved reports whether a container's CPU limit is another than it was given. Its quota alone
// cannot tell: cpuCFSQuota and its period may have changed since, and that is no resize.
func (v view) cpuLimitMoved(c *cri.Container, spec *corev1.Container, want *runtimeapi.LinuxContainerResources) bool {
	have := c.Resources
	if have.CpuQuota > 0 {
		return have.CpuQuota != cgroup.Quota(runconfig.Limit(v.Pod, spec, corev1.ResourceCPU).MilliValue(), cmp.Or(have.CpuPeriod, want.CpuPeriod))
	}
	if want.CpuQuota == 0 {
		return false
	}
	// Either it had no limit, or quotas were off.
	if last := findStatus(&v.Pod.Status, spec.Name); cri.IDOf(last.ContainerID) == c.ID && last.Resources != nil {
		return !last.Resources.Limits.Cpu().Equal(*spec.Resources.Limits.Cpu())
	}
	return have.CpuPeriod > 0
}

func (v view) needsRestartToResize(c *cri.Container, spec *corev1.Container) bool {
	for _, policy := range spec.ResizePolicy {
		if policy.RestartPolicy != corev1.RestartContainer {
			continue
		}
		cpu, memory := v.resized(c, spec)
		if policy.ResourceName == corev1.ResourceCPU && cpu || policy.ResourceName == corev1.ResourceMemory && memory {
			return true
		}
	}
	return false
}

// unresized lists the running containers whose cgroups lag behind their specification.
func (v view) unresized() (list []*cri.Container) {
	for spec, r := range members(v.Pod) {
		if c := v.Seen.Latest(spec.Name); r != roleEphemeral && c != nil && c.State == cri.Running {
			if cpu, memory := v.resized(c, spec); cpu || memory {
				list = append(list, c)
			}
		}
	}
	return list
}
