// Package pods runs the node's pods, with one worker for each. A worker reads its pod's state from
// the runtime, plans with a pure function (plan.go), acts, and reports a status (status.go).
//
// Nothing is remembered that cannot be read back from the runtime, the disk or the pod's last
// status. So a restart of the kubelet, or a change of kubelets, disturbs no container.
package pods

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/device"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/image"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/kubelet/internal/report"
	"kermo.dev/kubelet/internal/runconfig"
	"kermo.dev/kubelet/internal/volume"
)

// Options are the parts that workers use.
type Options struct {
	Log      *zap.Logger
	Dirs     layout.Dirs
	Runtime  *cri.Client
	Health   *cri.Health
	Cgroups  *cgroup.Tree
	Objects  *objects.Store
	Volumes  *volume.Host
	Images   *image.Store
	Devices  *device.Plugins
	Builder  *runconfig.Builder
	Reporter *report.Writer
	Events   event.Sink
	Metrics  *Metrics
	HostIPs  func() []string
	Rules    Rules

	MaxBackOff time.Duration
	Drain      bool
}

// Pod is a pod as the node has it now. It is never changed.
type Pod struct {
	*corev1.Pod // with the granted resources and the present status
	Seen        cri.Snapshot
	Volumes     volume.Set
	// Ending is set once the pod is on its way out, and Over once nothing of it runs.
	Ending, Over bool
}

// Static reports whether the pod comes from a file.
func (p Pod) Static() bool { return isStatic(p.Pod) }

func isStatic(pod *corev1.Pod) bool { return pod.Annotations[cri.AnnotationSource] == cri.SourceFile }

// Manager keeps a worker for each pod that is wanted or has left something behind.
type Manager struct {
	Options
	ctx     context.Context
	running sync.WaitGroup

	mu sync.Mutex
	// Each is nil until its source has spoken: until then nothing of that source counts as left over.
	static, api map[types.UID]*corev1.Pod
	apiTrusted  bool
	workers     map[types.UID]*worker

	room room
}

// NewManager returns a manager whose workers run until ctx ends.
func NewManager(ctx context.Context, opts Options) *Manager {
	return &Manager{Options: opts, ctx: ctx, workers: map[types.UID]*worker{}, room: room{pods: map[types.UID]*corev1.Pod{}}}
}

