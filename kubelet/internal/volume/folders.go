package volume

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/kubelet/internal/node"
	"kermo.dev/staging/nodefolder"
)

// nodeFolder makes a provisioned volume's folder if it is missing. Any user of a pod may write it; on
// the host only root gets to it.
func nodeFolder(volume string) (Ready, error) {
	dir := nodefolder.Path(volume)
	if err := os.MkdirAll(nodefolder.Root, 0o700); err != nil {
		return Ready{}, err
	}
	// No permissions mark a folder that is not finished. Any others are the pod's own choice.
	if err := os.Mkdir(dir, 0); err != nil && !os.IsExist(err) {
		return Ready{}, err
	}
	info, err := os.Stat(dir)
	if err == nil && info.Mode().Perm() == 0 {
		err = os.Chmod(dir, 0o777)
	}
	if err != nil {
		return Ready{}, err
	}
	return Ready{Path: dir, Relabel: true}, nil
}

// Reclaimer removes the folders of provisioned volumes that the Node calls unwanted.
type Reclaimer struct {
	node *node.Node
	wake chan struct{}
}

// NewReclaimer returns a reclaimer that does nothing until Run.
func NewReclaimer(n *node.Node) *Reclaimer { return &Reclaimer{n, make(chan struct{}, 1)} }

// Describe answers on the Node for the folders that are gone, and has Run see to the others.
func (r *Reclaimer) Describe(n *corev1.Node) {
	for volume, fate := range nodefolder.Fates(n.Annotations) {
		if fate != nodefolder.Unwanted {
			continue
		}
		if _, err := os.Lstat(nodefolder.Path(volume)); errors.Is(err, fs.ErrNotExist) {
			n.Annotations[nodefolder.Annotation(volume)] = nodefolder.Removed
			continue
		}
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
}

// Run removes folders until ctx ends. A large one takes long, and must not hold up the node's status.
func (r *Reclaimer) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		}
		var pause time.Duration
		for volume, fate := range nodefolder.Fates(r.node.Known().Annotations) {
			if fate != nodefolder.Unwanted {
				continue
			}
			if err := mounts.Remove(nodefolder.Path(volume)); err != nil {
				r.node.Events.Warn("VolumeFailedDelete", "Removing the folder of volume %s: %v", volume, err)
				pause = 10 * time.Second
			}
		}
		r.node.Update()
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
}
