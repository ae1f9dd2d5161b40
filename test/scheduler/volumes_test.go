package scheduler

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

// These tests do the volume controller's and the provisioner's part of the protocol themselves.

const selectedNode = "volume.kubernetes.io/selected-node"

var readWriteOnce = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}

func (w *world) waitingClaim(provisioner string) func(*corev1.Pod) {
	create(w.t, w.client.StorageV1().StorageClasses(), &storagev1.StorageClass{
		ObjectMeta: named(w.namespace), Provisioner: provisioner, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	})
	create(w.t, w.client.CoreV1().PersistentVolumeClaims(w.namespace), &corev1.PersistentVolumeClaim{
		ObjectMeta: named("data"),
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &w.namespace, AccessModes: readWriteOnce,
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{"storage": resource.MustParse("5Gi")}},
		},
	})
	return func(p *corev1.Pod) {
		p.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}}
	}
}

func (w *world) localVolume(node, size string) string {
	volume := create(w.t, w.client.CoreV1().PersistentVolumes(), &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "local-"},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: w.namespace, AccessModes: readWriteOnce, Capacity: corev1.ResourceList{"storage": resource.MustParse(size)},
			PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: "/mnt/disk"}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}},
			}}}},
		},
	})
	volume.Status.Phase = corev1.VolumeAvailable
	_, err := w.client.CoreV1().PersistentVolumes().UpdateStatus(w.t.Context(), volume, metav1.UpdateOptions{})
	harness.Must(w.t, err)
	return volume.Name
}

func (w *world) completeBinding(volume string) {
	if node := w.get("db").Spec.NodeName; node != "" {
		w.t.Fatalf("the pod was bound to %s before its claim had a volume", node)
	}
	w.kubectl("patch", "pvc", "data", "-p", `{"metadata":{"annotations":{"pv.kubernetes.io/bind-completed":"yes"}},"spec":{"volumeName":"`+volume+`"}}`)
}

func TestAWaitingClaimGetsTheSmallestVolumeThatWillDo(t *testing.T) {
	w := newWorld(t)
	w.node("roomy", "64")
	w.node("has-disks", "2")
	w.schedule()
	w.pod("db", "1", w.waitingClaim("kubernetes.io/no-provisioner"))
	w.localVolume("roomy", "1Gi")
	w.wantPending("db", "2 node(s) didn't find available persistent volumes to bind")
	w.kubectl("cordon", "has-disks")
	w.localVolume("has-disks", "100Gi")
	right := w.localVolume("has-disks", "10Gi")
	w.wantPending("db", "1 node(s) were unschedulable")
	w.kubectl("uncordon", "has-disks")
	harness.Eventually(t, "the volume is set aside", func() error {
		volume, err := w.client.CoreV1().PersistentVolumes().Get(t.Context(), right, metav1.GetOptions{})
		if err == nil && (volume.Spec.ClaimRef == nil || volume.Spec.ClaimRef.Name != "data") {
			return errors.New("it has no claimRef")
		}
		return err
	})
	w.completeBinding(right)
	w.wantOn("db", "has-disks")
}

func TestAProvisionerThatGivesUpSendsThePodElsewhere(t *testing.T) {
	w := newWorld(t)
	w.node("first", "64")
	w.node("second", "2")
	w.schedule()
	w.pod("db", "1", w.waitingClaim("csi.example.com"))
	wantSelected := func(node string) {
		harness.Eventually(t, "the claim is to be provisioned for "+node, func() error {
			claim, err := w.client.CoreV1().PersistentVolumeClaims(w.namespace).Get(t.Context(), "data", metav1.GetOptions{})
			if err == nil && claim.Annotations[selectedNode] != node {
				return errors.New("it is for " + claim.Annotations[selectedNode])
			}
			return err
		})
	}
	wantSelected("first")
	w.kubectl("cordon", "first")
	w.kubectl("annotate", "pvc", "data", selectedNode+"-")
	wantSelected("second")
	w.completeBinding(w.localVolume("second", "5Gi"))
	w.wantOn("db", "second")
}
