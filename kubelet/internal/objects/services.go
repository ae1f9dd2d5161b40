package objects

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/staging/kube"
)

func newServiceInformer(conn *kube.Conn) *kube.Informer[corev1.Service] {
	return kube.NewInformer(kube.For[corev1.Service](conn), kube.InformerOptions[corev1.Service]{
		Transform: func(s *corev1.Service) {
			*s = corev1.Service{
				ObjectMeta: metav1.ObjectMeta{Name: s.Name, Namespace: s.Namespace, UID: s.UID, ResourceVersion: s.ResourceVersion},
				Spec:       corev1.ServiceSpec{ClusterIP: s.Spec.ClusterIP, Ports: s.Spec.Ports, Selector: s.Spec.Selector},
			}
		},
	})
}

// Run follows the cluster's Services until ctx ends.
func (s *Store) Run(ctx context.Context) { s.services.Run(ctx) }

// Services returns those that a pod's containers get variables for.
func (s *Store) Services(ctx context.Context, pod *corev1.Pod) ([]*corev1.Service, error) {
	const key = "Services"
	if s.services == nil {
		return nil, nil
	}
	if !s.services.HasSynced() {
		if pod.Annotations[cri.AnnotationSource] == cri.SourceFile {
			return nil, nil // it may be the apiserver itself
		}
		if last, _ := recall[[]*corev1.Service](s, pod.UID, key); last != nil {
			return *last, nil
		}
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		if kube.WaitForSync(ctx, s.services) != nil {
			return nil, errors.New("the cluster's Services have not been listed yet")
		}
	}
	list := []*corev1.Service{}
	if api := s.services.Get(metav1.NamespaceDefault, "kubernetes"); api != nil {
		list = append(list, api)
	}
	if ptr.Deref(pod.Spec.EnableServiceLinks, true) {
		for _, service := range s.services.InNamespace(pod.Namespace) {
			if ip := service.Spec.ClusterIP; ip != "" && ip != corev1.ClusterIPNone {
				list = append(list, service)
			}
		}
	}
	if s.checkpoint != "" {
		s.remember(pod.UID, key, list)
	}
	return list, nil
}

// Selecting returns the Services that send traffic to a pod.
func (s *Store) Selecting(pod *corev1.Pod) []*corev1.Service {
	if s.services == nil {
		return nil
	}
	var list []*corev1.Service
	for _, service := range s.services.InNamespace(pod.Namespace) {
		if len(service.Spec.Selector) > 0 && labels.ValidatedSetSelector(service.Spec.Selector).Matches(labels.Set(pod.Labels)) {
			list = append(list, service)
		}
	}
	return list
}
