package why

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

func podCondition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	return first(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
}

// Ready reports whether a pod takes traffic.
func Ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && podCondition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

// Finished reports whether a pod has ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Pod returns a pod's state, and what keeps it from running well.
func (s *Snapshot) Pod(pod *corev1.Pod) (string, []Cause) {
	switch {
	case pod.DeletionTimestamp != nil:
		return "is being deleted", s.deletingPod(pod)
	case pod.Status.Phase == corev1.PodSucceeded:
		return "has succeeded", nil
	case pod.Status.Phase == corev1.PodFailed:
		return "has failed", s.failedPod(pod)
	case pod.Spec.NodeName == "":
		return "has no node", s.unscheduled(pod)
	}
	state := "is not ready on " + pod.Spec.NodeName
	if Ready(pod) {
		state = "is ready on " + pod.Spec.NodeName
	}
	if causes := s.lostNode(pod); causes != nil {
		return state, causes
	}
	causes := s.containers(pod)
	if causes == nil && !Ready(pod) {
		causes = s.unready(pod)
	}
	return state, causes
}

// pods follows the trail through each of some pods.
func (s *Snapshot) pods(pods List[*corev1.Pod]) (causes []Cause) {
	for _, pod := range pods {
		state, own := s.Pod(pod)
		causes = append(causes, via("Pod "+pod.Name+" "+state, own)...)
	}
	return Merge(causes)
}

// lostNode explains a pod by its node, if that is gone or silent: the pod's own status is then out of date.
func (s *Snapshot) lostNode(pod *corev1.Pod) []Cause {
	node := s.Nodes.Get("", pod.Spec.NodeName)
	switch {
	case node == nil && s.knows("nodes"):
		return cause("NodeMissing", fmt.Sprintf("node %s does not exist", pod.Spec.NodeName),
			"Join that node, or correct spec.nodeName. The controller-manager removes such a pod in about a minute.")
	case node != nil && Silent(node):
		return via("Node "+node.Name+" is not ready", s.silent(node))
	}
	return nil
}

func (s *Snapshot) deletingPod(pod *corev1.Pod) []Cause {
	// The kubelet sets the grace period to 0 once it has done its part.
	if grace := pod.DeletionGracePeriodSeconds; pod.Spec.NodeName == "" || grace != nil && *grace == 0 {
		return s.finalizers("pod", pod)
	}
	if causes := s.lostNode(pod); causes != nil {
		return causes
	}
	if e := s.event(pod, because("FailedKillPod", "FailedCleanUp")); e != nil {
		return cause("CannotStop", "the kubelet cannot stop the pod or clean up after it", "Read the logs of the kubelet and the runtime on "+pod.Spec.NodeName+".", s.quote(e))
	}
	if left := pod.DeletionTimestamp.Sub(s.Now); left > 0 {
		return passing("GracePeriod", "its containers are still in their grace period", fmt.Sprintf("they are killed in %.0fs", left.Seconds()))
	}
	return cause("CannotStop", "the kubelet has not confirmed that the pod has ended", "Read the kubelet's log on "+pod.Spec.NodeName+": a volume may be busy.",
		"its grace period ended "+s.Ago(pod.DeletionTimestamp.Time))
}

func (s *Snapshot) failedPod(pod *corev1.Pod) []Cause {
	switch pod.Status.Reason {
	case "":
	case "Evicted":
		return cause("Evicted", "the kubelet evicted the pod", "Request what the pod uses, or see `kermoadm why node/"+pod.Spec.NodeName+"`.", pod.Status.Message)
	case "DeadlineExceeded":
		return cause("DeadlineExceeded", "the pod ran for longer than its activeDeadlineSeconds", "Raise the deadline, or find out what is slow.", pod.Status.Message)
	default:
		return cause("Ended", "the kubelet refused or ended the pod: "+pod.Status.Reason, "Remove that cause, and create the pod again.", pod.Status.Message)
	}
	if causes := s.containers(pod); causes != nil {
		return causes
	}
	return cause("Ended", "the pod ended before its containers had succeeded", "Create it again.", podCondition(pod, corev1.DisruptionTarget).Message)
}

