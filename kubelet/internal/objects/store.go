// Package objects fetches what pods refer to: ConfigMaps, Secrets, tokens, claims and Services.
//
// Objects are read live, so a pod never starts with older data than its creator wrote. Each pod's
// last answers are remembered and stand in while the API cannot be reached.
package objects

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/staging/kube"
)

const (
	fetchTimeout = 30 * time.Second
	// fallbackTimeout applies where a remembered answer can stand in.
	fallbackTimeout = 3 * time.Second
)

// Store is safe for concurrent use.
type Store struct {
	// Changed, set before the first call, is told of each pod that follows an object that has changed.
	Changed func(types.UID)

	ctx        context.Context // of the watches
	log        *zap.Logger
	conn       *kube.Conn
	services   *kube.Informer[corev1.Service]
	checkpoint string

	mu       sync.Mutex
	memories map[types.UID]memory
	watches  map[string]*watch
	stale    map[types.UID]bool
}

// memory is one pod's last answers by question.
type memory map[string]json.RawMessage

// NewStore returns a store that reads from conn, which is nil on a node without a cluster. If
// checkpoint names a folder, answers are also kept there and outlive the kubelet.
func NewStore(ctx context.Context, log *zap.Logger, conn *kube.Conn, checkpoint string) *Store {
	s := &Store{ctx: ctx, log: log, conn: conn, checkpoint: checkpoint, memories: map[types.UID]memory{}, watches: map[string]*watch{}, stale: map[types.UID]bool{}}
	if conn != nil {
		s.services = newServiceInformer(conn)
	}
	return s
}

// Forget drops all that is held for a pod.
func (s *Store) Forget(uid types.UID) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.memories, uid)
	for key, w := range s.watches {
		if delete(w.seen, uid); len(w.seen) == 0 {
			w.stop()
			delete(s.watches, key)
		}
	}
	if s.checkpoint == "" {
		return nil
	}
	return os.RemoveAll(s.file(uid))
}

func (s *Store) file(uid types.UID) string { return filepath.Join(s.checkpoint, string(uid)+".json") }

// fetch asks the API, or repeats its last answer if it gives none now.
func fetch[T any](ctx context.Context, s *Store, pod *corev1.Pod, key string, ask func(context.Context) (*T, error)) (T, error) {
	var zero T
	if s.conn == nil {
		return zero, fmt.Errorf("%s: this kubelet has no --kubeconfig", key)
	}
	last, known := recall[T](s, pod.UID, key)
	timeout := fetchTimeout
	if known {
		timeout = fallbackTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	answer, err := ask(ctx)
	// The Node authorizer learns of a pod's binding at about the time that we do.
	for wait := 10 * time.Millisecond; apierrors.IsForbidden(err) && wait < time.Second; wait *= 2 {
		time.Sleep(wait)
		answer, err = ask(ctx)
	}
	switch {
	case err == nil:
		s.remember(pod.UID, key, answer)
		return *answer, nil
	case apierrors.IsNotFound(err):
		s.remember(pod.UID, key, nil)
		return zero, err
	case !unreachable(err):
		return zero, err
	case known && last == nil:
		missing := apierrors.NewNotFound(corev1.Resource(""), "")
		missing.ErrStatus.Message = key + " did not exist when the API last answered"
		return zero, missing
	case known:
		s.askAgainLater(pod.UID)
		return *last, nil
	}
	return zero, fmt.Errorf("reading %s: %w", key, err)
}

// askAgainLater makes sure that a pod does not keep a stand-in once the API is back.
func (s *Store) askAgainLater(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stale[uid] {
		return
	}
	s.stale[uid] = true
	time.AfterFunc(15*time.Second, func() {
		s.mu.Lock()
		delete(s.stale, uid)
		s.mu.Unlock()
		s.Changed(uid)
	})
}

func unreachable(err error) bool {
	var status apierrors.APIStatus
	if !errors.As(err, &status) {
		return true
	}
	code := status.Status().Code
	return code >= http.StatusInternalServerError || code == http.StatusTooManyRequests || code == http.StatusUnauthorized
}

// recall returns a remembered answer. A nil one that is known means that the object did not exist.
func recall[T any](s *Store, uid types.UID, key string) (answer *T, known bool) {
	s.mu.Lock()
	data, known := s.memory(uid)[key]
	s.mu.Unlock()
	known = known && json.Unmarshal(data, &answer) == nil
	return answer, known
}

func (s *Store) remember(uid types.UID, key string, answer any) {
	data, _ := json.Marshal(answer) // API types always encode
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.memory(uid)
	if string(m[key]) == string(data) {
		return
	}
	m[key] = data
	if s.checkpoint == "" {
		return
	}
	all, _ := json.Marshal(m)
	if err := layout.WriteFile(s.file(uid), all, 0o600); err != nil {
		s.log.Error("cannot checkpoint a pod's configuration; it may not restart offline", zap.Error(err))
	}
}

func (s *Store) memory(uid types.UID) memory {
	if m, loaded := s.memories[uid]; loaded {
		return m
	}
	m := memory{}
	if s.checkpoint != "" {
		data, err := os.ReadFile(s.file(uid))
		if err == nil {
			err = json.Unmarshal(data, &m)
		}
		if err != nil && !os.IsNotExist(err) {
			s.log.Error("cannot read a pod's checkpoint", zap.String("file", s.file(uid)), zap.Error(err))
		}
	}
	s.memories[uid] = m
	return m
}
