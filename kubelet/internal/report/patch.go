package report

import (
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

// ownConditions are the kubelet's to set and to remove. Others, such as readiness gates, it leaves alone.
var ownConditions = []corev1.PodConditionType{
	corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled,
	corev1.PodResizePending, corev1.PodResizeInProgress,
}

// merge lays the kubelet's status over the API's.
func merge(remote *corev1.Pod, own *corev1.PodStatus) corev1.PodStatus {
	s := remote.Status
	s.Phase, s.Reason, s.Message, s.ObservedGeneration = own.Phase, own.Reason, own.Message, own.ObservedGeneration
	s.HostIP, s.HostIPs, s.PodIP, s.PodIPs = own.HostIP, own.HostIPs, own.PodIP, own.PodIPs
	s.InitContainerStatuses, s.ContainerStatuses = own.InitContainerStatuses, own.ContainerStatuses
	s.EphemeralContainerStatuses = own.EphemeralContainerStatuses
	if s.StartTime == nil {
		s.StartTime = own.StartTime
	}
	s.Conditions = slices.Clone(own.Conditions)
	for _, theirs := range remote.Status.Conditions {
		i := slices.IndexFunc(s.Conditions, func(c corev1.PodCondition) bool { return c.Type == theirs.Type })
		switch {
		case i < 0 && !slices.Contains(ownConditions, theirs.Type):
			s.Conditions = append(s.Conditions, theirs)
		case i < 0:
		case s.Conditions[i].Status == theirs.Status && !theirs.LastTransitionTime.IsZero():
			s.Conditions[i].LastTransitionTime = theirs.LastTransitionTime
		case s.Conditions[i].LastTransitionTime.Before(&theirs.LastTransitionTime):
			s.Conditions[i].LastTransitionTime = metav1.Now() // the node controller changed it while we were away
		}
	}
	return s
}

// statusPatch returns the patch that gives an API object the kubelet's status, or nil if it has it.
func statusPatch(remote *corev1.Pod, own *corev1.PodStatus) ([]byte, error) {
	want := merge(remote, own)
	if ended(remote) && remote.Status.Phase != want.Phase {
		return nil, nil // a controller has ended the pod, and a pod never comes back from that
	}
	if equality.Semantic.DeepEqual(&remote.Status, &want) {
		return nil, nil
	}
	before, err := json.Marshal(corev1.Pod{Status: remote.Status})
	if err != nil {
		return nil, err
	}
	// A UID in the patch makes it miss a newer pod of the same name.
	after, err := json.Marshal(corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: remote.UID}, Status: want})
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(before, after, corev1.Pod{})
}