func (s *Snapshot) unscheduled(pod *corev1.Pod) []Cause {
	if gates := pod.Spec.SchedulingGates; len(gates) > 0 {
		return cause("SchedulingGate", "the scheduling gate "+gates[0].Name+" holds the pod back", "Whoever set the gate must remove it: check that its controller runs.")
	}
	if causes := s.claimsOf(pod); causes != nil {
		return causes
	}
	verdict, scheduler := podCondition(pod, corev1.PodScheduled), cmp.Or(pod.Spec.SchedulerName, corev1.DefaultSchedulerName)
	switch idle := s.idle("kube-scheduler"); {
	case verdict.Status == corev1.ConditionFalse && pod.Status.NominatedNodeName != "":
		return passing("Preempting", "other pods are being evicted from "+pod.Status.NominatedNodeName+" to make room", verdict.Message)
	case verdict.Reason == corev1.PodReasonSchedulerError:
		return cause("SchedulerError", "the scheduler failed to bind the pod", "Remove the cause that the message names. The scheduler tries again by itself.", verdict.Message)
	case verdict.Status == corev1.ConditionFalse:
		return cause("Unschedulable", "no node fits the pod",
			fmt.Sprintf("Change the pod or a node. The answer to `kermoadm why -n %s pod/%s` ends with what would make it fit.", pod.Namespace, pod.Name), verdict.Message)
	case scheduler != corev1.DefaultSchedulerName:
		return cause("NoScheduler", fmt.Sprintf("no scheduler named %s has looked at the pod", scheduler), "Start that scheduler, or remove spec.schedulerName.")
	case idle != nil:
		return idle
	}
	return passing("Scheduling", "the scheduler has not decided yet")
}

// ClaimNames returns the claims that a pod mounts.
func ClaimNames(pod *corev1.Pod) (names []string) {
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		} else if v.Ephemeral != nil {
			names = append(names, pod.Name+"-"+v.Name)
		}
	}
	return names
}

func (s *Snapshot) claimsOf(pod *corev1.Pod) (causes []Cause) {
	for _, name := range ClaimNames(pod) {
		claim := s.Claims.Get(pod.Namespace, name)
		if claim == nil && s.knows("persistentvolumeclaims") {
			causes = append(causes, cause("ClaimMissing", "the claim "+name+" does not exist", "Create it in namespace "+pod.Namespace+", or correct the pod's volume.")...)
		} else if claim != nil && !s.waitsForPod(claim) {
			state, own := s.Claim(claim)
			causes = append(causes, via("PersistentVolumeClaim "+name+" "+state, own)...)
		}
	}
	return causes
}

// unready explains a pod that is not ready although no container has failed.
func (s *Snapshot) unready(pod *corev1.Pod) []Cause {
	statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	if !slices.ContainsFunc(statuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil }) {
		return s.notStarted(pod)
	}
	if podCondition(pod, corev1.ContainersReady).Status == corev1.ConditionTrue {
		for _, gate := range pod.Spec.ReadinessGates {
			if c := podCondition(pod, gate.ConditionType); c.Status != corev1.ConditionTrue {
				return cause("ReadinessGate", fmt.Sprintf("the readiness gate %s is not true", gate.ConditionType), "Check the controller that sets this condition.", c.Message)
			}
		}
	}
	if init := first(pod.Status.InitContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil && !c.Ready }); init.Name != "" {
		return cause("Initializing", "the init container "+init.Name+" has not finished", "See what it waits for: "+kubectl(pod, "logs %s -c %s", pod.Name, init.Name)+".",
			"it started "+s.Ago(init.State.Running.StartedAt.Time))
	}
	return passing("Starting", "the pod's containers are starting")
}

func (s *Snapshot) notStarted(pod *corev1.Pod) []Cause {
	if causes := s.claimsOf(pod); causes != nil {
		return causes
	}
	node := pod.Spec.NodeName
	if n := s.Nodes.Get("", node); n != nil && !NodeReady(n) && !pod.Spec.HostNetwork {
		return via("Node "+node+" is not ready", s.complaining(n))
	}
	// A step that came later shows that an earlier one's failure is past.
	e := s.event(pod, because("FailedAttachVolume", "FailedMount", "FailedCreatePodSandBox", "NetworkNotReady", "Pulling", "Pulled"))
	switch {
	case e == nil || e.Reason == "Pulled":
		return passing("Starting", "the pod's containers are starting")
	case e.Reason == "Pulling":
		return passing("Pulling", "an image is being pulled", s.quote(e))
	case e.Reason == "FailedMount":
		return cause("Mount", "a volume cannot be mounted", "Create the object that the message names, or mend the volume's driver. The kubelet tries again by itself.", s.quote(e))
	case e.Reason == "FailedAttachVolume":
		return cause("Attach", "a volume cannot be attached to "+node, "End the pod that uses it on another node, or check the volume's CSI driver.", s.quote(e))
	}
	return cause("Sandbox", "the pod's sandbox or network cannot be made on "+node, "Check the pod network's pod and the runtime's log on that node.", s.quote(e))
}
