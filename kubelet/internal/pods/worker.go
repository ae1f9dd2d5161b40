package pods

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/probe"
	"kermo.dev/kubelet/internal/volume"
)

// worker looks after one pod: it observes, plans and acts, and sleeps until something changes.
//
// Anything slow runs as a task beside the loop, so that the status keeps up and a deletion is
// never stuck behind a pull. Only the loop touches the fields below the mailbox: a task returns a
// function, which the loop runs before it next observes.
type worker struct {
	m    *Manager
	log  *zap.Logger
	born time.Time

	published   atomic.Pointer[Pod]
	connections atomic.Int64 // that probes have made
	wake        chan struct{}
	tasks       sync.WaitGroup

	mu      sync.Mutex
	mailbox mailbox

	pod      *corev1.Pod // with the resources that it has been granted
	pending  *corev1.PodCondition
	admitted bool
	seen     cri.Snapshot
	status   corev1.PodStatus
	life     lifecycle
	volumes  volumeState
	limits   *cgroup.Limits // of the pod's cgroup, once we have set them
	oomKills uint64         // in the pod, when a container last ended

	running  *step // the step under way
	cancel   context.CancelFunc
	stopping map[string]*stopTask
	probers  map[string]*probe.Prober
	replaced map[string]bool
	released map[string]bool
	holds    map[string]hold
}

// mailbox is what others tell a worker.
type mailbox struct {
	pod     *corev1.Pod
	removed bool // its source no longer has the pod
	verdict *Verdict
	refresh bool // an object in a volume has changed
	purge   bool // the disk is short, so an ended pod cannot keep its containers and logs
	results []func()
}

type volumeState struct {
	ready       volume.Set
	done, dirty bool // done: the first attempt has ended
	again       time.Time
	cancel      context.CancelFunc // set while they are being prepared
}

func newWorker(m *Manager, pod *corev1.Pod) *worker {
	w := &worker{
		m: m, log: m.Log.With(zap.String("pod", pod.Namespace+"/"+pod.Name), zap.String("uid", string(pod.UID))),
		born: time.Now(), wake: make(chan struct{}, 1), mailbox: mailbox{pod: pod}, pod: asGranted(pod), status: pod.Status,
		volumes:  volumeState{dirty: true},
		stopping: map[string]*stopTask{}, probers: map[string]*probe.Prober{},
		replaced: map[string]bool{}, released: map[string]bool{}, holds: map[string]hold{},
	}
	w.published.Store(&Pod{Pod: w.pod})
	return w
}

// tell changes the mailbox and wakes the worker.
func (w *worker) tell(change func(*mailbox)) {
	w.mu.Lock()
	change(&w.mailbox)
	w.mu.Unlock()
	w.poke()
}

func (w *worker) poke() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// spawn runs a task beside the loop, and the function that it returns in the loop.
func (w *worker) spawn(task func() (finish func())) {
	w.tasks.Go(func() {
		finish := task()
		w.tell(func(m *mailbox) { m.results = append(m.results, finish) })
	})
}

// run returns when the pod has left no trace, or ctx ends. The latter leaves the pod running.
func (w *worker) run(ctx context.Context) {
	defer w.tasks.Wait()
	defer w.syncProbers(ctx, cri.Snapshot{})
	for {
		w.mu.Lock()
		mail := w.mailbox
		w.mailbox.results, w.mailbox.refresh = nil, false
		w.mu.Unlock()
		for _, finish := range mail.results {
			finish()
		}
		if w.life.purged && mail.removed {
			return
		}
		var alarm <-chan time.Time
		if at := w.sync(ctx, mail); !at.IsZero() {
			alarm = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
			return
		case <-w.wake:
		case <-alarm:
		}
	}
}

// sync is one round. It returns when the next is due if nothing happens.
func (w *worker) sync(ctx context.Context, mail mailbox) time.Time {
	defer w.m.Metrics.worked("sync", time.Now())
	if err := w.observe(ctx); err != nil {
		// The last status stands: a runtime that is away says nothing about the pod.
		if ctx.Err() == nil {
			w.fail(holdObserve, "", err)
		}
		return w.holds[holdObserve].Until
	}
	delete(w.holds, holdObserve)
	now := time.Now()
	w.accept(ctx, mail, now)
	w.syncProbers(ctx, w.seen)
	v := w.view(now)
	if w.life.end == nil && v.finished() {
		w.end(now, seconds(w.pod.Spec.TerminationGracePeriodSeconds), nil)
		v.End = w.life.end
	}

	a := plan(v)
	a.Over = a.Over && w.running == nil && w.volumes.cancel == nil
	w.publish(v, a.Over, mail)
	w.stopAll(ctx, &a, now)
	switch {
	case a.Over:
		a.wakeAt(w.windUp(ctx, mail, now))
	case w.running == nil && a.Step.Verb != doNothing:
		w.take(ctx, v, a.Step)
	}
	// A pod that takes long to stop still needs valid tokens. The API gives nothing for one that it has dropped.
	if v.End == nil || !mail.removed && slices.ContainsFunc(w.seen.Containers, (*cri.Container).Alive) {
		a.wakeAt(w.prepare(ctx, now))
	} else if w.volumes.cancel != nil {
		w.volumes.cancel()
	}
	if v.End == nil {
		a.wakeAt(activeDeadline(w.pod, &w.status))
		if w.pending != nil && w.pending.Reason == corev1.PodReasonDeferred {
			a.wakeAt(now.Add(2 * time.Second))
		}
	}
	return a.WakeAt
}

