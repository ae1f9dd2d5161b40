package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"
)

const (
	maxWaitingEvents = 16384
	rememberedEvents = 4096
	maxEventMessage  = 1024
	repeatInterval   = 10 * time.Second // the least time between two writes of one event
	eventAttempts    = 5
)

// A Recorder writes Events in the background. Recording never blocks. Repeats raise
// the count of one Event, and when too many wait the new ones are dropped and the loss is logged.
type Recorder struct {
	// Yield, if set before Run, is called before each write. It may wait while more urgent work goes
	// on. It is passed over once half the queue is full, so that yielding loses no event.
	Yield func(context.Context)

	client Client[corev1.Event]
	source corev1.EventSource
	queue  chan *series

	mu      sync.Mutex
	known   *lru.Cache // of occurrence to *series
	resting []*series  // repeated too soon after their last write
	dropped int
}

type occurrence struct {
	object                corev1.ObjectReference
	kind, reason, message string
}

// A series is an occurrence and its repeats.
type series struct {
	occurrence
	first, last, written time.Time
	count                int32
	waiting              bool // in the queue, or resting
}

// NewRecorder returns a recorder for a component, such as "kubelet". host is its node, or empty.
func NewRecorder(conn *Conn, component, host string) *Recorder {
	return &Recorder{
		client: For[corev1.Event](conn).Discarding(),
		source: corev1.EventSource{Component: component, Host: host},
		queue:  make(chan *series, maxWaitingEvents),
		known:  lru.New(rememberedEvents),
	}
}

// Ref refers to an object. Set FieldPath on the result to refer to one container of a pod.
func Ref(obj metav1.Object) corev1.ObjectReference {
	ref := corev1.ObjectReference{Namespace: obj.GetNamespace(), Name: obj.GetName(), UID: obj.GetUID()}
	ref.APIVersion, ref.Kind = kindOf(reflect.TypeOf(obj).Elem()).ToAPIVersionAndKind()
	if typed, err := meta.TypeAccessor(obj); err == nil && typed.GetKind() != "" {
		ref.APIVersion, ref.Kind = typed.GetAPIVersion(), typed.GetKind()
	}
	return ref
}

// Eventf records that something happened to an object. kind is corev1.EventTypeNormal or
// corev1.EventTypeWarning. A nil Recorder records nothing.
func (r *Recorder) Eventf(object corev1.ObjectReference, kind, reason, format string, args ...any) {
	if r == nil {
		return
	}
	message := fmt.Sprintf(format, args...)
	if len(message) > maxEventMessage {
		message = strings.ToValidUTF8(message[:maxEventMessage-3], "") + "..."
	}
	what, now := occurrence{object, kind, reason, message}, time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	var s *series
	if found, ok := r.known.Get(what); ok {
		s = found.(*series)
	} else {
		s = &series{occurrence: what, first: now}
		r.known.Add(what, s)
	}
	s.count++
	s.last = now
	if !s.waiting {
		r.enqueue(s, now)
	}
}

func (r *Recorder) enqueue(s *series, now time.Time) {
	s.waiting = true
	if now.Sub(s.written) < repeatInterval {
		r.resting = append(r.resting, s)
		return
	}
	select {
	case r.queue <- s:
	default:
		s.waiting = false
		r.dropped++
	}
}

// Run writes events, one at a time, until ctx ends. Several goroutines may run it, to write that many at once.
func (r *Recorder) Run(ctx context.Context) {
	tick := time.NewTicker(repeatInterval / 2)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-tick.C:
			r.wakeResting(now)
		case s := <-r.queue:
			if r.Yield != nil && len(r.queue) < maxWaitingEvents/2 {
				r.Yield(ctx)
			}
			r.write(ctx, s)
		}
	}
}

// Flush writes the events that are queued, until none is left or ctx ends. It is for a daemon that
// is stopping, and like Run it may be called by several goroutines.
func (r *Recorder) Flush(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case s := <-r.queue:
			r.write(ctx, s)
		default:
			return
		}
	}
}

func (r *Recorder) wakeResting(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	resting := r.resting
	r.resting = nil
	for _, s := range resting {
		r.enqueue(s, now)
	}
	if r.dropped > 0 {
		zap.L().Warn("events came faster than the API took them", zap.Int("dropped", r.dropped))
		r.dropped = 0
	}
}

func (r *Recorder) write(ctx context.Context, s *series) {
	r.mu.Lock()
	event, exists := r.event(s), !s.written.IsZero()
	s.waiting, s.written = false, time.Now()
	r.mu.Unlock()
	for attempt := 1; ; attempt++ {
		err := r.send(ctx, event, exists)
		if err == nil || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) ||
			apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) || ctx.Err() != nil {
			return
		}
		var refusal *apierrors.StatusError
		if errors.As(err, &refusal) || attempt == eventAttempts || !sleep(ctx, time.Duration(attempt)*time.Second) {
			zap.L().Warn("cannot record an event", zap.String("event", event.Namespace+"/"+event.Name), zap.String("reason", event.Reason), zap.Error(err))
			return
		}
	}
}

func (r *Recorder) send(ctx context.Context, event *corev1.Event, exists bool) error {
	if exists {
		patch, err := json.Marshal(map[string]any{"count": event.Count, "lastTimestamp": event.LastTimestamp})
		if err != nil {
			return err
		}
		if _, err = r.client.In(event.Namespace).Patch(ctx, event.Name, types.MergePatchType, patch); !apierrors.IsNotFound(err) {
			return err
		}
	}
	_, err := r.client.Create(ctx, event)
	return err
}

func (r *Recorder) event(s *series) *corev1.Event {
	name := strings.TrimRight(s.object.Name[:min(len(s.object.Name), 230)], "-.")
	return &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			Name:      fmt.Sprintf("%s.%x", name, s.first.UnixNano()),
			Namespace: cmp.Or(s.object.Namespace, metav1.NamespaceDefault),
		},
		InvolvedObject: s.object, Type: s.kind, Reason: s.reason, Message: s.message, Count: s.count,
		FirstTimestamp: metav1.NewTime(s.first), LastTimestamp: metav1.NewTime(s.last),
		Source: r.source, ReportingController: r.source.Component, ReportingInstance: r.source.Host,
	}
}
