package volumes

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A Claim is a pod's reference to a PersistentVolumeClaim.
type Claim struct {
	types.NamespacedName
	Owner types.UID // for an ephemeral volume, the pod that must own the claim
}

// A Disk is a device that a pod names directly, and that two pods of a node may share only to read.
type Disk struct {
	name     string
	monitors []string // of a Ceph image: two are the same only if they share one
	readOnly bool
}

// Matters reports whether a volume has a bearing on where its pod can run.
func Matters(v *corev1.Volume) bool {
	_, isDisk := diskOf(v)
	return isDisk || v.PersistentVolumeClaim != nil || v.Ephemeral != nil
}

// Of returns a pod's claims and disks.
func Of(pod *corev1.Pod) (claims []Claim, disks []Disk) {
	for _, v := range pod.Spec.Volumes {
		claim := Claim{NamespacedName: types.NamespacedName{Namespace: pod.Namespace}}
		if v.PersistentVolumeClaim != nil {
			claim.Name = v.PersistentVolumeClaim.ClaimName
		} else if v.Ephemeral != nil {
			claim.Name, claim.Owner = pod.Name+"-"+v.Name, pod.UID
		} else if disk, isDisk := diskOf(&v); isDisk {
			disks = append(disks, disk)
		}
		if claim.Name != "" && !slices.Contains(claims, claim) {
			claims = append(claims, claim)
		}
	}
	return claims, disks
}

func diskOf(v *corev1.Volume) (Disk, bool) {
	switch {
	case v.ISCSI != nil:
		return Disk{name: "iSCSI target " + v.ISCSI.IQN, readOnly: v.ISCSI.ReadOnly}, true
	case v.RBD != nil:
		return Disk{name: "RBD image " + v.RBD.RBDPool + "/" + v.RBD.RBDImage, monitors: v.RBD.CephMonitors, readOnly: v.RBD.ReadOnly}, true
	case v.GCEPersistentDisk != nil:
		return Disk{name: "GCE disk " + v.GCEPersistentDisk.PDName, readOnly: v.GCEPersistentDisk.ReadOnly}, true
	case v.AWSElasticBlockStore != nil:
		return Disk{name: "EBS volume " + v.AWSElasticBlockStore.VolumeID}, true
	}
	return Disk{}, false
}

// Clash returns an obstacle if two pods with these disks cannot share a node.
func Clash(mine, theirs []Disk) *Obstacle {
	for _, a := range mine {
		for _, b := range theirs {
			same := a.name == b.name && (a.monitors == nil || slices.ContainsFunc(a.monitors, func(m string) bool { return slices.Contains(b.monitors, m) }))
			if same && (!a.readOnly || !b.readOnly) {
				return &Obstacle{"node(s) had no available disk", fmt.Sprintf("another pod there uses the %s", a.name), "move that pod, or mount the disk read-only in both"}
			}
		}
	}
	return nil
}
