package randomcluster

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const driver = "csi.example.com"

// Classes returns the storage classes of the claims. Both wait for the first consumer: "local" has
// only the volumes that exist, and "zonal" is provisioned in two of the zones.
func Classes() []*storagev1.StorageClass {
	waits := new(storagev1.VolumeBindingWaitForFirstConsumer)
	return []*storagev1.StorageClass{
		{ObjectMeta: metav1.ObjectMeta{Name: "local"}, Provisioner: "kubernetes.io/no-provisioner", VolumeBindingMode: waits},
		{ObjectMeta: metav1.ObjectMeta{Name: "zonal"}, Provisioner: driver, VolumeBindingMode: waits, AllowedTopologies: []corev1.TopologySelectorTerm{
			{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: corev1.LabelTopologyZone, Values: zones[:2]}}},
		}},
	}
}

// Storage is the storage objects of one cluster.
type Storage struct {
	Claims   []*corev1.PersistentVolumeClaim // in namespace "one"
	Volumes  []*corev1.PersistentVolume      // those of class "local" are named after their node
	CSINodes []*storagev1.CSINode
}

// Storage draws claims, volumes and attach limits. The claims' names start with prefix.
func (s Source) Storage(prefix string, nodes []*corev1.Node) (storage Storage) {
	once := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	volume := func(name, class string) *corev1.PersistentVolume {
		v := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
			StorageClassName: class, AccessModes: once, Capacity: corev1.ResourceList{"storage": s.quantity("1Gi", "10Gi", "10Gi")},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: name}},
		}}
		storage.Volumes = append(storage.Volumes, v)
		return v
	}
	confine := func(v *corev1.PersistentVolume, term corev1.NodeSelectorTerm) {
		v.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}}}
	}
	for _, n := range nodes {
		if s.Chance(50) {
			limit := storagev1.CSINodeDriver{Name: driver, NodeID: n.Name, Allocatable: &storagev1.VolumeNodeResources{Count: new(s.Int32N(3))}}
			storage.CSINodes = append(storage.CSINodes, &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: n.Name}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{limit}}})
		}
		if s.Chance(50) && n.Labels[corev1.LabelHostname] == n.Name {
			host := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{n.Name}}
			confine(volume(n.Name, "local"), corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{host}})
		}
	}
	for i := range 3 {
		claim := &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "one", Name: fmt.Sprintf("%s-%d", prefix, i)},
			Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: once, StorageClassName: new(Pick(s, "local", "local", "zonal", "zonal", "absent")),
				Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{"storage": s.quantity("1Gi", "5Gi")}},
			},
		}
		storage.Claims = append(storage.Claims, claim)
		if s.Chance(40) {
			continue
		}
		v := volume(claim.Name, "")
		v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name}
		claim.Spec.VolumeName, claim.Annotations = v.Name, map[string]string{"pv.kubernetes.io/bind-completed": "yes"}
		if s.Chance(25) {
			claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOncePod}
		}
		if s.Chance(40) {
			confine(v, s.nodeTerm())
		}
		if s.Chance(40) {
			v.Labels = map[string]string{Pick(s, corev1.LabelTopologyZone, corev1.LabelFailureDomainBetaZone): Pick(s, "a", "b__c")}
		}
	}
	return storage
}

// Mount moves a pod to the claims' namespace, and gives it one of them.
func (s Source) Mount(pod *corev1.Pod, storage Storage) {
	claim := Pick(s, storage.Claims...)
	pod.Namespace = claim.Namespace
	pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}}}
}
