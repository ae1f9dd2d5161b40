package drain

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitEndsASecondAfterTheLastConnectionWithinItsBounds(t *testing.T) {
	for _, c := range []struct{ busy, limit, want time.Duration }{
		{0, time.Minute, time.Second},
		{3 * time.Second, time.Minute, 4 * time.Second},
		{time.Hour, time.Minute, 5 * time.Second},
		{time.Hour, 2 * time.Second, 2 * time.Second},
		{0, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			Wait(t.Context(), c.limit, func() int64 { return min(time.Since(began), c.busy).Milliseconds() })
			if got := time.Since(began); got != c.want {
				t.Errorf("%+v: waited %v", c, got)
			}
		})
	}
}
