package audit

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
)

const (
	modeBatch    = "batch"
	modeBlocking = "blocking"
	modeStrict   = "blocking-strict"

	// A batch is tried this often, with pauses that double.
	batchAttempts = 4
	// The events that wait in a buffer may take this many bytes, whatever their number.
	maxBuffered = 64 << 20
)

var (
	events = prometheus.NewCounter(prometheus.CounterOpts{Name: "apiserver_audit_event_total", Help: "Audit events made."})
	lost   = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "apiserver_audit_error_total", Help: "Audit events that a sink lost."}, []string{"plugin"})
)

// Collectors returns the package's metrics, which have upstream's names.
func Collectors() []prometheus.Collector { return []prometheus.Collector{events, lost} }

// A sink delivers events to one place: at once, or in batches from a bounded buffer.
type sink struct {
	name string
	sinkOptions
	deliver func(ctx context.Context, lines []json.RawMessage) error
	log     *zap.Logger

	buffer    chan json.RawMessage
	buffered  atomic.Int64
	complaint rate.Sometimes
}

// add returns an error only in the strict mode.
func (s *sink) add(event *auditv1.Event, line json.RawMessage) error {
	line, err := s.fit(event, line)
	switch {
	case err != nil:
	case s.mode != modeBatch:
		err = s.deliver(context.Background(), []json.RawMessage{line})
	default:
		err = s.enqueue(line)
	}
	if err != nil {
		s.noteLoss(1, err)
	}
	if s.mode == modeStrict {
		return err
	}
	return nil
}

// fit leaves out the bodies of an event that is too large.
func (s *sink) fit(event *auditv1.Event, line json.RawMessage) (json.RawMessage, error) {
	if !s.truncate || len(line) <= s.maxEventBytes {
		return line, nil
	}
	short := *event
	short.RequestObject, short.ResponseObject, short.Annotations = nil, nil, map[string]string{omittedAnnotation: "true"}
	maps.Copy(short.Annotations, event.Annotations)
	return json.Marshal(&short)
}

func (s *sink) enqueue(line json.RawMessage) error {
	if s.buffered.Add(int64(len(line))) <= maxBuffered {
		select {
		case s.buffer <- line:
			return nil
		default:
		}
	}
	s.buffered.Add(-int64(len(line)))
	return errors.New("the buffer is full")
}

func (s *sink) noteLoss(count int, err error) {
	lost.WithLabelValues(s.name).Add(float64(count))
	s.complaint.Do(func() { s.log.Error("audit events are being lost", zap.String("sink", s.name), zap.Error(err)) })
}

// run sends batches until ctx ends, and then what is left, with one try.
func (s *sink) run(ctx context.Context) {
	throttle := rate.NewLimiter(rate.Inf, 1)
	if s.throttle {
		throttle = rate.NewLimiter(rate.Limit(s.throttleQPS), s.throttleBurst)
	}
	for ctx.Err() == nil || len(s.buffer) > 0 {
		batch := s.collect(ctx)
		if len(batch) == 0 {
			continue
		}
		_ = throttle.Wait(ctx) // at the end the rest goes unthrottled
		if err := s.send(ctx, batch); err != nil && ctx.Err() != nil {
			s.noteLoss(len(batch)+len(s.buffer), err)
			return
		} else if err != nil {
			s.noteLoss(len(batch), err)
		}
	}
}

func (s *sink) collect(ctx context.Context) (batch []json.RawMessage) {
	var due <-chan time.Time
	for size := 0; len(batch) < s.batchSize && size < s.maxBatchBytes-s.maxEventBytes; {
		var line json.RawMessage
		select {
		case line = <-s.buffer:
		case <-due:
			return batch
		case <-ctx.Done():
			if len(s.buffer) == 0 {
				return batch
			}
			line = <-s.buffer
		}
		if due == nil {
			due = time.After(s.batchWait)
		}
		s.buffered.Add(-int64(len(line)))
		batch, size = append(batch, line), size+len(line)
	}
	return batch
}

func (s *sink) send(ctx context.Context, batch []json.RawMessage) error {
	for attempt := 1; ; attempt++ {
		err := s.deliver(context.WithoutCancel(ctx), batch)
		if err == nil || attempt == batchAttempts || ctx.Err() != nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(s.backoff << (attempt - 1)):
		}
	}
}
