package sim

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/workload"
)

func unfinished(pod *corev1.Pod) bool { return !workload.Finished(pod) }

func serving(pod *corev1.Pod) bool { return workload.Active(pod) && workload.Ready(pod) }

func imageOf(pod *corev1.Pod) string { return pod.Spec.Containers[0].Image }

// noteWrite holds each write that a controller makes against what must be true at all times.
func (s *simulation) noteWrite(controller string, w api.Write, before, after api.Object, err error) {
	s.log = append(s.log, fmt.Sprintf("%s %s: %s %s %s (%v)", s.now.Format(time.TimeOnly), controller, w.Verb, w.Ref, w.Subresource, err))
	if err != nil {
		return
	}
	if controller == "garbage-collector" && w.Verb == api.Delete {
		s.checkCollected(before)
	}
	s.story.checkWrite(controller, w, before, after)
}

func (s rollouts) checkWrite(_ string, w api.Write, before, after api.Object) {
	switch obj := after.(type) {
	case *corev1.Pod:
		if w.Verb == api.Create {
			s.checkNewPod(obj)
		} else if s.countEnd(before.(*corev1.Pod), obj); w.Verb == api.Delete && serving(before.(*corev1.Pod)) {
			s.checkLostPod(before.(*corev1.Pod))
		}
	case *corev1.Node:
		for _, other := range all[*corev1.Node](s.server) {
			if other.Name != obj.Name && obj.Spec.PodCIDR != "" && other.Spec.PodCIDR == obj.Spec.PodCIDR {
				s.failf("%s and %s have the same pod range", obj.Name, other.Name)
			}
		}
		if obj.Name != "n3" && workload.NodeReadiness(obj) != corev1.ConditionTrue {
			s.failf("%s was taken for lost, though it is alive", obj.Name)
		}
	case *corev1.PersistentVolume:
		if obj.Status.Phase == corev1.VolumeReleased {
			s.failf("%s was released, though no claim was deleted", obj.Name)
		}
	case *storagev1.VolumeAttachment:
		for _, other := range all[*storagev1.VolumeAttachment](s.server) {
			if w.Verb == api.Create && other.Name != obj.Name && *other.Spec.Source.PersistentVolumeName == *obj.Spec.Source.PersistentVolumeName {
				s.failf("a volume is attached to %s and %s", obj.Spec.NodeName, other.Spec.NodeName)
			}
		}
	}
}

func (s *simulation) checkCollected(obj api.Object) {
	if obj.GetLabels()["policy"] == string(metav1.DeletePropagationOrphan) {
		s.failf("%s was collected, though it was to be orphaned", obj.GetName())
	}
	for _, ref := range obj.GetOwnerReferences() {
		owner := s.objects[refTo(ref.Kind, ref.Name)]
		if owner != nil && owner.GetUID() == ref.UID && !slices.Contains(owner.GetFinalizers(), metav1.FinalizerDeleteDependents) {
			s.failf("%s was collected, though its owner %s exists", obj.GetName(), ref.Name)
		}
	}
}

func (s *simulation) checkNewPod(pod *corev1.Pod) {
	app := pod.Labels["app"]
	most := map[string]int{"rolling": 4 + 1, "recreate": 2, "ordered": 3, "daemon": 2, "fixed": 3, "plain": 2, "indexed": 3}
	if active := s.podsOf(app, workload.Active); app != "restless" && len(active) > most[app] {
		s.failf("%s has %d pods", app, len(active))
	}
	for _, other := range s.podsOf(app, func(other *corev1.Pod) bool { return other.Name != pod.Name }) {
		const index = batchv1.JobCompletionIndexAnnotation
		switch {
		case app == "recreate" && unfinished(other) && imageOf(other) != imageOf(pod):
			s.failf("%s started before %s had ended", pod.Name, other.Name)
		case app == "daemon" && unfinished(other) && other.Spec.Affinity.String() == pod.Spec.Affinity.String():
			s.failf("%s and %s are for one node", pod.Name, other.Name)
		case app == "indexed" && other.Status.Phase != corev1.PodFailed && other.Annotations[index] == pod.Annotations[index]:
			s.failf("%s and %s have one index", pod.Name, other.Name)
		case app == "ordered" && other.Name < pod.Name && !serving(other):
			s.failf("%s was created before %s was ready", pod.Name, other.Name)
		}
	}
}

