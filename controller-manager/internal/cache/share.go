package cache

import (
	"maps"
	"reflect"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/controller-manager/internal/api"
)

// Share lets a trimmed pod that is not yet cached use the parts that another has too, in place of its
// own copies. The pods of one owner differ in little, and pods are most of the memory.
func Share(obj, other api.Object) {
	pod, _ := obj.(*corev1.Pod)
	like, _ := other.(*corev1.Pod)
	if pod == nil || like == nil {
		return
	}
	if maps.Equal(pod.Labels, like.Labels) {
		pod.Labels = like.Labels
	}
	share(&pod.OwnerReferences, &like.OwnerReferences)
	share(&pod.Spec.InitContainers, &like.Spec.InitContainers)
	share(&pod.Spec.Containers, &like.Spec.Containers)
	share(&pod.Spec.Tolerations, &like.Spec.Tolerations)
	share(&pod.Spec.Affinity, &like.Spec.Affinity)
}

func share[T any](own, other *T) {
	if reflect.DeepEqual(own, other) {
		*own = *other
	}
}

// relative returns the cached version of an object, or else an object of the same owner, or nil.
func (s *Store) relative(obj api.Object) api.Object {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if before := s.objects[obj.GetNamespace()][obj.GetName()]; before != nil {
		return before
	}
	for _, owner := range obj.GetOwnerReferences() {
		for sibling := range s.indexes[ownerIndex].objects[string(owner.UID)] {
			return sibling
		}
	}
	return nil
}
