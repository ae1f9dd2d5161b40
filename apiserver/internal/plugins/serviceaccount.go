package plugins

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/rand"

	"kermo.dev/apiserver/internal/admission"
	"kermo.dev/apiserver/internal/authn"
	"kermo.dev/apiserver/internal/podrefs"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

const (
	defaultAccount    = "default"
	tokenVolumePrefix = "kube-api-access-"
	tokenMountPath    = "/var/run/secrets/kubernetes.io/serviceaccount"
	onlyListedSecrets = "kubernetes.io/enforce-mountable-secrets"

	// A new namespace gets its default account from a controller, a moment later.
	defaultAccountWait = 2 * time.Second
)

type accounts struct {
	mirror *rest.Mirror[corev1.ServiceAccount]
}

// serviceAccount gives each pod a service account that exists, with its token and its pull secrets.
func serviceAccount(env *environment) (admission.Plugin, error) {
	a := accounts{rest.MirrorOf[corev1.ServiceAccount](env.registry)}
	return admission.Plugin{Mutate: onCreate(a.mutate), Validate: on(a.validate)}, nil
}

func isMirrorPod(pod *corev1.Pod) bool {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return mirror
}

func (a accounts) of(ctx context.Context, r *admission.Request, pod *corev1.Pod) (*corev1.ServiceAccount, error) {
	name := pod.Spec.ServiceAccountName
	for start := time.Now(); ; time.Sleep(25 * time.Millisecond) {
		if account, err := find(ctx, a.mirror, r.Namespace, name); account != nil || err != nil {
			return account, err
		}
		if name != defaultAccount || time.Since(start) > defaultAccountWait {
			return nil, forbidden(r, "error looking up service account %s/%s: serviceaccount %q not found", r.Namespace, name, name)
		}
	}
}

func (a accounts) mutate(ctx context.Context, r *admission.Request, pod *corev1.Pod) error {
	if isMirrorPod(pod) { // it must stay a true copy of its file
		return nil
	}
	if pod.Spec.ServiceAccountName == "" {
		pod.Spec.ServiceAccountName, pod.Spec.DeprecatedServiceAccount = defaultAccount, defaultAccount
	}
	account, err := a.of(ctx, r, pod)
	if err != nil {
		return err
	}
	automount := pod.Spec.AutomountServiceAccountToken
	if automount == nil {
		automount = account.AutomountServiceAccountToken
	}
	if automount == nil || *automount {
		mountToken(&pod.Spec)
	}
	if len(pod.Spec.ImagePullSecrets) == 0 {
		pod.Spec.ImagePullSecrets = slices.Clone(account.ImagePullSecrets)
	}
	return nil
}

func mountToken(spec *corev1.PodSpec) {
	name := tokenVolumePrefix + rand.String(5)
	existing := slices.IndexFunc(spec.Volumes, func(v corev1.Volume) bool { return strings.HasPrefix(v.Name, tokenVolumePrefix) })
	if existing >= 0 {
		name = spec.Volumes[existing].Name
	}
	mounted := false
	for container := range podspec.Containers(spec) {
		if !slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.MountPath == tokenMountPath }) {
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: name, ReadOnly: true, MountPath: tokenMountPath})
			mounted = true
		}
	}
	if mounted && existing < 0 {
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{Projected: tokenVolume()}})
	}
}

func tokenVolume() *corev1.ProjectedVolumeSource {
	return &corev1.ProjectedVolumeSource{
		DefaultMode: new(corev1.ProjectedVolumeSourceDefaultMode),
		Sources: []corev1.VolumeProjection{
			{ServiceAccountToken: &corev1.ServiceAccountTokenProjection{Path: "token", ExpirationSeconds: new(int64(authn.InjectedTokenSeconds))}},
			{ConfigMap: &corev1.ConfigMapProjection{
				LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"},
				Items:                []corev1.KeyToPath{{Key: "ca.crt", Path: "ca.crt"}},
			}},
			{DownwardAPI: &corev1.DownwardAPIProjection{Items: []corev1.DownwardAPIVolumeFile{
				{Path: "namespace", FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.namespace"}},
			}}},
		},
	}
}

func (a accounts) validate(ctx context.Context, r *admission.Request, pod, old *corev1.Pod) error {
	if old != nil && r.Subresource != "ephemeralcontainers" {
		return nil
	}
	if isMirrorPod(pod) {
		usesSecret := slices.ContainsFunc(podrefs.OfPod(pod), func(ref podrefs.Ref) bool { return ref.Resource == podrefs.Secrets })
		if pod.Spec.ServiceAccountName != "" || usesSecret || len(tokenProjections(pod)) > 0 {
			return forbidden(r, "a mirror pod cannot use a service account, a token or a Secret")
		}
		return nil
	}
	account, err := a.of(ctx, r, pod)
	if err != nil {
		return err
	}
	if enforced, _ := strconv.ParseBool(account.Annotations[onlyListedSecrets]); !enforced {
		return nil
	}
	for _, secret := range pod.Spec.ImagePullSecrets {
		if !slices.Contains(account.ImagePullSecrets, secret) {
			return forbidden(r, "the service account %s does not list the pull secret %q", account.Name, secret.Name)
		}
	}
	mounting := *pod
	mounting.Spec.ImagePullSecrets = nil
	for _, ref := range podrefs.OfPod(&mounting) {
		listed := slices.ContainsFunc(account.Secrets, func(secret corev1.ObjectReference) bool { return secret.Name == ref.Name })
		if ref.Resource == podrefs.Secrets && !listed {
			return forbidden(r, "the service account %s does not list the Secret %q", account.Name, ref.Name)
		}
	}
	return nil
}

func tokenProjections(pod *corev1.Pod) (tokens []*corev1.ServiceAccountTokenProjection) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ServiceAccountToken != nil {
				tokens = append(tokens, source.ServiceAccountToken)
			}
		}
	}
	return tokens
}
