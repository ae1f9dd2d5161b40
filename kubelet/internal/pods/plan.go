package pods

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
)

// keptRuns is how many runs of a container stay, so that kubectl logs --previous has one to show.
const keptRuns = 2

// actions is what a pod needs next. Stops run side by side; of all else there is one step at a time.
type actions struct {
	Stop []stop
	Step step
	// WakeAt is when the passing of time alone changes the plan.
	WakeAt time.Time
	// Over says that nothing of an ended pod runs or holds an address.
	Over bool
}

type stop struct {
	Container *cri.Container
	Deadline  time.Time
	Why       string
	Replace   bool // start it again whatever its exit code
}

type verb int

const (
	doNothing verb = iota
	releaseSandbox
	runSandbox
	startContainer
	resize
	removeContainer
	removeSandbox
)

type step struct {
	Verb verb
	// ID is the sandbox to act on or in.
	ID string
	// Spec is the container to start. Container is the one to remove, or one that was created
	// and only needs starting.
	Spec      *corev1.Container
	Container *cri.Container
	// Attempt numbers the new sandbox or run.
	Attempt, Crashes int32
}

// hold is the key under which the step's failure is remembered.
func (s step) hold() string {
	switch s.Verb {
	case releaseSandbox:
		return holdRelease
	case runSandbox:
		return holdSandbox
	case startContainer:
		return s.Spec.Name
	case resize:
		return holdResize
	}
	return holdTidy
}

// plan decides from the present state alone, so it makes no difference who brought that about.
//
// Invariants:
//  1. A dead sandbox is emptied and released before a new one starts, so no address leaks.
//  2. At most one run of a container is alive.
//  3. Nothing starts in a pod that is ending.
func plan(v view) (a actions) {
	if v.End != nil {
		a.Stop = v.finalStops(&a)
	} else {
		a.Stop = v.repairStops()
	}

	live := v.Seen.Live()
	for _, s := range v.Seen.Sandboxes {
		if v.Released[s.ID] || s == live && v.End == nil {
			continue
		}
		if !slices.ContainsFunc(v.Seen.Containers, func(c *cri.Container) bool { return c.SandboxID == s.ID && c.Alive() }) {
			a.offer(v, step{Verb: releaseSandbox, ID: s.ID})
		}
		return a
	}
	switch {
	case v.End != nil:
		a.Over = !slices.ContainsFunc(v.Seen.Containers, (*cri.Container).Alive)
	case live == nil:
		if v.Prepared && v.Admissible {
			s := step{Verb: runSandbox}
			if len(v.Seen.Sandboxes) > 0 {
				s.Attempt = int32(v.Seen.Sandboxes[0].Attempt) + 1
			}
			a.offer(v, s)
		}
		v.offerTidying(&a)
	default:
		if v.StaleLimits || slices.ContainsFunc(v.unresized(), v.resizesInPlace) {
			a.offer(v, step{Verb: resize})
		}
		if v.Prepared {
			v.offerStarts(&a, live)
		}
		v.offerTidying(&a)
	}
	return a
}

// offer makes s the step, unless there is one already or s has failed too recently.
func (a *actions) offer(v view, s step) {
	if until := v.Holds[s.hold()].Until; until.After(v.Now) {
		a.wakeAt(until)
	} else if a.Step.Verb == doNothing {
		a.Step = s
	}
}

func (a *actions) wakeAt(t time.Time) {
	if !t.IsZero() && (a.WakeAt.IsZero() || t.Before(a.WakeAt)) {
		a.WakeAt = t
	}
}

// finalStops ends the regular containers together, then the sidecars from last to first.
func (v view) finalStops(a *actions) (stops []stop) {
	overdue := !v.Now.Before(v.End.Deadline)
	if !overdue {
		a.wakeAt(v.End.Deadline)
		if v.End.Draining {
			return nil
		}
	}
	add := func(c *cri.Container) {
		stops = append(stops, stop{Container: c, Deadline: v.End.Deadline, Why: "the pod is ending"})
	}
	for _, c := range v.Seen.Containers {
		if _, r := member(v.Pod, c.Name); c.Alive() && (r != roleSidecar || overdue) {
			add(c)
		}
	}
	for _, spec := range slices.Backward(v.Pod.Spec.InitContainers) {
		for _, c := range v.Seen.Containers {
			if len(stops) == 0 && c.Name == spec.Name && c.Alive() {
				add(c)
			}
		}
	}
	return stops
}

