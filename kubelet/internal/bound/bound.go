// Package bound follows the pods that the API has bound to this node. It can keep them in a
// checkpoint, which stands in after a restart for as long as no apiserver answers.
package bound

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/staging/kube"
)

// patience is how long the API gets to answer before the checkpoint is used.
const patience = 10 * time.Second

// Source is the API as a source of pods.
type Source struct {
	Informer *kube.Informer[corev1.Pod]

	log        *zap.Logger
	checkpoint string
	changed    chan struct{}
	mu         sync.Mutex
	gone       []*corev1.Pod
}

// New returns the source of a node's pods. checkpoint names a file, or is empty for none. The
// caller runs the Informer.
func New(log *zap.Logger, conn *kube.Conn, node, checkpoint string) *Source {
	s := &Source{log: log, checkpoint: checkpoint, changed: make(chan struct{}, 1)}
	s.Informer = kube.NewInformer(kube.For[corev1.Pod](conn), kube.InformerOptions[corev1.Pod]{
		FieldSelector: "spec.nodeName=" + node,
		Transform: func(pod *corev1.Pod) {
			pod.ManagedFields = nil
			delete(pod.Annotations, cri.AnnotationSource) // no pod may pass itself off as static
		},
	})
	s.Informer.OnChange(func(old, cur *corev1.Pod) {
		if cur == nil && !isMirror(old) {
			s.mu.Lock()
			s.gone = append(s.gone, old)
			s.mu.Unlock()
		}
		select {
		case s.changed <- struct{}{}:
		default:
		}
	})
	return s
}

func isMirror(pod *corev1.Pod) bool {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return mirror
}

// Run calls set after each change, until ctx ends, with all pods and the last state of those just
// deleted. The first list is a consistent read, so it holds no pod that was already deleted.
func (s *Source) Run(ctx context.Context, set func(pods, gone []*corev1.Pod, live bool)) {
	select {
	case <-ctx.Done():
	case <-s.Informer.Synced():
	case <-time.After(patience):
		if pods := s.restore(); len(pods) > 0 {
			s.log.Warn("no apiserver answers; running the pods of the checkpoint", zap.Int("pods", len(pods)))
			set(pods, nil, false)
		}
	}
	if kube.WaitForSync(ctx, s.Informer) != nil {
		return
	}
	for {
		s.mu.Lock()
		gone := s.gone
		s.gone = nil
		s.mu.Unlock()
		pods := slices.DeleteFunc(s.Informer.List(), isMirror)
		set(pods, gone, true)
		if err := s.save(pods); err != nil {
			s.log.Error("cannot checkpoint the pods; they may not restart offline", zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		}
	}
}

func (s *Source) save(pods []*corev1.Pod) error {
	if s.checkpoint == "" {
		return nil
	}
	var list corev1.PodList
	for _, pod := range pods {
		list.Items = append(list.Items, *pod)
	}
	data, err := list.Marshal()
	if err != nil {
		return err
	}
	return layout.WriteFile(s.checkpoint, data, 0o600)
}

func (s *Source) restore() (pods []*corev1.Pod) {
	if s.checkpoint == "" {
		return nil
	}
	var list corev1.PodList
	data, err := os.ReadFile(s.checkpoint)
	if err == nil {
		err = list.Unmarshal(data)
	}
	if err != nil {
		if !os.IsNotExist(err) {
			s.log.Error("cannot read the checkpoint of pods", zap.String("file", s.checkpoint), zap.Error(err))
		}
		return nil
	}
	for i := range list.Items {
		pods = append(pods, &list.Items[i])
	}
	return pods
}
