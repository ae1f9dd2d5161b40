package static

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/podspec"
)

// parse turns a manifest into the pod that this node runs for it.
func parse(file string, data []byte, node string) (pod *corev1.Pod, warnings []error, err error) {
	docs, err := configfile.Parse(file, data)
	switch {
	case err != nil:
		return nil, nil, err
	case len(docs) == 0:
		return nil, nil, fmt.Errorf("%s is empty", file)
	case len(docs) > 1:
		return nil, nil, docs[1].Problem("", "a manifest holds one pod: move this document to a file of its own")
	}
	doc := docs[0]
	if doc.APIVersion != "v1" || doc.Kind != "Pod" {
		return nil, nil, doc.Problem("kind", "want a Pod of apiVersion v1, not %q of %q", doc.Kind, doc.APIVersion)
	}
	pod = &corev1.Pod{}
	if warnings, err = doc.Decode(pod); err != nil {
		return nil, nil, err
	}
	if pod.UID, err = identify(doc.JSON, node); err != nil {
		return nil, nil, err
	}
	pod.Namespace, pod.Status = cmp.Or(pod.Namespace, metav1.NamespaceDefault), corev1.PodStatus{}
	podspec.Default(pod)
	if err := validate(doc, pod); err != nil {
		return nil, nil, err
	}
	pod.Name, pod.Spec.NodeName = pod.Name+"-"+node, node
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, cri.AnnotationSource, cri.SourceFile)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, cri.AnnotationConfigHash, string(pod.UID))
	// Evicting the mirror of a static pod would achieve nothing.
	if stay := (corev1.Toleration{Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute}); !slices.Contains(pod.Spec.Tolerations, stay) {
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, stay)
	}
	return pod, append(warnings, impossiblePorts(doc, pod)...), nil
}

// impossiblePorts only warns, since the containers run all the same.
func impossiblePorts(doc *configfile.Document, pod *corev1.Pod) (warnings []error) {
	for kind, list := range map[string][]corev1.Container{"initContainers": pod.Spec.InitContainers, "containers": pod.Spec.Containers} {
		for i, c := range list {
			for j, port := range c.Ports {
				if port.ContainerPort < 1 || port.ContainerPort > 65535 {
					warnings = append(warnings, doc.Problem(fmt.Sprintf("spec.%s[%d].ports[%d].containerPort", kind, i, j), "must be a number from 1 to 65535"))
				}
			}
		}
	}
	return warnings
}

// identify derives a UID from what the manifest says, not from how it is written or from our
// types and defaults: neither reformatting the file nor a new kubelet restarts the pod.
func identify(manifest []byte, node string) (types.UID, error) {
	var content any
	if err := json.Unmarshal(manifest, &content); err != nil {
		return "", err
	}
	canonical, err := json.Marshal([]any{node, content})
	sum := sha256.Sum256(canonical)
	return types.UID(hex.EncodeToString(sum[:16])), err
}

// validate checks what would otherwise fail obscurely or reach outside the pod's folders.
func validate(doc *configfile.Document, pod *corev1.Pod) error {
	var errs []error
	refuse := func(field, format string, args ...any) { errs = append(errs, doc.Problem(field, format, args...)) }
	name := func(field, value string, rule func(string) []string) {
		if causes := rule(value); len(causes) > 0 {
			refuse(field, "%q is not a valid name: %s", value, causes[0])
		}
	}
	const noAPI = "a static pod must start without the API, and so cannot refer to its objects"
	name("metadata.name", pod.Name, validation.IsDNS1123Subdomain)
	name("metadata.namespace", pod.Namespace, validation.IsDNS1123Label)
	if len(pod.Spec.Containers) == 0 {
		refuse("spec.containers", "a pod needs a container")
	}
	if !slices.Contains([]corev1.RestartPolicy{corev1.RestartPolicyAlways, corev1.RestartPolicyOnFailure, corev1.RestartPolicyNever}, pod.Spec.RestartPolicy) {
		refuse("spec.restartPolicy", "must be Always, OnFailure or Never")
	}
	if pod.Spec.ServiceAccountName != "" || len(pod.Spec.ImagePullSecrets) > 0 {
		refuse("spec", "serviceAccountName and imagePullSecrets: %s", noAPI)
	}
	volumes, containers := map[string]bool{}, map[string]bool{}
	for i, v := range pod.Spec.Volumes {
		field := fmt.Sprintf("spec.volumes[%d]", i)
		name(field+".name", v.Name, validation.IsDNS1123Label)
		if volumes[v.Name] = true; v.ConfigMap != nil || v.Secret != nil || v.PersistentVolumeClaim != nil || v.Ephemeral != nil {
			refuse(field, "%s", noAPI)
		}
	}
	for kind, list := range map[string][]corev1.Container{"initContainers": pod.Spec.InitContainers, "containers": pod.Spec.Containers} {
		for i, c := range list {
			field := fmt.Sprintf("spec.%s[%d]", kind, i)
			if name(field+".name", c.Name, validation.IsDNS1123Label); containers[c.Name] {
				refuse(field+".name", "two containers are named %q", c.Name)
			}
			if containers[c.Name] = true; strings.TrimSpace(c.Image) == "" {
				refuse(field+".image", "a container needs an image")
			}
			for j, mount := range c.VolumeMounts {
				if !volumes[mount.Name] {
					refuse(fmt.Sprintf("%s.volumeMounts[%d].name", field, j), "there is no volume %q", mount.Name)
				}
			}
			if len(c.EnvFrom) > 0 || slices.ContainsFunc(c.Env, func(v corev1.EnvVar) bool {
				return v.ValueFrom != nil && (v.ValueFrom.ConfigMapKeyRef != nil || v.ValueFrom.SecretKeyRef != nil)
			}) {
				refuse(field+".env", "%s", noAPI)
			}
		}
	}
	return errors.Join(errs...)
}
