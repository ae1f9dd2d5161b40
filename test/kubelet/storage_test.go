package kubelet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestPlainClaimGetsAFolderThatLastsAsLongAsItDoes(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, ""))
	c.StartScheduler(t, harness.Default)
	c.StartControllerManager(t, harness.Kermo, "--controllers=node-folder,persistentvolume-binder,pvc-protection,pv-protection", "--allocate-node-cidrs=false")
	s.kubectl("create", "-f", filepath.Join(harness.Root(t), "manifests/addons/storage.yaml"))
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	s.kubectl("taint", "node", s.node.Name, corev1.TaintNodeNotReady+"-") // the node controller's part
	const claim = "---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {accessModes: [%s], resources: {requests: {storage: 1Gi}}}}\n"
	s.apply(fmt.Sprintf(claim+claim+claim+claim, "data", "ReadWriteOnce", "spare", "ReadWriteOnce", "kept", "ReadWriteOncePod", "shared", "ReadWriteMany"))
	schedule := func(name, args string, claims ...string) {
		pod := s.pod(name, `{restartPolicy: Never, securityContext: {runAsUser: 1000}, containers: [{args: `+args+`}]}`)
		for _, claim := range claims {
			source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
			pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: claim, MountPath: "/" + claim})
		}
		pod.Spec.NodeName = ""
		made(s.client.CoreV1().Pods(s.namespace).Create(t.Context(), pod, metav1.CreateOptions{}))(t)
	}
	schedule("writer", `[write, /data/file, lasting]`, "data", "spare", "kept")
	s.await("writer", "succeeds", inPhase(corev1.PodSucceeded))
	s.delete("writer")
	schedule("reader", `[cat, /data/file]`, "data")
	s.await("reader", "succeeds", inPhase(corev1.PodSucceeded))
	equal(t, "what the next pod reads", s.logs("reader", corev1.PodLogOptions{}), "lasting")
	s.delete("reader")
	schedule("sharer", `[sleep]`, "shared")
	s.contains("the refusal", s.awaitEvent("ProvisioningFailed"), "ReadWriteOnce")

	volumeOf := func(claim string) string {
		return made(s.client.CoreV1().PersistentVolumeClaims(s.namespace).Get(t.Context(), claim, metav1.GetOptions{}))(t).Spec.VolumeName
	}
	data, spare, kept := volumeOf("data"), volumeOf("spare"), volumeOf("kept")
	s.kubectl("patch", "pv", kept, "-p", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	s.node.Kubelet.End(t, syscall.SIGKILL)
	s.kubectl("delete", "pv/"+spare, "pv/"+kept, "pvc/data", "pvc/spare", "pvc/kept", "--wait=false")
	s.awaitNode("is asked to remove the folder", func(n *corev1.Node) bool { return strings.Contains(fmt.Sprint(n.Annotations), data) })
	s.node.Kubelet.Start(t)
	harness.Eventually(t, "the volumes are gone", func() error {
		if left := made(s.client.CoreV1().PersistentVolumes().List(t.Context(), metav1.ListOptions{}))(t).Items; len(left) > 0 {
			return errors.New(left[0].String())
		}
		return nil
	})
	equal(t, "the folders", fmt.Sprint(made(os.ReadDir(s.node.Path("lib/kermo/volumes")))(t)), "[d "+kept+"/]")
	s.awaitNode("has no trace of them", func(n *corev1.Node) bool { return !strings.Contains(fmt.Sprint(n.Annotations), "pvc-") })
}
