package etcdops

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdsnapshot "go.etcd.io/etcd/client/v3/snapshot"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"kermo.dev/test/internal/harness"
)

// rebuild destroys every member, and starts them all from a snapshot.
func (c *cluster) rebuild(t *testing.T, file string, flags ...string) {
	t.Helper()
	for _, m := range c.members {
		m.Kill()
		harness.Must(t, os.RemoveAll(m.dir))
	}
	for _, m := range c.members {
		c.succeeds(t, append([]string{"snapshot", "restore", file, "--data-dir=" + m.dir, "--name=" + m.name,
			"--initial-advertise-peer-urls=" + m.peerURL, "--initial-cluster=" + c.initialCluster()}, flags...)...)
		m.Launch(t)
	}
	c.awaitHealth(t)
}

func TestAfterARestoreWatchersFollowWithoutARestart(t *testing.T) {
	c := start(t)
	api := c.StartAPIServer(t, harness.Default).Client(t).CoreV1()
	create := func(name string) {
		harness.Eventually(t, name+" is created", func() error {
			_, err := api.ConfigMaps("default").Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
			return err
		})
	}
	seen, informer := cache.NewInformerWithOptions(cache.InformerOptions{ObjectType: &corev1.ConfigMap{}, Handler: cache.ResourceEventHandlerFuncs{},
		ListerWatcher: cache.NewListWatchFromClient(api.RESTClient(), "configmaps", "default", fields.Everything())})
	go informer.RunWithContext(t.Context())
	sees := func(want string) {
		t.Helper()
		harness.Eventually(t, "the informer holds "+want, func() error {
			if got := fmt.Sprint(slices.Sorted(slices.Values(seen.ListKeys()))); got != want {
				return errors.New(got)
			}
			return nil
		})
	}

	create("kept")
	file := filepath.Join(t.TempDir(), "backup.db")
	c.succeeds(t, "snapshot", "save", file)
	if stat, err := os.Stat(file); err != nil || stat.Mode() != 0o600 {
		t.Errorf("the snapshot is %v, %v; want mode 0600", stat, err)
	}
	says(t, c.succeeds(t, "snapshot", "list", "--snapshot-dir="+filepath.Dir(file)), file)
	create("lost")
	harness.Must(t, api.ConfigMaps("default").Delete(t.Context(), "kept", metav1.DeleteOptions{}))
	sees("[default/lost]")

	c.rebuild(t, file)
	sees("[default/kept]")
	create("new")
	sees("[default/kept default/new]")

	// The same jump once more would end behind what the informer has seen.
	c.rebuild(t, file, fmt.Sprint("--min-revision=", time.Now().UnixMicro()))
	sees("[default/kept]")
}

func TestEtcdsOwnSnapshotIsRestoredAheadAndCompacted(t *testing.T) {
	c := start(t)
	c.fill(t, "/kept/%d", 20, 100)
	file := filepath.Join(t.TempDir(), "theirs.db")
	_, err := etcdsnapshot.SaveWithVersion(t.Context(), zap.NewNop(), c.clientConfig(t, c.roles(t)[0].url), file) // as etcdctl does
	harness.Must(t, err)
	c.fill(t, "/lost/%d", 20, 100)
	before := c.awaitHealth(t).Members[0].Revision

	c.rebuild(t, file)
	if keys := c.keys(t, "/"); len(keys) != 20 || !keys["/kept/19"] {
		t.Errorf("the keys are %v", keys)
	}
	if now := c.awaitHealth(t).Members[0].Revision; now < before+900_000_000 {
		t.Errorf("the revision went from %d to %d", before, now)
	}
	if event := <-c.client(t).Watch(t.Context(), "/", clientv3.WithPrefix(), clientv3.WithRev(before)); !errors.Is(event.Err(), rpctypes.ErrCompacted) {
		t.Errorf("a watch from before the restore got %v, want to be told to list again", event.Err())
	}
}

