package kubelet

import (
	"errors"
	"os"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestAMountThatWillNotGoKeepsItsPodsFolderAndItsData(t *testing.T) {
	s := onOwnNode(t, harness.Kermo, "")
	data := harness.WriteFile(t, s.node.Path("disks/file"), "kept")
	pod := s.run("user", `
volumes: [{name: scratch, emptyDir: {}}]
containers: [{volumeMounts: [{name: scratch, mountPath: /scratch}]}]`)
	point := "/var/lib/kubelet/pods/" + string(pod.UID) + "/volumes/kubernetes.io~empty-dir/scratch/a disk"
	made(s.node.Command("sh", "-ec", `mkdir "$1"; mount --bind "$0" "$1"`, s.node.Path("disks"), point).Output())(t)
	busy := made(os.Open(s.node.Inside(point + "/file")))(t)
	defer busy.Close()
	s.kubectl("delete", "pod", "user", "--force")
	harness.Eventually(t, "the kubelet names the mount", func() error {
		if !strings.Contains(s.node.Kubelet.Log(), "a disk: device or resource busy") {
			return errors.New("its log does not")
		}
		return nil
	})
	s.awaitFile(data, "kept")
	harness.Must(t, busy.Close())
	s.awaitClean()
	s.awaitFile(data, "kept")
}
