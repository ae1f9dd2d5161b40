package plugins

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

var permanentNamespaces = []string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic}

// namespaceLifecycle keeps new objects out of namespaces that are missing or on their way out.
func namespaceLifecycle(env *environment) (admission.Plugin, error) {
	namespaces := rest.MirrorOf[corev1.Namespace](env.registry)
	return admission.Plugin{Mutate: func(ctx context.Context, r *admission.Request) error {
		if isNamespace(r) && r.Operation == admission.Delete && slices.Contains(permanentNamespaces, r.Name) {
			return forbidden(r, "the cluster needs this namespace, so it cannot be deleted")
		}
		namespace, err := namespaceOf(ctx, namespaces, r)
		if namespace == nil || r.Operation != admission.Create || namespace.Status.Phase != corev1.NamespaceTerminating {
			return err
		}
		// It may be gone already, or have been made again.
		if err := namespaces.CatchUp(ctx); err != nil {
			return err
		}
		if namespace, err = namespaceOf(ctx, namespaces, r); err != nil || namespace.Status.Phase != corev1.NamespaceTerminating {
			return err
		}
		// Controllers know this refusal by its cause, and scripts by its last words.
		refusal := forbidden(r, "unable to create new content in namespace %s because it is being terminated", r.Namespace)
		refusal.ErrStatus.Details.Causes = []metav1.StatusCause{{
			Type: corev1.NamespaceTerminatingCause, Field: "metadata.namespace", Message: "namespace " + r.Namespace + " is being terminated",
		}}
		return refusal
	}}, nil
}

func namespaceExists(env *environment) (admission.Plugin, error) {
	namespaces := rest.MirrorOf[corev1.Namespace](env.registry)
	return admission.Plugin{Validate: func(ctx context.Context, r *admission.Request) error {
		_, err := namespaceOf(ctx, namespaces, r)
		return err
	}}, nil
}

func isNamespace(r *admission.Request) bool {
	return r.Resource.Resource == "namespaces" && r.Resource.Group == ""
}

// namespaceOf returns the namespace that a request needs to exist, or nil if it needs none. An access
// review does not, or its answer would tell which namespaces there are.
func namespaceOf(ctx context.Context, namespaces *rest.Mirror[corev1.Namespace], r *admission.Request) (*corev1.Namespace, error) {
	if r.Namespace == "" || isNamespace(r) || r.Operation == admission.Delete || r.Resource.Group == "authorization.k8s.io" {
		return nil, nil
	}
	namespace, err := find(ctx, namespaces, "", r.Namespace)
	if namespace == nil && err == nil {
		err = apierrors.NewNotFound(corev1.Resource("namespaces"), r.Namespace)
	}
	return namespace, err
}
