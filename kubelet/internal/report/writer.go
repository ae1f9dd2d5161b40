// Package report makes the API agree with the node's pods: it writes their statuses, keeps a mirror
// for each static pod, and completes deletions. It compares states and replays nothing, so it
// catches up by itself after an outage, and every write names the UID that it is meant for.
package report

import (
	"context"
	"errors"
	"maps"
	"strconv"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/staging/kube"
)

const writers = 4

var errNoNode = errors.New("the node is not registered yet")

// Writer is safe for concurrent use, and none of its methods but Run blocks.
type Writer struct {
	log   *zap.Logger
	conn  *kube.Conn
	node  func() *corev1.Node
	queue workqueue.TypedRateLimitingInterface[types.NamespacedName]

	mu     sync.Mutex
	local  map[types.UID]*local
	remote map[types.NamespacedName]*corev1.Pod
}

// local is a pod as the node has it.
type local struct {
	pod      *corev1.Pod
	reported bool // pod carries the worker's status
	cleared  bool // its object may go
}

// NewWriter returns a writer. node returns the registered Node, which owns the mirror pods.
func NewWriter(log *zap.Logger, conn *kube.Conn, node func() *corev1.Node) *Writer {
	limiter := workqueue.NewTypedItemExponentialFailureRateLimiter[types.NamespacedName](50*time.Millisecond, 5*time.Second)
	return &Writer{
		log: log, conn: conn, node: node, queue: workqueue.NewTypedRateLimitingQueue(limiter),
		local: map[types.UID]*local{}, remote: map[types.NamespacedName]*corev1.Pod{},
	}
}

func keyOf(pod *corev1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}

func (w *Writer) change(pod *corev1.Pod, apply func()) {
	w.mu.Lock()
	apply()
	w.mu.Unlock()
	if w.conn != nil {
		w.queue.Add(keyOf(pod))
	}
}

// Track announces a pod that has no status yet.
func (w *Writer) Track(pod *corev1.Pod) {
	w.change(pod, func() { w.local[pod.UID] = &local{pod: pod} })
}

// Report gives a tracked pod's status. cleared says that nothing stands in the way of its deletion.
func (w *Writer) Report(pod *corev1.Pod, cleared bool) {
	w.change(pod, func() {
		if w.local[pod.UID] != nil {
			w.local[pod.UID] = &local{pod, true, cleared}
		}
	})
}

// Forget ends Track.
func (w *Writer) Forget(pod *corev1.Pod) {
	w.change(pod, func() { delete(w.local, pod.UID) })
}

// HasEnded reports whether the API shows a pod as ended, or does not have it.
func (w *Writer) HasEnded(pod *corev1.Pod) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	remote := w.remote[keyOf(pod)]
	return remote == nil || remote.UID != pod.UID || ended(remote)
}

func ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Observe takes the changes of an informer on the node's pods.
func (w *Writer) Observe(old, cur *corev1.Pod) {
	if cur == nil {
		w.gone(old)
		return
	}
	w.change(cur, func() {
		// The informer may lag behind the replies to our own writes. It steps back only if etcd was restored.
		restored := old != nil && revision(cur) < revision(old)
		if have := w.remote[keyOf(cur)]; have == nil || have.UID != cur.UID || revision(have) < revision(cur) || restored {
			w.remote[keyOf(cur)] = cur
		}
	})
}

func (w *Writer) gone(pod *corev1.Pod) {
	w.change(pod, func() {
		if have := w.remote[keyOf(pod)]; have != nil && have.UID == pod.UID {
			delete(w.remote, keyOf(pod))
		}
	})
}

// wrote takes the reply to a write, unless the informer is further or has seen the pod go.
func (w *Writer) wrote(pod *corev1.Pod) {
	pod.ManagedFields = nil
	w.mu.Lock()
	defer w.mu.Unlock()
	if have := w.remote[keyOf(pod)]; have != nil && have.UID == pod.UID && revision(have) < revision(pod) {
		w.remote[keyOf(pod)] = pod
	}
}

