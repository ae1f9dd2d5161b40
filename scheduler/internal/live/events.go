package live

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/scheduler/internal/core"
)

const (
	// eventWriters is how many events of a profile are written at once. Requests that travel together
	// share their system calls and wake-ups, which are most of their cost.
	eventWriters = 64
	longestYield = 2 * time.Second
)

func (s *Scheduler) event(profile string, pod core.Ref, kind, reason, message string) {
	s.log.Debug(message, zap.String("reason", reason), zap.String("namespace", pod.Namespace), zap.String("pod", pod.Name))
	ref := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
	s.recorders[profile].Eventf(ref, kind, reason, "%s", message)
}

// writeEvents writes events until draining ends.
func (s *Scheduler) writeEvents(ctx, draining context.Context) {
	var writers sync.WaitGroup
	for _, r := range s.recorders {
		r.Yield = func(context.Context) { s.yieldToBindings(ctx) }
		for range eventWriters {
			writers.Go(func() { r.Run(draining) })
		}
	}
	writers.Wait()
}

// yieldToBindings holds an event back, for a moment, while bindings have the API's full attention.
func (s *Scheduler) yieldToBindings(ctx context.Context) {
	const steps = 8
	for range steps {
		if len(s.calls) <= maxCalls/2 || !sleep(ctx, longestYield/steps) {
			return
		}
	}
}

// flushEvents waits, after a stop, for the events that bindings have held back.
func (s *Scheduler) flushEvents(draining context.Context) {
	for _, r := range s.recorders {
		r.Flush(draining)
	}
}
