//go:build slow || peer

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// traffic makes requests at a steady rate, whether or not earlier ones have been answered.
type traffic struct {
	name string
	stop func()

	mu       sync.Mutex
	attempts []attempt // in the order of their start
}

type attempt struct {
	start, end time.Time
	err        error
}

var errUnanswered = errors.New("not answered yet")

func startTraffic(t *testing.T, name string, every time.Duration, request func() error) *traffic {
	var running sync.WaitGroup
	stopped := make(chan struct{})
	load := &traffic{name: name, stop: sync.OnceFunc(func() { close(stopped); running.Wait() })}
	t.Cleanup(load.stop)
	running.Go(func() {
		for i := 0; ; i++ {
			load.mu.Lock()
			load.attempts = append(load.attempts, attempt{start: time.Now(), err: errUnanswered})
			load.mu.Unlock()
			running.Go(func() {
				err := request()
				load.mu.Lock()
				defer load.mu.Unlock()
				load.attempts[i].end, load.attempts[i].err = time.Now(), err
			})
			select {
			case <-stopped:
				return
			case <-time.After(every):
			}
		}
	})
	return load
}

func getter(transport http.RoundTripper, url string) func() error {
	return func() error {
		_, err := localcluster.Get(transport, url)
		return err
	}
}

// mustNeverFail ends the traffic, all of which must have been answered.
func (load *traffic) mustNeverFail(t *testing.T) {
	t.Helper()
	load.stop()
	var failures []string
	for _, made := range load.attempts {
		if made.err != nil {
			failures = append(failures, fmt.Sprint(made.start.Format("15:04:05.000 "), made.err))
		}
	}
	t.Logf("%s: %d of %d failed", load.name, len(failures), len(load.attempts))
	if len(failures) > 0 || len(load.attempts) < 10 {
		t.Errorf("%s failed, or hardly ran:\n%s", load.name, strings.Join(failures[:min(len(failures), 10)], "\n"))
	}
}

// recovery returns how long after a fault the first of an unbroken run of successes came. The run is so long
// that, with one of three servers still dead, chance makes one in three thousand.
func (load *traffic) recovery(t *testing.T, fault time.Time) (took time.Duration) {
	t.Helper()
	const run = 20
	harness.Eventually(t, load.name+" succeed again", func() error {
		load.mu.Lock()
		defer load.mu.Unlock()
		last := errUnanswered
		for i := range max(0, len(load.attempts)-run) {
			window := load.attempts[i : i+run]
			if failed := slices.IndexFunc(window, func(made attempt) bool { return made.err != nil }); failed >= 0 {
				if last = window[failed].err; errors.Is(last, errUnanswered) {
					break
				}
			} else if window[0].start.After(fault) {
				took = slices.MinFunc(window, func(a, b attempt) int { return a.end.Compare(b.end) }).end.Sub(fault)
				return nil
			}
		}
		return last
	})
	return took
}
