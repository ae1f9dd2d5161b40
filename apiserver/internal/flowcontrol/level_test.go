package flowcontrol

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/access/defaults"
	"kermo.dev/apiserver/internal/request"
)

// newController has upstream's default levels. Of 245 seats each gets as many as it has shares.
func newController(t *testing.T, o Options) *Controller {
	objects := defaults.Load()
	c, err := New(o, nil, objects.FlowSchemas, objects.PriorityLevels)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

var fair = Options{fair: true, reading: 245}

// hold makes a request that keeps its seat for a time, and returns how long it had to wait.
func hold(ctx context.Context, c *Controller, name, verb string, duration time.Duration) (time.Duration, error) {
	start := time.Now()
	info := &request.Info{Verb: verb, IsResource: true, Resource: "pods", Name: "p", User: &user.DefaultInfo{Name: name, Groups: []string{user.AllAuthenticated}}}
	done, err := c.Admit(ctx, info, http.Header{})
	waited := time.Since(start)
	if err == nil {
		select {
		case <-time.After(duration):
		case <-ctx.Done():
		}
		done()
	}
	return waited, err
}

func flood(ctx context.Context, c *Controller, requests int, duration time.Duration) {
	for range requests {
		go hold(ctx, c, "flooder", "get", duration) //nolint:errcheck // some are meant to be refused
	}
	synctest.Wait()
}

func TestALevelBorrowsOnlyWhatOthersMayLend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newController(t, fair)
		flood(t.Context(), c, 300, time.Hour)
		// Its own 20, and 10 of node-high, 10 of system, 20 of workload-high and 90 of workload-low.
		if got := c.levels["global-default"].inUse; got != 150 {
			t.Errorf("the flood holds %d seats", got)
		}
		if waited, err := hold(t.Context(), c, "system:kube-scheduler", "get", 0); waited != 0 || err != nil {
			t.Errorf("a lender waited %v for its own seat: %v", waited, err)
		}
	})
}

func TestAQuietUserGoesAheadOfAFloodsBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newController(t, fair)
		flood(t.Context(), c, 440, time.Second)
		if waited, err := hold(t.Context(), c, "quiet", "get", 0); waited > time.Second || err != nil {
			t.Errorf("it waited %v, longer than for the first free seat: %v", waited, err)
		}
	})
}

func TestFullQueuesAndLongWaitsAreRefusedAndLeaveNothingBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newController(t, fair)
		ctx, cancel := context.WithCancel(t.Context())
		flood(ctx, c, 150+6*50, time.Hour)
		if waited, err := hold(ctx, c, "flooder", "get", 0); waited != 0 || !apierrors.IsTooManyRequests(err) {
			t.Errorf("with full queues: waited %v, got %v", waited, err)
		}
		if waited, err := hold(ctx, c, "patient", "get", 0); waited != longestWait || !apierrors.IsTooManyRequests(err) {
			t.Errorf("with no seat coming free: waited %v, got %v", waited, err)
		}
		cancel()
		synctest.Wait()
		if l := c.levels["global-default"]; l.inUse != 0 || len(l.waiting) != 0 {
			t.Errorf("%d seats and %d queues are still in use", l.inUse, len(l.waiting))
		}
	})
}

func TestWithoutFairnessReadsAndWritesHaveTheirOwnLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newController(t, Options{reading: 2, mutating: 1})
		flood(t.Context(), c, 2, time.Hour)
		if _, err := hold(t.Context(), c, "ann", "get", 0); !apierrors.IsTooManyRequests(err) {
			t.Errorf("a third read got %v", err)
		}
		if _, err := hold(t.Context(), c, "ann", "update", 0); err != nil {
			t.Errorf("a write got %v", err)
		}
	})
}

func TestAWatchHoldsTheSeatsForItsBytesUntilItFollowsOrStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newController(t, Options{fair: true, reading: 2450})
		c.weigh = func(*request.Info) (int64, bool) { return 750_000, true }
		watch := func() (*request.Info, func()) {
			info := &request.Info{Verb: "watch", IsResource: true, Resource: "pods", User: &user.DefaultInfo{Name: "ann", Groups: []string{user.AllAuthenticated}}}
			done, err := c.Admit(t.Context(), info, http.Header{})
			if err != nil {
				t.Fatal(err)
			}
			return info, done
		}
		expect := func(when string, want int) {
			t.Helper()
			if synctest.Wait(); c.levels["global-default"].inUse != want {
				t.Errorf("%s, %d seats are in use, not %d", when, c.levels["global-default"].inUse, want)
			}
		}
		quick, endQuick := watch()
		_, endStalled := watch()
		expect("at first", 16)
		quick.Following()
		expect("once one follows", 8)
		time.Sleep(longestStart)
		expect("once the other has stalled", 0)
		endQuick()
		endStalled()
		expect("at the end", 0)
	})
}
