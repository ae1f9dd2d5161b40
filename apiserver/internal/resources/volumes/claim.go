package volumes

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/staging/podspec"
)

// ClaimSpec checks a claim, whether it stands alone or is a template.
func ClaimSpec(f check.Field, spec *corev1.PersistentVolumeClaimSpec) {
	accessModes(f.At("accessModes"), spec.AccessModes)
	f.At("selector").Selector(spec.Selector)
	size, ok := spec.Resources.Requests[corev1.ResourceStorage]
	if at := f.At("resources").Key("storage"); at.NeedIf(!ok) {
		at.PositiveQuantity(size)
	}
	f.At("storageClassName").EmptyOr(ptr.Deref(spec.StorageClassName, ""), check.Subdomain)
	f.At("volumeAttributesClassName").EmptyOr(ptr.Deref(spec.VolumeAttributesClassName, ""), check.Subdomain)
	check.MaybeOneOf(f.At("volumeMode"), spec.VolumeMode, "Block", "Filesystem")

	source, ref := spec.DataSource, spec.DataSourceRef
	if source != nil {
		dataSource(f.At("dataSource"), source.APIGroup, source.Kind, source.Name)
	}
	if ref != nil {
		dataSource(f.At("dataSourceRef"), ref.APIGroup, ref.Kind, ref.Name)
		f.At("dataSourceRef.namespace").EmptyOr(ptr.Deref(ref.Namespace, ""), check.Label)
	}
	switch {
	case source == nil || ref == nil:
	case ptr.Deref(ref.Namespace, "") != "":
		f.Invalid("dataSource", "dataSource cannot be set when dataSourceRef names a namespace")
	case !ptr.Equal(source.APIGroup, ref.APIGroup) || source.Kind != ref.Kind || source.Name != ref.Name:
		f.Invalid("dataSource", "dataSource and dataSourceRef must name the same object")
	}
}

func dataSource(f check.Field, group *string, kind, name string) {
	f.At("name").Need(name)
	f.At("kind").Need(kind)
	if ptr.Deref(group, "") != "" {
		f.At("apiGroup").Is(*group, check.Subdomain)
	} else if kind != "PersistentVolumeClaim" {
		f.Invalid(kind, "without an apiGroup, the source must be a PersistentVolumeClaim")
	}
}

func accessModes(f check.Field, modes []corev1.PersistentVolumeAccessMode) {
	f.NeedIf(len(modes) == 0)
	shared := false
	for _, mode := range modes {
		known := check.OneOf(f, mode, "ReadOnlyMany", "ReadWriteMany", "ReadWriteOnce", "ReadWriteOncePod")
		shared = shared || known && mode != corev1.ReadWriteOncePod
	}
	f.ForbidIf(shared && slices.Contains(modes, corev1.ReadWriteOncePod), "ReadWriteOncePod cannot be combined with another mode")
}

// DefaultClaim fills in a claim, which may be the template of a StatefulSet.
func DefaultClaim(pvc *corev1.PersistentVolumeClaim) {
	podspec.DefaultClaimSpec(&pvc.Spec)
	check.Default(&pvc.Status.Phase, corev1.ClaimPending)
	podspec.RoundResources(pvc.Status.Capacity)
	podspec.RoundResources(pvc.Status.AllocatedResources)
}

// MirrorDataSource fills whichever of dataSource and dataSourceRef is absent from the other.
func MirrorDataSource(spec *corev1.PersistentVolumeClaimSpec) {
	switch source, ref := spec.DataSource, spec.DataSourceRef; {
	case source != nil && ref == nil:
		spec.DataSourceRef = &corev1.TypedObjectReference{APIGroup: source.APIGroup, Kind: source.Kind, Name: source.Name}
	case source == nil && ref != nil && ptr.Deref(ref.Namespace, "") == "":
		spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ref.APIGroup, Kind: ref.Kind, Name: ref.Name}
	}
}
