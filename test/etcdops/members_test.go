package etcdops

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

var etcdFlags = regexp.MustCompile(`with: (--name=.*)\n`)

// interruptOnceALearner kills a command while it waits for the new member, and returns the flags that it gave.
func (c *cluster) interruptOnceALearner(t *testing.T, args ...string) (flags []string) {
	t.Helper()
	p := c.background(t, args...)
	harness.Eventually(t, "the new member's flags are printed", func() error {
		running, match := p.Running(), etcdFlags.FindStringSubmatch(p.Log())
		if match == nil && !running {
			t.Fatal("the command ended")
		} else if match == nil {
			return errors.New(p.Log())
		}
		flags = strings.Fields(match[1])
		return nil
	})
	p.Kill()
	return flags
}

func TestARebuiltHostTakesItsOldPlaceUnderLoad(t *testing.T) {
	c := start(t)
	c.underLoad(t, func() {
		m := c.roles(t)[0]
		m.Kill()
		harness.Must(t, os.RemoveAll(m.dir))
		c.await(t, "the others have a leader", func(s status) bool { return s.Quorum })
		replace := []string{"member", "replace", m.name, "--peer-urls=" + m.peerURL}
		m.SetFlags(c.interruptOnceALearner(t, replace...)...)
		fails(t, c.command(t, append(replace, "--wait=1ms")...), "still a learner", "has not started")
		m.Launch(t)
		says(t, c.succeeds(t, replace...), "is a voting member")
		before := c.awaitHealth(t)
		c.succeeds(t, replace...)
		for i, now := range c.awaitHealth(t).Members {
			if now.ID != before.Members[i].ID {
				t.Errorf("running it once more replaced %s", now.Name)
			}
		}
	})
}

func TestTheLeaderIsReplacedByAnotherHostUnderLoad(t *testing.T) {
	c := start(t)
	c.underLoad(t, func() {
		old := c.roles(t)[0]
		m := c.newMember(t, "m4")
		replace := []string{"member", "replace", old.name, "--name=m4", "--peer-urls=" + m.peerURL}
		joined, err := decode[struct{ EtcdFlags []string }](c.command(t, append(replace, "--wait=0")...))
		harness.Must(t, err)
		if s := c.await(t, "there is a learner", func(s status) bool { return len(s.Members) == 4 }); s.FailuresSurvivable != 1 {
			t.Errorf("the old member went before the new one votes: %+v", s)
		}
		m.SetFlags(joined.EtcdFlags...)
		m.Launch(t)
		c.succeeds(t, replace...)
		c.awaitHealth(t)
		if list := c.succeeds(t, "member", "list"); strings.Contains(list, old.peerURL) || !strings.Contains(list, m.peerURL) {
			t.Errorf("the members are:\n%s", list)
		}
	})
}

func TestASurvivorFoundsANewCluster(t *testing.T) {
	c := start(t)
	c.fill(t, "/kept/%d", 20, 100)
	members := c.roles(t)
	survivor, data := members[0], filepath.Join(t.TempDir(), "new")
	members[1].Kill()
	members[2].Kill()
	c.await(t, "the quorum is lost", func(s status) bool { return !s.Quorum })
	fails(t, c.command(t, "member", "remove", members[1].name), "recover-quorum")
	fails(t, c.command(t, "recover-quorum", "--data-dir="+data), "nothing was done", "--confirm="+survivor.name)
	c.succeeds(t, "recover-quorum", "--data-dir="+data, "--confirm="+survivor.name)

	survivor.Kill()
	survivor.SetFlags("--data-dir=" + data)
	survivor.Launch(t)
	c.await(t, "the survivor serves alone", func(s status) bool { return s.Quorum && len(s.Members) == 1 })
	fails(t, c.command(t, "member", "remove", survivor.name), "only voting member")
	m := c.newMember(t, "m4")
	add := []string{"member", "add", m.name, "--peer-urls=" + m.peerURL}
	m.SetFlags(c.interruptOnceALearner(t, add...)...)
	m.Launch(t)
	c.succeeds(t, add...)
	if keys := c.keys(t, "/kept/"); len(keys) != 20 {
		t.Errorf("the keys are %v", keys)
	}
}