// repairStops ends the containers of a running pod that cannot stay as they are.
func (v view) repairStops() (stops []stop) {
	for _, c := range v.Seen.Containers {
		if !c.Alive() || c.Name == v.Starting {
			continue
		}
		spec, r := member(v.Pod, c.Name)
		grace := v.Pod.Spec.TerminationGracePeriodSeconds
		s := stop{Container: c}
		switch failed := v.Probes[c.ID].Failed; {
		case spec == nil || c != v.Seen.Latest(c.Name):
			s.Why = "it is not part of the pod"
		case !v.inLive(c):
			s.Why = "its sandbox has died"
		case c.State == cri.Unknown:
			s.Why = "the runtime has lost track of it"
		case r != roleEphemeral && c.Hash != cri.Hash(spec):
			s.Why, s.Replace = "its image has changed", true
		case v.needsRestartToResize(c, spec):
			s.Why, s.Replace = "its resizePolicy asks for a restart", true
		case failed != nil:
			s.Why, s.Replace = "it failed its liveness probe", v.Pod.Spec.RestartPolicy != corev1.RestartPolicyNever
			if !v.Probes[c.ID].Started {
				s.Why = "it failed its startup probe"
			}
			if failed.TerminationGracePeriodSeconds != nil {
				grace = failed.TerminationGracePeriodSeconds
			}
		default:
			continue
		}
		s.Deadline = v.Now.Add(seconds(grace))
		stops = append(stops, s)
	}
	return stops
}

func (v view) resizesInPlace(c *cri.Container) bool {
	spec, _ := member(v.Pod, c.Name)
	return !v.needsRestartToResize(c, spec)
}

func (v view) offerStarts(a *actions, live *cri.Sandbox) {
	passed, position := v.initialized(), -1
	for spec, r := range members(v.Pod) {
		position++
		due := true
		switch r {
		case roleInit:
			due = position == passed
		case roleSidecar:
			due = position <= passed
		case roleApp:
			due = passed == len(v.Pod.Spec.InitContainers)
		}
		if !due {
			continue
		}
		s := step{Verb: startContainer, ID: live.ID, Spec: spec}
		switch c := v.Seen.Latest(spec.Name); {
		case c == nil:
		case c.Alive():
			continue
		case c.State == cri.Created && v.inLive(c):
			s.Container = c
		case c.State == cri.Created, r == roleInit && !v.inLive(c): // a new sandbox is initialized anew
			s.Attempt = c.Restarts + 1
		case !v.restarts(c, r):
			continue
		default:
			wait, crashes := v.backOff(c, spec)
			// The second test keeps a clock that was set back from stretching the wait.
			if at := c.Finished.Add(wait); at.After(v.Now) && !c.Finished.After(v.Now) {
				a.wakeAt(at)
				continue
			}
			s.Attempt, s.Crashes = c.Restarts+1, crashes
		}
		a.offer(v, s)
	}
}

func (v view) offerTidying(a *actions) {
	runs, occupied := map[string]int{}, map[string]bool{}
	for _, c := range v.Seen.Containers {
		occupied[c.SandboxID] = true
		if runs[c.Name]++; runs[c.Name] > keptRuns && !c.Alive() && c.SandboxID != "" {
			a.offer(v, step{Verb: removeContainer, Container: c})
		}
	}
	for i, s := range v.Seen.Sandboxes {
		if i > 0 && !occupied[s.ID] { // the newest carries the count of attempts
			a.offer(v, step{Verb: removeSandbox, ID: s.ID})
		}
	}
}

// seconds converts a grace period.
func seconds(n *int64) time.Duration {
	const longest = 1 << 32 // more would overflow a Duration
	return time.Duration(min(ptr.Deref(n, corev1.DefaultTerminationGracePeriodSeconds), longest)) * time.Second
}
