package plugins

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/rest"
)

// classOfClaim returns the claim's storage class, and whether it has chosen one, be it the empty one.
func classOfClaim(claim *corev1.PersistentVolumeClaim) (string, bool) {
	if class, ok := claim.Annotations[corev1.BetaStorageClassAnnotation]; ok {
		return class, true
	}
	if class := claim.Spec.StorageClassName; class != nil {
		return *class, true
	}
	return "", false
}

// defaultClass returns the name of the newest class that has one of the annotations set to true, or nil.
func defaultClass[P metav1.Object](classes []P, annotations ...string) (name *string) {
	var newest metav1.Time
	for _, class := range classes { // sorted, so a tie goes to the first name
		marked := slices.ContainsFunc(annotations, func(key string) bool { return class.GetAnnotations()[key] == "true" })
		if created := class.GetCreationTimestamp(); marked && (name == nil || newest.Before(&created)) {
			name, newest = new(class.GetName()), created
		}
	}
	return name
}

func defaultStorageClass(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: onCreate(func(ctx context.Context, _ *admission.Request, claim *corev1.PersistentVolumeClaim) error {
		if _, chosen := classOfClaim(claim); chosen {
			return nil
		}
		classes, err := rest.ClientFor[storagev1.StorageClass](env.registry).List(ctx, "", nil)
		claim.Spec.StorageClassName = defaultClass(classes, "storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class")
		return err
	})}, nil
}

var protectionFinalizers = map[string]string{
	"persistentvolumeclaims":                 "kubernetes.io/pvc-protection",
	"persistentvolumes":                      "kubernetes.io/pv-protection",
	"volumeattributesclasses.storage.k8s.io": "kubernetes.io/vac-protection",
}

// storageProtection adds the finalizers that keep storage from being deleted while it is in use.
func storageProtection(*environment) (admission.Plugin, error) {
	return admission.Plugin{Mutate: func(_ context.Context, r *admission.Request) error {
		if r.Operation != admission.Create {
			return nil
		}
		if finalizer, ok := protectionFinalizers[r.Resource.GroupResource().String()]; ok {
			if obj := r.Object.(metav1.Object); !slices.Contains(obj.GetFinalizers(), finalizer) {
				obj.SetFinalizers(append(obj.GetFinalizers(), finalizer))
			}
		}
		return nil
	}}, nil
}

// claimResize lets a claim grow only if its volume can.
func claimResize(env *environment) (admission.Plugin, error) {
	return admission.Plugin{Validate: on(func(ctx context.Context, r *admission.Request, claim, old *corev1.PersistentVolumeClaim) error {
		if old == nil || claim.Spec.Resources.Requests.Storage().Cmp(*old.Spec.Resources.Requests.Storage()) <= 0 {
			return nil
		}
		if old.Status.Phase != corev1.ClaimBound {
			return forbidden(r, "only a bound claim can grow")
		}
		name, _ := classOfClaim(old)
		class, err := find(ctx, rest.MirrorOf[storagev1.StorageClass](env.registry), "", name)
		if err == nil && (class == nil || class.AllowVolumeExpansion == nil || !*class.AllowVolumeExpansion) {
			return forbidden(r, "the claim cannot grow: its storage class %q does not set allowVolumeExpansion", name)
		}
		return err
	})}, nil
}
