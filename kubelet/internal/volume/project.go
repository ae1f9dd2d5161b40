package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/downward"
	"kermo.dev/kubelet/internal/mounts"
	"kermo.dev/staging/podspec"
)

// projection is the common form of configMap, secret, downwardAPI and projected volumes.
type projection struct {
	plugin  string
	sources []corev1.VolumeProjection
	mode    *int32
}

func projectionOf(v *corev1.Volume) projection {
	switch {
	case v.ConfigMap != nil:
		s := &corev1.ConfigMapProjection{LocalObjectReference: v.ConfigMap.LocalObjectReference, Items: v.ConfigMap.Items, Optional: v.ConfigMap.Optional}
		return projection{"configmap", []corev1.VolumeProjection{{ConfigMap: s}}, v.ConfigMap.DefaultMode}
	case v.Secret != nil:
		s := &corev1.SecretProjection{Items: v.Secret.Items, Optional: v.Secret.Optional}
		s.Name = v.Secret.SecretName
		return projection{"secret", []corev1.VolumeProjection{{Secret: s}}, v.Secret.DefaultMode}
	case v.DownwardAPI != nil:
		s := &corev1.DownwardAPIProjection{Items: v.DownwardAPI.Items}
		return projection{"downward-api", []corev1.VolumeProjection{{DownwardAPI: s}}, v.DownwardAPI.DefaultMode}
	}
	return projection{"projected", v.Projected.Sources, v.Projected.DefaultMode}
}

func (h *Host) project(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, repeat bool) (Ready, time.Time, error) {
	p := projectionOf(v)
	dir := h.Dirs.Volume(pod.UID, p.plugin, v.Name)
	ready := Ready{Path: dir, ReadOnly: true, Relabel: true, Projected: true}
	files, refresh, err := h.gather(ctx, pod, p)
	if err != nil {
		// What an earlier kubelet wrote is still good for restarting a container.
		if _, missing := os.Stat(filepath.Join(dir, dataLink)); missing != nil {
			ready = Ready{}
		}
		return ready, time.Time{}, err
	}
	if !repeat {
		if err := h.prepare(pod, v, dir); err != nil {
			return Ready{}, time.Time{}, err
		}
	}
	if err := writeAtomically(dir, files, fsGroup(pod)); err != nil {
		return Ready{}, time.Time{}, err
	}
	return ready, refresh, nil
}

func (h *Host) prepare(pod *corev1.Pod, v *corev1.Volume, dir string) error {
	if _, err := folder(dir); err != nil {
		return err
	}
	if v.ConfigMap == nil {
		if err := mounts.Tmpfs(dir, h.Allocatable.Memory().Value()); err != nil {
			return err
		}
	}
	// The runtime cannot make a mount point inside a read-only volume. Those of subPaths are left to MountPoint.
	for c := range podspec.Containers(&pod.Spec) {
		for _, outer := range c.VolumeMounts {
			if outer.Name != v.Name || outer.SubPath != "" {
				continue
			}
			for _, inner := range c.VolumeMounts {
				below, nested := strings.CutPrefix(path.Clean(inner.MountPath), path.Clean(outer.MountPath)+"/")
				if nested && inner.SubPath == "" && inner.SubPathExpr == "" {
					if err := os.MkdirAll(filepath.Join(dir, below), 0o755); err != nil {
						return err
					}
				}
			}
		}
	}
	return openToAll(dir, fsGroup(pod))
}

// MountPoint makes the place inside a projected volume at which a container mounts source, unless
// something is there. It is a folder or a file, as source is.
func (r Ready) MountPoint(below, source string) error {
	point := filepath.Join(r.Path, below)
	if _, err := os.Lstat(point); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return os.MkdirAll(point, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(point), 0o755); err != nil {
		return err
	}
	return os.WriteFile(point, nil, 0o644)
}

