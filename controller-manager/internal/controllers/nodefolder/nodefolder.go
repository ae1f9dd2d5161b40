// Package nodefolder provisions volumes that are folders on the node which the scheduler chose for a
// claim's first pod. The kubelet makes the folder when it first mounts it, and removes it when asked.
package nodefolder

import (
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
	"kermo.dev/controller-manager/internal/workload"
	"kermo.dev/staging/nodefolder"
)

const (
	provisioner   = "volume.kubernetes.io/storage-provisioner"
	provisionedBy = "pv.kubernetes.io/provisioned-by"
	// selectedNode is the scheduler's choice on a claim, and is copied to its volume.
	selectedNode = "volume.kubernetes.io/selected-node"
	// finalizer keeps a volume that is deleted before its claim until its folder has been seen to.
	finalizer = nodefolder.Provisioner
)

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)

type controller struct {
	claims  cache.Of[*claim]
	volumes cache.Of[*volume]
	nodes   cache.Of[*corev1.Node]
	classes cache.Of[*storagev1.StorageClass]
}

func waiting(c *claim) bool {
	return c != nil && c.Annotations[provisioner] == nodefolder.Provisioner && c.Spec.VolumeName == "" && c.DeletionTimestamp == nil
}

func ours(v *volume) bool { return v != nil && v.Annotations[provisionedBy] == nodefolder.Provisioner }

// Setup makes c the provisioner.
func Setup(c *loop.Controller) {
	ctl := controller{loop.Read[*claim](c), loop.Read[*volume](c), loop.Read[*corev1.Node](c), loop.Read[*storagev1.StorageClass](c)}
	ctl.claims.OnEither(func(changed *claim) {
		if waiting(changed) {
			c.Enqueue(api.RefOf(changed))
		}
	})
	ctl.classes.OnEither(func(*storagev1.StorageClass) { loop.EnqueueAll(c, ctl.claims.Filter("", waiting)) })
	ctl.volumes.OnEither(func(changed *volume) {
		if ours(changed) {
			c.Enqueue(api.RefOf(changed))
			c.Enqueue(api.Named[*corev1.Node]("", changed.Annotations[selectedNode]))
		}
	})
	ctl.nodes.OnEither(func(changed *corev1.Node) {
		for name := range nodefolder.Fates(changed.Annotations) {
			c.Enqueue(api.Named[*volume]("", name))
			c.Enqueue(api.RefOf(changed))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if p.Refused != nil && apierrors.IsForbidden(p.Refused.Err) {
			p.Fail(errors.New("node folders need the ClusterRole kermo:controller:node-folder-controller"))
		}
		switch key.Resource {
		case ctl.claims.Store.Resource:
			if seen := ctl.claims.Get(key.Namespace, key.Name); waiting(seen) {
				ctl.provision(p, seen)
			}
		case ctl.volumes.Store.Resource:
			if seen := ctl.volumes.Get("", key.Name); ours(seen) {
				ctl.reclaim(p, seen)
			}
		default:
			if seen := ctl.nodes.Get("", key.Name); seen != nil {
				ctl.forget(p, seen)
			}
		}
	}
}

// objection says why a folder cannot serve a claim, or nothing if it can.
func objection(c *claim, class *storagev1.StorageClass) string {
	switch {
	case ptr.Deref(class.VolumeBindingMode, "") != storagev1.VolumeBindingWaitForFirstConsumer:
		return "its class needs volumeBindingMode: WaitForFirstConsumer, so that the pod decides the node"
	case len(class.Parameters) > 0 || len(class.MountOptions) > 0:
		return "its class has parameters or mountOptions, and a folder takes none"
	case slices.Contains(c.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(c.Spec.AccessModes, corev1.ReadOnlyMany):
		return "a folder is on one node, so the access mode must be ReadWriteOnce or ReadWriteOncePod"
	case ptr.Deref(c.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock:
		return "a folder is not a block device"
	case c.Spec.DataSource != nil || c.Spec.DataSourceRef != nil || c.Spec.Selector != nil || c.Spec.VolumeAttributesClassName != nil:
		return "dataSource, selector and volumeAttributesClassName are not supported"
	}
	return ""
}

func (c controller) provision(p *loop.Plan, seen *claim) {
	name, class := "pvc-"+string(seen.UID), c.classes.Get("", workload.ClassOf(seen, ptr.Deref(seen.Spec.StorageClassName, "")))
	// Whoever makes a claim can write its annotations, so it is the class that counts.
	if class == nil || class.Provisioner != nodefolder.Provisioner || c.volumes.Get("", name) != nil {
		return
	}
	if why := objection(seen, class); why != "" {
		p.Warn("ProvisioningFailed", "No folder can serve the claim: %s", why)
		return
	}
	if seen.Annotations[selectedNode] == "" {
		return
	}
	node := c.nodes.Get("", seen.Annotations[selectedNode])
	if node == nil || node.Labels[corev1.LabelHostname] == "" {
		next := seen.DeepCopy()
		delete(next.Annotations, selectedNode) // which has the scheduler choose again
		p.Patch(seen, next)
		p.Warn("ProvisioningFailed", "Node %s is gone, or lacks the label %s", seen.Annotations[selectedNode], corev1.LabelHostname)
		return
	}
	onNode := corev1.NodeSelectorRequirement{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Labels[corev1.LabelHostname]}}
	p.Create(&volume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Finalizers: []string{finalizer}, Annotations: map[string]string{provisionedBy: nodefolder.Provisioner, selectedNode: node.Name},
		},
		Spec: corev1.PersistentVolumeSpec{
			// Unlike a local volume, this is one that upstream's kubelet also makes the folder for.
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				HostPath: &corev1.HostPathVolumeSource{Path: nodefolder.Path(name), Type: new(corev1.HostPathDirectoryOrCreate)},
			},
			Capacity:    corev1.ResourceList{corev1.ResourceStorage: *seen.Spec.Resources.Requests.Storage()},
			AccessModes: seen.Spec.AccessModes, StorageClassName: class.Name,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),

			ClaimRef: &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: seen.Namespace, Name: seen.Name, UID: seen.UID},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{onNode}}},
			}},
		},
	})
	p.Note("ProvisioningSucceeded", "Volume %s is a folder on node %s", name, node.Name)
}

