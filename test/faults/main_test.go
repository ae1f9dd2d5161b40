// Package faults breaks clusters at random while clients record what they see, and then checks
// that record against etcd's own history. These variables shape the run on a whole cluster:
//
//	KERMO_FAULT_SEED   the first seed (default 1)
//	KERMO_FAULT_SEEDS  how many seeds to run, each on the cluster that the last one left (default 10)
//	KERMO_FAULT_COUNT  faults for each seed, after a rolling upgrade (default 30)
//	KERMO_SOAK_MINUTES how long the soak test churns (default 30)
//
// A seed fixes the faults, their victims and their lengths. It cannot fix the daemons' timing.
package faults

import (
	"context"
	"sync"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

var epoch = time.Now()

// now is the one clock of a history.
func now() time.Duration { return time.Since(epoch) }

// crew is goroutines that work until they are stopped, or their test ends.
type crew struct {
	ctx    context.Context
	cancel context.CancelFunc
	group  sync.WaitGroup
}

func newCrew(t testing.TB) *crew {
	c := new(crew)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	t.Cleanup(c.stop)
	return c
}

// repeat calls step again and again, with a pause between calls.
func (c *crew) repeat(pause time.Duration, step func(context.Context)) {
	c.group.Go(func() {
		for c.ctx.Err() == nil {
			step(c.ctx)
			select {
			case <-c.ctx.Done():
			case <-time.After(pause):
			}
		}
	})
}

func (c *crew) stop() {
	c.cancel()
	c.group.Wait()
}

// record is a list that several goroutines add to.
type record[T any] struct {
	mu    sync.Mutex
	items []T
}

func (r *record[T]) add(items ...T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.items = append(r.items, items...)
}

// all returns the items so far, which nobody changes.
func (r *record[T]) all() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.items[:len(r.items):len(r.items)]
}

// report fails the test with the first few violations.
func report(t *testing.T, violations []string) {
	t.Helper()
	for _, violation := range violations[:min(len(violations), 10)] {
		t.Error(violation)
	}
	if len(violations) > 10 {
		t.Errorf("and %d more violations", len(violations)-10)
	}
}
