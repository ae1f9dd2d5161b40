// Package volumebinder binds claims to volumes, asks provisioners for new ones, and releases the volumes of deleted claims.
//
// A binding is made on the volume first, by a write that is conditional on its version, so two claims can
// never win the same one. Everything after that follows from the volume's claimRef, so a crash loses nothing.
package volumebinder

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/loop"
)

// The annotations that upstream's binder, the scheduler and CSI provisioners share.
const (
	bindCompleted     = "pv.kubernetes.io/bind-completed"
	boundByController = "pv.kubernetes.io/bound-by-controller"
	provisionedBy     = "pv.kubernetes.io/provisioned-by"
	selectedNode      = "volume.kubernetes.io/selected-node"
	provisioner       = "volume.kubernetes.io/storage-provisioner"
	betaProvisioner   = "volume.beta.kubernetes.io/storage-provisioner"
)

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)

type controller struct {
	claims    cache.Of[*claim]
	volumes   cache.Of[*volume]
	classes   cache.Of[*storagev1.StorageClass]
	byClaim   cache.Index[*volume]
	provision bool
}

// Setup makes c the binder. Unless provision is set, it asks for no new volumes.
func Setup(c *loop.Controller, provision bool) {
	ctl := &controller{claims: loop.Watch[*claim](c), volumes: loop.Watch[*volume](c), classes: loop.Read[*storagev1.StorageClass](c), provision: provision}
	ctl.byClaim = ctl.volumes.Index("claim", func(v *volume) []string {
		if v.Spec.ClaimRef == nil {
			return []string{""}
		}
		return []string{v.Spec.ClaimRef.Namespace + "/" + v.Spec.ClaimRef.Name}
	})
	unbound := ctl.claims.Index("unbound", func(c *claim) []string {
		if c.Status.Phase == corev1.ClaimBound {
			return nil
		}
		return []string{""}
	})
	ctl.claims.OnEither(func(changed *claim) { loop.EnqueueAll(c, ctl.byClaim.Get(changed.Namespace+"/"+changed.Name)) })
	ctl.classes.OnChange(func(_, _ *storagev1.StorageClass) { loop.EnqueueAll(c, unbound.Get("")) })
	ctl.volumes.OnEither(func(v *volume) {
		if ref := v.Spec.ClaimRef; ref != nil {
			c.Enqueue(api.Named[*claim](ref.Namespace, ref.Name))
		} else {
			loop.EnqueueAll(c, unbound.Get(""))
		}
	})
	c.Plan = func(p *loop.Plan, key api.Ref) {
		if key.Resource == ctl.volumes.Store.Resource {
			if v := ctl.volumes.Get("", key.Name); v != nil {
				ctl.planVolume(p, v)
			}
		} else if seen := ctl.claims.Get(key.Namespace, key.Name); seen != nil {
			ctl.planClaim(p, seen)
		}
	}
}

func setPhase(p *loop.Plan, v *volume, phase corev1.PersistentVolumePhase, message string) {
	if v.Status.Phase != phase {
		next := *v
		next.Status.Phase, next.Status.Message = phase, message
		p.Status(v, &next)
	}
}

func (c *controller) planVolume(p *loop.Plan, v *volume) {
	ref := v.Spec.ClaimRef
	if ref == nil || ref.UID == "" {
		setPhase(p, v, corev1.VolumeAvailable, "")
		return
	}
	switch holder := c.claims.Get(ref.Namespace, ref.Name); {
	case holder == nil || holder.UID != ref.UID:
		if v.Status.Phase != corev1.VolumeReleased && v.Status.Phase != corev1.VolumeFailed {
			// Released is a provisioner's signal to destroy the data, so a cache's word is not enough.
			if live, ok := p.Lookup(api.Named[*claim](ref.Namespace, ref.Name)); !ok || live != nil && live.UID == ref.UID {
				return
			}
		}
		release(p, v)
	case holder.Spec.VolumeName == v.Name:
		setPhase(p, v, corev1.VolumeBound, "")
	case holder.Spec.VolumeName == "" && (v.DeletionTimestamp == nil || !p.Current(holder)):
		// The claim's own key finishes the binding. It takes no volume that is being deleted, so that one is unbound.
	case holder.Spec.VolumeName != "" && v.Annotations[provisionedBy] != "" && v.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
		release(p, v) // it was made for a claim that took another
	default:
		next := v.DeepCopy()
		if next.Spec.ClaimRef.UID = ""; v.Annotations[boundByController] != "" {
			next.Spec.ClaimRef = nil
			delete(next.Annotations, boundByController)
		}
		p.Update(v, next)
	}
}

// release hands a volume to whoever its reclaim policy names.
func release(p *loop.Plan, v *volume) {
	var reason, problem string
	switch v.Spec.PersistentVolumeReclaimPolicy {
	case corev1.PersistentVolumeReclaimRecycle:
		reason, problem = "VolumeFailedRecycle", "The Recycle policy is not supported: wipe the volume and remove its claimRef"
	case corev1.PersistentVolumeReclaimDelete:
		if v.Spec.CSI == nil && v.Annotations[provisionedBy] == "" {
			reason, problem = "VolumeFailedDelete", "No provisioner is responsible for deleting this volume"
		}
	}
	if problem == "" {
		setPhase(p, v, corev1.VolumeReleased, "")
	} else if v.Status.Phase != corev1.VolumeFailed {
		setPhase(p, v, corev1.VolumeFailed, problem)
		p.Warn(reason, "%s", problem)
	}
}

// SetupExpander makes c the controller that tells a claim's user who is to grow its volume.
func SetupExpander(c *loop.Controller) {
	volumes := loop.Read[*volume](c)
	loop.For(c, func(p *loop.Plan, seen *claim) {
		v := volumes.Get("", seen.Spec.VolumeName)
		if v == nil || seen.Status.Phase != corev1.ClaimBound || seen.Spec.Resources.Requests.Storage().Cmp(*v.Spec.Capacity.Storage()) <= 0 {
			return
		}
		if v.Spec.CSI != nil {
			p.Note("ExternalExpanding", "Waiting for the resizer of %s to grow the volume", v.Spec.CSI.Driver)
		} else {
			p.Warn("ExternalExpanding", "Volume %s has no CSI driver, so only its provisioner can grow it", v.Name)
		}
	})
}
