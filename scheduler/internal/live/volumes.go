package live

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/scheduler/internal/core"
	"kermo.dev/scheduler/internal/volumes"
	"kermo.dev/staging/kube"
)

// bindVolumes tells the volume controller and the provisioners what was chosen, and waits until
// they have bound every claim. It reads live objects, so it never overwrites another's choice.
func (s *Scheduler) bindVolumes(ctx context.Context, d core.Decision) error {
	for _, choice := range d.Volumes {
		request := s.selectNode
		if choice.Volume != "" {
			request = s.setAside
		}
		if err := request(ctx, choice); err != nil {
			return fmt.Errorf("claim %s: %w", choice.Claim.Name, err)
		}
	}
	limit := s.config.VolumeTimeouts[d.Profile]
	deadline, pause := time.Now().Add(limit), 50*time.Millisecond
	for left := d.Volumes; len(left) > 0; {
		bound, err := s.claimBound(ctx, left[0])
		switch {
		case err != nil:
			return fmt.Errorf("claim %s: %w", left[0].Claim.Name, err)
		case bound:
			left = left[1:]
		case time.Now().After(deadline):
			return fmt.Errorf("claim %s was not bound within %s; see its events", left[0].Claim.Name, limit)
		case !sleep(ctx, pause) || !s.stillBinding(d):
			return errOvertaken
		}
		pause = min(pause*3/2, 2*time.Second)
	}
	return nil
}

func (s *Scheduler) setAside(ctx context.Context, choice volumes.Choice) error {
	client := kube.For[corev1.PersistentVolume](s.conn)
	volume, err := client.Get(ctx, choice.Volume)
	if err != nil || volumes.IsFor(volume, choice.Claim, choice.ClaimUID) && volume.Spec.ClaimRef.UID != "" {
		return err
	}
	if volume.Spec.ClaimRef == nil {
		metav1.SetMetaDataAnnotation(&volume.ObjectMeta, volumes.BoundByController, "yes")
	} else if !volumes.IsFor(volume, choice.Claim, choice.ClaimUID) {
		return fmt.Errorf("volume %s went to another claim", choice.Volume)
	}
	volume.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: choice.Claim.Namespace, Name: choice.Claim.Name, UID: choice.ClaimUID,
	}
	_, err = client.Update(ctx, volume)
	return err
}

func (s *Scheduler) claim(ctx context.Context, choice volumes.Choice) (*corev1.PersistentVolumeClaim, error) {
	claim, err := kube.For[corev1.PersistentVolumeClaim](s.conn).In(choice.Claim.Namespace).Get(ctx, choice.Claim.Name)
	if err == nil && claim.UID != choice.ClaimUID {
		return nil, errors.New("it was replaced by another of its name")
	}
	return claim, err
}

func (s *Scheduler) selectNode(ctx context.Context, choice volumes.Choice) error {
	claim, err := s.claim(ctx, choice)
	if err != nil || claim.Annotations[volumes.SelectedNode] != "" || volumes.IsBound(claim) {
		return err // claimBound judges what is there
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volumes.SelectedNode, choice.Node)
	_, err = kube.For[corev1.PersistentVolumeClaim](s.conn).Update(ctx, claim)
	return err
}

func (s *Scheduler) claimBound(ctx context.Context, choice volumes.Choice) (bool, error) {
	claim, err := s.claim(ctx, choice)
	if err != nil {
		return false, err
	}
	if !volumes.IsBound(claim) {
		if choice.Volume == "" && claim.Annotations[volumes.SelectedNode] != choice.Node {
			return false, errors.New("its provisioner gave up on the node, or another node was selected")
		}
		return false, nil
	}
	volume, err := kube.For[corev1.PersistentVolume](s.conn).Get(ctx, claim.Spec.VolumeName)
	if err != nil {
		return false, err
	}
	node, err := kube.For[corev1.Node](s.conn).Get(ctx, choice.Node)
	if err == nil && !volumes.Reaches(volume, node) {
		err = fmt.Errorf("it was bound to volume %s, which does not reach the node", volume.Name)
	}
	return err == nil, err
}
