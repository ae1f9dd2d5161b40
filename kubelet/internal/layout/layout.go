// Package layout names the kubelet's files and folders. They are upstream's, so that either
// kubelet finds what the other left, and log shippers and CSI drivers need no change.
package layout

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Dirs are the roots of everything that the kubelet keeps on disk.
type Dirs struct {
	Root    string // /var/lib/kubelet
	PodLogs string // /var/log/pods
}

// Pods holds one folder for each pod, named by UID.
func (d Dirs) Pods() string { return filepath.Join(d.Root, "pods") }

// Pod is a path inside a pod's folder.
func (d Dirs) Pod(uid types.UID, below ...string) string {
	return filepath.Join(d.Pods(), string(uid), filepath.Join(below...))
}

// Volume is where a volume of the given plugin, such as "empty-dir", is set up.
func (d Dirs) Volume(uid types.UID, plugin, name string) string {
	return d.Pod(uid, "volumes", "kubernetes.io~"+plugin, name)
}

// Own is a path in the folder for state that upstream does not have. The format's version is in it.
func (d Dirs) Own(below ...string) string {
	return filepath.Join(d.Root, "kermo", "v1", filepath.Join(below...))
}

// Logs is the folder of a pod's logs.
func (d Dirs) Logs(pod *corev1.Pod) string {
	return filepath.Join(d.PodLogs, pod.Namespace+"_"+pod.Name+"_"+string(pod.UID))
}

// UIDOfLogs returns the pod's UID from the name of its log folder, or "" for any other name.
func UIDOfLogs(name string) types.UID {
	if parts := strings.Split(name, "_"); len(parts) == 3 {
		return types.UID(parts[2])
	}
	return ""
}

// LogFile is the log of one run of a container, relative to Logs.
func LogFile(container string, restarts int32) string {
	return filepath.Join(container, strconv.Itoa(int(restarts))+".log")
}

// LogLinks is the flat folder of links that log shippers read: /var/log/containers.
func (d Dirs) LogLinks() string { return filepath.Join(filepath.Dir(d.PodLogs), "containers") }

// LogLink is a container's entry in LogLinks.
func (d Dirs) LogLink(pod *corev1.Pod, container, id string) string {
	const suffix, longestName = ".log", 255
	name := pod.Name + "_" + pod.Namespace + "_" + container + "-" + id
	return filepath.Join(d.LogLinks(), name[:min(len(name), longestName-len(suffix))]+suffix)
}

// WriteFile replaces a file so that a power cut leaves either the old content or the new.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, ".new-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	if _, err := f.Write(data); err != nil {
		return err
	}
	if err := f.Chmod(mode); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

// Link points the symbolic link at path to target in one step.
func Link(target, path string) error {
	next := path + "_tmp"
	if err := os.Remove(next); err != nil && !os.IsNotExist(err) {
		return err
	}
	if err := os.Symlink(target, next); err != nil {
		return err
	}
	return os.Rename(next, path)
}
