package core

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/diff"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/resources/volumes"
	"kermo.dev/apiserver/internal/rest"
)

type claim = corev1.PersistentVolumeClaim

// PersistentVolumeClaims declares claims.
var PersistentVolumeClaims = rest.Resource[claim]{
	Names:   declare.Namespaced(v1, "persistentvolumeclaims", "pvc"),
	Policy:  rest.Policy{ReturnDeleted: true},
	Default: volumes.DefaultClaim,
	Prepare: prepareClaim,
	Validate: declare.Rules[claim]{
		Always:   func(f check.Field, pvc *claim) { volumes.ClaimSpec(f.At("spec"), &pvc.Spec) },
		OnUpdate: checkClaimUpdate,
		Warnings: func(f check.Field, pvc *claim) {
			warnClassAnnotation(f, pvc)
			volumes.WarnClaim(f.At("spec"), &pvc.Spec)
		},
	}.Validate,
	Status: &rest.Part[*claim]{Validate: declare.Always(checkClaimStatus)},
	Columns: column.Table(
		column.Text("Status", "The claim's phase.", func(pvc *claim) string { return phaseOrTerminating(pvc, pvc.Status.Phase) }),
		column.Text("Volume", "The volume that it is bound to.", func(pvc *claim) string { return pvc.Spec.VolumeName }),
		column.Text("Capacity", "That volume's size.", ifBound(func(s *corev1.PersistentVolumeClaimStatus) string { return s.Capacity.Storage().String() })),
		column.Text("Access Modes", "How that volume can be mounted.", ifBound(func(s *corev1.PersistentVolumeClaimStatus) string { return accessModes(s.AccessModes) })),
		column.Text("StorageClass", "The class that it asks for.", func(pvc *claim) string { return storageClass(pvc, ptr.Deref(pvc.Spec.StorageClassName, "")) }),
		column.Text("VolumeAttributesClass", "The class of its attributes.", func(pvc *claim) string { return ptr.Deref(pvc.Spec.VolumeAttributesClassName, column.Unset) }),
		column.Wide(column.Text("VolumeMode", "File system or block device.", func(pvc *claim) string { return string(ptr.Deref(pvc.Spec.VolumeMode, column.Unset)) })),
	),
}

func ifBound(cell func(*corev1.PersistentVolumeClaimStatus) string) func(*claim) string {
	return func(pvc *claim) string {
		if pvc.Spec.VolumeName == "" {
			return ""
		}
		return cell(&pvc.Status)
	}
}

var claimGates = gate.Off[claim]{
	{Name: "CrossNamespaceVolumeDataSource", Fields: "spec.dataSourceRef with a namespace", Sweep: func(s *gate.Sweep, pvc *claim) {
		if ref := pvc.Spec.DataSourceRef; ref != nil && ptr.Deref(ref.Namespace, "") != "" {
			gate.Value(s, &pvc.Spec.DataSourceRef)
		}
	}},
}

func prepareClaim(c *rest.Call, pvc, old *claim) {
	if old == nil || old.Spec.DataSourceRef == nil {
		claimGates.Drop(c, pvc, old)
	}
	if old == nil {
		pvc.Status.Phase = corev1.ClaimPending
	}
	// By itself, dataSource has only ever named a claim or a snapshot.
	if source := pvc.Spec.DataSource; source != nil && pvc.Spec.DataSourceRef == nil && (old == nil || old.Spec.DataSource == nil) {
		if kind := ptr.Deref(source.APIGroup, "") + "/" + source.Kind; kind != "/PersistentVolumeClaim" && kind != "snapshot.storage.k8s.io/VolumeSnapshot" {
			pvc.Spec.DataSource = nil
			c.Warn("spec.dataSource: ignored, because it names neither a claim nor a snapshot; use spec.dataSourceRef")
		}
	}
	volumes.MirrorDataSource(&pvc.Spec)
}

func checkClaimUpdate(f check.Field, pvc, old *claim) {
	const annotation = corev1.BetaStorageClassAnnotation
	// With all that may change put back, the spec must be the old one.
	spec, was := pvc.Spec.DeepCopy(), old.Spec.DeepCopy()
	volumes.MirrorDataSource(was)
	if was.VolumeName == "" {
		spec.VolumeName = ""
	}
	oldClass, annotated := old.Annotations[annotation]
	if was.StorageClassName == nil && spec.StorageClassName != nil && (!annotated || oldClass == *spec.StorageClassName) {
		spec.StorageClassName = nil // a class can be given later, or move from the annotation to the field
	}
	if class, kept := pvc.Annotations[annotation]; kept || !ptr.Equal(pvc.Spec.StorageClassName, &oldClass) {
		check.Immutable(f.At("metadata.annotations").Key(annotation), class, oldClass)
	}
	if pvc.Status.Phase == corev1.ClaimBound {
		spec.VolumeAttributesClassName = was.VolumeAttributesClassName
		if spec.Resources.Requests != nil {
			spec.Resources.Requests[corev1.ResourceStorage] = *was.Resources.Requests.Storage()
		}
	}
	if !check.Equal(spec, was) {
		f.At("spec").Forbidden("only the size and volumeAttributesClassName can change, and only in a bound claim\n" + diff.Diff(was, spec))
	}
	size := pvc.Spec.Resources.Requests.Storage()
	f.At("spec.resources.requests.storage").ForbidIf(size.Cmp(*was.Resources.Requests.Storage()) < 0 && size.Cmp(*old.Status.Capacity.Storage()) <= 0,
		"a request can be lowered only while it stays above the volume's present size")
	check.Immutable(f.At("volumeMode"), pvc.Spec.VolumeMode, old.Spec.VolumeMode)
	f.At("spec.volumeAttributesClassName").ForbidIf(old.Status.CurrentVolumeAttributesClassName != nil &&
		ptr.Deref(pvc.Spec.VolumeAttributesClassName, "") == "" && ptr.Deref(was.VolumeAttributesClassName, "") != "",
		"cannot be removed once the volume has taken it on")
}

func checkClaimStatus(f check.Field, pvc *claim) {
	f = f.At("status")
	for name, size := range pvc.Status.Capacity {
		f.At("capacity").Key(string(name)).NonNegativeQuantity(size)
	}
	for name, size := range pvc.Status.AllocatedResources {
		if f := f.At("allocatedResources"); claimResource(f, name) {
			f.Key(string(name)).NonNegativeQuantity(size)
		}
	}
	for name, state := range pvc.Status.AllocatedResourceStatuses {
		f := f.At("allocatedResourceStatuses")
		claimResource(f, name)
		check.OneOf(f, state, "ControllerResizeInProgress", "ControllerResizeInfeasible", "NodeResizeInProgress", "NodeResizeInfeasible", "NodeResizePending")
	}
}

func claimResource(f check.Field, name corev1.ResourceName) bool {
	return f.Is(string(name), check.QualifiedName) &&
		(strings.Contains(string(name), "/") && !check.IsNativeResource(name) || check.OneOf(f, name, corev1.ResourceStorage))
}
