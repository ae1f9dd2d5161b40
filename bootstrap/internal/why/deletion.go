package why

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// removers says who removes the well-known finalizers, and when.
var removers = map[string]string{
	metav1.FinalizerDeleteDependents:              "the controller-manager's garbage collector, once the object's dependents are gone",
	metav1.FinalizerOrphanDependents:              "the controller-manager's garbage collector, once it has released the object's dependents",
	"kubernetes.io/pvc-protection":                "the controller-manager, once no pod uses the claim",
	"batch.kubernetes.io/job-tracking":            "the controller-manager's Job controller, once it has counted the pod",
	"service.kubernetes.io/load-balancer-cleanup": "the cloud-controller-manager, once the load balancer is gone",
}

// finalizers explains an object that is being deleted. resource is as kubectl takes it.
func (s *Snapshot) finalizers(resource string, o metav1.Object) (causes []Cause) {
	for _, name := range o.GetFinalizers() {
		remover, known := removers[name]
		if !known {
			remover = ownerOfFinalizer(o, name)
		}
		waited := "the deletion was asked for " + s.Ago(o.GetDeletionTimestamp().Time)
		if users := s.usersOf(o); name == "kubernetes.io/pvc-protection" && len(users) > 0 {
			causes = append(causes, cause("ClaimInUse", "the claim "+o.GetName()+" is still used by pod "+Some(users.names()), "Delete those pods, or their workload.",
				"the finalizer "+name+" is removed by "+remover, waited)...)
		} else if held := s.dependents(resource, o); name == metav1.FinalizerDeleteDependents && len(held) > 0 {
			causes = append(causes, held...)
		} else if idle := s.idle(controllerManager); strings.HasPrefix(remover, "the controller-manager") && idle != nil {
			causes = append(causes, via("the finalizer "+name+" is removed by "+remover, idle)...)
		} else {
			patch := fmt.Sprintf(`[{"op":"test","path":"/metadata/finalizers/%[1]d","value":%[2]q},{"op":"remove","path":"/metadata/finalizers/%[1]d"}]`, slices.Index(o.GetFinalizers(), name), name)
			causes = append(causes, cause("Finalizer", "the finalizer "+name+" has not been removed",
				"Check that this controller runs. If it is gone for good, and its clean-up may be skipped: "+kubectl(o, "patch %s %s --type=json -p '%s'", resource, o.GetName(), patch)+".",
				"it should be removed by "+remover, waited)...)
		}
	}
	if len(causes) == 0 {
		return passing("Deleting", "nothing holds the deletion up")
	}
	return causes
}

// dependents explains the pods and ReplicaSets that a deletion in the foreground waits for.
// It follows only the usual ownerships, which cannot form a circle.
func (s *Snapshot) dependents(resource string, owner metav1.Object) (causes []Cause) {
	if resource == "pod" || resource == "pods" {
		return nil
	}
	if !strings.HasPrefix(resource, "deployment") {
		return s.pods(s.Pods.ownedBy(owner))
	}
	for _, set := range s.ReplicaSets.ownedBy(owner) {
		state, own := s.ReplicaSet(set)
		causes = append(causes, via("ReplicaSet "+set.Name+" "+state, own)...)
	}
	return causes
}

// ownerOfFinalizer goes by the managed fields, which record who added it, and else by its domain.
func ownerOfFinalizer(o metav1.Object, finalizer string) string {
	domain, _, _ := strings.Cut(finalizer, "/")
	remover := "the controller of " + domain
	for _, entry := range o.GetManagedFields() {
		if entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(strconv.Quote("v:"+strconv.Quote(finalizer)))) {
			return fmt.Sprintf("%s; it was added by the client %q", remover, entry.Manager)
		}
	}
	return remover
}

// Namespace returns a namespace's state, and what holds up its deletion.
func (s *Snapshot) Namespace(ns *corev1.Namespace) (string, []Cause) {
	if ns.DeletionTimestamp == nil {
		return "is active", nil
	}
	const state = "is being deleted"
	var causes []Cause
	for _, o := range s.Leftovers {
		if o.Namespace != ns.Name || o.DeletionTimestamp == nil {
			continue
		}
		if pod := s.Pods.Get(ns.Name, o.Name); o.Resource == "pods" && pod != nil {
			causes = append(causes, s.pods(List[*corev1.Pod]{pod})...)
		} else {
			causes = append(causes, via(o.Resource+"/"+o.Name+" is still there", s.finalizers(o.Resource, &o.ObjectMeta))...)
		}
	}
	condition := func(kinds ...corev1.NamespaceConditionType) string {
		return first(ns.Status.Conditions, func(c corev1.NamespaceCondition) bool {
			return c.Status == corev1.ConditionTrue && slices.Contains(kinds, c.Type)
		}).Message
	}
	if message := condition(corev1.NamespaceDeletionDiscoveryFailure, corev1.NamespaceDeletionGVParsingFailure); message != "" {
		var dead []Cause
		for _, api := range s.APIServices {
			dead = append(dead, s.DeadAPI(api)...)
		}
		if dead == nil {
			dead = cause("APIDown", "an API does not answer", "See `kubectl get apiservices`.", message)
		}
		causes = append(causes, via("its objects cannot all be listed", dead)...)
	}
	if message := condition(corev1.NamespaceDeletionContentFailure); webhookFailed.MatchString(message) {
		causes = append(causes, via("its objects cannot all be deleted", s.refused(ns, message))...)
	} else if message != "" {
		causes = append(causes, cause("CannotDelete", "some of its objects cannot be listed or deleted", "Remove the cause that the message names.", message)...)
	}
	if message := condition(corev1.NamespaceFinalizersRemaining); len(causes) == 0 && message != "" {
		causes = cause("Finalizer", "some of its objects have finalizers", "Check that their controllers run.", message, condition(corev1.NamespaceContentRemaining))
	}
	for _, name := range ns.Spec.Finalizers {
		if name != corev1.FinalizerKubernetes {
			causes = append(causes, cause("Finalizer", "the finalizer "+string(name)+" has not been removed from the namespace's spec",
				"Check that its controller runs. Only the namespace's finalize subresource can remove it.", "it should be removed by "+ownerOfFinalizer(ns, string(name)))...)
		}
	}
	if len(ns.Finalizers) > 0 {
		causes = append(causes, s.finalizers("namespace", ns)...)
	}
	return state, s.orController(false, causes)
}
