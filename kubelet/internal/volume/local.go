package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/staging/nodefolder"
)

func (h *Host) emptyDir(pod *corev1.Pod, v *corev1.Volume) (Ready, error) {
	dir := h.Dirs.Volume(pod.UID, "empty-dir", v.Name)
	if _, err := folder(dir); err != nil {
		return Ready{}, err
	}
	switch v.EmptyDir.Medium {
	case corev1.StorageMediumDefault:
	case corev1.StorageMediumMemory:
		if err := mounts.Tmpfs(dir, h.memorySize(pod, v.EmptyDir)); err != nil {
			return Ready{}, err
		}
	default:
		return Ready{}, fmt.Errorf("kermo-kubelet does not support the emptyDir medium %s", v.EmptyDir.Medium)
	}
	ready := Ready{Path: dir, Relabel: true}
	// A folder in use keeps the owner and mode that the pod gave it.
	if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
		return ready, err
	}
	if err := openToAll(dir, fsGroup(pod)); err != nil {
		return Ready{}, err
	}
	return ready, nil
}

// memorySize is the least of what the node, the pod and the volume allow.
func (h *Host) memorySize(pod *corev1.Pod, source *corev1.EmptyDirVolumeSource) int64 {
	size := h.Allocatable.Memory().Value()
	if limit := cgroup.MemoryLimit(pod); limit > 0 {
		size = min(size, limit)
	}
	if limit := source.SizeLimit; limit != nil && limit.Sign() > 0 {
		size = min(size, limit.Value())
	}
	return size
}

func openToAll(dir string, group *int64) error {
	if group == nil {
		return os.Chmod(dir, 0o777)
	}
	return errors.Join(os.Chown(dir, -1, int(*group)), os.Chmod(dir, 0o777|fs.ModeSetgid))
}

var hostPathModes = map[corev1.HostPathType]fs.FileMode{
	corev1.HostPathDirectory: fs.ModeDir, corev1.HostPathDirectoryOrCreate: fs.ModeDir,
	corev1.HostPathFile: 0, corev1.HostPathFileOrCreate: 0,
	corev1.HostPathSocket:  fs.ModeSocket,
	corev1.HostPathCharDev: fs.ModeDevice | fs.ModeCharDevice, corev1.HostPathBlockDev: fs.ModeDevice,
}

func hostPath(source *corev1.HostPathVolumeSource) (Ready, error) {
	kind := ptr.Deref(source.Type, corev1.HostPathUnset)
	if kind == corev1.HostPathUnset {
		return Ready{Path: source.Path}, nil
	}
	mode, known := hostPathModes[kind]
	if !known {
		return Ready{}, fmt.Errorf("unknown hostPath type %q", kind)
	}
	info, err := os.Stat(source.Path)
	switch {
	case os.IsNotExist(err) && kind == corev1.HostPathDirectoryOrCreate:
		err = os.MkdirAll(source.Path, 0o755)
	case os.IsNotExist(err) && kind == corev1.HostPathFileOrCreate:
		err = os.WriteFile(source.Path, nil, 0o644)
	case err == nil && info.Mode().Type() != mode:
		err = fmt.Errorf("%s is something else", source.Path)
	}
	if err != nil {
		return Ready{}, fmt.Errorf("hostPath of type %s: %w", kind, err)
	}
	return Ready{Path: source.Path}, nil
}

func (h *Host) claim(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, repeat bool) (Ready, time.Time, error) {
	name, readOnly := pod.Name+"-"+v.Name, false
	if source := v.PersistentVolumeClaim; source != nil {
		name, readOnly = source.ClaimName, source.ReadOnly
	}
	claim, pv, err := h.Objects.Claim(ctx, pod, name)
	if err != nil {
		return Ready{}, time.Time{}, err
	}
	if v.Ephemeral != nil && !metav1.IsControlledBy(claim, pod) {
		return Ready{}, time.Time{}, fmt.Errorf("claim %s was not made for this pod", name)
	}
	var ready Ready
	var refresh time.Time
	switch {
	case ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock:
		err = errors.New("kermo-kubelet does not support volumeMode Block")
	case pv.Spec.CSI != nil:
		readOnly = readOnly || pv.Spec.CSI.ReadOnly
		ready.Path, refresh, err = h.CSI.Publish(ctx, pod, claim, pv, readOnly, repeat)
	case len(pv.Spec.MountOptions) > 0:
		err = fmt.Errorf("PersistentVolume %s: kermo-kubelet supports mountOptions only for CSI volumes", pv.Name)
	case pv.Spec.HostPath != nil && pv.Spec.HostPath.Path == nodefolder.Path(pv.Name):
		ready, err = nodeFolder(pv.Name)
	case pv.Spec.HostPath != nil:
		ready, err = hostPath(pv.Spec.HostPath)
	case pv.Spec.Local != nil:
		ready, err = h.local(pod, pv, readOnly)
	default:
		err = unsupported(pv.Spec.PersistentVolumeSource)
	}
	ready.ReadOnly, ready.Claim = readOnly, name
	return ready, refresh, err
}

func (h *Host) local(pod *corev1.Pod, pv *corev1.PersistentVolume, readOnly bool) (Ready, error) {
	ready := Ready{Path: h.Dirs.Volume(pod.UID, "local-volume", pv.Name), Relabel: true}
	if mounted, err := mounts.Mounted(ready.Path); err != nil {
		return Ready{}, err
	} else if mounted {
		return ready, nil
	}
	source := pv.Spec.Local.Path
	if info, err := os.Stat(source); err != nil {
		return Ready{}, fmt.Errorf("PersistentVolume %s: %w", pv.Name, err)
	} else if !info.IsDir() {
		return Ready{}, fmt.Errorf("PersistentVolume %s: %s is not a folder; kermo-kubelet does not format or mount devices", pv.Name, source)
	}
	// Ownership comes first, so that a mounted volume is a finished one.
	if group := fsGroup(pod); group != nil && !readOnly {
		lazy := ptr.Deref(pod.Spec.SecurityContext.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch
		if err := mounts.GiveToGroup(source, *group, lazy); err != nil {
			return Ready{}, err
		}
	}
	if _, err := folder(ready.Path); err != nil {
		return Ready{}, err
	}
	if err := mounts.Bind(source, ready.Path); err != nil {
		return Ready{}, err
	}
	return ready, nil
}
