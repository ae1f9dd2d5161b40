// Package live connects the core to an API server: it feeds it what the watches show, and carries
// out its decisions as bindings, evictions, statuses and events.
package live

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/scheduler/internal/config"
	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/place"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/leader"
)

const (
	// maxCalls bounds the bindings and evictions under way. Decisions wait for a free place, so a
	// pod of high priority never queues behind a backlog of decided ones.
	maxCalls  = 64
	reporters = 4
	// drainTime is how long bindings under way, and then events, get to finish after a stop. The lease
	// is held meanwhile. A leader that loses it gets no time at all.
	drainTime = 3 * time.Second
)

// A Scheduler schedules for one term as the leader.
type Scheduler struct {
	config    *config.Config
	conn      *kube.Conn
	pods      kube.Client[corev1.Pod]
	log       *zap.Logger
	metrics   *Metrics
	recorders map[string]*kube.Recorder // by profile
	term      leader.Term

	mu   sync.Mutex
	core *core.Core

	work, reports chan struct{} // signal that the core may have a decision, or a report
	calls         chan struct{} // holds a token for each call under way
	tasks         sync.WaitGroup
	synced        atomic.Bool
	inDoubt       atomic.Bool // a binding was abandoned that may yet land
}

// New returns a scheduler that has read nothing yet.
func New(cfg *config.Config, conn *kube.Conn, metrics *Metrics, log *zap.Logger) *Scheduler {
	s := &Scheduler{
		config: cfg, conn: conn, pods: kube.For[corev1.Pod](conn).Discarding(), log: log, metrics: metrics,
		recorders: map[string]*kube.Recorder{}, core: core.New(cfg.Profiles, cfg.Timing),
		work: make(chan struct{}, 1), reports: make(chan struct{}, 1), calls: make(chan struct{}, maxCalls),
	}
	for _, p := range cfg.Profiles {
		s.recorders[p.Name] = kube.NewRecorder(conn, p.Name, "")
	}
	return s
}

// Ready fails until the scheduler has read the cluster.
func (s *Scheduler) Ready() error {
	if !s.synced.Load() {
		return errors.New("still reading the cluster")
	}
	return nil
}

// Run reads the cluster and schedules until ctx ends. It is the work of leader.Run.
func (s *Scheduler) Run(ctx context.Context) error {
	var background sync.WaitGroup
	defer background.Wait()
	s.metrics.current.Store(s)
	defer s.metrics.current.Store(nil)

	if s.term = leader.TermOf(ctx); s.term.Usurped {
		if s.fenceLastLeader(ctx); ctx.Err() != nil {
			return leader.ErrUnfinished // so that the next leader does it
		}
	}
	feeds := Feeds(s.conn)
	listed := make(chan struct{}, len(feeds)+1)
	synced := func() { listed <- struct{}{} }
	observe := func(change func(*place.Cluster)) { s.with(func(c *core.Core) { c.Observe(change) }) }
	for _, f := range feeds {
		background.Go(func() { f.follow(ctx, observe, synced) })
	}
	background.Go(func() { s.followPods(ctx, sync.OnceFunc(synced)) })
	for range cap(listed) {
		select {
		case <-listed:
		case <-ctx.Done():
			return nil
		}
	}
	s.synced.Store(true)
	s.log.Info("scheduling")

	draining, abandon := context.WithCancel(s.term.Held)
	defer abandon()
	background.Go(func() { s.writeEvents(ctx, draining) })
	for range reporters {
		background.Go(func() { s.report(ctx) })
	}
	s.decide(ctx, draining)
	defer time.AfterFunc(drainTime, abandon).Stop()
	s.tasks.Wait()
	s.flushEvents(draining)
	if s.inDoubt.Load() {
		return leader.ErrUnfinished
	}
	return nil
}

// with gives f the core, and then wakes whoever may have work.
func (s *Scheduler) with(f func(*core.Core)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f(s.core)
	if pending := s.core.Pending(); pending.Active+pending.Backoff > 0 {
		signal(s.work)
	}
	if s.core.HasReports() {
		signal(s.reports)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *Scheduler) followPods(ctx context.Context, synced func()) {
	set := func(pod *corev1.Pod) { s.with(func(c *core.Core) { c.SetPod(pod, time.Now()) }) }
	list := func(ctx context.Context) (string, error) {
		listed, begun := map[types.UID]bool{}, time.Now()
		meta, err := s.pods.Each(ctx, UnfinishedPods, func(pod *corev1.Pod) {
			listed[pod.UID] = true
			set(pod)
		})
		if err != nil {
			return "", err
		}
		s.with(func(c *core.Core) { c.Relisted(listed, begun, time.Now()) })
		synced()
		return meta.ResourceVersion, nil
	}
	s.pods.Follow(ctx, UnfinishedPods, list, func(kind watch.EventType, pod *corev1.Pod) {
		if kind == watch.Deleted {
			s.with(func(c *core.Core) { c.RemovePod(pod.UID) })
		} else if kind != watch.Bookmark {
			set(pod)
		}
	})
}

// decide takes decisions until ctx ends. A binding that was sent may go on until draining ends.
func (s *Scheduler) decide(ctx, draining context.Context) {
	for s.takeCall(ctx) {
		s.mu.Lock()
		started := time.Now()
		d, ok := s.core.Next(started)
		due := s.core.NextDue()
		s.mu.Unlock()
		if !ok {
			s.endCall()
			s.idle(ctx, due)
			continue
		}
		s.metrics.algorithm.Observe(time.Since(started).Seconds())
		if d.Node != "" {
			s.tasks.Go(func() { s.bind(ctx, draining, d, started) })
			continue
		}
		signal(s.reports)
		s.metrics.attempted(d.Profile, "unschedulable", started)
		if !d.Repeated {
			s.event(d.Profile, d.Pod, corev1.EventTypeWarning, "FailedScheduling", d.Message)
		}
		if len(d.Victims) > 0 {
			s.tasks.Go(func() { s.evict(ctx, d) })
		} else {
			s.endCall()
		}
	}
}

func (s *Scheduler) idle(ctx context.Context, until time.Time) {
	var due <-chan time.Time
	if !until.IsZero() {
		due = time.After(time.Until(until))
	}
	select {
	case <-ctx.Done():
	case <-s.work:
	case <-due:
	}
}

func (s *Scheduler) takeCall(ctx context.Context) bool {
	select {
	case s.calls <- struct{}{}:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

func (s *Scheduler) endCall() { <-s.calls }

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
