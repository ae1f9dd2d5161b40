package cache

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
)

// digestKey holds the digest of the content that was dropped from a ConfigMap or Secret.
// It is not a valid key, so no real entry has it.
const digestKey = "/digest"

// Trim drops what no controller reads. An object for which Trimmed is true may only be patched.
func Trim(obj api.Object) {
	obj.SetManagedFields(nil) // an update without them leaves them as they are
	switch obj := obj.(type) {
	case *metav1.PartialObjectMetadata:
		obj.Labels, obj.Annotations = nil, nil
	case *corev1.Pod:
		trimPod(obj)
	case *corev1.Node:
		obj.Status.Images = nil
	case *corev1.ConfigMap:
		if obj.Name != "kube-root-ca.crt" && obj.Namespace != metav1.NamespacePublic {
			obj.Data, obj.BinaryData, obj.Annotations = nil, map[string][]byte{digestKey: Digest(obj)}, nil
		}
	case *corev1.Secret:
		if obj.Type != corev1.SecretTypeServiceAccountToken && obj.Type != corev1.SecretTypeBootstrapToken {
			obj.Data, obj.Annotations = map[string][]byte{digestKey: Digest(obj)}, nil
		}
	}
}

// Trimmed reports whether Trim has taken something from a cached object that an update would lose.
func Trimmed(obj api.Object) bool {
	switch obj := obj.(type) {
	case *metav1.PartialObjectMetadata, *corev1.Pod, *corev1.Node:
		return true
	case *corev1.ConfigMap:
		return obj.BinaryData[digestKey] != nil
	case *corev1.Secret:
		return obj.Data[digestKey] != nil
	}
	return false
}

// Digest identifies the content of a ConfigMap or Secret, trimmed or not.
func Digest(obj api.Object) []byte {
	content := map[string][]byte{}
	switch obj := obj.(type) {
	case *corev1.ConfigMap:
		maps.Copy(content, obj.BinaryData)
		for key, value := range obj.Data {
			content[key] = []byte(value)
		}
	case *corev1.Secret:
		content = obj.Data
	}
	if digest := content[digestKey]; digest != nil {
		return digest
	}
	hash := sha256.New()
	for _, key := range slices.Sorted(maps.Keys(content)) {
		hash.Write(binary.BigEndian.AppendUint64([]byte(key+"\x00"), uint64(len(content[key]))))
		hash.Write(content[key])
	}
	return hash.Sum(nil)
}

func trimPod(pod *corev1.Pod) {
	maps.DeleteFunc(pod.Annotations, func(key, _ string) bool {
		return key != corev1.PodDeletionCost && !strings.HasPrefix(key, "batch.kubernetes.io/")
	})
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, c := range containers {
			containers[i] = corev1.Container{Name: c.Name, Ports: c.Ports, Resources: c.Resources, RestartPolicy: c.RestartPolicy}
		}
	}
	var volumes []corev1.Volume
	for _, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil {
			volumes = append(volumes, volume)
		}
	}
	pod.Spec.Volumes = volumes
	pod.Spec.EphemeralContainers, pod.Status.EphemeralContainerStatuses = nil, nil
	pod.Spec.SecurityContext, pod.Spec.TopologySpreadConstraints = nil, nil
	for _, statuses := range [][]corev1.ContainerStatus{pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses} {
		for i, s := range statuses {
			statuses[i] = corev1.ContainerStatus{Name: s.Name, State: s.State, RestartCount: s.RestartCount, Resources: s.Resources, AllocatedResources: s.AllocatedResources}
		}
	}
}
