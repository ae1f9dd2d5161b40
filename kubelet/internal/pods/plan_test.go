package pods

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/probe"
)

// podOf names its containers by role: i… is an init container, s… a sidecar, anything else a regular one.
func podOf(policy corev1.RestartPolicy, names ...string) *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: policy}}
	for _, name := range names {
		c := corev1.Container{Name: name, Image: "demo"}
		switch name[0] {
		case 's':
			c.RestartPolicy = ptr.To(corev1.ContainerRestartPolicyAlways)
			fallthrough
		case 'i':
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

// A world carries plans out on a snapshot, keeps a transcript, and checks plan's invariants.
type world struct {
	view
	t   *testing.T
	log []string
}

func newWorld(t *testing.T, pod *corev1.Pod) *world {
	w := &world{t: t, view: view{Pod: pod, Now: time.Unix(1e9, 0), Prepared: true, Admissible: true, MaxBackOff: 5 * time.Minute}}
	w.Probes = map[string]probe.State{}
	w.forget()
	return w
}

// forget is a restart of the kubelet.
func (w *world) forget() { w.Replaced, w.Released = map[string]bool{}, map[string]bool{} }

func (w *world) exit(name string, code int32) {
	if c := w.Seen.Latest(name); c != nil && c.Alive() {
		c.State, c.ExitCode, c.Finished = cri.Exited, code, w.Now
	}
}

func (w *world) powerCut() {
	for _, c := range w.Seen.Containers {
		w.exit(c.Name, 255)
	}
	for _, s := range w.Seen.Sandboxes {
		s.Ready = false
	}
	w.forget()
}

// round acts on one plan, and reports whether it held anything.
func (w *world) round() bool {
	if w.End == nil && w.finished() {
		w.End = &ending{Deadline: w.Now.Add(30 * time.Second)}
	}
	a := plan(w.view)
	var stopped []string
	for _, s := range a.Stop {
		w.exit(s.Container.Name, 0)
		w.Replaced[s.Container.ID], stopped = s.Replace, append(stopped, s.Container.Name)
	}
	if slices.Sort(stopped); len(stopped) > 0 {
		w.log = append(w.log, "stop "+strings.Join(stopped, "+"))
	}
	w.carryOut(a.Step)
	return len(a.Stop) > 0 || a.Step.Verb != doNothing
}

func (w *world) carryOut(s step) {
	isTarget := func(sandbox *cri.Sandbox) bool { return sandbox.ID == s.ID }
	if w.End != nil && (s.Verb == runSandbox || s.Verb == startContainer) {
		w.t.Fatalf("something starts in a pod that is ending, after %v", w.log)
	}
	switch s.Verb {
	case releaseSandbox:
		sandbox := w.Seen.Sandboxes[slices.IndexFunc(w.Seen.Sandboxes, isTarget)]
		if sandbox.IPs != nil {
			w.log = append(w.log, "release")
		}
		sandbox.Ready, sandbox.IPs, w.Released[s.ID] = false, nil, true
	case runSandbox:
		if slices.ContainsFunc(w.Seen.Sandboxes, func(old *cri.Sandbox) bool { return old.IPs != nil }) {
			w.t.Fatalf("a new sandbox starts while an old one holds an address, after %v", w.log)
		}
		sandbox := &cri.Sandbox{ID: fmt.Sprint("sandbox", s.Attempt), Attempt: uint32(s.Attempt), Ready: true, IPs: []string{"10.0.0.2"}}
		w.Seen.Sandboxes, w.log = slices.Insert(w.Seen.Sandboxes, 0, sandbox), append(w.log, "sandbox")
	case startContainer:
		if last := w.Seen.Latest(s.Spec.Name); last != nil && (last.Alive() || last.Restarts >= s.Attempt) {
			w.t.Fatalf("run %d of %s starts beside %+v, after %v", s.Attempt, s.Spec.Name, last, w.log)
		}
		c := &cri.Container{
			ID: fmt.Sprint(s.Spec.Name, "#", s.Attempt), SandboxID: s.ID, Name: s.Spec.Name, State: cri.Running,
			Restarts: s.Attempt, Crashes: s.Crashes, Hash: cri.Hash(s.Spec), Started: w.Now,
		}
		w.Seen.Containers, w.log = slices.Insert(w.Seen.Containers, 0, c), append(w.log, c.ID)
		w.Probes[c.ID] = probe.State{Started: true, Ready: true}
	case removeContainer:
		w.Seen.Containers = slices.DeleteFunc(w.Seen.Containers, func(c *cri.Container) bool { return c == s.Container })
	case removeSandbox:
		w.Seen.Sandboxes = slices.DeleteFunc(w.Seen.Sandboxes, isTarget)
	}
}

// settle acts until the plan is empty, and returns what was done.
func (w *world) settle() string {
	w.log = nil
	for rounds := 0; w.round(); rounds++ {
		if rounds > 200 {
			w.t.Fatalf("the plans do not end: %v", w.log)
		}
	}
	return strings.Join(w.log, ", ")
}

func (w *world) expect(want string) {
	w.t.Helper()
	if got := w.settle(); got != want {
		w.t.Fatalf("the worker did %q, want %q", got, want)
	}
}

func (w *world) status(before corev1.PodStatus) corev1.PodStatus {
	return statusOf(w.view, circumstances{Before: before, Over: plan(w.view).Over, Runtime: "cri"})
}

func TestSidecarsStartFirstAndStopLast(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyNever, "s1", "init", "s2", "a", "b"))
	w.expect("sandbox, s1#0, init#0")
	w.exit("init", 0)
	w.expect("s2#0, a#0, b#0")
	w.exit("s1", 1)
	w.expect("s1#1")
	w.End = &ending{Deadline: w.Now.Add(time.Minute), Draining: true}
	w.expect("")
	w.End.Draining = false
	w.expect("stop a+b, stop s2, stop s1, release")
}