// accept takes in the pod's latest version, and whatever else ends or changes it.
func (w *worker) accept(ctx context.Context, mail mailbox, now time.Time) {
	before := w.pod
	if w.life.end == nil && !w.admitted && !mail.removed && mail.pod.DeletionTimestamp == nil && !terminal(mail.pod.Status.Phase) {
		if len(w.seen.Sandboxes) == 0 {
			w.pod = mail.pod
		}
		if verdict := w.m.admit(ctx, w.pod, len(w.seen.Sandboxes) > 0); verdict != nil {
			w.m.Events.Pod(w.pod).Warn(verdict.Reason, "%s", verdict.Message)
			w.log.Warn("refused a pod", zap.String("reason", verdict.Reason), zap.String("message", verdict.Message))
			w.end(now, 0, verdict)
		} else {
			w.admitted = true
		}
	}
	if w.admitted && w.life.end == nil {
		w.pod, w.pending = w.m.grant(w.pod, mail.pod)
	} else {
		w.pod = mail.pod
	}
	for spec := range members(w.pod) {
		if old, _ := member(before, spec.Name); old != nil && old.Image != spec.Image {
			delete(w.holds, spec.Name)
			if w.running != nil && w.running.Verb == startContainer && w.running.Spec.Name == spec.Name {
				w.cancel()
			}
		}
	}
	if mail.refresh || before != w.pod && !sameButForStatus(before, w.pod) {
		w.volumes.dirty = true
	}
	w.checkEnd(ctx, mail, now)
}

func sameButForStatus(a, b *corev1.Pod) bool {
	return maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Annotations, b.Annotations) && equality.Semantic.DeepEqual(&a.Spec, &b.Spec)
}

func (w *worker) view(now time.Time) view {
	pod := w.pod
	v := view{
		Pod: pod, Seen: withVanished(w.seen, pod, &w.status, now), Now: now, End: w.life.end,
		Prepared: w.volumes.done && w.volumes.ready.Covers(pod),
		Probes:   map[string]probe.State{}, Replaced: w.replaced, Released: w.released, Holds: w.holds,
		Resources:   func(c *corev1.Container) *runtimeapi.LinuxContainerResources { return w.m.Builder.Resources(pod, c) },
		StaleLimits: w.limits == nil || *w.limits != w.m.Cgroups.Limits(pod),
		MaxBackOff:  w.m.MaxBackOff,
	}
	if v.Seen.Live() == nil && v.End == nil {
		v.Admissible = w.networkReady() && !w.m.shadowed(w, pod)
	}
	if w.running != nil && w.running.Verb == startContainer {
		v.Starting = w.running.Spec.Name
	}
	for id, p := range w.probers {
		v.Probes[id] = p.State()
	}
	return v
}

func (w *worker) networkReady() bool {
	complaint := w.m.Health.Report().Network
	if w.pod.Spec.HostNetwork || complaint == "" {
		return true
	}
	w.m.Events.Pod(w.pod).Warn("NetworkNotReady", "The node's pod network is not ready: %s", complaint)
	return false
}

func (w *worker) publish(v view, over bool, mail mailbox) {
	for _, state := range v.Probes {
		if state.Unsure {
			return
		}
	}
	if !terminal(w.status.Phase) { // which is final
		before := w.status
		w.status = statusOf(v, circumstances{Before: before, Over: over, Runtime: w.m.Runtime.Name, HostIPs: w.m.HostIPs(), Pending: w.pending})
		w.announce(&before)
	}
	pod := *w.pod
	pod.Status = w.status
	w.published.Store(&Pod{Pod: &pod, Seen: w.seen, Volumes: w.volumes.ready, Ending: v.End != nil, Over: over})
	if over && !w.life.over {
		w.life.over = true
		w.m.vacate(w.pod.UID)
	}
	if !mail.removed {
		w.m.Reporter.Report(&pod, w.life.cleared)
	}
}

// fail remembers a failure, so that the step is tried again after a pause that grows.
func (w *worker) fail(key, reason string, err error) {
	h := w.holds[key]
	if h.Message != err.Error() {
		w.log.Warn("a step failed and will be tried again", zap.String("step", key), zap.Error(err))
	}
	h.Until = time.Now().Add(min(200*time.Millisecond<<min(h.Failures, 10), 10*time.Second))
	h.Reason, h.Message, h.Failures = reason, err.Error(), h.Failures+1
	w.holds[key] = h
}
