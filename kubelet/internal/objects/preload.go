package objects

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/staging/podspec"
)

// Preload completes a pod's checkpoint with what is otherwise read only when a sandbox or container
// starts. The pod may have been adopted, or lose its power before its last container's turn.
func (s *Store) Preload(ctx context.Context, pod *corev1.Pod) error {
	if s.checkpoint == "" || s.conn == nil {
		return nil
	}
	var configMaps, secrets, classes []string
	if name := pod.Spec.RuntimeClassName; name != nil && *name != "" {
		classes = append(classes, *name)
	}
	for _, ref := range pod.Spec.ImagePullSecrets {
		if ref.Name != "" {
			secrets = append(secrets, ref.Name)
		}
	}
	for c := range podspec.Containers(&pod.Spec) {
		for _, from := range c.EnvFrom {
			if ref := from.ConfigMapRef; ref != nil {
				configMaps = append(configMaps, ref.Name)
			} else if ref := from.SecretRef; ref != nil {
				secrets = append(secrets, ref.Name)
			}
		}
		for _, v := range c.Env {
			switch from := v.ValueFrom; {
			case from == nil:
			case from.ConfigMapKeyRef != nil:
				configMaps = append(configMaps, from.ConfigMapKeyRef.Name)
			case from.SecretKeyRef != nil:
				secrets = append(secrets, from.SecretKeyRef.Name)
			}
		}
	}
	if err := preload[corev1.ConfigMap](ctx, s, pod, pod.Namespace, configMaps); err != nil {
		return err
	}
	if err := preload[corev1.Secret](ctx, s, pod, pod.Namespace, secrets); err != nil {
		return err
	}
	if err := preload[nodev1.RuntimeClass](ctx, s, pod, "", classes); err != nil {
		return err
	}
	_, err := s.Services(ctx, pod)
	return err
}

// preload asks only for what has no answer yet. That an object is missing is an answer.
func preload[T any, P object[T]](ctx context.Context, s *Store, pod *corev1.Pod, namespace string, names []string) error {
	for _, name := range names {
		if _, known := recall[T](s, pod.UID, keyOf[T](namespace, name)); known {
			continue
		}
		if _, err := Get[T, P](ctx, s, pod, namespace, name, false); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return nil
}
