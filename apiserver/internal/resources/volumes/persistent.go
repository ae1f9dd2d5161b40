package volumes

import (
	"path"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/staging/podspec"
)

// DefaultPersistentSource fills in the source of a PersistentVolume.
func DefaultPersistentSource(v *corev1.PersistentVolumeSource) {
	if s := v.HostPath; s != nil {
		check.DefaultPtr(&s.Type, corev1.HostPathUnset)
	}
	if s := v.ISCSI; s != nil {
		check.Default(&s.ISCSIInterface, "default")
	}
	if s := v.RBD; s != nil {
		check.Default(&s.RBDPool, "rbd")
		check.Default(&s.RadosUser, "admin")
		check.Default(&s.Keyring, "/etc/ceph/keyring")
	}
	if s := v.ScaleIO; s != nil {
		check.Default(&s.StorageMode, "ThinProvisioned")
		check.Default(&s.FSType, "xfs")
	}
	podspec.DefaultAzureDisk(v.AzureDisk)
}

// PersistentSpec checks the PersistentVolume called name.
func PersistentSpec(f check.Field, spec *corev1.PersistentVolumeSpec, name string) {
	accessModes(f.At("accessModes"), spec.AccessModes)
	capacity := f.At("capacity")
	capacity.NeedIf(len(spec.Capacity) == 0)
	if _, ok := spec.Capacity[corev1.ResourceStorage]; !ok || len(spec.Capacity) > 1 {
		check.Unsupported(capacity, spec.Capacity, "storage")
	}
	for name, amount := range spec.Capacity {
		capacity.Key(string(name)).PositiveQuantity(amount)
	}
	policy := spec.PersistentVolumeReclaimPolicy
	check.OneOf(f.At("persistentVolumeReclaimPolicy"), policy, "Delete", "Recycle", "Retain")
	if spec.HostPath != nil && path.Clean(spec.HostPath.Path) == "/" && policy == corev1.PersistentVolumeReclaimRecycle {
		f.At("persistentVolumeReclaimPolicy").Forbidden("recycling would erase the host's root folder")
	}
	if affinity := spec.NodeAffinity; affinity != nil && f.At("nodeAffinity.required").NeedIf(affinity.Required == nil) {
		f.At("nodeAffinity.required").NodeSelector(affinity.Required)
	}
	persistentSource(f, spec, name)
	f.At("storageClassName").EmptyOr(spec.StorageClassName, check.Subdomain)
	check.MaybeOneOf(f.At("volumeMode"), spec.VolumeMode, "Block", "Filesystem")
	attributesClass(f, spec)
}

// InlineSpec checks the volume that a VolumeAttachment carries for a pod's inline volume.
func InlineSpec(f check.Field, spec *corev1.PersistentVolumeSpec) {
	const why = "cannot be set in an inline volume"
	f.At("claimRef").ForbidIf(spec.ClaimRef != nil, why)
	f.At("capacity").ForbidIf(len(spec.Capacity) > 0, why)
	f.At("nodeAffinity").ForbidIf(spec.NodeAffinity != nil, why)
	f.At("storageClassName").ForbidIf(spec.StorageClassName != "", why)
	f.At("csi").NeedIf(spec.CSI == nil)
	accessModes(f.At("accessModes"), spec.AccessModes)
	policy := spec.PersistentVolumeReclaimPolicy
	f.At("persistentVolumeReclaimPolicy").ForbidIf(policy != "" && policy != corev1.PersistentVolumeReclaimRetain, "an inline volume can only be retained")
	f.At("volumeMode").ForbidIf(spec.VolumeMode != nil && *spec.VolumeMode != corev1.PersistentVolumeFilesystem, "an inline volume is always a file system")
	persistentSource(f, spec, "")
}

func attributesClass(f check.Field, spec *corev1.PersistentVolumeSpec) {
	if class := spec.VolumeAttributesClassName; class != nil {
		f.At("volumeAttributesClassName").NeedIs(*class, check.Subdomain)
		if spec.CSI == nil {
			f.At("csi").Required("only a CSI volume can have a volumeAttributesClassName")
		}
	}
}

