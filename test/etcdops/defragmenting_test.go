//go:build slow

package etcdops

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
)

// holdDefrag has the kernel keep the member's next defragmentation from opening its new file, at which point etcd
// holds all its locks. reached waits until that is so. release lets it go on.
func (m *member) holdDefrag(t *testing.T) (reached, release func()) {
	fd, err := unix.FanotifyInit(unix.FAN_CLASS_CONTENT|unix.FAN_CLOEXEC|unix.FAN_NONBLOCK, unix.O_RDONLY|unix.O_CLOEXEC)
	if err != nil {
		t.Fatalf("the test needs root, and fanotify's permission events: %v", err)
	}
	opens := os.NewFile(uintptr(fd), "fanotify")
	release = func() { opens.Close() }
	t.Cleanup(release)
	harness.Must(t, unix.FanotifyMark(fd, unix.FAN_MARK_ADD, unix.FAN_OPEN_PERM|unix.FAN_EVENT_ON_CHILD, unix.AT_FDCWD, filepath.Join(m.dir, "member", "snap")))
	return func() {
		var open unix.FanotifyEventMetadata
		harness.Must(t, opens.SetReadDeadline(time.Now().Add(2*time.Minute)))
		harness.Must(t, binary.Read(opens, binary.NativeEndian, &open))
		file, err := os.Readlink(fmt.Sprint("/proc/self/fd/", open.Fd))
		harness.Must(t, errors.Join(err, unix.Close(int(open.Fd))))
		says(t, file, "db.tmp")
	}, release
}

func TestADefragmentingMemberIsLeftOutAndPassesItsLivenessProbe(t *testing.T) {
	c := start(t)
	var pod corev1.Pod
	manifest, err := os.ReadFile("../../manifests/static-pods/etcd.yaml")
	harness.Must(t, errors.Join(err, yaml.Unmarshal(manifest, &pod)))
	etcd, victim, probes := pod.Spec.Containers[0], c.roles(t)[1], fmt.Sprint("http://127.0.0.1:", harness.Port())
	victim.Kill()
	victim.SetFlags("--listen-metrics-urls=" + probes)
	victim.Launch(t)
	get := func(path string, patience time.Duration) error {
		answer, err := (&http.Client{Timeout: patience}).Get(probes + path)
		if err != nil {
			return err
		}
		defer answer.Body.Close()
		if answer.StatusCode != http.StatusOK {
			return fmt.Errorf("%s answers %s", path, answer.Status)
		}
		return nil
	}
	passes := func(p *corev1.Probe) error { return get(p.HTTPGet.Path, time.Duration(p.TimeoutSeconds)*time.Second) }
	harness.Eventually(t, "the member is ready", func() error { return passes(etcd.ReadinessProbe) })
	core, client := c.StartAPIServer(t, harness.Kermo).Client(t).CoreV1(), c.client(t)

	reached, release := victim.holdDefrag(t)
	defragmented := make(chan error, 1)
	go func() {
		_, err := client.Defragment(t.Context(), victim.url)
		defragmented <- err
	}()
	reached()
	servesEveryRequest(t, core)
	harness.Must(t, errors.Join(passes(etcd.LivenessProbe), passes(etcd.StartupProbe)))
	// etcd's plain /livez reads a key, and so would have the member killed.
	for _, path := range []string{"/livez", etcd.ReadinessProbe.HTTPGet.Path} {
		if err := get(path, time.Second); !os.IsTimeout(err) {
			t.Errorf("%s gives %v, want it to wait for the defragmentation", path, err)
		}
	}
	release()
	harness.Must(t, <-defragmented)
	harness.Eventually(t, "the member is ready again", func() error { return passes(etcd.ReadinessProbe) })
}
