// Package volumes holds the rules for volume sources and claims, which pods, PersistentVolumes, claims,
// StatefulSets and VolumeAttachments share.
package volumes

import (
	"net"
	"path"
	"regexp"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

func hostPath(f check.Field, s *corev1.HostPathVolumeSource) {
	if !f.At("path").Need(s.Path) {
		return
	}
	f.At("path").NoBacksteps(s.Path)
	check.MaybeOneOf(f.At("type"), s.Type, "", "BlockDevice", "CharDevice", "Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket")
}

func nfs(f check.Field, s *corev1.NFSVolumeSource) {
	f.At("server").Need(s.Server)
	f.At("path").Need(s.Path)
	if !path.IsAbs(s.Path) {
		f.At("path").Invalid(s.Path, "must be absolute")
	}
}

func gceDisk(f check.Field, s *corev1.GCEPersistentDiskVolumeSource) {
	f.At("pdName").Need(s.PDName)
	check.Between(f.At("partition"), s.Partition, 0, 255)
}

func awsDisk(f check.Field, s *corev1.AWSElasticBlockStoreVolumeSource) {
	f.At("volumeID").Need(s.VolumeID)
	check.Between(f.At("partition"), s.Partition, 0, 255)
}

var iscsiName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:iqn.*\.\d{4}-\d{2}\.[[:alnum:].-]+:[^,;*&$|\s]+|eui.[[:alnum:]]{16}|naa.[[:alnum:]]{32})$`)
})

func isISCSIName(name string) []string {
	if iscsiName().MatchString(name) {
		return nil
	}
	return []string{"must be an iSCSI name in iqn., eui. or naa. form"}
}

// iscsi checks a target. With an initiator, the volume's name and the portal together name an interface.
func iscsi(f check.Field, s *corev1.ISCSIVolumeSource, volume string) {
	f.At("targetPortal").Need(s.TargetPortal)
	f.At("iqn").NeedIs(s.IQN, isISCSIName)
	check.Between(f.At("lun"), s.Lun, 0, 255)
	if (s.DiscoveryCHAPAuth || s.SessionCHAPAuth) && s.SecretRef == nil {
		f.At("secretRef").Required("CHAP needs a secret")
	}
	f.At("initiatorname").NilOr(s.InitiatorName, isISCSIName)
	if s.InitiatorName != nil && volume != "" && len(volume)+1+len(s.TargetPortal) > 64 {
		f.At("targetPortal").Invalid(s.TargetPortal, "with an initiator, NAME:PORTAL must fit in 64 characters")
	}
}

func fibreChannel(f check.Field, s *corev1.FCVolumeSource) {
	switch {
	case len(s.TargetWWNs) == 0 && len(s.WWIDs) == 0:
		f.At("targetWWNs").Required("needs targetWWNs or wwids")
	case len(s.TargetWWNs) > 0 && len(s.WWIDs) > 0:
		f.At("targetWWNs").Invalid(s.TargetWWNs, "cannot be set together with wwids")
	}
	if len(s.TargetWWNs) > 0 && f.At("lun").NeedIf(s.Lun == nil) {
		check.Between(f.At("lun"), *s.Lun, 0, 255)
	}
}

func flocker(f check.Field, s *corev1.FlockerVolumeSource) {
	switch {
	case s.DatasetName == "" && s.DatasetUUID == "":
		f.Required("needs datasetName or datasetUUID")
	case s.DatasetName != "" && s.DatasetUUID != "":
		f.Invalid("resource", "takes datasetName or datasetUUID, not both")
	}
	if strings.Contains(s.DatasetName, "/") {
		f.At("datasetName").Invalid(s.DatasetName, "must have no slash")
	}
}

func quobyte(f check.Field, s *corev1.QuobyteVolumeSource) {
	switch {
	case !f.At("registry").Need(s.Registry):
	case len(s.Tenant) > 64:
		f.At("tenant").Required("must be a UUID or a name of at most 64 characters")
	default:
		for address := range strings.SplitSeq(s.Registry, ",") {
			if _, _, err := net.SplitHostPort(address); err != nil {
				f.At("registry").Invalid(s.Registry, "must be HOST:PORT, or several with commas between")
			}
		}
	}
	f.At("volume").Need(s.Volume)
}

func flexVolume(f check.Field, driver string, options map[string]string) {
	f.At("driver").Need(driver)
	for key := range options {
		domain, _, _ := strings.Cut(key, "/")
		if domain = "." + strings.ToLower(domain); strings.HasSuffix(domain, ".kubernetes.io") || strings.HasSuffix(domain, ".k8s.io") {
			f.At("options").Key(key).Invalid(key, "options under kubernetes.io and k8s.io are reserved")
		}
	}
}

func azureDisk(f check.Field, s *corev1.AzureDiskVolumeSource) {
	f.At("diskName").Need(s.DiskName)
	f.At("diskURI").Need(s.DataDiskURI)
	check.MaybeOneOf(f.At("cachingMode"), s.CachingMode, "None", "ReadOnly", "ReadWrite")
	check.MaybeOneOf(f.At("kind"), s.Kind, "Dedicated", "Managed", "Shared")
	prefix := "https://"
	if s.Kind != nil && *s.Kind == corev1.AzureManagedDisk {
		prefix = "/subscriptions/"
	}
	if !strings.HasPrefix(s.DataDiskURI, prefix) {
		check.Unsupported(f.At("diskURI"), s.DataDiskURI, prefix+"...")
	}
}

func azureFile(f check.Field, secret, share string) {
	f.At("secretName").Need(secret)
	f.At("shareName").Need(share)
}

func glusterfs(f check.Field, endpoints, path string) {
	f.At("endpoints").Need(endpoints)
	f.At("path").Need(path)
}

func rbd(f check.Field, monitors []string, image string) {
	f.At("monitors").NeedIf(len(monitors) == 0)
	f.At("image").Need(image)
}

func scaleIO(f check.Field, gateway, system, volume string) {
	f.At("gateway").Need(gateway)
	f.At("system").Need(system)
	f.At("volumeName").Need(volume)
}

func storageOS(f check.Field, name, namespace string) {
	f.At("volumeName").NeedIs(name, check.Label)
	f.At("volumeNamespace").EmptyOr(namespace, check.Label)
}

func vsphere(f check.Field, s *corev1.VsphereVirtualDiskVolumeSource) {
	f.At("volumePath").Need(s.VolumePath)
}

func photon(f check.Field, s *corev1.PhotonPersistentDiskVolumeSource) { f.At("pdID").Need(s.PdID) }

func portworx(f check.Field, s *corev1.PortworxVolumeSource) { f.At("volumeID").Need(s.VolumeID) }
