package podspec

import corev1 "k8s.io/api/core/v1"

func defaultVolume(v *corev1.VolumeSource) {
	if *v == (corev1.VolumeSource{}) {
		v.EmptyDir = &corev1.EmptyDirVolumeSource{}
	}
	if s := v.HostPath; s != nil {
		fill(&s.Type, corev1.HostPathUnset)
	}
	if s := v.Secret; s != nil {
		fill(&s.DefaultMode, corev1.SecretVolumeSourceDefaultMode)
	}
	if s := v.ConfigMap; s != nil {
		fill(&s.DefaultMode, corev1.ConfigMapVolumeSourceDefaultMode)
	}
	if s := v.DownwardAPI; s != nil {
		fill(&s.DefaultMode, corev1.DownwardAPIVolumeSourceDefaultMode)
		defaultDownwardFiles(s.Items)
	}
	if s := v.Projected; s != nil {
		defaultProjected(s)
	}
	if s := v.Ephemeral; s != nil && s.VolumeClaimTemplate != nil {
		DefaultClaimSpec(&s.VolumeClaimTemplate.Spec)
	}
	if s := v.ISCSI; s != nil {
		set(&s.ISCSIInterface, "default")
	}
	if s := v.RBD; s != nil {
		set(&s.RBDPool, "rbd")
		set(&s.RadosUser, "admin")
		set(&s.Keyring, "/etc/ceph/keyring")
	}
	if s := v.ScaleIO; s != nil {
		set(&s.StorageMode, "ThinProvisioned")
		set(&s.FSType, "xfs")
	}
	DefaultAzureDisk(v.AzureDisk)
}

func defaultProjected(v *corev1.ProjectedVolumeSource) {
	fill(&v.DefaultMode, corev1.ProjectedVolumeSourceDefaultMode)
	for _, source := range v.Sources {
		if source.DownwardAPI != nil {
			defaultDownwardFiles(source.DownwardAPI.Items)
		}
		if source.ServiceAccountToken != nil {
			fill(&source.ServiceAccountToken.ExpirationSeconds, 3600)
		}
	}
}

func defaultDownwardFiles(files []corev1.DownwardAPIVolumeFile) {
	for i := range files {
		defaultFieldRef(files[i].FieldRef)
	}
}

// DefaultClaimSpec fills in a claim, whether it stands alone or is a template in a pod or a StatefulSet.
func DefaultClaimSpec(spec *corev1.PersistentVolumeClaimSpec) {
	fill(&spec.VolumeMode, corev1.PersistentVolumeFilesystem)
	RoundResources(spec.Resources.Limits)
	RoundResources(spec.Resources.Requests)
}

// DefaultAzureDisk fills in the one source that pods and PersistentVolumes share a type for. It accepts nil.
func DefaultAzureDisk(disk *corev1.AzureDiskVolumeSource) {
	if disk == nil {
		return
	}
	fill(&disk.CachingMode, corev1.AzureDataDiskCachingReadWrite)
	fill(&disk.Kind, corev1.AzureSharedBlobDisk)
	fill(&disk.FSType, "ext4")
	fill(&disk.ReadOnly, false)
}