func revision(pod *corev1.Pod) uint64 {
	n, _ := strconv.ParseUint(pod.ResourceVersion, 10, 64)
	return n
}

// Run writes until ctx ends. Start it once the static pods are tracked and the informer has synced.
func (w *Writer) Run(ctx context.Context) {
	context.AfterFunc(ctx, w.queue.ShutDown)
	var wg sync.WaitGroup
	for range writers {
		wg.Go(func() {
			for key, done := w.queue.Get(); !done; key, done = w.queue.Get() {
				call, cancel := context.WithTimeout(ctx, 10*time.Second)
				if err := w.sync(call, key); err == nil || ctx.Err() != nil {
					w.queue.Forget(key)
				} else {
					if n := w.queue.NumRequeues(key); n%12 == 2 {
						w.log.Warn("cannot report a pod; trying again", zap.Stringer("pod", key), zap.Error(err))
					}
					w.queue.AddRateLimited(key)
				}
				cancel()
				w.queue.Done(key)
			}
		})
	}
	wg.Wait()
}

// counterpart finds the local pod that an API object stands for, and any static pod of the name.
func (w *Writer) counterpart(key types.NamespacedName) (remote *corev1.Pod, mine, static *local) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if remote = w.remote[key]; remote != nil {
		uid := remote.UID
		if hash, mirror := remote.Annotations[corev1.MirrorPodAnnotationKey]; mirror {
			uid = types.UID(hash)
		}
		return remote, w.local[uid], nil
	}
	for _, l := range w.local {
		if keyOf(l.pod) == key && l.pod.Annotations[cri.AnnotationSource] == cri.SourceFile {
			return nil, nil, l
		}
	}
	return nil, nil, nil
}

func (w *Writer) sync(ctx context.Context, key types.NamespacedName) error {
	client := kube.For[corev1.Pod](w.conn).In(key.Namespace)
	remote, mine, static := w.counterpart(key)
	if static != nil {
		return w.createMirror(ctx, client, static.pod)
	} else if remote == nil {
		return nil
	}
	_, mirror := remote.Annotations[corev1.MirrorPodAnnotationKey]
	deleted := remote.DeletionTimestamp != nil
	// A static pod that was failed, as by a shutdown, runs again later. Its mirror cannot leave that phase.
	outlived := mine != nil && mine.reported && ended(remote) && !ended(mine.pod)
	remove := mirror && (mine == nil || deleted || outlived)
	if !remove && mine != nil && mine.reported {
		patch, err := statusPatch(remote, &mine.pod.Status)
		if err != nil {
			return err
		}
		if patch != nil {
			written, err := client.Patch(ctx, key.Name, types.StrategicMergePatchType, patch, "status")
			if err != nil {
				return ignoreGone(err)
			}
			w.wrote(written)
		}
		remove = deleted && mine.cleared
	}
	if !remove || ptr.Deref(remote.DeletionGracePeriodSeconds, -1) == 0 && len(remote.Finalizers) > 0 {
		return nil
	}
	err := client.Delete(ctx, key.Name, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0), Preconditions: metav1.NewUIDPreconditions(string(remote.UID))})
	if apierrors.IsConflict(err) {
		return nil // another pod has the name by now
	}
	return ignoreGone(err)
}

func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// createMirror leaves the rest to the informer's news of the new object.
func (w *Writer) createMirror(ctx context.Context, client kube.Client[corev1.Pod], static *corev1.Pod) error {
	node := w.node()
	if node == nil {
		return errNoNode
	}
	mirror := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: static.Name, Namespace: static.Namespace, Labels: static.Labels, Annotations: maps.Clone(static.Annotations),
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: ptr.To(true)}},
		},
		Spec: static.Spec,
	}
	mirror.Annotations[corev1.MirrorPodAnnotationKey] = string(static.UID)
	if _, err := client.Discarding().Create(ctx, mirror); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}
