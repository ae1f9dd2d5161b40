package why

import (
	"cmp"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

const (
	controllerManager = "kube-controller-manager"
	// replicaFailure is a condition that upstream gives only to ReplicaSets. It outlasts the event that says the same.
	replicaFailure = "ReplicaFailure"
)

func live(pod *corev1.Pod) bool { return !Finished(pod) && pod.DeletionTimestamp == nil }

// members explains the pods that an owner has, and those that it lacks. refusal is the message of a
// condition that says why they cannot be created, if the kind has one.
func (s *Snapshot) members(owner metav1.Object, want int32, refusal string) []Cause {
	pods := s.Pods.ownedBy(owner).Where(func(p *corev1.Pod) bool { return !Finished(p) || p.DeletionTimestamp != nil })
	causes := s.pods(pods)
	if len(pods.Where(live)) >= int(want) || !s.knows("pods") && refusal == "" {
		return causes
	}
	// A refusal from before the latest pod's creation has been overcome.
	e := s.event(owner, because("FailedCreate"))
	if e != nil && refusal == "" && !slices.ContainsFunc(pods, func(p *corev1.Pod) bool { return p.CreationTimestamp.After(lastSeen(e)) }) {
		refusal = e.Message
	}
	if refusal != "" {
		return append(s.refused(owner, refusal), causes...)
	}
	return causes
}

// orController falls back on the controller when a workload is not as wanted and nothing else says why.
func (s *Snapshot) orController(settled bool, causes []Cause) []Cause {
	if settled || len(causes) > 0 {
		return causes
	}
	if idle := s.idle(controllerManager); idle != nil {
		return idle
	}
	return passing("Progressing", "its controller is still at work")
}

// ReplicaSet returns a ReplicaSet's state, and what keeps it from its size.
func (s *Snapshot) ReplicaSet(set *appsv1.ReplicaSet) (string, []Cause) {
	if set.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("replicaset", set)
	}
	want := ptr.Deref(set.Spec.Replicas, 1)
	failure := first(set.Status.Conditions, func(c appsv1.ReplicaSetCondition) bool {
		return c.Type == appsv1.ReplicaSetReplicaFailure && c.Status == corev1.ConditionTrue
	})
	return fmt.Sprintf("has %d of %d pods ready", set.Status.ReadyReplicas, want), s.orController(set.Status.ReadyReplicas == want, s.members(set, want, failure.Message))
}

// Deployment returns a Deployment's state, and what keeps its rollout from finishing.
func (s *Snapshot) Deployment(d *appsv1.Deployment) (string, []Cause) {
	if d.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("deployment", d)
	}
	want, status := ptr.Deref(d.Spec.Replicas, 1), d.Status
	state := fmt.Sprintf("has %d of %d pods available, and %d up to date", status.AvailableReplicas, want, status.UpdatedReplicas)
	settled := status.ObservedGeneration >= d.Generation && status.AvailableReplicas == want && status.UpdatedReplicas == want && status.Replicas == want
	var causes []Cause
	if d.Spec.Paused && status.UpdatedReplicas < want {
		causes = cause("Paused", "the rollout is paused", "Run "+kubectl(d, "rollout resume deployment/%s", d.Name)+".")
	}
	progress := first(status.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Type == appsv1.DeploymentProgressing })
	sets := s.ReplicaSets.ownedBy(d)
	if progress.Reason == "ReplicaSetCreateError" {
		causes = append(causes, s.refused(d, progress.Message)...)
	} else if e := s.event(d, because("FailedCreate")); e != nil && status.UpdatedReplicas == 0 && !settled &&
		!slices.ContainsFunc(sets, func(set *appsv1.ReplicaSet) bool { return set.CreationTimestamp.After(lastSeen(e)) }) {
		causes = append(causes, s.refused(d, e.Message)...)
	}
	slices.SortStableFunc(sets, func(a, b *appsv1.ReplicaSet) int { return b.CreationTimestamp.Compare(a.CreationTimestamp.Time) })
	for _, set := range sets {
		setState, own := s.ReplicaSet(set)
		causes = append(causes, via("ReplicaSet "+set.Name+" "+setState, own)...)
	}
	return state, s.orController(settled, causes)
}

// StatefulSet returns a StatefulSet's state, and what keeps it from its size and revision.
func (s *Snapshot) StatefulSet(set *appsv1.StatefulSet) (string, []Cause) {
	if set.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("statefulset", set)
	}
	want, status, strategy := ptr.Deref(set.Spec.Replicas, 1), set.Status, set.Spec.UpdateStrategy
	state := fmt.Sprintf("has %d of %d pods ready, and %d up to date", status.ReadyReplicas, want, status.UpdatedReplicas)
	failure := first(status.Conditions, func(c appsv1.StatefulSetCondition) bool { return c.Type == replicaFailure })
	causes := s.members(set, want, failure.Message)
	// The controller does not replace a pod that never became ready, even once the template is mended.
	stuck := first(s.Pods.ownedBy(set), func(p *corev1.Pod) bool {
		revision := p.Labels[appsv1.ControllerRevisionHashLabelKey]
		return live(p) && !Ready(p) && status.UpdateRevision != "" && revision != status.UpdateRevision
	})
	if stuck != nil {
		causes = append(causes, cause("OldRevision", "pod "+stuck.Name+" is of an earlier template, and the rollout waits for it to be ready",
			"If the present template mends it, run "+kubectl(set, "delete pod %s", stuck.Name)+".")...)
	}
	if len(causes) == 0 && status.ReadyReplicas == want && status.UpdatedReplicas < want {
		if partition := ptr.Deref(ptr.Deref(strategy.RollingUpdate, appsv1.RollingUpdateStatefulSetStrategy{}).Partition, 0); partition > 0 {
			causes = cause("Partition", fmt.Sprintf("the partition keeps pods below ordinal %d at the old template", partition), "Lower spec.updateStrategy.rollingUpdate.partition.")
		} else if strategy.Type == appsv1.OnDeleteStatefulSetStrategyType {
			causes = onDelete()
		}
	}
	return state, s.orController(status.ObservedGeneration >= set.Generation && status.ReadyReplicas == want && status.UpdatedReplicas == want, causes)
}

