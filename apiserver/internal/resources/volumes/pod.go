package volumes

import (
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

// InPod checks the source of a pod's volume. The pod's name is empty in a template.
func InPod(f check.Field, v *corev1.Volume, pod string) {
	u := &check.Union{Of: f}
	check.Member(u, "emptyDir", v.EmptyDir, func(f check.Field, s *corev1.EmptyDirVolumeSource) {
		f.At("sizeLimit").ForbidIf(s.SizeLimit != nil && s.SizeLimit.Sign() < 0, "must not be negative")
	})
	check.Member(u, "hostPath", v.HostPath, hostPath)
	check.Member(u, "gitRepo", v.GitRepo, func(f check.Field, s *corev1.GitRepoVolumeSource) {
		f.At("repository").Need(s.Repository)
		f.At("directory").Descending(s.Directory)
	})
	if _, ok := u.Choose("gcePersistentDisk", v.GCEPersistentDisk != nil); ok {
		gceDisk(f.At("persistentDisk"), v.GCEPersistentDisk)
	}
	check.Member(u, "awsElasticBlockStore", v.AWSElasticBlockStore, awsDisk)
	check.Member(u, "secret", v.Secret, func(f check.Field, s *corev1.SecretVolumeSource) {
		f.At("secretName").Need(s.SecretName)
		fileMode(f.At("defaultMode"), s.DefaultMode)
		keyFiles(f, s.Items)
	})
	check.Member(u, "nfs", v.NFS, nfs)
	check.Member(u, "iscsi", v.ISCSI, func(at check.Field, s *corev1.ISCSIVolumeSource) {
		iscsi(at, s, "")
		if s.InitiatorName != nil && len(v.Name)+1+len(s.TargetPortal) > 64 {
			f.At("name").Invalid(v.Name, "with an iSCSI initiator, NAME:PORTAL must fit in 64 characters")
		}
	})
	check.Member(u, "glusterfs", v.Glusterfs, func(f check.Field, s *corev1.GlusterfsVolumeSource) {
		glusterfs(f, s.EndpointsName, s.Path)
	})
	check.Member(u, "flocker", v.Flocker, flocker)
	check.Member(u, "persistentVolumeClaim", v.PersistentVolumeClaim, func(f check.Field, s *corev1.PersistentVolumeClaimVolumeSource) {
		f.At("claimName").Need(s.ClaimName)
	})
	check.Member(u, "rbd", v.RBD, func(f check.Field, s *corev1.RBDVolumeSource) { rbd(f, s.CephMonitors, s.RBDImage) })
	check.Member(u, "cinder", v.Cinder, func(f check.Field, s *corev1.CinderVolumeSource) {
		f.At("volumeID").Need(s.VolumeID)
		secretName(f, s.SecretRef)
	})
	if _, ok := u.Choose("cephFS", v.CephFS != nil); ok {
		f.At("cephfs.monitors").NeedIf(len(v.CephFS.Monitors) == 0)
	}
	check.Member(u, "quobyte", v.Quobyte, quobyte)
	if _, ok := u.Choose("downwarAPI", v.DownwardAPI != nil); ok { // upstream's spelling of this path
		fileMode(f.At("downwardAPI.defaultMode"), v.DownwardAPI.DefaultMode)
		downwardFiles(f.At("downwardAPI"), v.DownwardAPI.Items)
	}
	check.Member(u, "fc", v.FC, fibreChannel)
	check.Member(u, "flexVolume", v.FlexVolume, func(f check.Field, s *corev1.FlexVolumeSource) { flexVolume(f, s.Driver, s.Options) })
	check.Member(u, "configMap", v.ConfigMap, func(f check.Field, s *corev1.ConfigMapVolumeSource) {
		f.At("name").Need(s.Name)
		fileMode(f.At("defaultMode"), s.DefaultMode)
		keyFiles(f, s.Items)
	})
	check.Member(u, "azureFile", v.AzureFile, func(f check.Field, s *corev1.AzureFileVolumeSource) {
		azureFile(f, s.SecretName, s.ShareName)
	})
	check.Member(u, "vsphereVolume", v.VsphereVolume, vsphere)
	check.Member(u, "photonPersistentDisk", v.PhotonPersistentDisk, photon)
	check.Member(u, "portworxVolume", v.PortworxVolume, portworx)
	check.Member(u, "azureDisk", v.AzureDisk, azureDisk)
	check.Member(u, "storageos", v.StorageOS, func(f check.Field, s *corev1.StorageOSVolumeSource) {
		storageOS(f, s.VolumeName, s.VolumeNamespace)
		secretName(f, s.SecretRef)
	})
	check.Member(u, "projected", v.Projected, projected)
	check.Member(u, "scaleIO", v.ScaleIO, func(f check.Field, s *corev1.ScaleIOVolumeSource) {
		scaleIO(f, s.Gateway, s.System, s.VolumeName)
	})
	check.Member(u, "csi", v.CSI, func(f check.Field, s *corev1.CSIVolumeSource) {
		f.At("driver").DriverName(s.Driver)
		if ref := s.NodePublishSecretRef; ref != nil && f.At("nodePublishSecretRef.name").Need(ref.Name) {
			f.At("name").Is(ref.Name, check.Subdomain)
		}
	})
	check.Member(u, "ephemeral", v.Ephemeral, func(at check.Field, s *corev1.EphemeralVolumeSource) {
		at = at.At("volumeClaimTemplate")
		if at.NeedIf(s.VolumeClaimTemplate == nil) {
			at.At("metadata").TemplateMeta(&s.VolumeClaimTemplate.ObjectMeta)
			ClaimSpec(at.At("spec"), &s.VolumeClaimTemplate.Spec)
		}
		if pod != "" && v.Name != "" && len(check.Subdomain(pod+"-"+v.Name)) > 0 {
			f.At("name").Invalidf(v.Name, "the volume's claim would be called %q, which is no valid name", pod+"-"+v.Name)
		}
	})
	check.Member(u, "image", v.Image, func(f check.Field, s *corev1.ImageVolumeSource) {
		f.At("reference").NeedIf(pod != "" && s.Reference == "")
	})
	u.NeedOne("a volume type")
}

func secretName(f check.Field, ref *corev1.LocalObjectReference) {
	if ref != nil {
		f.At("secretRef.name").Need(ref.Name)
	}
}