// reclaim has a released volume's folder removed, and then deletes the volume.
func (c controller) reclaim(p *loop.Plan, seen *volume) {
	key, nodeName := nodefolder.Annotation(seen.Name), seen.Annotations[selectedNode]
	node := c.nodes.Get("", nodeName)
	if seen.Status.Phase != corev1.VolumeReleased || seen.Spec.ClaimRef == nil || seen.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
		if node != nil && node.Annotations[key] != "" { // someone has had second thoughts, perhaps in time
			next := node.DeepCopy()
			delete(next.Annotations, key)
			p.Patch(node, next)
			p.Then()
		}
		if seen.DeletionTimestamp != nil && seen.Status.Phase != corev1.VolumeBound {
			p.Patch(seen, loop.WithFinalizer(seen, finalizer, false))
		}
		return
	}
	switch {
	case node == nil && nodeName != "":
		if live, ok := p.Lookup(api.Named[*corev1.Node]("", nodeName)); !ok || live != nil {
			p.Fail(errors.New("node " + nodeName + " is not in the cache yet"))
			return
		}
	case node == nil || node.Annotations[key] == nodefolder.Removed:
	case node.Annotations[key] == nodefolder.Unwanted:
		p.Note("VolumeDelete", "Waiting for kermo-kubelet on node %s to remove the folder", nodeName)
		return
	default:
		// This destroys data, so a cache's word is not enough: the policy may be Retain by now.
		if live, ok := p.Lookup(api.RefOf(seen)); ok && live != nil && live.ResourceVersion == seen.ResourceVersion {
			next := node.DeepCopy()
			metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, nodefolder.Unwanted)
			p.Patch(node, next)
		}
		return
	}
	if seen.DeletionTimestamp == nil {
		p.Delete(seen)
	} else {
		p.Patch(seen, loop.WithFinalizer(seen, finalizer, false))
	}
}

// forget takes from a Node the annotations of volumes that are gone.
func (c controller) forget(p *loop.Plan, seen *corev1.Node) {
	next := seen.DeepCopy()
	for name, fate := range nodefolder.Fates(seen.Annotations) {
		if fate == nodefolder.Removed && c.volumes.Get("", name) == nil {
			delete(next.Annotations, nodefolder.Annotation(name))
		}
	}
	p.Patch(seen, next)
}
