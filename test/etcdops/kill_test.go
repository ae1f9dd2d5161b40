//go:build slow

package etcdops

import (
	"bufio"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

// killAtStep kills the tool as it announces its nth step, counted from 1.
func (c *cluster) killAtStep(t *testing.T, n int, verb string) {
	t.Helper()
	cmd := c.command(t, verb)
	steps, err := cmd.StderrPipe()
	harness.Must(t, err)
	harness.Must(t, cmd.Start())
	var said []string
	for lines := bufio.NewScanner(steps); len(said) < n && lines.Scan(); {
		said = append(said, lines.Text())
	}
	_ = cmd.Process.Kill() // its status says whether it was too late
	if err := cmd.Wait(); len(said) < n || cmd.ProcessState.Exited() {
		t.Fatalf("%s was not caught at step %d: %v: %q", verb, n, err, said)
	}
}

// The live data makes each member's rewrite last long enough to be caught.
const liveKeys, liveBytes = 60, 100_000

func (c *cluster) keepsLiveData(t *testing.T) {
	t.Helper()
	if keys := c.keys(t, "/live/"); len(keys) != liveKeys {
		t.Errorf("%d of %d keys are left", len(keys), liveKeys)
	}
	d := c.daemon(t, c.endpoints(), "--snapshot-interval=0", "--hash-interval=1ms")
	if hashes := d.awaitMetric(t, "distinct_hashes", 1); hashes != 1 {
		t.Errorf("the members have %v hashes", hashes)
	}
}

func TestDefragThatIsKilledAtAnyStepLosesNoWrite(t *testing.T) {
	c := start(t)
	c.fill(t, "/live/%d", liveKeys, liveBytes)
	c.underLoad(t, func() {
		for step := 1; step <= 4; step++ { // two followers, the handover, the old leader
			c.killAtStep(t, step, "defrag")
			c.awaitHealth(t)
		}
		c.succeeds(t, "defrag")
	})
	c.keepsLiveData(t)
}

func TestRecoverSpaceThatIsKilledAtAnyStepIsFinishedByTheNextRun(t *testing.T) {
	c := start(t, "--quota-backend-bytes=10000000")
	c.fill(t, "/live/%d", liveKeys, liveBytes)
	for step := 1; step <= 4; step++ { // the compaction, and three members
		c.exhaust(t, "/churn")
		c.killAtStep(t, step, "recover-space")
		c.awaitHealth(t)
		fails(t, c.command(t, "status"), "NOSPACE")
		c.succeeds(t, "recover-space")
		c.fill(t, fmt.Sprint("/after/", step), 1, 100)
	}
	c.keepsLiveData(t)
}

func TestAMemberThatIsKilledInItsRewriteIsNamedAndComesBackWhole(t *testing.T) {
	c := start(t)
	c.fill(t, "/live/%d", liveKeys, liveBytes)
	rewriting := func() *member {
		for _, m := range c.members {
			if drafts, _ := filepath.Glob(filepath.Join(m.dir, "member", "snap", "db.tmp.*")); len(drafts) > 0 {
				return m
			}
		}
		return nil
	}
	c.underLoad(t, func() {
		harness.Eventually(t, "a member is caught", func() error {
			p := c.background(t, "defrag")
			victim := rewriting()
			for ; victim == nil && p.Running(); victim = rewriting() {
				time.Sleep(100 * time.Microsecond)
			}
			if victim == nil {
				return errors.New("defrag finished")
			}
			victim.Kill()
			caught := rewriting() == victim
			if caught {
				harness.Eventually(t, "defrag gives up", func() error {
					if p.Running() || !strings.Contains(p.Log(), "kermo-etcd-ops: defragmenting "+victim.name) {
						return errors.New(p.Log())
					}
					return nil
				})
				fails(t, c.command(t, "defrag"), "not defragmenting while a member is unhealthy", victim.name)
			}
			p.Kill()
			victim.Launch(t)
			c.awaitHealth(t)
			if !caught {
				return errors.New("the rewrite finished")
			}
			return nil
		})
		c.succeeds(t, "defrag")
	})
	c.keepsLiveData(t)
}
