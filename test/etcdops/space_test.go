package etcdops

import (
	"crypto/rand"
	"errors"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"kermo.dev/test/internal/harness"
)

const smallQuota = "--quota-backend-bytes=4000000"

// fragment leaves every member with a file that is mostly free.
func (c *cluster) fragment(t *testing.T) {
	c.fill(t, "/churn", 15, 100_000)
	client := c.client(t)
	deleted, err := client.Delete(t.Context(), "/churn")
	harness.Must(t, err)
	_, err = client.Compact(t.Context(), deleted.Header.Revision, clientv3.WithCompactPhysical())
	harness.Must(t, err)
}

// exhaust writes until etcd refuses. The key's %s, if it has one, makes each write a new object.
func (c *cluster) exhaust(t *testing.T, key string) {
	t.Helper()
	client := c.client(t)
	defer client.Close()
	for range 5000 {
		if errors.Is(put(t.Context(), client, strings.ReplaceAll(key, "%s", rand.Text()), 50_000), rpctypes.ErrNoSpace) {
			return
		}
	}
	t.Fatal("etcd does not run out of space")
}

func small(s status) bool {
	for _, m := range s.Members {
		if !m.Healthy || m.SizeBytes > 1_000_000 {
			return false
		}
	}
	return true
}

func TestDefragTakesTheLeaderLastAndLosesNoWrite(t *testing.T) {
	c := start(t)
	c.fragment(t)
	if small(c.awaitHealth(t)) {
		t.Fatal("the files are small already")
	}
	c.underLoad(t, func() {
		leader := c.roles(t)[0].name
		said := c.succeeds(t, "defrag")
		before, after, _ := strings.Cut(said, "moving the leadership from "+leader)
		if strings.Count(before, "defragmenting") != 2 || !strings.Contains(after, "defragmenting "+leader) {
			t.Errorf("%s led, and the steps were:\n%s", leader, said)
		}
		if s := c.awaitHealth(t); !small(s) {
			t.Errorf("the files did not shrink: %+v", s)
		}
	})
}

func TestRecoverSpaceTellsChurnFromLiveData(t *testing.T) {
	c := start(t, smallQuota)
	c.exhaust(t, "/registry/leases/default/busy")
	fails(t, c.command(t, "status"), "NOSPACE on m", "recover-space")
	c.succeeds(t, "recover-space")
	c.succeeds(t, "status")

	// At first, packing the objects more tightly makes room.
	harness.Eventually(t, "nothing more can be won", func() error {
		if c.exhaust(t, "/registry/secrets/default/%s"); c.command(t, "recover-space").Run() == nil {
			return errors.New("space was recovered")
		}
		return nil
	})
	fails(t, c.command(t, "recover-space"), "full of live data", "The largest types are secrets (")
	fails(t, c.command(t, "status"), "NOSPACE")

	_, err := c.client(t).Delete(t.Context(), "/registry/secrets/", clientv3.WithPrefix())
	harness.Must(t, err)
	c.roles(t)[2].Kill() // a member that is down must not keep the cluster read-only
	c.succeeds(t, "recover-space")
	c.fill(t, "/after", 1, 100)
}
