package volumes

import (
	"path"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

func removed(f check.Field, name string, set bool) {
	if set {
		f.At(name).Warn("no kubelet mounts this type of volume any more; use a CSI driver")
	}
}

// WarnInPod points out a volume that cannot be mounted.
func WarnInPod(f check.Field, v *corev1.Volume) {
	if v.GitRepo != nil {
		f.At("gitRepo").Warn("no kubelet mounts this type of volume any more; clone in an init container")
	}
	removed(f, "photonPersistentDisk", v.PhotonPersistentDisk != nil)
	removed(f, "scaleIO", v.ScaleIO != nil)
	removed(f, "flocker", v.Flocker != nil)
	removed(f, "storageOS", v.StorageOS != nil)
	removed(f, "quobyte", v.Quobyte != nil)
	removed(f, "glusterfs", v.Glusterfs != nil)
	removed(f, "cephfs", v.CephFS != nil)
	removed(f, "rbd", v.RBD != nil)
	warnFiles(f, v)
	if v.Ephemeral != nil && v.Ephemeral.VolumeClaimTemplate != nil {
		WarnClaim(f.At("ephemeral.volumeClaimTemplate.spec"), &v.Ephemeral.VolumeClaimTemplate.Spec)
	}
}

// warnFiles points out files that would take each other's place.
func warnFiles(f check.Field, v *corev1.Volume) {
	var files, folders check.Seen[string]
	add := func(name string) {
		name = path.Clean(name)
		clash := files.Again(name) || folders.Has(name)
		for folder := path.Dir(name); folder != "." && folder != "/"; folder = path.Dir(folder) {
			folders.Again(folder)
			clash = clash || files.Has(folder)
		}
		if clash {
			f.Warn("the file %q overlaps with another, so one of them will be missing", name)
		}
	}
	keys := func(items []corev1.KeyToPath) {
		for _, item := range items {
			add(item.Path)
		}
	}
	fields := func(items []corev1.DownwardAPIVolumeFile) {
		for i := range items {
			add(items[i].Path)
		}
	}
	switch {
	case v.Secret != nil:
		keys(v.Secret.Items)
	case v.ConfigMap != nil:
		keys(v.ConfigMap.Items)
	case v.DownwardAPI != nil:
		fields(v.DownwardAPI.Items)
	case v.Projected != nil:
		for f, s := range check.Each(f.At("projected.sources"), v.Projected.Sources) {
			switch {
			case s.Secret != nil:
				keys(s.Secret.Items)
			case s.ConfigMap != nil:
				keys(s.ConfigMap.Items)
			case s.DownwardAPI != nil:
				fields(s.DownwardAPI.Items)
			case s.ServiceAccountToken != nil:
				add(s.ServiceAccountToken.Path)
			case *s == corev1.VolumeProjection{}:
				f.Warn("has no source, and so adds no file")
			}
		}
	}
}

// WarnPersistent points out a PersistentVolume that cannot be mounted.
func WarnPersistent(f check.Field, v *corev1.PersistentVolumeSource) {
	removed(f, "photonPersistentDisk", v.PhotonPersistentDisk != nil)
	removed(f, "scaleIO", v.ScaleIO != nil)
	removed(f, "storageOS", v.StorageOS != nil)
	removed(f, "glusterfs", v.Glusterfs != nil)
	removed(f, "cephfs", v.CephFS != nil)
	removed(f, "rbd", v.RBD != nil)
}

// WarnClaim points out sizes that are probably mistyped.
func WarnClaim(f check.Field, spec *corev1.PersistentVolumeClaimSpec) {
	WarnFraction(f.At("resources.requests"), spec.Resources.Requests, corev1.ResourceStorage)
	WarnFraction(f.At("resources.limits"), spec.Resources.Limits, corev1.ResourceStorage)
}

// WarnFraction points out a size in fractions of a byte, as when 200m stands for 200M.
func WarnFraction(f check.Field, list corev1.ResourceList, name corev1.ResourceName) {
	if size, ok := list[name]; ok && size.MilliValue()%1000 != 0 {
		f.Key(string(name)).Warn("%s is not a whole number of bytes; m means a thousandth, M a million", size.String())
	}
}
