package etcdops

import (
	"bytes"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"kermo.dev/test/internal/harness"
)

func TestAMemberWithOtherDataIsFoundOutAndKeptOutOfSnapshots(t *testing.T) {
	c := start(t)
	right, wrong := []byte("the-right-value"), []byte("the-wrong-value")
	_, err := c.client(t).Put(t.Context(), "/key", string(right))
	harness.Must(t, err)
	d := c.daemon(t, c.endpoints(), "--snapshot-interval=0", "--hash-interval=1ms")
	if hashes := d.awaitMetric(t, "distinct_hashes", 1); hashes != 1 {
		t.Fatalf("healthy members have %v hashes", hashes)
	}
	m := c.members[0] // the first choice for a snapshot
	m.Stop(t)
	file := filepath.Join(m.dir, "member", "snap", "db")
	db, err := os.ReadFile(file)
	harness.Must(t, err)
	harness.WriteFile(t, file, bytes.ReplaceAll(db, right, wrong))
	m.Launch(t)
	d.awaitMetric(t, "distinct_hashes", 2)
	d.awaitLog(t, "["+m.name+"]")

	c.awaitHealth(t)
	d = c.daemon(t, c.endpoints())
	d.awaitMetric(t, lastSnapshot, 1)
	d.Stop(t)
	saved, err := os.ReadFile(filepath.Join(d.dir, names(t, d.dir)[0]))
	harness.Must(t, err)
	if bytes.Contains(saved, wrong) || !bytes.Contains(saved, right) {
		t.Errorf("the snapshot is of %s", m.name)
	}
}

func TestACorruptAlarmEndsWithItsMemberAndIsNotRestored(t *testing.T) {
	c := start(t)
	c.fill(t, "/kept", 1, 100)
	m := c.members[0]
	id, err := strconv.ParseUint(c.awaitHealth(t).Members[0].ID, 16, 64)
	harness.Must(t, err)
	// As etcd's own check does.
	_, err = pb.NewMaintenanceClient(c.client(t).ActiveConnection()).Alarm(t.Context(), &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: id, Alarm: pb.AlarmType_CORRUPT})
	harness.Must(t, err)
	fails(t, c.command(t, "status"), "CORRUPT on "+m.name)
	file := filepath.Join(t.TempDir(), "alarmed.db")
	c.succeeds(t, "snapshot", "save", file)

	replace := []string{"member", "replace", m.name, "--peer-urls=" + m.peerURL}
	flags := c.interruptOnceALearner(t, replace...)
	m.Kill()
	harness.Must(t, os.RemoveAll(m.dir))
	m.SetFlags(flags...)
	m.Launch(t)
	c.succeeds(t, replace...)
	c.fill(t, "/after-replacing", 1, 100)

	c.rebuild(t, file)
	c.succeeds(t, "status")
	c.fill(t, "/after-restoring", 1, 100)
}
