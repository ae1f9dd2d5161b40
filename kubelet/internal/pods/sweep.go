package pods

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/logs"
)

// Sweep removes what belongs to no pod: sandboxes, folders, cgroups and links to logs.
func (m *Manager) Sweep(ctx context.Context) {
	leftovers := m.findLeftovers(ctx)
	m.mu.Lock()
	m.evictLeftovers(leftovers)
	m.mu.Unlock()

	links, _ := os.ReadDir(m.Dirs.LogLinks()) // no folder, no links
	for _, entry := range links {
		// The test is for the container's folder: its file is missing for a moment in each rotation.
		link := filepath.Join(m.Dirs.LogLinks(), entry.Name())
		if target, err := os.Readlink(link); err == nil && strings.HasPrefix(target, m.Dirs.PodLogs+"/") {
			if _, err := os.Stat(filepath.Dir(target)); os.IsNotExist(err) {
				_ = os.Remove(link) // its worker may have been faster
			}
		}
	}
}

// findLeftovers returns a stand-in for every pod that has anything on the node.
func (m *Manager) findLeftovers(ctx context.Context) []*corev1.Pod {
	sandboxes, err := m.Runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil // the node's Ready condition reports a runtime that is away
	}
	containers, err := m.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return nil
	}
	found := map[types.UID]*corev1.Pod{}
	var list []*corev1.Pod
	add := func(uid types.UID, namespace, name string, annotations map[string]string) {
		if uid != "" && found[uid] == nil && filepath.IsLocal(string(uid)) {
			found[uid] = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Namespace: namespace, Name: name, Annotations: annotations}}
			list = append(list, found[uid])
		}
	}
	for _, s := range sandboxes.Items {
		add(types.UID(s.Labels[cri.LabelPodUID]), s.Labels[cri.LabelPodNamespace], s.Labels[cri.LabelPodName], s.Annotations)
	}
	for _, c := range containers.Containers {
		grace, err := strconv.ParseInt(c.Annotations[cri.AnnotationGracePeriod], 10, 64)
		if pod := found[types.UID(c.Labels[cri.LabelPodUID])]; pod != nil && err == nil {
			pod.Spec.TerminationGracePeriodSeconds = &grace
		}
	}
	logFolders, _ := os.ReadDir(m.Dirs.PodLogs)
	for _, entry := range logFolders {
		if uid := layout.UIDOfLogs(entry.Name()); uid != "" {
			parts := strings.Split(entry.Name(), "_")
			add(uid, parts[0], parts[1], nil)
		}
	}
	podFolders, _ := os.ReadDir(m.Dirs.Pods())
	for _, entry := range podFolders {
		add(types.UID(entry.Name()), "", "", nil)
	}
	for _, uid := range m.Cgroups.Pods() {
		add(uid, "", "", nil)
	}
	return list
}

// evictLeftovers starts a worker to remove each pod that its source is known not to want.
func (m *Manager) evictLeftovers(pods []*corev1.Pod) {
	for _, pod := range pods {
		known := m.static != nil && (m.apiTrusted || isStatic(pod))
		if known && m.wanted(pod.UID) == nil && m.workers[pod.UID] == nil {
			w := newWorker(m, pod)
			w.log.Info("removing what is left of a pod")
			w.mailbox.removed = true
			m.launch(w)
		}
	}
}

// RotateLogs rotates the logs of running containers, see logs.Rotate.
func (m *Manager) RotateLogs(ctx context.Context, maxSize int64, maxFiles int) {
	for _, pod := range m.Pods() {
		for _, c := range pod.Seen.Containers {
			if c.State != cri.Running || c.LogPath == "" || pod.Ending {
				continue
			}
			err := logs.Rotate(c.LogPath, maxSize, maxFiles, func() error {
				ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
				defer cancel()
				_, err := m.Runtime.ReopenContainerLog(ctx, &runtimeapi.ReopenContainerLogRequest{ContainerId: c.ID})
				return err
			})
			if err != nil && ctx.Err() == nil {
				m.Log.Warn("rotating a log", zap.String("file", c.LogPath), zap.Error(err))
			}
		}
	}
}
