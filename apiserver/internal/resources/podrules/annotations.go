package podrules

import (
	"encoding/json"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/staging/podspec"
)

// Two annotations that came before the fields of the same purpose. Each is followed by a container's name.
const (
	AppArmorPrefix = corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix
	seccompPrefix  = corev1.SeccompContainerAnnotationKeyPrefix
)

// Annotations checks the annotations that Kubernetes itself reads on a pod.
func Annotations(list check.Field, annotations map[string]string, spec *corev1.PodSpec) {
	for key, value := range annotations {
		f := list.Key(key)
		switch {
		case key == corev1.MirrorPodAnnotationKey && spec.NodeName == "":
			f.Invalid(value, "a mirror pod needs spec.nodeName")
		case key == corev1.PodDeletionCost:
			if _, err := strconv.ParseInt(value, 10, 32); err != nil || value[0] == '+' || value[0] == '0' && value != "0" {
				f.Invalid(value, "must be a 32-bit integer, with no plus sign or leading zero")
			}
		case key == corev1.TolerationsAnnotationKey && value != "":
			var tolerations []corev1.Toleration
			if err := json.Unmarshal([]byte(value), &tolerations); err != nil {
				list.Invalid(key, "must be a list of tolerations in JSON: "+err.Error())
			} else {
				Tolerations(list.At(key), tolerations)
			}
		case key == corev1.SeccompPodAnnotationKey, strings.HasPrefix(key, seccompPrefix):
			if profile := seccompFrom(value); profile == nil {
				list.At(key).Invalid(value, "must be runtime/default, unconfined or localhost/FILE")
			} else if profile.LocalhostProfile != nil {
				list.At(key).Descending(*profile.LocalhostProfile)
			}
		case strings.HasPrefix(key, AppArmorPrefix):
			if name := key[len(AppArmorPrefix):]; !hasContainer(spec, name) {
				f.Invalid(name, "the pod has no such container")
			}
			if value != "" && appArmorFrom(value) == nil {
				f.Invalid(value, "must be runtime/default, unconfined or localhost/PROFILE")
			}
		}
	}
}

func hasContainer(spec *corev1.PodSpec, name string) bool {
	for c := range podspec.Containers(spec) {
		if c.Name == name {
			return true
		}
	}
	return false
}

func appArmorFrom(annotation string) *corev1.AppArmorProfile {
	switch name, local := strings.CutPrefix(annotation, "localhost/"); {
	case local:
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	case annotation == "runtime/default":
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeRuntimeDefault}
	case annotation == "unconfined":
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined}
	}
	return nil
}

func seccompFrom(annotation string) *corev1.SeccompProfile {
	if annotation == "docker/default" {
		annotation = "runtime/default"
	}
	same := appArmorFrom(annotation)
	if same == nil {
		return nil
	}
	return &corev1.SeccompProfile{Type: corev1.SeccompProfileType(same.Type), LocalhostProfile: same.LocalhostProfile}
}

// ProfilesAgree refuses a seccomp or AppArmor annotation that contradicts the field which replaced it.
func ProfilesAgree(f check.Field, meta *metav1.ObjectMeta, spec *corev1.PodSpec) {
	if len(meta.Annotations) == 0 {
		return
	}
	const why = "disagrees with the pod's annotation"
	seccompAgrees := func(f check.Field, key string, profile *corev1.SeccompProfile) {
		if value, ok := meta.Annotations[key]; ok && profile != nil && known(string(profile.Type)) {
			if noted := seccompFrom(value); noted == nil || noted.Type != profile.Type {
				f.At("securityContext.seccompProfile.type").Forbidden(why)
			} else if profile.Type == corev1.SeccompProfileTypeLocalhost {
				f.At("securityContext.seccompProfile.localhostProfile").ForbidIf(!check.Equal(noted, profile), why)
			}
		}
	}
	seccompAgrees(f, corev1.SeccompPodAnnotationKey, spec.SecurityContext.SeccompProfile)
	eachContainer(f, spec, func(f check.Field, c *corev1.Container) {
		profile := spec.SecurityContext.AppArmorProfile
		if c.SecurityContext != nil {
			seccompAgrees(f, seccompPrefix+c.Name, c.SecurityContext.SeccompProfile)
			if c.SecurityContext.AppArmorProfile != nil {
				profile = c.SecurityContext.AppArmorProfile
			}
		}
		if value, ok := meta.Annotations[AppArmorPrefix+c.Name]; ok && profile != nil && known(string(profile.Type)) && !onWindows(spec) {
			if noted := appArmorFrom(value); noted == nil || noted.Type != profile.Type {
				f.At("securityContext.appArmorProfile.type").Forbidden(why)
			} else if profile.Type == corev1.AppArmorProfileTypeLocalhost {
				f.At("securityContext.appArmorProfile.localhostProfile").ForbidIf(!check.Equal(noted, profile), why)
			}
		}
	})
}

// known is false for a type of profile that has been refused already.
func known(kind string) bool {
	return kind == "Localhost" || kind == "RuntimeDefault" || kind == "Unconfined"
}

func onWindows(spec *corev1.PodSpec) bool { return spec.OS != nil && spec.OS.Name == corev1.Windows }

// AdoptAppArmor copies a new pod's AppArmor annotations into the fields that replaced them.
func AdoptAppArmor(pod *corev1.Pod) {
	if len(pod.Annotations) == 0 || onWindows(&pod.Spec) {
		return
	}
	for c := range podspec.Containers(&pod.Spec) {
		profile := appArmorFrom(pod.Annotations[AppArmorPrefix+c.Name])
		if profile == nil || check.Equal(profile, pod.Spec.SecurityContext.AppArmorProfile) ||
			len(check.Run(func(f check.Field) { appArmor(f, profile) }).Errors) > 0 {
			continue
		}
		check.DefaultPtr(&c.SecurityContext, corev1.SecurityContext{})
		check.DefaultPtr(&c.SecurityContext.AppArmorProfile, *profile)
	}
}
