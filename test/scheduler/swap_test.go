//go:build peer

package scheduler

import (
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestKermoAndUpstreamHandTheLeaseBackAndForth(t *testing.T) {
	w := newWorld(t)
	w.node("only", "4")
	upstream := w.StartScheduler(t, harness.Upstream)
	w.pod("one", "1")
	w.wantOn("one", "only")
	theirs := w.holder()

	kermo := w.StartScheduler(t, harness.Kermo)
	w.pod("two", "1")
	w.wantOn("two", "only")
	if w.holder() != theirs || strings.Contains(kermo.Log(), "became the leader") {
		t.Fatal("Kermo took a lease that upstream was renewing")
	}
	upstream.Stop(t)
	w.pod("three", "1")
	w.wantOn("three", "only")

	upstream.Start(t)
	kermo.Stop(t)
	w.pod("four", "1")
	w.wantOn("four", "only")
	upstream.Stop(t) // which frees the lease for other tests
}
