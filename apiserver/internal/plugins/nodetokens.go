package plugins

import (
	"context"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"kermo.dev/apiserver/internal/authz"
	"kermo.dev/apiserver/internal/podrefs"
	"kermo.dev/apiserver/internal/rest"
)

// checkToken lets a node have only the tokens that its pods need.
func (w nodeWrite) checkToken(ctx context.Context, request *authenticationv1.TokenRequest) error {
	ref := request.Spec.BoundObjectRef
	if ref == nil || ref.APIVersion != "v1" || ref.Kind != "Pod" || ref.Name == "" || ref.UID == "" {
		return w.refuse("may ask only for tokens that are bound to a pod by name and UID")
	}
	pod, err := rest.ClientFor[corev1.Pod](w.registry).Get(ctx, w.Namespace, ref.Name)
	if err != nil {
		return err
	}
	if pod.UID != ref.UID {
		return w.refuse("asked for a token of an earlier pod named %q", pod.Name)
	}
	if err := w.mustRun(pod); err != nil {
		return err
	}
	if len(request.Spec.Audiences) > 1 {
		return w.refuse("may ask for only one audience at a time")
	}
	var audience string
	if len(request.Spec.Audiences) == 1 {
		audience = request.Spec.Audiences[0]
	}
	if needed, err := w.needsAudience(ctx, pod, audience); needed || err != nil {
		return err
	}
	question := &authz.Attributes{ // a credential provider's audience is granted by a role
		User: w.User, Verb: "request-serviceaccounts-token-audience", ResourceRequest: true,
		APIVersion: "v1", Resource: audience, Namespace: w.Namespace, Name: w.Name,
	}
	if !w.authorizer.Allows(ctx, question) {
		return w.refuse("may not ask for the audience %q, which no volume of the pod uses", audience)
	}
	return nil
}

func (w nodeWrite) needsAudience(ctx context.Context, pod *corev1.Pod, audience string) (bool, error) {
	if slices.ContainsFunc(tokenProjections(pod), func(t *corev1.ServiceAccountTokenProjection) bool { return t.Audience == audience }) {
		return true, nil
	}
	drivers, err := w.driversOf(ctx, pod)
	for _, name := range drivers {
		driver, err := rest.ClientFor[storagev1.CSIDriver](w.registry).Get(ctx, "", name)
		if apierrors.IsNotFound(err) {
			continue
		} else if err != nil {
			return false, err
		}
		if slices.ContainsFunc(driver.Spec.TokenRequests, func(t storagev1.TokenRequest) bool { return t.Audience == audience }) {
			return true, nil
		}
	}
	return false, err
}

func (w nodeWrite) driversOf(ctx context.Context, pod *corev1.Pod) (drivers []string, _ error) {
	for _, volume := range pod.Spec.Volumes {
		if volume.CSI != nil {
			drivers = append(drivers, volume.CSI.Driver)
		}
	}
	for _, ref := range podrefs.OfPod(pod) {
		if ref.Resource != podrefs.VolumeClaims {
			continue
		}
		var volume *corev1.PersistentVolume
		claim, err := rest.ClientFor[corev1.PersistentVolumeClaim](w.registry).Get(ctx, ref.Namespace, ref.Name)
		if err == nil && claim.Spec.VolumeName != "" {
			volume, err = rest.ClientFor[corev1.PersistentVolume](w.registry).Get(ctx, "", claim.Spec.VolumeName)
		}
		if err != nil && !apierrors.IsNotFound(err) {
			return nil, err
		}
		if volume != nil && volume.Spec.CSI != nil {
			drivers = append(drivers, volume.Spec.CSI.Driver)
		}
	}
	return drivers, nil
}
