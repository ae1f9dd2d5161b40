package etcdops

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

type daemon struct {
	*harness.Process
	address, dir string
}

// daemon starts one that acts when a member at the endpoints leads.
func (c *cluster) daemon(t *testing.T, endpoints string, flags ...string) *daemon {
	d := &daemon{address: fmt.Sprint("127.0.0.1:", harness.Port()), dir: filepath.Join(t.TempDir(), "snapshots")}
	d.Process = harness.NewProcess(t, harness.Bin(t, "kermo-etcd-ops"), append(c.access(endpoints), "run",
		"--check-interval=200ms", "--snapshot-dir="+d.dir, "--metrics-bind-address="+d.address)...)
	d.SetFlags(flags...)
	d.Launch(t)
	return d
}

func (d *daemon) metric(name string) (value float64, err error) {
	response, err := http.Get("http://" + d.address + "/metrics")
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err == nil {
		_, rest, _ := strings.Cut(string(text), "\nkermo_etcd_ops_"+name+" ")
		_, err = fmt.Sscan(rest, &value)
	}
	return value, err
}

func (d *daemon) awaitMetric(t *testing.T, name string, atLeast float64) (value float64) {
	t.Helper()
	harness.Eventually(t, fmt.Sprint(name, " reaches ", atLeast), func() (err error) {
		if value, err = d.metric(name); err == nil && value < atLeast {
			err = fmt.Errorf("it is %v", value)
		}
		return err
	})
	return value
}

func (d *daemon) awaitLog(t *testing.T, want string) {
	t.Helper()
	harness.Eventually(t, "the log has "+want, func() error {
		if !strings.Contains(d.Log(), want) {
			return errors.New("not yet")
		}
		return nil
	})
}

const lastSnapshot = "last_snapshot_timestamp_seconds"

func TestTheLeadersDaemonKeepsSnapshotsAndAnotherTakesOver(t *testing.T) {
	c := start(t)
	members := c.roles(t)
	var daemons []*daemon
	for _, m := range members {
		daemons = append(daemons, c.daemon(t, m.url, "--snapshot-interval=1s", "--snapshot-keep=2"))
	}
	first := daemons[0]
	taken := first.awaitMetric(t, lastSnapshot, 1)
	harness.WriteFile(t, filepath.Join(first.dir, "by-hand.db"), "not the daemon's")
	for range 3 {
		taken = first.awaitMetric(t, lastSnapshot, taken+1)
	}
	if code := first.Stop(t); code != 0 {
		t.Errorf("exit code %d after SIGTERM", code)
	}
	kept := names(t, first.dir)
	if len(kept) != 3 || kept[0] != "by-hand.db" {
		t.Fatalf("the folder holds %v, want two snapshots and the operator's file", kept)
	}
	c.succeeds(t, "snapshot", "verify", filepath.Join(first.dir, kept[2]))
	if others := append(names(t, daemons[1].dir), names(t, daemons[2].dir)...); len(others) > 0 {
		t.Errorf("the followers' daemons made %v", others)
	}

	members[0].Kill()
	next := daemons[slices.Index(members, c.roles(t)[0])]
	next.awaitMetric(t, lastSnapshot, taken)
	next.awaitLog(t, "survives 0 more failures")
}

func TestAFullDiskCostsNoGoodSnapshot(t *testing.T) {
	c := start(t)
	disk := smallDisk(t, "1m")
	d := c.daemon(t, c.endpoints(), "--snapshot-interval=1s", "--snapshot-keep=1", "--snapshot-dir="+disk)
	d.awaitMetric(t, lastSnapshot, 1)
	c.fill(t, "/large/%d", 12, 100_000)
	d.awaitMetric(t, `task_failures_total{task="snapshot"}`, 2)
	d.Stop(t)
	says(t, d.Log(), "no space left")
	kept := names(t, disk)
	if len(kept) != 1 {
		t.Fatalf("the folder holds %v", kept)
	}
	c.succeeds(t, "snapshot", "verify", filepath.Join(disk, kept[0]))
}

func TestDaemonsDefragmentEveryMemberAndRecoverSpace(t *testing.T) {
	c := start(t, smallQuota)
	c.fragment(t)
	api := harness.Start(t) // on an etcd of its own, so that it takes Events while this one is full
	for _, m := range c.members {
		c.daemon(t, m.url, "--snapshot-interval=0", "--defrag-min-free-bytes=1000000", "--kubeconfig="+api.AdminKubeconfig, "--hostname-override="+m.name)
	}
	events := api.Client(t).CoreV1().Events("")
	hasEvent := func(reason, text string, meanwhile ...func()) {
		t.Helper()
		harness.Eventually(t, "there is an Event "+reason, func() error {
			for _, work := range meanwhile {
				work()
			}
			list, err := events.List(t.Context(), metav1.ListOptions{FieldSelector: "reason=" + reason})
			if err == nil && !strings.Contains(fmt.Sprint(list.Items), text) {
				err = fmt.Errorf("%q is not in %v", text, list.Items)
			}
			return err
		})
	}
	c.underLoad(t, func() { c.await(t, "every file is small", small) })
	hasEvent("EtcdDefragmented", "shrank")

	c.exhaust(t, "/registry/leases/default/busy")
	c.fill(t, "/after-churn", 1, 100)
	hasEvent("EtcdSpaceRecovered", "takes writes again")

	hasEvent("EtcdOutOfSpace", "The largest types are secrets", func() { c.exhaust(t, "/registry/secrets/default/%s") })
	_, err := c.client(t).Delete(t.Context(), "/registry/secrets/", clientv3.WithPrefix())
	harness.Must(t, err)
	c.fill(t, "/after-deleting", 1, 100)
}