func TestSavingDrawsABarOnATerminal(t *testing.T) {
	c := start(t)
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	harness.Must(t, err)
	defer screen.Close()
	harness.Must(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(screen.Fd()), unix.TIOCGPTN)
	harness.Must(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	harness.Must(t, err)
	save := c.command(t, "snapshot", "save", filepath.Join(t.TempDir(), "backup.db"))
	save.Stderr = terminal
	harness.Must(t, errors.Join(save.Start(), terminal.Close()))
	drawn, _ := io.ReadAll(screen) // a terminal ends with an error
	harness.Must(t, save.Wait())
	says(t, string(drawn), "["+strings.Repeat("=", 40)+"]")
}

func names(t *testing.T, dir string) (found []string) {
	entries, err := os.ReadDir(dir)
	if !errors.Is(err, os.ErrNotExist) {
		harness.Must(t, err)
	}
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}

func smallDisk(t *testing.T, size string) string {
	dir := t.TempDir()
	harness.Must(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
	t.Cleanup(func() { harness.Must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}

// killOnceThereIsADraft reports whether the process was caught before it had finished.
func killOnceThereIsADraft(t *testing.T, p *harness.Process, dir string) bool {
	hasDraft := func() bool {
		drafts, err := filepath.Glob(filepath.Join(dir, ".kermo-draft-*", "*"))
		harness.Must(t, err)
		return len(drafts) > 0
	}
	for p.Running() && !hasDraft() {
		time.Sleep(100 * time.Microsecond)
	}
	p.Kill()
	return hasDraft()
}

func TestFailuresDamageNothing(t *testing.T) {
	c := start(t)
	c.fill(t, "/data/%d", 40, 100_000)
	dir := t.TempDir()
	file := filepath.Join(dir, "good.db")
	c.succeeds(t, "snapshot", "save", file)
	good, err := os.ReadFile(file)
	harness.Must(t, err)

	t.Run("a damaged snapshot is refused", func(t *testing.T) {
		flipped := slices.Clone(good)
		flipped[len(good)/2] ^= 4
		for want, versions := range map[string][][]byte{
			"does not match its checksum": {flipped, good[:len(good)-4096]},
			"cut short":                   {nil, good[:len(good)/2+1], good[:len(good)-32]},
		} {
			for _, content := range versions {
				bad, data := harness.WriteFile(t, filepath.Join(t.TempDir(), "bad.db"), content), filepath.Join(t.TempDir(), "data")
				fails(t, c.command(t, "snapshot", "verify", bad), bad, want)
				fails(t, c.command(t, "snapshot", "restore", bad, "--data-dir="+data), want)
				if _, err := os.Stat(data); err == nil {
					t.Error("a data folder was made")
				}
			}
		}
	})
	t.Run("a single member is restored ahead of every earlier restore", func(t *testing.T) {
		var last int64
		for range 2 {
			restored, err := decode[struct{ Revision int64 }](c.command(t, "snapshot", "restore", file, "--data-dir="+t.TempDir()))
			harness.Must(t, err)
			if restored.Revision < last+1000 {
				t.Errorf("the revision is %d, after %d", restored.Revision, last)
			}
			last = restored.Revision
		}
	})
	t.Run("a data folder is never overwritten", func(t *testing.T) {
		fails(t, c.command(t, "snapshot", "restore", file, "--data-dir="+c.members[0].dir), "overwrites nothing")
		fails(t, c.command(t, "snapshot", "restore", file, "--data-dir="+t.TempDir(), "--bump-revision=0"), "--bump-revision")
		data := filepath.Join(t.TempDir(), "data")
		fails(t, c.command(t, "snapshot", "restore", file, "--data-dir="+data, "--initial-cluster="+c.initialCluster()), "default")
		if _, err := os.Stat(data); err == nil {
			t.Error("a data folder was made")
		}
	})
	t.Run("a full disk keeps the old file", func(t *testing.T) {
		disk := smallDisk(t, "6m")
		fails(t, c.command(t, "snapshot", "restore", file, "--data-dir="+disk), "no space left")
		old := harness.WriteFile(t, filepath.Join(disk, "old.db"), good)
		fails(t, c.command(t, "snapshot", "save", old), "no space left")
		if now, _ := os.ReadFile(old); !bytes.Equal(now, good) || len(names(t, disk)) != 1 {
			t.Errorf("the disk holds %v, and the old file has %d bytes of %d", names(t, disk), len(now), len(good))
		}
	})
	t.Run("a killed save keeps a good file, and its draft is removed later", func(t *testing.T) {
		harness.Eventually(t, "a save is caught", func() error {
			if !killOnceThereIsADraft(t, c.background(t, "snapshot", "save", file), dir) {
				return errors.New("it finished")
			}
			return nil
		})
		c.succeeds(t, "snapshot", "verify", file)
		c.succeeds(t, "snapshot", "save", file)
		if got := names(t, dir); len(got) != 1 {
			t.Errorf("the folder holds %v", got)
		}
	})
	t.Run("a killed restore can be run again", func(t *testing.T) {
		var data string
		harness.Eventually(t, "a restore is caught", func() error {
			data = t.TempDir()
			if !killOnceThereIsADraft(t, c.background(t, "snapshot", "restore", file, "--data-dir="+data), data) {
				return errors.New("it finished")
			}
			return nil
		})
		c.succeeds(t, "snapshot", "restore", file, "--data-dir="+data)
		if got := names(t, data); !slices.Equal(got, []string{"member"}) {
			t.Errorf("the folder holds %v", got)
		}
	})
}
