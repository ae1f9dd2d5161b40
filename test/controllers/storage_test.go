package controllers_test

import (
	"crypto/sha256"
	"fmt"
	"testing"
)

func volume(name, size, spec string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: $NS-%s, labels: {test: $NS}},
		spec: {storageClassName: $NS, accessModes: [ReadWriteOnce], capacity: {storage: %s}, csi: {driver: example.com, volumeHandle: $NS-%[1]s}, %[3]s}}`, name, size, spec)
}

const claimSpec = "{storageClassName: $NS, accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}"

func claim(name string) string {
	return "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: " + name + "}, spec: " + claimSpec + "}"
}

func TestClaimBindsTheSmallestVolumeAndReleasesIt(t *testing.T) {
	s := start(t)
	const phases = ".spec.capacity.storage .status.phase"
	s.create(volume("a", "9Gi", ""), volume("b", "3Gi", ""), volume("c", "1Gi", ""))
	s.want("persistentvolumes?test=$NS", ".status.phase", "Available Available Available")
	s.create(claim("data"), pod("user", "", "v1", "volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]"))
	s.want("persistentvolumeclaims/data", ".status.phase .spec.volumeName .status.capacity.storage", "Bound $NS-b 3Gi")
	s.want("persistentvolumes?test=$NS", phases, "1Gi Available 3Gi Bound 9Gi Available")
	s.want("pods", ".status.phase", "Running")

	s.delete("persistentvolumeclaims/data")
	s.delete("persistentvolumes/$NS-b")
	s.delete("persistentvolumes/$NS-c")
	s.want("persistentvolumes?test=$NS", phases, "3Gi Bound 9Gi Available")
	s.is("persistentvolumeclaims", ".status.phase", "Bound")
	s.delete("pods/user")
	s.want("persistentvolumes?test=$NS", phases, "9Gi Available")

	s.create(claim("next"))
	s.want("persistentvolumes?test=$NS", phases, "9Gi Bound")
	s.delete("persistentvolumeclaims/next")
	s.want("persistentvolumes?test=$NS", phases, "9Gi Released")
}

func TestEphemeralClaimIsProvisionedExpandedAndCollected(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: $NS}, provisioner: example.com, allowVolumeExpansion: true, volumeBindingMode: WaitForFirstConsumer}`,
		pod("user", "", "v1", "nodeSelector: {pool: nowhere}, volumes: [{name: scratch, ephemeral: {volumeClaimTemplate: {spec: "+claimSpec+"}}}]"))
	s.wantAmong("events", ".reason", "WaitFor")
	const data = "persistentvolumeclaims/user-scratch"
	s.patch(data, `{metadata: {annotations: {volume.kubernetes.io/selected-node: node-a}}}`)
	s.want(data, `.metadata.annotations.volume\.kubernetes\.io/storage-provisioner`, "example.com")
	s.create(volume("made", "2Gi", "persistentVolumeReclaimPolicy: Delete, claimRef: {namespace: $NS, name: user-scratch, uid: "+s.get(data, uids)+"}"))
	s.want(data, ".status.phase", "Bound")
	s.patch(data, `{spec: {resources: {requests: {storage: 4Gi}}}}`)
	s.wantAmong("events", ".reason", "ExternalExpanding")
	s.delete("pods/user")
	s.wantGone(data)
	s.want("persistentvolumes/$NS-made", ".status.phase", "Released") // which tells its provisioner to delete it
}

func TestVolumeMovesOnlyAfterItIsUnmounted(t *testing.T) {
	s := start(t)
	s.nodes.add(t, "disk-1", s.ns, s.ns)
	s.nodes.add(t, "disk-2", s.ns, s.ns)
	const uses, unique = "volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]", "kubernetes.io/csi/example.com^$NS-disk"
	const attachedTo = `.spec.nodeName .spec.source.persistentVolumeName`
	s.create(volume("disk", "2Gi", ""), claim("data"))
	s.want("persistentvolumeclaims", ".status.phase", "Bound")
	s.create(pod("first", "", "v1", "nodeName: disk-1, "+uses))
	s.wantAmong("volumeattachments", attachedTo, "disk-1 $NS-disk")
	s.patch("volumeattachments/"+attachmentName(s.ns+"-disk", "disk-1"), `{status: {attached: true}}`, "status")
	s.want("nodes/disk-1", ".status.volumesAttached[*].name", unique)
	s.patch("nodes/disk-1", `{status: {volumesInUse: ["`+unique+`"]}}`, "status")

	s.create(pod("second", "", "v1", "nodeName: disk-2, "+uses))
	s.delete("pods/first")
	s.wantGone("pods/first")
	s.wantAmong("events", ".message", "Multi-Attach error")
	s.is("volumeattachments/"+attachmentName(s.ns+"-disk", "disk-1"), ".spec.nodeName", "disk-1")
	s.patch("nodes/disk-1", `{status: {volumesInUse: null}}`, "status")
	s.wantAmong("volumeattachments", attachedTo, "disk-2 $NS-disk")
	s.is("volumeattachments/"+attachmentName(s.ns+"-disk", "disk-1"), names, "")
	s.want("nodes/disk-1", ".status.volumesAttached", "")

	// A node that is declared out of service loses the volume though it never unmounts it.
	second := "volumeattachments/" + attachmentName(s.ns+"-disk", "disk-2")
	s.patch(second, `{status: {attached: true}}`, "status")
	s.want("nodes/disk-2", ".status.volumesAttached[*].name", unique)
	s.nodes.silence("disk-2")
	s.patch("nodes/disk-2", `{status: {volumesInUse: ["`+unique+`"], conditions: [{type: Ready, status: Unknown}]}}`, "status")
	s.kubectl("taint", "node", "disk-2", "node.kubernetes.io/out-of-service:NoExecute")
	s.wantGone("pods/second")
	s.wantGone(second)
}

// attachmentName is the name under which a kubelet looks for its attachment.
func attachmentName(handle, node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(handle+"example.com"+node)))
}
