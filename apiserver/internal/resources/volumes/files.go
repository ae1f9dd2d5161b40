package volumes

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/check"
)

func fileMode(f check.Field, mode *int32) {
	if mode != nil && (*mode < 0 || *mode > 0o777) {
		f.Invalid(*mode, "must be from 0 to 0777 (511 in JSON, which has no octal numbers)")
	}
}

// filePath checks where a file goes. The kubelet keeps names that start with ".." for its atomic swaps.
func filePath(f check.Field, path string) {
	if !f.Need(path) {
		return
	}
	f.Descending(path)
	if strings.HasPrefix(path, "..") && !strings.HasPrefix(path, "../") {
		f.Invalid(path, `must not start with ".."`)
	}
}

func keyFiles(f check.Field, items []corev1.KeyToPath) {
	for f, item := range check.Each(f.At("items"), items) {
		f.At("key").Need(item.Key)
		filePath(f.At("path"), item.Path)
		fileMode(f.At("mode"), item.Mode)
	}
}

// downwardFiles reports at the volume, not at the item, as upstream does.
func downwardFiles(f check.Field, items []corev1.DownwardAPIVolumeFile) {
	for _, item := range items {
		filePath(f.At("path"), item.Path)
		switch {
		case item.FieldRef != nil:
			FieldRef(f.At("fieldRef"), item.FieldRef, "metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid")
			if item.ResourceFieldRef != nil {
				f.Invalid("resource", "an item takes fieldRef or resourceFieldRef, not both")
			}
		case item.ResourceFieldRef == nil:
			f.Required("an item needs fieldRef or resourceFieldRef")
		case f.At("resourceFieldRef.containerName").Need(item.ResourceFieldRef.ContainerName):
			ResourceRef(f.At("resourceFieldRef"), item.ResourceFieldRef)
		}
		fileMode(f.At("mode"), item.Mode)
	}
}

var downwardFields = []string{
	"metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid",
	"spec.nodeName", "spec.restartPolicy", "spec.serviceAccountName", "spec.schedulerName",
	"status.phase", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs",
}

// FieldRef checks a reference to a field of the pod, which is one of allowed, or one label or annotation.
func FieldRef(f check.Field, ref *corev1.ObjectFieldSelector, allowed ...string) {
	at, path := f.At("fieldPath"), ref.FieldPath
	if !f.At("apiVersion").Need(ref.APIVersion) || !at.Need(path) {
		return
	}
	if path == "spec.host" { // the first name of spec.nodeName
		path = "spec.nodeName"
	}
	name, key, opened := strings.Cut(path, "['")
	key, closed := strings.CutSuffix(key, "']")
	switch {
	case ref.APIVersion != "v1":
		at.Invalidf(path, "pods have no version %q", ref.APIVersion)
	case opened && closed && name == "metadata.labels":
		f.Is(key, check.QualifiedName)
	case opened && closed && name == "metadata.annotations":
		f.Is(strings.ToLower(key), check.QualifiedName)
	case !slices.Contains(downwardFields, path):
		at.Invalid(path, "is not a field that a pod can read about itself")
	default:
		check.OneOf(at, path, allowed...)
	}
}

// ResourceRef checks a reference to a container's request or limit.
func ResourceRef(f check.Field, ref *corev1.ResourceFieldSelector) {
	if !f.At("resource").Need(ref.Resource) {
		return
	}
	if !strings.HasPrefix(ref.Resource, "limits.hugepages-") && !strings.HasPrefix(ref.Resource, "requests.hugepages-") &&
		!check.OneOf(f.At("resource"), ref.Resource, "limits.cpu", "limits.ephemeral-storage", "limits.memory",
			"requests.cpu", "requests.ephemeral-storage", "requests.memory") {
		return
	}
	divisors := []string{"1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"}
	if strings.HasSuffix(ref.Resource, ".cpu") {
		divisors = []string{"1m", "1"}
	}
	if divisor := ref.Divisor; !divisor.IsZero() && !slices.Contains(divisors, divisor.String()) {
		f.At("divisor").Invalid(ref.Resource, "the divisor must be one of "+strings.Join(divisors, ", "))
	}
}

func projected(volume check.Field, v *corev1.ProjectedVolumeSource) {
	fileMode(volume.At("defaultMode"), v.DefaultMode)
	var paths check.Seen[string]
	claim := func(source, path string) {
		if path != "" && paths.Again(path) {
			volume.Invalidf(source, "two files have the path %q", path)
		}
	}
	keys := func(f check.Field, name string, items []corev1.KeyToPath) {
		f.At("name").Need(name)
		keyFiles(f, items)
		for _, item := range items {
			claim(name, item.Path)
		}
	}
	for f, s := range check.Each(volume.At("sources"), v.Sources) {
		if s.Secret != nil {
			keys(f.At("secret"), s.Secret.Name, s.Secret.Items)
		}
		if s.ConfigMap != nil {
			keys(f.At("configMap"), s.ConfigMap.Name, s.ConfigMap.Items)
		}
		if s.DownwardAPI != nil {
			downwardFiles(f.At("downwardAPI"), s.DownwardAPI.Items)
			for _, item := range s.DownwardAPI.Items {
				claim(item.Path, item.Path)
			}
		}
		if token := s.ServiceAccountToken; token != nil {
			check.MaybeBetween(f.At("serviceAccountToken.expirationSeconds"), token.ExpirationSeconds, 600, 1<<32)
			filePath(volume.At("path"), token.Path)
		}
		f.ForbidIf(check.Count(s.Secret != nil, s.ConfigMap != nil, s.DownwardAPI != nil, s.ServiceAccountToken != nil,
			s.ClusterTrustBundle != nil, s.PodCertificate != nil) > 1, "a source has one type only")
	}
}
