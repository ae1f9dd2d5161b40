package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestFilesChangeTogetherAndOnlyWhenTheyDiffer(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Mkdir(filepath.Join(dir, "mountpoint"), 0o755))
	must(t, os.Mkdir(filepath.Join(dir, "..2020_half_written"), 0o755))
	write := func(files payload) (version string) {
		must(t, writeAtomically(dir, files, nil))
		version, err := os.Readlink(filepath.Join(dir, dataLink))
		must(t, err)
		return version
	}
	one := payload{"a": {data: []byte("1"), mode: 0o644}, "./sub/b": {data: []byte("1"), mode: 0o600}}
	if first := write(one); write(one) != first {
		t.Error("the same content was written again, which makes programs reload")
	}
	version := write(payload{"sub/b": {data: []byte("2"), mode: 0o600}})
	names, err := fs.Glob(os.DirFS(dir), "*")
	must(t, err)
	if got, want := fmt.Sprint(names), "["+version+" ..data mountpoint sub]"; got != want {
		t.Errorf("the volume holds %s, want %s", got, want)
	}
	if data, _ := os.ReadFile(filepath.Join(dir, "sub/b")); string(data) != "2" {
		t.Errorf("sub/b holds %q", data)
	}
	for _, name := range []string{"../out", "/abs", "..data", "a/../../out"} {
		if writeAtomically(dir, payload{name: {}}, nil) == nil {
			t.Errorf("%s was written", name)
		}
	}
}

func TestSubPathFollowsLinksOnlyInsideItsVolume(t *testing.T) {
	volume, outside := t.TempDir(), t.TempDir()
	must(t, os.Mkdir(filepath.Join(volume, "real"), 0o755))
	for link, target := range map[string]string{"inside": "real", "absolute": outside, "relative": "../" + filepath.Base(outside)} {
		must(t, os.Symlink(target, filepath.Join(volume, link)))
	}
	fd, err := openBeneath(volume, "inside/new/deeper")
	must(t, err)
	defer unix.Close(fd)
	if opened, _ := os.Readlink(procPath(fd)); !strings.HasSuffix(opened, "/real/new/deeper") {
		t.Errorf("opened %s", opened)
	}
	for _, path := range []string{"absolute", "absolute/new", "relative", "relative/new"} {
		if _, err := openBeneath(volume, path); !errors.Is(err, unix.EXDEV) {
			t.Errorf("%s: got %v, want a refusal", path, err)
		}
	}
	if made, _ := os.ReadDir(outside); len(made) > 0 {
		t.Errorf("made %v outside the volume", made)
	}
}

func TestUnsupportedVolumeIsNamed(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		Volumes:    []corev1.Volume{{Name: "share", VolumeSource: corev1.VolumeSource{NFS: &corev1.NFSVolumeSource{}}}},
		Containers: []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "share"}}}},
	}}
	set, _, err := (&Host{}).Sync(t.Context(), pod, nil)
	if set.Covers(pod) || err == nil || !strings.Contains(err.Error(), `"share": kermo-kubelet does not support nfs volumes`) {
		t.Errorf("got %v, %v", set, err)
	}
}
