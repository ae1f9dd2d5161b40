// Package volumes says on which nodes a pod's volumes can be had: bound volumes by their affinity and
// zone, claims that wait for their first consumer by what can be matched or provisioned, and all by
// attach limits and exclusive use. Like package place, it has no clock and no client.
package volumes

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// The annotations through which the scheduler, the volume controller and provisioners talk.
const (
	BindCompleted     = "pv.kubernetes.io/bind-completed"
	BoundByController = "pv.kubernetes.io/bound-by-controller"
	SelectedNode      = "volume.kubernetes.io/selected-node"
)

// Objects are the objects of one kind. Cluster-scoped ones have an empty namespace.
type Objects[T any] map[types.NamespacedName]*T

func (o Objects[T]) named(name string) *T { return o[types.NamespacedName{Name: name}] }

// A Catalog is the cluster's storage objects, which its owner keeps up, and the scheduler's own
// reservations among them.
type Catalog struct {
	Claims     Objects[corev1.PersistentVolumeClaim]
	Volumes    Objects[corev1.PersistentVolume]
	Classes    Objects[storagev1.StorageClass]
	CSINodes   Objects[storagev1.CSINode]
	Drivers    Objects[storagev1.CSIDriver]
	Capacities Objects[storagev1.CSIStorageCapacity]

	attachments map[string]map[string]string // by node and attachment, the volume's name
	attachedTo  map[string]string            // by attachment, the node
	reserved    map[types.NamespacedName]*reservation
}

type reservation struct {
	Choice
	pods int
}

// NewCatalog returns an empty catalog.
func NewCatalog() *Catalog {
	return &Catalog{
		Claims: Objects[corev1.PersistentVolumeClaim]{}, Volumes: Objects[corev1.PersistentVolume]{},
		Classes: Objects[storagev1.StorageClass]{}, CSINodes: Objects[storagev1.CSINode]{},
		Drivers: Objects[storagev1.CSIDriver]{}, Capacities: Objects[storagev1.CSIStorageCapacity]{},
		attachments: map[string]map[string]string{}, attachedTo: map[string]string{},
		reserved: map[types.NamespacedName]*reservation{},
	}
}

// SetAttachment records a VolumeAttachment, nil if it is gone.
func (c *Catalog) SetAttachment(name string, a *storagev1.VolumeAttachment) {
	if node, known := c.attachedTo[name]; known {
		delete(c.attachedTo, name)
		if delete(c.attachments[node], name); len(c.attachments[node]) == 0 {
			delete(c.attachments, node)
		}
	}
	if a == nil || a.Spec.Source.PersistentVolumeName == nil {
		return
	}
	node := a.Spec.NodeName
	if c.attachments[node] == nil {
		c.attachments[node] = map[string]string{}
	}
	c.attachments[node][name], c.attachedTo[name] = *a.Spec.Source.PersistentVolumeName, node
}

// A Plan is what must happen to a pod's unbound claims before the pod is bound.
type Plan []Choice

// A Choice binds a claim to Volume or, if that is empty, has a volume provisioned for Node.
type Choice struct {
	Claim        types.NamespacedName
	ClaimUID     types.UID
	Volume, Node string
}

// Reserve keeps a plan's volumes from other claims, and its claims from other choices, until Release.
func (c *Catalog) Reserve(plan Plan) {
	for _, choice := range plan {
		if c.reserved[choice.Claim] == nil {
			c.reserved[choice.Claim] = &reservation{Choice: choice}
		}
		c.reserved[choice.Claim].pods++
	}
}

// Release undoes Reserve.
func (c *Catalog) Release(plan Plan) {
	for _, choice := range plan {
		if c.reserved[choice.Claim].pods--; c.reserved[choice.Claim].pods == 0 {
			delete(c.reserved, choice.Claim)
		}
	}
}

// An Obstacle is why a pod's volumes cannot be had on a node.
type Obstacle struct {
	Summary string // in upstream's words, which people and tools search for
	Detail  string
	Remedy  string
}

// IsBound reports whether the volume controller has finished binding a claim.
func IsBound(claim *corev1.PersistentVolumeClaim) bool {
	_, completed := claim.Annotations[BindCompleted]
	return completed && claim.Spec.VolumeName != ""
}

// IsFor reports whether a volume's claimRef names the claim.
func IsFor(volume *corev1.PersistentVolume, claim types.NamespacedName, uid types.UID) bool {
	ref := volume.Spec.ClaimRef
	return ref != nil && ref.Namespace == claim.Namespace && ref.Name == claim.Name && (ref.UID == "" || ref.UID == uid)
}

func className(annotations map[string]string, field string) string {
	if class, has := annotations[corev1.BetaStorageClassAnnotation]; has {
		return class
	}
	return field
}

func (c *Catalog) classOf(claim *corev1.PersistentVolumeClaim) *storagev1.StorageClass {
	return c.Classes.named(className(claim.Annotations, ptr.Deref(claim.Spec.StorageClassName, "")))
}
