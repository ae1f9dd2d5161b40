package objects

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"reflect"
	"time"

	authnv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"kermo.dev/staging/kube"
)

// watch follows one object for the pods that mount it.
type watch struct {
	seen   map[types.UID]string // the resourceVersion that each pod last read
	latest string
	stop   context.CancelFunc
}

// ConfigMap reads a ConfigMap. With follow, the pod is told of later changes.
func (s *Store) ConfigMap(ctx context.Context, pod *corev1.Pod, name string, follow bool) (corev1.ConfigMap, error) {
	return Get[corev1.ConfigMap](ctx, s, pod, pod.Namespace, name, follow)
}

// Secret reads a Secret. With follow, the pod is told of later changes.
func (s *Store) Secret(ctx context.Context, pod *corev1.Pod, namespace, name string, follow bool) (corev1.Secret, error) {
	return Get[corev1.Secret](ctx, s, pod, namespace, name, follow)
}

type object[T any] interface {
	*T
	metav1.Object
}

func keyOf[T any](namespace, name string) string {
	return fmt.Sprintf("%s %s/%s", reflect.TypeFor[T]().Name(), namespace, name)
}

// Get reads any built-in object on a pod's behalf.
func Get[T any, P object[T]](ctx context.Context, s *Store, pod *corev1.Pod, namespace, name string, follow bool) (T, error) {
	key := keyOf[T](namespace, name)
	return fetch(ctx, s, pod, key, func(ctx context.Context) (*T, error) {
		client := kube.For[T](s.conn).In(namespace)
		obj, err := client.Get(ctx, name)
		version := ""
		if err == nil {
			P(obj).SetManagedFields(nil)
			version = P(obj).GetResourceVersion()
		}
		if follow && !apierrors.IsForbidden(err) {
			subscribe[T, P](s, client, key, name, pod.UID, version)
		}
		return obj, err
	})
}

// subscribe notes which version a pod has read, and tells it at once if the watch is already further.
func subscribe[T any, P object[T]](s *Store, client kube.Client[T], key, name string, uid types.UID, version string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := s.watches[key]
	if w == nil {
		ctx, stop := context.WithCancel(s.ctx)
		w = &watch{seen: map[types.UID]string{}, stop: stop}
		s.watches[key] = w
		informer := kube.NewInformer(client, kube.InformerOptions[T]{FieldSelector: "metadata.name=" + name})
		informer.OnChange(func(_, cur *T) {
			s.mu.Lock()
			if w.latest = ""; cur != nil {
				w.latest = P(cur).GetResourceVersion()
			}
			var behind []types.UID
			for uid, seen := range w.seen {
				if seen != w.latest {
					behind = append(behind, uid)
				}
			}
			s.mu.Unlock()
			for _, uid := range behind {
				s.Changed(uid)
			}
		})
		go informer.Run(ctx)
	}
	if _, repeat := w.seen[uid]; !repeat && w.latest != "" && w.latest != version {
		go s.Changed(uid)
	}
	w.seen[uid] = version
}

// Token is a service account token that is bound to a pod.
type Token struct {
	Value          string
	Renew, Expires time.Time
}

// Token returns a token, the same one until four fifths of its life, or a day, have passed.
func (s *Store) Token(ctx context.Context, pod *corev1.Pod, audience string, seconds *int64) (Token, error) {
	key := fmt.Sprintf("a token of %s for %q, %d s", pod.Spec.ServiceAccountName, audience, ptr.Deref(seconds, 0))
	if last, _ := recall[Token](s, pod.UID, key); last != nil && time.Now().Before(last.Renew) {
		return *last, nil
	}
	token, err := fetch(ctx, s, pod, key, func(ctx context.Context) (*Token, error) {
		request := &authnv1.TokenRequest{Spec: authnv1.TokenRequestSpec{
			ExpirationSeconds: seconds,
			BoundObjectRef:    &authnv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
		}}
		if audience != "" {
			request.Spec.Audiences = []string{audience}
		}
		var reply authnv1.TokenRequest
		accounts := kube.For[corev1.ServiceAccount](s.conn).In(pod.Namespace)
		if err := accounts.Subresource(ctx, http.MethodPost, pod.Spec.ServiceAccountName, "token", request, &reply); err != nil {
			return nil, err
		}
		// The life is counted on our clock, which may differ from the server's.
		life := time.Duration(ptr.Deref(reply.Spec.ExpirationSeconds, 3600)) * time.Second
		return &Token{reply.Status.Token, time.Now().Add(min(life*4/5, 24*time.Hour) - rand.N(10*time.Second)), reply.Status.ExpirationTimestamp.Time}, nil
	})
	if err == nil && token.Renew.Before(time.Now()) {
		token.Renew = time.Time{} // a stand-in: the store says when to try again
	}
	return token, err
}

// Claim reads a claim and the volume that is bound to it.
func (s *Store) Claim(ctx context.Context, pod *corev1.Pod, name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
	claim, err := Get[corev1.PersistentVolumeClaim](ctx, s, pod, pod.Namespace, name, false)
	if err != nil {
		return nil, nil, err
	}
	if claim.Spec.VolumeName == "" || claim.Status.Phase != corev1.ClaimBound {
		return nil, nil, fmt.Errorf("claim %s is not bound yet", name)
	}
	pv, err := Get[corev1.PersistentVolume](ctx, s, pod, "", claim.Spec.VolumeName, false)
	if err != nil {
		return nil, nil, err
	}
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID {
		return nil, nil, fmt.Errorf("PersistentVolume %s belongs to another claim than %s", pv.Name, name)
	}
	return &claim, &pv, nil
}

// RuntimeHandler returns the handler of a pod's RuntimeClass, or "" for the runtime's default.
func (s *Store) RuntimeHandler(ctx context.Context, pod *corev1.Pod) (string, error) {
	name := ptr.Deref(pod.Spec.RuntimeClassName, "")
	if name == "" {
		return "", nil
	}
	class, err := Get[nodev1.RuntimeClass](ctx, s, pod, "", name, false)
	return class.Handler, err
}