func persistentSource(f check.Field, v *corev1.PersistentVolumeSpec, name string) {
	u := &check.Union{Of: f}
	check.Member(u, "hostPath", v.HostPath, hostPath)
	if _, ok := u.Choose("gcePersistentDisk", v.GCEPersistentDisk != nil); ok {
		gceDisk(f.At("persistentDisk"), v.GCEPersistentDisk)
	}
	check.Member(u, "awsElasticBlockStore", v.AWSElasticBlockStore, awsDisk)
	check.Member(u, "glusterfs", v.Glusterfs, func(f check.Field, s *corev1.GlusterfsPersistentVolumeSource) {
		glusterfs(f, s.EndpointsName, s.Path)
		f.At("endpointsNamespace").NilOr(s.EndpointsNamespace, check.Label)
	})
	check.Member(u, "flocker", v.Flocker, flocker)
	check.Member(u, "nfs", v.NFS, nfs)
	check.Member(u, "rbd", v.RBD, func(f check.Field, s *corev1.RBDPersistentVolumeSource) { rbd(f, s.CephMonitors, s.RBDImage) })
	check.Member(u, "quobyte", v.Quobyte, quobyte)
	if _, ok := u.Choose("cephFS", v.CephFS != nil); ok {
		f.At("cephfs.monitors").NeedIf(len(v.CephFS.Monitors) == 0)
	}
	check.Member(u, "iscsi", v.ISCSI, func(f check.Field, s *corev1.ISCSIPersistentVolumeSource) {
		target := corev1.ISCSIVolumeSource{
			TargetPortal: s.TargetPortal, IQN: s.IQN, Lun: s.Lun, InitiatorName: s.InitiatorName,
			DiscoveryCHAPAuth: s.DiscoveryCHAPAuth, SessionCHAPAuth: s.SessionCHAPAuth,
		}
		if s.SecretRef != nil {
			target.SecretRef = &corev1.LocalObjectReference{Name: s.SecretRef.Name}
		}
		iscsi(f, &target, name)
		secretName(f, target.SecretRef)
	})
	check.Member(u, "cinder", v.Cinder, func(f check.Field, s *corev1.CinderPersistentVolumeSource) {
		f.At("volumeID").Need(s.VolumeID)
		if s.SecretRef != nil {
			f.At("secretRef.name").Need(s.SecretRef.Name)
			f.At("secretRef.namespace").Need(s.SecretRef.Namespace)
		}
	})
	check.Member(u, "fc", v.FC, fibreChannel)
	check.Member(u, "flexVolume", v.FlexVolume, func(f check.Field, s *corev1.FlexPersistentVolumeSource) {
		flexVolume(f, s.Driver, s.Options)
	})
	check.Member(u, "azureFile", v.AzureFile, func(f check.Field, s *corev1.AzureFilePersistentVolumeSource) {
		azureFile(f, s.SecretName, s.ShareName)
		f.At("secretNamespace").NeedIf(s.SecretNamespace != nil && *s.SecretNamespace == "")
	})
	check.Member(u, "vsphereVolume", v.VsphereVolume, vsphere)
	check.Member(u, "photonPersistentDisk", v.PhotonPersistentDisk, photon)
	check.Member(u, "portworxVolume", v.PortworxVolume, portworx)
	check.Member(u, "azureDisk", v.AzureDisk, azureDisk)
	check.Member(u, "scaleIO", v.ScaleIO, func(f check.Field, s *corev1.ScaleIOPersistentVolumeSource) {
		scaleIO(f, s.Gateway, s.System, s.VolumeName)
	})
	check.Member(u, "local", v.Local, func(at check.Field, s *corev1.LocalVolumeSource) {
		at.At("path").Need(s.Path)
		at.At("path").NoBacksteps(s.Path)
		if v.NodeAffinity == nil {
			f.At("nodeAffinity").Required("a local volume must say which node has it")
		}
	})
	check.Member(u, "storageos", v.StorageOS, func(f check.Field, s *corev1.StorageOSPersistentVolumeSource) {
		storageOS(f, s.VolumeName, s.VolumeNamespace)
		if s.SecretRef != nil {
			f.At("secretRef.name").Need(s.SecretRef.Name)
			f.At("secretRef.namespace").Need(s.SecretRef.Namespace)
		}
	})
	check.Member(u, "csi", v.CSI, func(f check.Field, s *corev1.CSIPersistentVolumeSource) {
		f.At("driver").DriverName(s.Driver)
		f.At("volumeHandle").Need(s.VolumeHandle)
		csiSecret(f.At("controllerPublishSecretRef"), s.ControllerPublishSecretRef)
		csiSecret(f.At("controllerExpandSecretRef"), s.ControllerExpandSecretRef)
		csiSecret(f.At("nodePublishSecretRef"), s.NodePublishSecretRef)
		csiSecret(f.At("nodeExpandSecretRef"), s.NodeExpandSecretRef)
	})
	u.NeedOne("a volume type")
}

func csiSecret(f check.Field, ref *corev1.SecretReference) {
	if ref != nil {
		f.At("name").NeedIs(ref.Name, check.Subdomain)
		f.At("namespace").NeedIs(ref.Namespace, check.Label)
	}
}