// checkLostPod is called when a controller has deleted a pod that was serving.
func (s *simulation) checkLostPod(pod *corev1.Pod) {
	app, available := pod.Labels["app"], serving
	if app == "rolling" {
		available = func(pod *corev1.Pod) bool {
			return serving(pod) && s.now.Sub(workload.Condition(pod, corev1.PodReady).LastTransitionTime.Time) >= 2*time.Second
		}
	}
	least := map[string]int{"rolling": 4 - 1, "ordered": 3 - 1, "daemon": 2 - 1, "fixed": 3}
	if left := s.podsOf(app, available); available(pod) && len(left) < least[app] {
		s.failf("deleting %s left %s with %d available pods", pod.Name, app, len(left))
	}
}

func (s *simulation) want(what string, got, want any) {
	s.t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		s.failf("in the end, %s: got %v, want %v", what, got, want)
	}
}

func (s rollouts) checkEnd() {
	sizes := map[string]int32{"ordered": 3, "daemon": 2, "fixed": 3}
	for _, d := range all[*appsv1.Deployment](s.server) {
		n := *d.Spec.Replicas
		sizes[d.Name] = n
		s.want("the status of "+d.Name, []int32{d.Status.Replicas, d.Status.UpdatedReplicas, d.Status.AvailableReplicas}, []int32{n, n, n})
	}
	for app, size := range sizes {
		s.want("the pods of "+app, len(s.podsOf(app, workload.Active)), size)
		s.want("the good pods of "+app, len(s.podsOf(app, func(pod *corev1.Pod) bool {
			return serving(pod) && imageOf(pod) == cmp.Or(s.images[app], "v1") && pod.Spec.NodeName != "n3"
		})), size)
	}
	for _, job := range all[*batchv1.Job](s.server) {
		s.want("the outcome of "+job.Name, workload.JobOutcome(job) != nil && job.Status.CompletionTime != nil, true)
		s.want("the counts of "+job.Name, []int32{job.Status.Succeeded, job.Status.Succeeded, job.Status.Failed},
			[]int32{*job.Spec.Completions, s.ended[job.Name+" Succeeded"], s.ended[job.Name+" Failed"]})
		s.want("the pods of "+job.Name+" with a finalizer", len(s.podsOf(job.Name, func(pod *corev1.Pod) bool { return len(pod.Finalizers) > 0 })), 0)
	}

	var published, expected []string
	for _, slice := range all[*discoveryv1.EndpointSlice](s.server) {
		for _, e := range workload.Where(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return *e.Conditions.Serving }) {
			published = append(published, e.TargetRef.Name)
		}
	}
	for _, pod := range s.podsOf("restless", serving) {
		expected = append(expected, pod.Name)
	}
	s.want("the endpoints", slices.Sorted(slices.Values(published)), expected)

	for _, child := range all[*corev1.ConfigMap](s.server) {
		if policy := child.Labels["policy"]; policy != "" {
			s.want("the way that "+child.Name+" outlived its owner", fmt.Sprint(policy, len(child.OwnerReferences)), "Orphan0")
		}
	}
	owners := s.find(api.Ref{Resource: widgets})
	s.want("whether an owner is still being deleted", slices.ContainsFunc(owners, func(w api.Object) bool { return w.GetDeletionTimestamp() != nil }), false)
	used := all[*corev1.ResourceQuota](s.server)[0].Status.Used
	s.want("the quota's pods", used.Pods(), len(workload.Where(all[*corev1.Pod](s.server), workload.Active)))
	s.want("the quota's widgets", used.Name("count/widgets.example.com", ""), len(owners))
	s.want("the disruptions allowed", all[*policyv1.PodDisruptionBudget](s.server)[0].Status.DisruptionsAllowed, 1)
	s.want("the bound volumes", len(workload.Where(all[*corev1.PersistentVolume](s.server), func(v *corev1.PersistentVolume) bool { return v.Spec.ClaimRef != nil })), 3)
	s.want("the attachments", len(all[*storagev1.VolumeAttachment](s.server)), 3)
	for _, node := range all[*corev1.Node](s.server) {
		s.want("the pod ranges of "+node.Name, len(node.Spec.PodCIDRs), 2)
	}
}
