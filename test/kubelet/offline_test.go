//go:build slow

package kubelet

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestOfflineRestartCoversAdoptedPodsAndStopsThoseDeletedMeanwhile(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, ""))
	s.apply(settings + "---\n{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: other}, handler: other}")
	const spec = `
runtimeClassName: other
volumes: [{name: out, emptyDir: {}}]
initContainers:
- name: init
  args: [write, /out/seen, $(COLOUR) $(PASSWORD) $(KUBERNETES_SERVICE_HOST)]
  envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: absent, optional: true}}]
  env: [{name: PASSWORD, valueFrom: {secretKeyRef: {name: login, key: password}}}]
  volumeMounts: [{name: out, mountPath: /out}]`
	s.create("replaced", spec)
	kept, replaced := s.run("kept", spec), s.await("replaced", "is ready", ready)

	// No container starts between the switch and the power cut.
	s.node.Kubelet.SetFlags("--offline-restart")
	s.node.Kubelet.Restart(t)
	checkpoint := s.node.Path("lib/kubelet/kermo/v1/offline")
	files := []string{checkpoint + "/pods.pb", checkpoint + "/objects/" + string(kept.UID) + ".json", checkpoint + "/objects/" + string(replaced.UID) + ".json"}
	harness.Eventually(t, "the checkpoint is complete", func() error {
		for i, last := range []string{"replaced", "Services", "Services"} {
			if data, _ := os.ReadFile(files[i]); !strings.Contains(string(data), last) {
				return fmt.Errorf("%s lacks %s", files[i], last)
			}
		}
		return nil
	})
	for _, file := range files {
		equal(t, "the mode of "+file, made(os.Stat(file))(t).Mode(), fs.FileMode(0o600))
	}
	harness.Must(t, os.Remove(s.volume(kept, "empty-dir", "out", "seen")))
	harness.Must(t, os.Remove(s.volume(replaced, "empty-dir", "out", "seen")))
	s.node.PowerOff()
	s.deleteAtOnce("replaced")
	c.Kill()
	s.node.PowerOn(t)
	s.awaitFile(s.volume(kept, "empty-dir", "out", "seen"), "blue sesame 10.96.0.1")
	s.awaitFile(s.volume(replaced, "empty-dir", "out", "seen"), "blue sesame 10.96.0.1")

	c.Start(t)
	address := s.await("kept", "is reported again", restarted(1)).Status.PodIP
	harness.Eventually(t, "only that pod is left", func() error {
		stored := made(filepath.Glob(checkpoint + "/objects/*.json"))(t)
		if taken := s.node.Addresses(); !slices.Equal(taken, []string{address}) || !slices.Equal(stored, files[1:2]) {
			return fmt.Errorf("%v are taken, and the checkpoint has %v", taken, stored)
		}
		return nil
	})

	s.node.Kubelet.End(t, syscall.SIGTERM)
	s.node.Kubelet.SetFlags("--offline-restart=false")
	s.node.Kubelet.Start(t)
	if _, err := os.Stat(checkpoint); !os.IsNotExist(err) {
		t.Errorf("the switch is off, and of the checkpoint stat says %v", err)
	}
}