func TestEverythingStopsAtOnceWhenTheGraceIsOver(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyAlways, "s1", "s2", "a"))
	w.settle()
	w.End = &ending{Deadline: w.Now, Draining: true}
	w.expect("stop a+s1+s2, release")
}

func TestBackOffDoublesToItsCapOutlivesTheKubeletAndIsForgiven(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyAlways, "a"))
	w.settle()
	var waits []time.Duration
	for _, ran := range []time.Duration{0, 0, 0, 0, 0, 0, 0, 0, time.Hour, 0} {
		w.Now = w.Now.Add(ran)
		w.exit("a", 1)
		w.forget()
		began := w.Now
		if w.settle() == "" {
			w.Now = plan(w.view).WakeAt
			w.settle()
		}
		waits = append(waits, w.Now.Sub(began))
	}
	if got, want := fmt.Sprint(waits), "[0s 10s 20s 40s 1m20s 2m40s 5m0s 5m0s 0s 10s]"; got != want {
		t.Errorf("the waits are %s, want %s", got, want)
	}
	if len(w.Seen.Containers) != keptRuns {
		t.Errorf("%d runs are kept", len(w.Seen.Containers))
	}
}

func TestEachRebootReleasesTheAddressAndInitializesAgain(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyAlways, "init", "a"))
	w.expect("sandbox, init#0")
	for boot := range 5 {
		w.exit("init", 0)
		w.expect(fmt.Sprint("a#", boot))
		w.powerCut()
		w.expect(fmt.Sprint("release, sandbox, init#", boot+1))
	}
}

func TestOnlyANewImageRestartsARunningContainer(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyNever, "a"))
	w.settle()
	w.Pod.Spec.Containers[0].TerminationMessagePath = "/a/new/default"
	w.expect("")
	w.Pod.Spec.Containers[0].Image = "demo:2"
	w.expect("stop a, a#1")
}

func TestResizePolicyChoosesBetweenUpdateAndRestart(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyAlways, "a"))
	w.Pod.Spec.Containers[0].ResizePolicy = []corev1.ContainerResizePolicy{{ResourceName: corev1.ResourceMemory, RestartPolicy: corev1.RestartContainer}}
	w.settle()
	want := &runtimeapi.LinuxContainerResources{CpuShares: 20, MemoryLimitInBytes: 1}
	w.Resources = func(*corev1.Container) *runtimeapi.LinuxContainerResources { return want }
	w.Seen.Latest("a").Resources = &runtimeapi.LinuxContainerResources{CpuShares: 10, MemoryLimitInBytes: 1}
	if a := plan(w.view); a.Step.Verb != resize || len(a.Stop) > 0 {
		t.Fatalf("for more CPU the plan is %+v", a)
	}
	want.MemoryLimitInBytes = 2
	w.expect("stop a, a#1")
}

func TestOnlyANewCPULimitIsAResizeWhateverTheQuotaSettings(t *testing.T) {
	cpu := func(milli int64) corev1.ResourceRequirements {
		return corev1.ResourceRequirements{Limits: corev1.ResourceList{corev1.ResourceCPU: *resource.NewMilliQuantity(milli, resource.DecimalSI)}}
	}
	// A period of zero stands for quotas that are off.
	settings := func(milli, period int64) *runtimeapi.LinuxContainerResources {
		return &runtimeapi.LinuxContainerResources{CpuPeriod: period, CpuQuota: milli * period / 1000}
	}
	for _, c := range []struct {
		limit, period, newLimit, newPeriod int64
		resized                            bool
	}{
		{500, 100_000, 500, 0, false},
		{500, 0, 500, 100_000, false},
		{500, 100_000, 500, 50_000, false},
		{500, 100_000, 1000, 50_000, true}, // the same quota, by chance
		{500, 100_000, 1000, 0, true},
		{500, 0, 1000, 100_000, true},
		{500, 0, 1000, 0, false}, // there is nothing to apply
		{0, 100_000, 500, 100_000, true},
	} {
		w := newWorld(t, podOf(corev1.RestartPolicyAlways, "a"))
		w.Pod.Spec.Containers[0].Resources = cpu(c.newLimit)
		w.settle()
		run := w.Seen.Latest("a")
		run.Resources = settings(c.limit, c.period)
		w.Pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "a", ContainerID: "test://" + run.ID, Resources: new(cpu(c.limit))}}
		w.Resources = func(*corev1.Container) *runtimeapi.LinuxContainerResources { return settings(c.newLimit, c.newPeriod) }
		if got := plan(w.view).Step.Verb == resize; got != c.resized {
			t.Errorf("%+v: a resize is planned: %v", c, got)
		}
	}
}

