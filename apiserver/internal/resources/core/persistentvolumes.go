package core

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/column"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/resources/volumes"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

type volume = corev1.PersistentVolume

// PersistentVolumes declares PersistentVolumes.
var PersistentVolumes = rest.Resource[volume]{
	Names:   declare.ClusterWide(v1, "persistentvolumes", "pv"),
	Policy:  rest.Policy{ReturnDeleted: true},
	Default: defaultVolume,
	Prepare: func(_ *rest.Call, pv, old *volume) {
		if old == nil {
			pv.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumePending, LastPhaseTransitionTime: new(metav1.Now())}
		}
	},
	Validate: declare.Rules[volume]{
		Always:   func(f check.Field, pv *volume) { volumes.PersistentSpec(f.At("spec"), &pv.Spec, pv.Name) },
		OnUpdate: checkVolumeUpdate, Warnings: warnVolume,
	}.Validate,
	Status: &rest.Part[*volume]{Prepare: stampPhase, Validate: declare.Rules[volume]{}.Validate},
	Columns: append(column.Table(
		column.Text("Capacity", "The volume's size.", func(pv *volume) string { return pv.Spec.Capacity.Storage().String() }),
		column.Text("Access Modes", "How it can be mounted.", func(pv *volume) string { return accessModes(pv.Spec.AccessModes) }),
		column.Text("Reclaim Policy", "What happens once it is released.", func(pv *volume) string { return string(pv.Spec.PersistentVolumeReclaimPolicy) }),
		column.Text("Status", "The volume's phase.", func(pv *volume) string { return phaseOrTerminating(pv, pv.Status.Phase) }),
		column.Text("Claim", "The claim that it is bound to.", func(pv *volume) string {
			if ref := pv.Spec.ClaimRef; ref != nil {
				return ref.Namespace + "/" + ref.Name
			}
			return ""
		}),
		column.Text("StorageClass", "The volume's class.", func(pv *volume) string { return storageClass(pv, pv.Spec.StorageClassName) }),
		column.Text("VolumeAttributesClass", "The class of its attributes.", func(pv *volume) string { return ptr.Deref(pv.Spec.VolumeAttributesClassName, column.Unset) }),
		column.Text("Reason", "Why it failed.", func(pv *volume) string { return pv.Status.Reason }),
	), column.Wide(column.Text("VolumeMode", "File system or block device.", func(pv *volume) string { return string(ptr.Deref(pv.Spec.VolumeMode, column.Unset)) }))),
}

func defaultVolume(pv *volume) {
	check.Default(&pv.Status.Phase, corev1.VolumePending)
	check.Default(&pv.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
	check.DefaultPtr(&pv.Spec.VolumeMode, corev1.PersistentVolumeFilesystem)
	podspec.RoundResources(pv.Spec.Capacity)
	volumes.DefaultPersistentSource(&pv.Spec.PersistentVolumeSource)
}

// stampPhase keeps the time of the last change of phase, unless the client says better.
func stampPhase(_ *rest.Call, pv, old *volume) {
	stamp, was := &pv.Status.LastPhaseTransitionTime, old.Status.LastPhaseTransitionTime
	switch {
	case pv.Status.Phase == old.Status.Phase:
		check.Default(stamp, was)
	case *stamp == nil || (*stamp).Equal(was):
		*stamp = new(metav1.Now())
	}
}

func checkVolumeUpdate(f check.Field, pv, old *volume) {
	source := pv.Spec.PersistentVolumeSource.DeepCopy()
	if was := old.Spec.CSI; was != nil && source.CSI != nil && was.ControllerExpandSecretRef == nil {
		source.CSI.ControllerExpandSecretRef = nil // this one can be added later
	}
	f.At("spec.persistentvolumesource").ForbidIf(!check.Equal(source, &old.Spec.PersistentVolumeSource), "where a volume is cannot change")
	check.Immutable(f.At("volumeMode"), pv.Spec.VolumeMode, old.Spec.VolumeMode)
	if old.Spec.NodeAffinity != nil {
		check.Immutable(f.At("nodeAffinity"), withStableLabels(pv.Spec.NodeAffinity), withStableLabels(old.Spec.NodeAffinity))
	}
	f.At("spec.volumeAttributesClassName").ForbidIf(pv.Spec.VolumeAttributesClassName == nil && old.Spec.VolumeAttributesClassName != nil, "cannot be removed once it is set")
}

// withStableLabels respells deprecated node labels, which is the one change that an affinity can undergo.
func withStableLabels(affinity *corev1.VolumeNodeAffinity) *corev1.VolumeNodeAffinity {
	if affinity == nil || affinity.Required == nil {
		return affinity
	}
	affinity = affinity.DeepCopy()
	for _, term := range affinity.Required.NodeSelectorTerms {
		for i, r := range term.MatchExpressions {
			term.MatchExpressions[i].Key = cmp.Or(podrules.RenamedLabels[r.Key], r.Key)
		}
	}
	return affinity
}

func warnVolume(f check.Field, pv *volume) {
	warnClassAnnotation(f, pv)
	f = f.At("spec")
	if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRecycle {
		f.At("persistentVolumeReclaimPolicy").Warn("Recycle is deprecated; use dynamic provisioning")
	}
	if affinity := pv.Spec.NodeAffinity; affinity != nil && affinity.Required != nil {
		for f, term := range check.Each(f.At("nodeAffinity.required.nodeSelectorTerms"), affinity.Required.NodeSelectorTerms) {
			podrules.WarnNodeTerm(f, term)
		}
	}
	volumes.WarnPersistent(f, &pv.Spec.PersistentVolumeSource)
}

func warnClassAnnotation(f check.Field, obj metav1.Object) {
	if _, ok := obj.GetAnnotations()[corev1.BetaStorageClassAnnotation]; ok {
		f.At("metadata.annotations").Key(corev1.BetaStorageClassAnnotation).Warn("is deprecated; set storageClassName")
	}
}

func storageClass(obj metav1.Object, field string) string {
	if class, ok := obj.GetAnnotations()[corev1.BetaStorageClassAnnotation]; ok {
		return class
	}
	return field
}

func phaseOrTerminating[T ~string](obj metav1.Object, phase T) string {
	if obj.GetDeletionTimestamp() != nil {
		return "Terminating"
	}
	return string(phase)
}

func accessModes(modes []corev1.PersistentVolumeAccessMode) string {
	var short []string
	for _, mode := range [...][2]string{{"ReadWriteOnce", "RWO"}, {"ReadOnlyMany", "ROX"}, {"ReadWriteMany", "RWX"}, {"ReadWriteOncePod", "RWOP"}} {
		if slices.Contains(modes, corev1.PersistentVolumeAccessMode(mode[0])) {
			short = append(short, mode[1])
		}
	}
	return strings.Join(short, ",")
}