// gather reads a projection's files, and says when a token among them must be renewed.
func (h *Host) gather(ctx context.Context, pod *corev1.Pod, p projection) (files payload, refresh time.Time, err error) {
	files = payload{}
	mode := func(own *int32) fs.FileMode { return fs.FileMode(ptr.Deref(own, ptr.Deref(p.mode, 0o644))).Perm() }
	addKeys := func(what string, data map[string][]byte, items []corev1.KeyToPath, optional *bool, err error) error {
		if err != nil {
			if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
				return nil
			}
			return err
		}
		if len(items) == 0 {
			for key, value := range data {
				files[key] = file{data: value, mode: mode(nil)}
			}
		}
		for _, item := range items {
			if value, found := data[item.Key]; found {
				files[item.Path] = file{data: value, mode: mode(item.Mode)}
			} else if !ptr.Deref(optional, false) {
				return fmt.Errorf("%s has no key %q", what, item.Key)
			}
		}
		return nil
	}
	for _, source := range p.sources {
		switch {
		case source.ConfigMap != nil:
			s := source.ConfigMap
			data, getErr := h.configMapData(ctx, pod, s.Name)
			err = addKeys("ConfigMap "+s.Name, data, s.Items, s.Optional, getErr)
		case source.Secret != nil:
			s := source.Secret
			data, getErr := h.Objects.Secret(ctx, pod, pod.Namespace, s.Name, true)
			err = addKeys("Secret "+s.Name, data.Data, s.Items, s.Optional, getErr)
		case source.DownwardAPI != nil:
			for _, item := range source.DownwardAPI.Items {
				value, getErr := h.downwardValue(pod, item)
				files[item.Path], err = file{data: []byte(value), mode: mode(item.Mode)}, errors.Join(err, getErr)
			}
		case source.ServiceAccountToken != nil:
			s := source.ServiceAccountToken
			token, getErr := h.Objects.Token(ctx, pod, s.Audience, s.ExpirationSeconds)
			f := file{data: []byte(token.Value), mode: mode(nil), owner: soleUser(pod)}
			if f.owner != nil || fsGroup(pod) != nil {
				f.mode = 0o600
			}
			files[s.Path], refresh, err = f, earliest(refresh, token.Renew), getErr
		case source.ClusterTrustBundle != nil:
			err = errors.New("kermo-kubelet does not support clusterTrustBundle projections")
		case source.PodCertificate != nil:
			err = errors.New("kermo-kubelet does not support podCertificate projections")
		}
		if err != nil {
			return nil, time.Time{}, err
		}
	}
	return files, refresh, nil
}

func (h *Host) configMapData(ctx context.Context, pod *corev1.Pod, name string) (map[string][]byte, error) {
	configMap, err := h.Objects.ConfigMap(ctx, pod, name, true)
	data := map[string][]byte{}
	maps.Copy(data, configMap.BinaryData)
	for key, value := range configMap.Data {
		data[key] = []byte(value)
	}
	return data, err
}

func (h *Host) downwardValue(pod *corev1.Pod, item corev1.DownwardAPIVolumeFile) (string, error) {
	switch {
	case item.FieldRef != nil:
		return downward.Field(pod, item.FieldRef.FieldPath)
	case item.ResourceFieldRef != nil:
		return downward.Resource(pod, "", item.ResourceFieldRef, h.Allocatable)
	}
	return "", fmt.Errorf("%s has neither fieldRef nor resourceFieldRef", item.Path)
}

// soleUser returns the user that all of a pod's containers are set to run as, if there is one.
func soleUser(pod *corev1.Pod) *int64 {
	var sole *int64
	for c := range podspec.Containers(&pod.Spec) {
		user := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).RunAsUser
		if c.SecurityContext != nil && c.SecurityContext.RunAsUser != nil {
			user = c.SecurityContext.RunAsUser
		}
		if user == nil || sole != nil && *sole != *user {
			return nil
		}
		sole = user
	}
	return sole
}
