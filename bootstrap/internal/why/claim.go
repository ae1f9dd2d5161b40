package why

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

const (
	noProvisioner = "kubernetes.io/no-provisioner"
	selectedNode  = "volume.kubernetes.io/selected-node"
)

func classOf(claim *corev1.PersistentVolumeClaim) string {
	return cmp.Or(claim.Annotations[corev1.BetaStorageClassAnnotation], ptr.Deref(claim.Spec.StorageClassName, ""))
}

// waitsForPod reports whether a claim is unbound only because no pod of its has a node yet.
func (s *Snapshot) waitsForPod(claim *corev1.PersistentVolumeClaim) bool {
	class := s.Classes.Get("", classOf(claim))
	return claim.DeletionTimestamp == nil && claim.Spec.VolumeName == "" && claim.Annotations[selectedNode] == "" &&
		class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer &&
		(class.Provisioner != noProvisioner || !s.knows("persistentvolumes") || slices.ContainsFunc(s.Volumes, func(v *corev1.PersistentVolume) bool { return misfit(v, claim) == "" }))
}

func (s *Snapshot) usersOf(claim metav1.Object) List[*corev1.Pod] {
	return s.Pods.Where(func(p *corev1.Pod) bool {
		return p.Namespace == claim.GetNamespace() && slices.Contains(ClaimNames(p), claim.GetName())
	})
}

// Claim returns a claim's state, and what keeps it from being bound.
func (s *Snapshot) Claim(claim *corev1.PersistentVolumeClaim) (string, []Cause) {
	switch {
	case claim.DeletionTimestamp != nil:
		return "is being deleted", s.finalizers("persistentvolumeclaim", claim)
	case claim.Status.Phase == corev1.ClaimBound:
		return "is bound to " + claim.Spec.VolumeName, nil
	case claim.Status.Phase == corev1.ClaimLost:
		return "is lost", cause("VolumeLost", "the volume "+claim.Spec.VolumeName+" is gone, or bound to another claim", "Create that PersistentVolume again, with a claimRef to this claim.")
	case !s.waitsForPod(claim):
		return "is not bound", s.orController(false, s.unbound(claim))
	}
	users := s.usersOf(claim)
	if len(users) == 0 && s.knows("pods") {
		return "is not bound", cause("NoConsumer", "the storage class "+classOf(claim)+" binds a claim only for a pod, and no pod uses this one", "Create a pod that mounts it.")
	}
	return "waits for a pod to be scheduled", s.orController(false, s.pods(users.Where(func(p *corev1.Pod) bool { return p.Spec.NodeName == "" && live(p) })))
}

func (s *Snapshot) unbound(claim *corev1.PersistentVolumeClaim) []Cause {
	name := classOf(claim)
	class, warning := s.Classes.Get("", name), s.event(claim, func(e *corev1.Event) bool { return e.Type == corev1.EventTypeWarning })
	if !s.knows("storageclasses", "persistentvolumes") {
		return cause("Unbound", "no volume has been found or made for the claim", "Ask someone who may list storage classes and volumes.",
			s.quote(cmp.Or(warning, s.event(claim, func(*corev1.Event) bool { return true }))))
	}
	if wanted := claim.Spec.VolumeName; wanted != "" {
		problem := "does not exist"
		if v := s.Volumes.Get("", wanted); v != nil {
			problem = misfit(v, claim)
		}
		if problem == "" {
			return nil
		}
		return cause("NoVolume", "the volume "+wanted+", which the claim names, "+problem, "Create or correct that PersistentVolume.")
	}
	var misfits []string
	for _, v := range s.Volumes {
		if problem := misfit(v, claim); problem == "" && claim.Annotations[selectedNode] == "" {
			return nil
		} else if problem != "" && len(misfits) < 3 && v.Spec.StorageClassName == name {
			misfits = append(misfits, "volume "+v.Name+" "+problem)
		}
	}
	switch {
	case name == "":
		return cause("NoVolume", "the claim has no storage class, and no volume fits it", "Create a PersistentVolume for it, or make a storage class the default.", misfits...)
	case class == nil:
		return cause("NoClass", "the storage class "+name+" does not exist", "Create it, or make the claim again with another.",
			append(misfits, "the cluster's classes: "+cmp.Or(Some(s.Classes.names()), "none"))...)
	case class.Provisioner == noProvisioner:
		return cause("NoVolume", "no volume of class "+name+" fits the claim, and the class makes none", "Create a PersistentVolume for it.", misfits...)
	case warning != nil:
		return cause("Provisioning", "the provisioner "+class.Provisioner+" fails to make a volume", "Remove the cause that the message names.", s.quote(warning))
	}
	return cause("NoProvisioner", "the provisioner "+class.Provisioner+" has not made a volume", "Check that this CSI driver's controller runs, and read its log.",
		"the claim was created "+s.Ago(claim.CreationTimestamp.Time), s.quote(s.event(claim, because("ExternalProvisioning", "Provisioning"))))
}

// misfit says why a volume cannot serve a claim, or nothing if it can.
func misfit(v *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) string {
	have, want := v.Spec.Capacity.Storage(), claim.Spec.Resources.Requests.Storage()
	selector, err := metav1.LabelSelectorAsSelector(claim.Spec.Selector)
	switch ref := v.Spec.ClaimRef; {
	case v.Status.Phase == corev1.VolumeReleased:
		return "is Released: remove its claimRef to use it again"
	case ref != nil && (ref.Namespace != claim.Namespace || ref.Name != claim.Name):
		return "belongs to the claim " + ref.Namespace + "/" + ref.Name
	case v.Spec.StorageClassName != classOf(claim):
		return fmt.Sprintf("has the class %q", v.Spec.StorageClassName)
	case have.Cmp(*want) < 0:
		return fmt.Sprintf("has %s, not %s", have, want)
	case slices.ContainsFunc(claim.Spec.AccessModes, func(m corev1.PersistentVolumeAccessMode) bool { return !slices.Contains(v.Spec.AccessModes, m) }):
		return fmt.Sprintf("allows %s, not %s", v.Spec.AccessModes, claim.Spec.AccessModes)
	case ptr.Deref(v.Spec.VolumeMode, corev1.PersistentVolumeFilesystem) != ptr.Deref(claim.Spec.VolumeMode, corev1.PersistentVolumeFilesystem):
		return "has another volumeMode"
	case claim.Spec.Selector != nil && (err != nil || !selector.Matches(labels.Set(v.Labels))):
		return "lacks the labels that the claim selects"
	}
	return ""
}
