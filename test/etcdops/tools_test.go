//go:build slow

package etcdops

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"kermo.dev/test/internal/harness"
)

func etcdTool(t *testing.T, name string, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), harness.Bin(t, name), args...)
}

func mustRun(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	said, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", cmd.Args, err, said)
	}
	return string(said)
}

func TestSnapshotsPassBothWaysBetweenEtcdsToolsAndOurs(t *testing.T) {
	c := start(t)
	ours, theirs := filepath.Join(t.TempDir(), "ours.db"), filepath.Join(t.TempDir(), "theirs.db")
	holds := func(want int) {
		t.Helper()
		if keys := c.keys(t, "/"); len(keys) != want {
			t.Fatalf("there are %d keys, want %d: %v", len(keys), want, keys)
		}
	}
	c.fill(t, "/first/%d", 20, 100)
	saved, err := decode[struct{ Revision, Keys int64 }](c.command(t, "snapshot", "save", ours))
	harness.Must(t, err)
	c.fill(t, "/second/%d", 10, 100)
	mustRun(t, etcdTool(t, "etcdctl", append(c.access(c.roles(t)[0].url), "snapshot", "save", theirs)...))

	read, err := decode[struct{ Revision, TotalKey int64 }](etcdTool(t, "etcdutl", "snapshot", "status", ours))
	harness.Must(t, err)
	if read.Revision != saved.Revision || read.TotalKey != 20 {
		t.Errorf("etcdutl reads %+v in a snapshot of %+v", read, saved)
	}
	for _, m := range c.members {
		m.Kill()
		harness.Must(t, os.RemoveAll(m.dir))
	}
	for _, m := range c.members {
		mustRun(t, etcdTool(t, "etcdutl", "snapshot", "restore", ours, "--data-dir="+m.dir, "--name="+m.name,
			"--initial-advertise-peer-urls="+m.peerURL, "--initial-cluster="+c.initialCluster()))
		m.Launch(t)
	}
	c.awaitHealth(t)
	holds(20)

	says(t, c.succeeds(t, "snapshot", "verify", theirs), "30 keys")
	c.rebuild(t, theirs)
	holds(30)
	says(t, mustRun(t, etcdTool(t, "etcdctl", append(c.access(c.endpoints()), "get", "/second/9", "--keys-only")...)), "/second/9")
}

func TestEveryJobWorksOnTheOldestEtcd(t *testing.T) {
	c := startWith(t, "test/etcd-oldest", smallQuota)
	c.fill(t, "/kept/%d", 20, 100)
	c.exhaust(t, "/churn")
	fails(t, c.command(t, "status"), " 3.5.", "NOSPACE on m")
	c.succeeds(t, "recover-space", smallQuota)
	c.underLoad(t, func() { c.succeeds(t, "defrag") })

	d := c.daemon(t, c.endpoints(), "--hash-interval=1ms")
	if hashes := d.awaitMetric(t, "distinct_hashes", 1); hashes != 1 {
		t.Errorf("the members have %v hashes", hashes)
	}
	d.awaitMetric(t, lastSnapshot, 1)
	d.Stop(t)
	c.rebuild(t, filepath.Join(d.dir, names(t, d.dir)[0]))

	m := c.roles(t)[0]
	m.Kill()
	harness.Must(t, os.RemoveAll(m.dir))
	c.await(t, "the others have a leader", func(s status) bool { return s.Quorum })
	replace := []string{"member", "replace", m.name, "--peer-urls=" + m.peerURL}
	m.SetFlags(c.interruptOnceALearner(t, replace...)...)
	m.Launch(t)
	c.succeeds(t, replace...)
	c.awaitHealth(t)
	if keys := c.keys(t, "/kept/"); len(keys) != 20 {
		t.Errorf("the keys are %v", keys)
	}
}