func TestRemovedContainersAreNotRunAgainNorCountedAnew(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyOnFailure, "done", "busy"))
	w.settle()
	w.exit("done", 0)
	w.exit("busy", 1)
	w.expect("busy#1")
	before := w.status(corev1.PodStatus{})
	w.Seen = withVanished(cri.Snapshot{}, w.Pod, &before, w.Now)
	w.expect("sandbox, busy#2")
}

func TestPhaseIsTerminalOnlyOnceNothingRuns(t *testing.T) {
	w := newWorld(t, podOf(corev1.RestartPolicyNever, "s1", "a"))
	w.settle()
	w.exit("a", 0)
	for w.End == nil || !plan(w.view).Over {
		if phase := w.status(corev1.PodStatus{}).Phase; phase != corev1.PodRunning {
			t.Fatalf("after %v the phase is %s", w.log, phase)
		}
		w.round()
	}
	if phase := w.status(corev1.PodStatus{}).Phase; phase != corev1.PodSucceeded {
		t.Errorf("in the end the phase is %s", phase)
	}
}

func TestAnyHistoryConverges(t *testing.T) {
	for seed := range uint64(500) {
		r := rand.New(rand.NewPCG(seed, 0))
		var names []string
		for i := range r.IntN(4) {
			names = append(names, fmt.Sprint([]string{"i", "s"}[r.IntN(2)], i))
		}
		names = append(names, []string{"a", "b"}[:1+r.IntN(2)]...)
		policy := []corev1.RestartPolicy{corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever}[r.IntN(3)]
		w := newWorld(t, podOf(policy, names...))
		for range 60 {
			switch r.IntN(12) {
			case 0:
				w.forget()
			case 1:
				w.powerCut()
			case 2:
				if live := w.Seen.Live(); live != nil {
					live.Ready = false
				}
			case 3, 4:
				w.exit(names[r.IntN(len(names))], r.Int32N(2))
			case 5:
				w.Now = w.Now.Add(time.Minute)
			default:
				w.round()
			}
		}
		// Then calm: init containers succeed, and every back-off passes.
		for range len(names) + 2 {
			for _, name := range names {
				if name[0] == 'i' {
					w.exit(name, 0)
				}
			}
			w.Now = w.Now.Add(time.Hour)
			w.settle()
		}
		if w.End == nil {
			for spec, role := range members(w.Pod) {
				if c := w.Seen.Latest(spec.Name); c == nil || !c.Alive() && w.restarts(c, role) {
					t.Fatalf("seed %d: in %s pod %v, %s rests at %+v", seed, policy, names, spec.Name, c)
				}
			}
			w.End = &ending{Deadline: w.Now.Add(time.Minute)}
			w.settle()
		} else if policy == corev1.RestartPolicyAlways {
			t.Fatalf("seed %d: a pod that always restarts has finished", seed)
		}
		if !plan(w.view).Over || slices.ContainsFunc(w.Seen.Sandboxes, func(s *cri.Sandbox) bool { return s.IPs != nil }) {
			t.Fatalf("seed %d: the pod does not come to an end", seed)
		}
	}
}

func TestUnsupportedFeaturesAreRefusedByName(t *testing.T) {
	for want, change := range map[string]func(*corev1.PodSpec){
		"hostUsers":      func(s *corev1.PodSpec) { s.HostUsers = ptr.To(false) },
		"resourceClaims": func(s *corev1.PodSpec) { s.ResourceClaims = []corev1.PodResourceClaim{{}} },
		"volumeDevices":  func(s *corev1.PodSpec) { s.Containers[0].VolumeDevices = []corev1.VolumeDevice{{}} },
		"AppArmor is off": func(s *corev1.PodSpec) {
			s.SecurityContext = &corev1.PodSecurityContext{AppArmorProfile: &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeRuntimeDefault}}
		},
		"the node itself": func(s *corev1.PodSpec) {
			s.HostNetwork, s.SecurityContext = true, &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: "net/ipv4/tcp_syncookies"}}}
		},
	} {
		pod := podOf(corev1.RestartPolicyAlways, "a")
		change(&pod.Spec)
		if verdict := (Rules{}).lacks(pod); verdict == nil || !strings.Contains(verdict.Message, want) {
			t.Errorf("the verdict is %+v, want one that says %q", verdict, want)
		}
	}
}
