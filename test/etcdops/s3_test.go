//go:build peer

package etcdops

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestAFailedUploadIsCountedAndRetried(t *testing.T) {
	c := start(t)
	c.fill(t, "/large/%d", 20, 1_000_000) // enough for an upload in parts
	store, address := t.TempDir(), fmt.Sprint("127.0.0.1:", harness.Port())
	folder := filepath.Join(store, "backups", "prod")
	old, byHand := "etcd-20200101T000000Z.db", "by-hand.db"
	for _, name := range []string{old, byHand} {
		harness.WriteFile(t, filepath.Join(folder, name), "from long ago")
	}
	s3 := []string{"--s3-url=https://" + address + "/backups/prod", "--s3-cacert=" + c.PKI("etcd/ca.crt"), "--s3-credentials-file=" +
		harness.WriteFile(t, filepath.Join(t.TempDir(), "keys"), "[default]\naws_access_key_id = test\naws_secret_access_key = only-for-this-test\n")}

	d := c.daemon(t, c.endpoints(), append(s3, "--snapshot-keep=1")...)
	taken := d.awaitMetric(t, lastSnapshot, 1)
	d.awaitMetric(t, `task_failures_total{task="upload"}`, 1)
	d.Restart(t) // the duty to upload outlives the process

	server := harness.NewProcess(t, harness.PeerBin(t, "rclone"), "serve", "s3", store, "--addr="+address, "--auth-key=test,only-for-this-test",
		"--cert="+c.PKI("etcd/server.crt"), "--key="+c.PKI("etcd/server.key"), "--config="+os.DevNull, "--cache-dir="+t.TempDir())
	d.awaitMetric(t, `task_failing{task="upload"}`, 1)
	server.Launch(t)
	d.awaitMetric(t, "last_upload_timestamp_seconds", taken)
	name := names(t, d.dir)[0]
	harness.Eventually(t, "the expired snapshot is removed", func() error {
		if got := fmt.Sprint(names(t, folder)); got != fmt.Sprint([]string{byHand, name}) {
			return fmt.Errorf("the bucket holds %s", got)
		}
		return nil
	})
	c.succeeds(t, "snapshot", "verify", filepath.Join(folder, name))
	says(t, c.succeeds(t, append([]string{"snapshot", "list", "--snapshot-dir=" + d.dir}, s3...)...), "/backups/prod/"+name, filepath.Join(d.dir, name))
}