func onDelete() []Cause {
	return cause("OnDelete", "the update strategy is OnDelete", "Delete the old pods, or change the strategy to RollingUpdate.")
}

// DaemonSet returns a DaemonSet's state, and what keeps a pod from running on each of its nodes.
func (s *Snapshot) DaemonSet(set *appsv1.DaemonSet) (string, []Cause) {
	if set.DeletionTimestamp != nil {
		return "is being deleted", s.finalizers("daemonset", set)
	}
	status := set.Status
	want, seen := status.DesiredNumberScheduled, status.ObservedGeneration >= set.Generation
	state := fmt.Sprintf("has %d of %d pods ready, and %d up to date", status.NumberReady, want, status.UpdatedNumberScheduled)
	if seen && want == 0 {
		return state, s.noNodeFor(&set.Spec.Template.Spec)
	}
	failure := first(status.Conditions, func(c appsv1.DaemonSetCondition) bool { return c.Type == replicaFailure })
	causes := s.members(set, want, failure.Message)
	if len(causes) == 0 && status.UpdatedNumberScheduled < want && set.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType {
		causes = onDelete()
	}
	return state, s.orController(seen && status.NumberReady == want && status.UpdatedNumberScheduled == want, causes)
}

func (s *Snapshot) noNodeFor(spec *corev1.PodSpec) []Cause {
	selector := labels.SelectorFromSet(spec.NodeSelector)
	selected := s.Nodes.Where(func(n *corev1.Node) bool { return selector.Matches(labels.Set(n.Labels)) })
	if len(selected) == 0 && len(spec.NodeSelector) > 0 && s.knows("nodes") {
		return cause("NoNode", fmt.Sprintf("the nodeSelector %s matches no node", selector), "Label the nodes, or correct the selector.")
	}
	var evidence []string
	if spec.Affinity != nil && spec.Affinity.NodeAffinity != nil && spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil {
		evidence = append(evidence, "the template has a required node affinity")
	}
	for _, node := range selected[:min(len(selected), 3)] {
		for _, taint := range node.Spec.Taints {
			evidence = append(evidence, fmt.Sprintf("node %s has the taint %s", node.Name, taint.ToString()))
		}
	}
	return cause("NoNode", "taints or the node affinity rule out every node", "Add a toleration, or correct the affinity.", evidence...)
}

// JobRefusal returns the condition that says why a Job's pods cannot be created, or an empty one.
func JobRefusal(job *batchv1.Job) batchv1.JobCondition {
	return first(job.Status.Conditions, func(c batchv1.JobCondition) bool { return c.Type == replicaFailure && c.Status == corev1.ConditionTrue })
}

// Job returns a Job's state, and what keeps it from completing.
func (s *Snapshot) Job(job *batchv1.Job) (string, []Cause) {
	holds := func(kinds ...batchv1.JobConditionType) batchv1.JobCondition {
		return first(job.Status.Conditions, func(c batchv1.JobCondition) bool {
			return c.Status == corev1.ConditionTrue && slices.Contains(kinds, c.Type)
		})
	}
	status, pods := job.Status, s.Pods.ownedBy(job)
	state := fmt.Sprintf("has %d pods active, %d succeeded and %d failed", status.Active, status.Succeeded, status.Failed)
	failures := s.pods(pods.Where(func(p *corev1.Pod) bool { return p.Status.Phase == corev1.PodFailed && p.DeletionTimestamp == nil }))
	switch failed := holds(batchv1.JobFailed, batchv1.JobFailureTarget); {
	case job.DeletionTimestamp != nil:
		return "is being deleted", s.finalizers("job", job)
	case holds(batchv1.JobComplete, batchv1.JobSuccessCriteriaMet).Type != "":
		return "is complete", nil
	case failed.Type != "" && len(failures) > 0 && failed.Reason != batchv1.JobReasonDeadlineExceeded:
		return "has failed (" + failed.Reason + ")", failures
	case failed.Reason == batchv1.JobReasonDeadlineExceeded:
		return "has failed", append(cause(failed.Reason, "the Job ran for longer than its activeDeadlineSeconds", "Raise the deadline, and create the Job again.", failed.Message), failures...)
	case failed.Type != "":
		return "has failed", cause(failed.Reason, "the Job's pods failed, and are gone", "Create it again with restartPolicy: Never, which keeps failed pods and their logs.", failed.Message)
	case ptr.Deref(job.Spec.Suspend, false):
		return "is suspended", cause("Suspended", "spec.suspend is true", "Set it to false, or check the queue controller that admits this Job.")
	case ptr.Deref(job.Spec.Parallelism, 1) == 0:
		return state, cause("Suspended", "spec.parallelism is 0", "Raise it.")
	}
	want := ptr.Deref(job.Spec.Parallelism, 1)
	if job.Spec.Completions != nil {
		want = min(want, *job.Spec.Completions-status.Succeeded)
	}
	causes := append(s.members(job, want, JobRefusal(job).Message), failures...)
	if manager := cmp.Or(ptr.Deref(job.Spec.ManagedBy, ""), batchv1.JobControllerName); manager != batchv1.JobControllerName && status.StartTime == nil {
		causes = cause("ManagedElsewhere", "the Job is left to "+manager+", which has not started it", "Check that this controller runs.")
	}
	return state, s.orController(status.Active > 0, causes)
}
