package csi

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/layout"
)

const (
	recordFile = "vol_data.json"
	persistent = "Persistent"
	ephemeral  = "Ephemeral"
)

// record is one pod's use of one volume.
type record struct {
	Name         string `json:"specVolID,omitempty"`
	Handle       string `json:"volumeHandle"`
	Driver       string `json:"driverName"`
	Node         string `json:"nodeName,omitempty"`
	AttachmentID string `json:"attachmentID,omitempty"`
	Mode         string `json:"volumeLifecycleMode,omitempty"`

	dir string
}

func (r record) target() string { return filepath.Join(r.dir, "mount") }

func (r record) uniqueName() corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + r.Driver + "^" + r.Handle)
}

func (r record) save() error {
	data, _ := json.Marshal(r) // strings always encode
	return layout.WriteFile(filepath.Join(r.dir, recordFile), data, 0o644)
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// staging is where a volume is mounted once for all of the node's pods.
func (d *Drivers) staging(r record) string {
	return filepath.Join(d.dirs.Root, "plugins", "kubernetes.io", "csi", r.Driver, digest(r.Handle), "globalmount")
}

// records lists the volumes of one pod, or with "*" of all.
func (d *Drivers) records(uid types.UID) (all []record) {
	files, _ := filepath.Glob(filepath.Join(d.dirs.Volume(uid, "csi", "*"), recordFile))
	for _, file := range files {
		r := record{dir: filepath.Dir(file)}
		if data, err := os.ReadFile(file); err == nil && json.Unmarshal(data, &r) == nil {
			all = append(all, r)
		}
	}
	return all
}

// UnpublishAll has the drivers take away a pod's volumes. It only ever removes empty folders, so
// whatever a driver leaves in place is an error and is not lost.
func (d *Drivers) UnpublishAll(ctx context.Context, uid types.UID) error {
	var errs []error
	for _, r := range d.records(uid) {
		if err := d.unpublish(ctx, r); err != nil {
			errs = append(errs, fmt.Errorf("CSI volume %s: %w", r.Name, err))
		}
	}
	if len(errs) > 0 {
		return errors.Join(errs...)
	}
	unrecorded, _ := filepath.Glob(filepath.Join(d.dirs.Volume(uid, "csi", "*"), "mount"))
	return removeAll(unrecorded...)
}

func (d *Drivers) unpublish(ctx context.Context, r record) error {
	found, err := d.driver(r.Driver)
	if err != nil {
		return err
	}
	defer d.lock(r)()
	if _, err := found.NodeUnpublishVolume(ctx, &csiapi.NodeUnpublishVolumeRequest{VolumeId: r.Handle, TargetPath: r.target()}); err != nil {
		return err
	}
	if err := removeAll(r.target()); err != nil {
		return err
	}
	shared := slices.ContainsFunc(d.records("*"), func(other record) bool { return other.dir != r.dir && other.uniqueName() == r.uniqueName() })
	if staging := d.staging(r); !shared && r.Mode != ephemeral && found.can[csiapi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME] {
		if _, err := found.NodeUnstageVolume(ctx, &csiapi.NodeUnstageVolumeRequest{VolumeId: r.Handle, StagingTargetPath: staging}); err != nil {
			return err
		}
		if err := removeAll(staging, filepath.Join(filepath.Dir(staging), recordFile), filepath.Dir(staging)); err != nil {
			return err
		}
	}
	defer d.node.Update()
	return removeAll(filepath.Join(r.dir, recordFile))
}

func (d *Drivers) lock(r record) (unlock func()) {
	key := string(r.uniqueName())
	d.volumes.LockKey(key)
	return func() { _ = d.volumes.UnlockKey(key) } // it cannot fail
}

// removeAll removes files and empty folders in order, and stops at the first that will not go.
func removeAll(paths ...string) error {
	for _, path := range paths {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