// SetStatic replaces the static pods.
func (m *Manager) SetStatic(pods []*corev1.Pod) {
	m.mu.Lock()
	first := m.static == nil
	m.mu.Unlock()
	// Those of an earlier manifest must be known, and go, before their successors take their ports.
	var leftovers []*corev1.Pod
	if first {
		leftovers = m.findLeftovers(m.ctx)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.static = byUID(pods)
	m.evictLeftovers(leftovers)
	m.reconcile()
}

// SetBound replaces the pods that the API has bound to this node. gone holds the last state of
// those just deleted. A list that is not trusted, being a checkpoint, causes no clean-up of
// pods that it does not know.
func (m *Manager) SetBound(pods, gone []*corev1.Pod, trusted bool) {
	m.mu.Lock()
	for _, pod := range gone {
		if w := m.workers[pod.UID]; w != nil {
			w.tell(func(mail *mailbox) { mail.pod = pod })
		}
	}
	first := trusted && !m.apiTrusted
	m.api, m.apiTrusted = byUID(pods), trusted
	m.reconcile()
	m.mu.Unlock()
	if first {
		m.Sweep(m.ctx)
	}
}

func byUID(pods []*corev1.Pod) map[types.UID]*corev1.Pod {
	index := make(map[types.UID]*corev1.Pod, len(pods))
	for _, pod := range pods {
		index[pod.UID] = pod
	}
	return index
}

func (m *Manager) wanted(uid types.UID) *corev1.Pod {
	if pod := m.static[uid]; pod != nil {
		return pod
	}
	return m.api[uid]
}

// reconcile matches workers to the wanted pods. A pod that comes back while its worker is still
// removing it gets a new worker when that one is done.
func (m *Manager) reconcile() {
	for uid, w := range m.workers {
		pod := m.wanted(uid)
		w.mu.Lock()
		mail := w.mailbox
		w.mu.Unlock()
		switch {
		case mail.removed || mail.pod == pod:
		case pod == nil:
			m.Reporter.Forget(mail.pod)
			w.tell(func(mail *mailbox) { mail.removed = true })
		default:
			w.tell(func(mail *mailbox) { mail.pod = pod })
		}
	}
	var fresh []*worker
	for _, source := range []map[types.UID]*corev1.Pod{m.static, m.api} {
		for uid, pod := range source {
			if m.workers[uid] == nil {
				m.Reporter.Track(pod)
				w := newWorker(m, pod)
				fresh = append(fresh, w)
				if pod.Status.StartTime != nil && !terminal(pod.Status.Phase) {
					m.room.occupy(w.pod) // before any newcomer is admitted
				}
			}
		}
	}
	for _, w := range fresh {
		m.launch(w)
	}
}

func (m *Manager) launch(w *worker) {
	uid := w.pod.UID
	m.workers[uid] = w
	m.running.Go(func() {
		w.run(m.ctx)
		m.mu.Lock()
		defer m.mu.Unlock()
		if delete(m.workers, uid); m.ctx.Err() == nil && m.wanted(uid) != nil {
			m.reconcile()
		}
	})
}

// Wait returns when all workers have, after the manager's context has ended.
func (m *Manager) Wait() {
	m.running.Wait()
}

func (m *Manager) tell(uid types.UID, change func(*mailbox)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w := m.workers[uid]; w != nil {
		w.tell(change)
	}
}

// Changed says that the runtime's state of a pod has changed.
func (m *Manager) Changed(uid types.UID) { m.tell(uid, func(*mailbox) {}) }

// Refresh says that an object in one of a pod's volumes has changed.
func (m *Manager) Refresh(uid types.UID) { m.tell(uid, func(mail *mailbox) { mail.refresh = true }) }

// Fail ends a pod for good.
func (m *Manager) Fail(uid types.UID, verdict Verdict) {
	m.tell(uid, func(mail *mailbox) { mail.verdict = &verdict })
}

// Purge removes the containers and logs of a pod once it has ended.
func (m *Manager) Purge(uid types.UID) { m.tell(uid, func(mail *mailbox) { mail.purge = true }) }

// RenewStatic starts afresh the static pods that were failed. Unlike others, nobody would replace them.
func (m *Manager) RenewStatic() {
	for _, w := range m.allWorkers() {
		if p := w.published.Load(); p.Static() && p.Ending && (!p.Over || p.Status.Reason != "") {
			w.tell(func(mail *mailbox) { mail.removed = true }) // it is still wanted, so it gets a new worker
		}
	}
}

// WakeWaiting has the pods without a sandbox look again at what keeps them waiting.
func (m *Manager) WakeWaiting() {
	for _, w := range m.allWorkers() {
		if p := w.published.Load(); p.Seen.Live() == nil && !p.Ending {
			w.poke()
		}
	}
}

func (m *Manager) allWorkers() []*worker {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.workers))
}

// shadowed reports whether a static pod must wait for an earlier version of itself to end.
func (m *Manager) shadowed(self *worker, pod *corev1.Pod) bool {
	return isStatic(pod) && slices.ContainsFunc(m.allWorkers(), func(w *worker) bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		other := w.published.Load()
		return w != self && w.mailbox.removed && !other.Over && other.Name == pod.Name && other.Namespace == pod.Namespace
	})
}

// Pods returns the pods that have a source, in no order.
func (m *Manager) Pods() []*Pod {
	m.mu.Lock()
	defer m.mu.Unlock()
	var pods []*Pod
	for uid, w := range m.workers {
		if m.wanted(uid) != nil {
			pods = append(pods, w.published.Load())
		}
	}
	return pods
}

// Find returns a pod by name, or nil.
func (m *Manager) Find(namespace, name string) *Pod {
	for _, pod := range m.Pods() {
		if pod.Namespace == namespace && pod.Name == name {
			return pod
		}
	}
	return nil
}
