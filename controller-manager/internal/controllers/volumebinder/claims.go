package volumebinder

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
)

func classOf(c *claim) string { return workload.ClassOf(c, ptr.Deref(c.Spec.StorageClassName, "")) }

// reservedFor reports whether a volume names this claim, with or without its UID.
func reservedFor(v *volume, c *claim) bool {
	ref := v.Spec.ClaimRef
	return ref != nil && ref.Namespace == c.Namespace && ref.Name == c.Name && (ref.UID == "" || ref.UID == c.UID)
}

// mismatch says why a volume cannot serve a claim, or nothing if it can.
func mismatch(v *volume, c *claim) string {
	switch {
	case v.DeletionTimestamp != nil:
		return "it is being deleted"
	case v.Spec.Capacity.Storage().Cmp(*c.Spec.Resources.Requests.Storage()) < 0:
		return "it is too small"
	case ptr.Deref(v.Spec.VolumeMode, corev1.PersistentVolumeFilesystem) != ptr.Deref(c.Spec.VolumeMode, corev1.PersistentVolumeFilesystem):
		return "its volumeMode differs"
	case ptr.Deref(v.Spec.VolumeAttributesClassName, "") != ptr.Deref(c.Spec.VolumeAttributesClassName, ""):
		return "its volumeAttributesClassName differs"
	case slices.ContainsFunc(c.Spec.AccessModes, func(mode corev1.PersistentVolumeAccessMode) bool { return !slices.Contains(v.Spec.AccessModes, mode) }):
		return "it lacks an access mode"
	case v.Spec.ClaimRef == nil && workload.ClassOf(v, v.Spec.StorageClassName) != classOf(c):
		return "its storage class differs"
	}
	return ""
}

func (c *controller) planClaim(p *loop.Plan, seen *claim) {
	if seen.Spec.VolumeName == "" {
		if seen.DeletionTimestamp == nil {
			c.findVolume(p, seen)
		}
		return
	}
	v, wasBound := c.volumes.Get("", seen.Spec.VolumeName), seen.Annotations[bindCompleted] != ""
	switch {
	case v != nil && (reservedFor(v, seen) || v.Spec.ClaimRef == nil && (wasBound || mismatch(v, seen) == "")):
		bind(p, v, seen)
	case wasBound && seen.Status.Phase != corev1.ClaimLost:
		// The volumes' cache may be behind that of the claims.
		if live, ok := p.Lookup(api.Named[*volume]("", seen.Spec.VolumeName)); ok && (live == nil || v != nil && live.ResourceVersion == v.ResourceVersion) {
			next := *seen
			next.Status.Phase, next.Status.AccessModes, next.Status.Capacity = corev1.ClaimLost, nil, nil
			p.Status(seen, &next)
			p.Warn("ClaimLost", "Volume %s is gone, or bound to another claim", seen.Spec.VolumeName)
		}
	case v == nil || wasBound:
	case v.Spec.ClaimRef == nil:
		p.Warn("VolumeMismatch", "Volume %s cannot be bound: %s", v.Name, mismatch(v, seen))
	default:
		p.Warn("FailedBinding", "Volume %s is bound to another claim", v.Name)
	}
}

// findVolume binds a claim to the volume that is reserved for it, or else to the smallest that fits, or asks for a new one.
func (c *controller) findVolume(p *loop.Plan, seen *claim) {
	class := c.classes.Get("", classOf(seen))
	waits := class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
	fits := workload.Where(c.byClaim.Get(seen.Namespace+"/"+seen.Name), func(v *volume) bool { return reservedFor(v, seen) && mismatch(v, seen) == "" })
	if len(fits) == 0 && !waits { // if it waits, the scheduler chooses
		fits = workload.Where(c.byClaim.Get(""), func(v *volume) bool {
			return v.Status.Phase == corev1.VolumeAvailable && mismatch(v, seen) == "" && (seen.Spec.Selector == nil || workload.Selects(seen.Spec.Selector, v))
		})
	}
	if len(fits) > 0 {
		bind(p, slices.MinFunc(fits, func(a, b *volume) int {
			return cmp.Or(cmp.Compare(len(a.Spec.AccessModes), len(b.Spec.AccessModes)), a.Spec.Capacity.Storage().Cmp(*b.Spec.Capacity.Storage()))
		}), seen)
		return
	}

	next := seen.DeepCopy()
	switch fallback := c.defaultClass(); {
	case seen.Spec.StorageClassName == nil && !metav1.HasAnnotation(seen.ObjectMeta, corev1.BetaStorageClassAnnotation) && fallback != nil:
		next.Spec.StorageClassName = &fallback.Name
	case classOf(seen) == "" || !c.provision:
		p.Note("FailedBinding", "No volume fits the claim, and none is provisioned for it")
	case class == nil:
		p.Warn("ProvisioningFailed", "The storage class %q does not exist", classOf(seen))
	case waits && seen.Annotations[selectedNode] == "":
		p.Note("WaitForFirstConsumer", "The claim is bound when a pod that uses it is scheduled")
	case strings.HasPrefix(class.Provisioner, "kubernetes.io/"):
		p.Warn("ProvisioningFailed", "No volume fits the claim, and %s provisions none: use a CSI driver", class.Provisioner)
	default:
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, provisioner, class.Provisioner)
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, betaProvisioner, class.Provisioner)
		p.Note("ExternalProvisioning", "Waiting for %s to create a volume", class.Provisioner)
	}
	p.Update(seen, next)
}

func (c *controller) defaultClass() *storagev1.StorageClass {
	defaults := c.classes.Filter("", func(class *storagev1.StorageClass) bool {
		return class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true" || class.Annotations["storageclass.beta.kubernetes.io/is-default-class"] == "true"
	})
	if len(defaults) == 0 {
		return nil
	}
	return slices.MaxFunc(defaults, func(a, b *storagev1.StorageClass) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
}

// bind takes the next step of a binding: the volume's claimRef, the claim's volumeName, the claim's status.
func bind(p *loop.Plan, v *volume, seen *claim) {
	if v.Spec.ClaimRef == nil || v.Spec.ClaimRef.UID == "" {
		next := v.DeepCopy()
		if v.Spec.ClaimRef == nil {
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, boundByController, "yes")
		}
		next.Spec.ClaimRef = &corev1.ObjectReference{
			APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: seen.Namespace, Name: seen.Name, UID: seen.UID, ResourceVersion: seen.ResourceVersion,
		}
		p.Update(v, next)
		return
	}
	next := seen.DeepCopy()
	if seen.Annotations[bindCompleted] == "" || seen.Spec.VolumeName == "" {
		if seen.Spec.VolumeName == "" {
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, boundByController, "yes")
		}
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, bindCompleted, "yes")
		next.Spec.VolumeName = v.Name
		p.Update(seen, next)
		return
	}
	if seen.Status.Phase != corev1.ClaimBound { // from then on, these belong to the resizer
		next.Status.Capacity, next.Status.CurrentVolumeAttributesClassName = v.Spec.Capacity, v.Spec.VolumeAttributesClassName
	}
	next.Status.Phase, next.Status.AccessModes = corev1.ClaimBound, v.Spec.AccessModes
	p.Status(seen, next)
}
