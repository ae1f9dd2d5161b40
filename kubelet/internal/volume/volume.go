// Package volume sets up a pod's volumes, keeps their contents current and takes them down again.
// Each step can be repeated, and teardown needs only what is on disk, so any of it may be cut
// short by a crash.
package volume

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/csi"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/staging/podspec"
)

// Host is what volumes need of the node.
type Host struct {
	Dirs        layout.Dirs
	Objects     *objects.Store
	CSI         *csi.Drivers
	Allocatable corev1.ResourceList
}

// Ready is a volume that containers can mount.
type Ready struct {
	Path     string
	ReadOnly bool
	// Relabel says that the runtime may give the files the pod's SELinux label.
	Relabel bool
	// Projected says that the kubelet alone writes the volume.
	Projected bool
	// Claim is the name of the claim behind the volume, if any.
	Claim string
}

// Set is a pod's ready volumes by name.
type Set map[string]Ready

// Covers reports whether all that the pod's containers mount is ready.
func (s Set) Covers(pod *corev1.Pod) bool {
	for name := range used(pod) {
		if _, ready := s[name]; !ready {
			return false
		}
	}
	return true
}

func used(pod *corev1.Pod) map[string]bool {
	names := map[string]bool{}
	for c := range podspec.Containers(&pod.Spec) {
		for _, mount := range c.VolumeMounts {
			names[mount.Name] = true
		}
	}
	return names
}

// Sync sets up the volumes that are not in before, and refreshes those whose contents follow the
// API. It returns all that are usable even if some failed, and when to call it again at the latest.
func (h *Host) Sync(ctx context.Context, pod *corev1.Pod, before Set) (Set, time.Time, error) {
	set, wanted := Set{}, used(pod)
	maps.Copy(set, before)
	var again time.Time
	var errs []error
	for i := range pod.Spec.Volumes {
		v := &pod.Spec.Volumes[i]
		if !wanted[v.Name] {
			continue
		}
		_, repeat := before[v.Name]
		ready, refresh, err := h.setUp(ctx, pod, v, repeat)
		if ready.Path != "" {
			set[v.Name] = ready
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("volume %q: %w", v.Name, err))
		}
		again = earliest(again, refresh)
		delete(wanted, v.Name)
	}
	for name := range wanted {
		errs = append(errs, fmt.Errorf("volume %q is mounted by a container but is not in spec.volumes", name))
	}
	return set, again, errors.Join(errs...)
}

func (h *Host) setUp(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, repeat bool) (ready Ready, refresh time.Time, err error) {
	switch {
	case v.ConfigMap != nil, v.Secret != nil, v.DownwardAPI != nil, v.Projected != nil:
		return h.project(ctx, pod, v, repeat)
	case v.PersistentVolumeClaim != nil, v.Ephemeral != nil:
		return h.claim(ctx, pod, v, repeat)
	case v.CSI != nil:
		path, refresh, err := h.CSI.PublishInline(ctx, pod, v, repeat)
		return Ready{Path: path, ReadOnly: v.CSI.ReadOnly != nil && *v.CSI.ReadOnly}, refresh, err
	case repeat && v.EmptyDir != nil && v.EmptyDir.Medium == corev1.StorageMediumMemory: // the pod may have been resized
		err = mounts.Tmpfs(h.Dirs.Volume(pod.UID, "empty-dir", v.Name), h.memorySize(pod, v.EmptyDir))
	case repeat:
	case v.EmptyDir != nil:
		ready, err = h.emptyDir(pod, v)
	case v.HostPath != nil:
		ready, err = hostPath(v.HostPath)
	default:
		err = unsupported(v.VolumeSource)
	}
	return ready, time.Time{}, err
}

// unsupported names the kind of a volume source, as its manifest spells it.
func unsupported[T corev1.VolumeSource | corev1.PersistentVolumeSource](source T) error {
	kind := "unknown"
	for field, value := range reflect.ValueOf(source).Fields() {
		if !value.IsZero() {
			kind, _, _ = strings.Cut(field.Tag.Get("json"), ",")
		}
	}
	return fmt.Errorf("kermo-kubelet does not support %s volumes; use a CSI driver", kind)
}

// TearDown unmounts and removes all of a pod's volumes. No container may be using them.
func (h *Host) TearDown(ctx context.Context, uid types.UID) error {
	if err := mounts.RemoveBinds(h.Dirs.Pod(uid, "volume-subpaths")); err != nil {
		return err
	}
	if err := mounts.RemoveBinds(h.Dirs.Volume(uid, "local-volume", "")); err != nil {
		return err
	}
	// Only a driver may unmount its volumes, and what it has left must not be deleted.
	if err := h.CSI.UnpublishAll(ctx, uid); err != nil {
		return err
	}
	return mounts.Remove(h.Dirs.Pod(uid, "volumes"))
}

// folder makes a volume's folder, and reports whether it is new.
func folder(dir string) (made bool, err error) {
	if err := os.MkdirAll(filepath.Dir(dir), 0o750); err != nil {
		return false, err
	}
	if err = os.Mkdir(dir, 0o750); os.IsExist(err) {
		return false, nil
	}
	return err == nil, err
}

func fsGroup(pod *corev1.Pod) *int64 {
	if pod.Spec.SecurityContext == nil {
		return nil
	}
	return pod.Spec.SecurityContext.FSGroup
}

// earliest treats the zero time as never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
