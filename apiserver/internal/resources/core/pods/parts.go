package pods

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/podrules"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/staging/podspec"
)

// takeBack makes pod the old one again, and returns the spec that the client sent.
func takeBack(pod, old *corev1.Pod) corev1.PodSpec {
	sent := pod.Spec
	metav1.ResetObjectMetaForStatus(pod, old)
	pod.Spec, pod.Status = *old.Spec.DeepCopy(), old.Status
	return sent
}

// unless applies rules, unless closed gives a reason why the subresource is not for this pod at all.
func unless(closed func(*corev1.Pod) string, rules declare.Rules[corev1.Pod]) func(*rest.Call, *corev1.Pod, *corev1.Pod) field.ErrorList {
	return func(c *rest.Call, pod, old *corev1.Pod) field.ErrorList {
		if why := closed(old); why != "" {
			return field.ErrorList{field.Forbidden(field.NewPath(""), why)}
		}
		return rules.Validate(c, pod, old)
	}
}

func fixedContainers(pod *corev1.Pod) string {
	if podrules.IsMirror(&pod.ObjectMeta) {
		return "a static pod cannot have ephemeral containers"
	}
	return ""
}

func fixedSize(pod *corev1.Pod) string {
	switch {
	case podrules.IsMirror(&pod.ObjectMeta):
		return "a static pod cannot be resized"
	case pod.Spec.OS != nil && pod.Spec.OS.Name == corev1.Windows:
		return "a Windows pod cannot be resized"
	case pod.Spec.Resources != nil:
		return "a pod with pod-level resources cannot be resized"
	}
	return ""
}

func prepareEphemeral(c *rest.Call, pod, old *corev1.Pod) {
	sent := takeBack(pod, old)
	pod.Spec.EphemeralContainers = sent.EphemeralContainers
	gates.Drop(c, pod, old)
}

func checkEphemeral(f check.Field, pod, old *corev1.Pod) {
	for _, was := range old.Spec.EphemeralContainers {
		if !slices.ContainsFunc(pod.Spec.EphemeralContainers, func(c corev1.EphemeralContainer) bool { return check.Equal(c, was) }) {
			f.At("spec.ephemeralContainers").Forbidden("the container " + was.Name + " cannot be changed or removed")
		}
	}
}

func prepareResize(_ *rest.Call, pod, old *corev1.Pod) {
	sent := takeBack(pod, old)
	take := func(containers *[]corev1.Container, sent []corev1.Container) {
		if len(sent) != len(*containers) {
			*containers = sent // for checkResize to refuse
			return
		}
		for i := range sent {
			c := &(*containers)[i]
			c.Name, c.Resources, c.ResizePolicy = sent[i].Name, sent[i].Resources, sent[i].ResizePolicy
		}
	}
	take(&pod.Spec.Containers, sent.Containers)
	take(&pod.Spec.InitContainers, sent.InitContainers)
}

func checkResize(f check.Field, pod, old *corev1.Pod) {
	f = f.At("spec")
	if class := podspec.QOSClass(pod); class != podspec.QOSClass(old) {
		f.Invalid(class, "a resize cannot change the pod's QoS class")
	}
	if i := slices.IndexFunc(old.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Running != nil }); i >= 0 {
		f.ForbidIf(old.Status.ContainerStatuses[i].Resources == nil, "the pod's kubelet does not support resizing")
	}
	resized(f, "containers", pod.Spec.Containers, old.Spec.Containers)
	resized(f, "initContainers", pod.Spec.InitContainers, old.Spec.InitContainers)
}

func resized(spec check.Field, list string, containers, old []corev1.Container) {
	if !sameLength(spec.At(list), containers, old) {
		return
	}
	for i := range containers {
		f, c, was := spec.At(list).Index(i), &containers[i], &old[i]
		switch {
		case c.Name != was.Name:
			f.At("name").Forbidden("a resize cannot rename or reorder containers")
		case list == "initContainers" && !podspec.IsSidecar(c):
			spec.ForbidIf(!check.Equal(c, was), "of the init containers only sidecars can be resized")
		default:
			f.At("resources.requests").ForbidIf(lacksAny(c.Resources.Requests, was.Resources.Requests), "a request cannot be removed")
			f.At("resources.limits").ForbidIf(lacksAny(c.Resources.Limits, was.Resources.Limits), "a limit cannot be removed")
			spec.ForbidIf(!check.Equal(fixedResources(c.Resources), fixedResources(was.Resources)) || !check.Equal(c.ResizePolicy, was.ResizePolicy),
				"only the amounts of cpu and memory can change")
		}
	}
}

func lacksAny(list, old corev1.ResourceList) bool {
	for name := range old {
		if _, kept := list[name]; !kept {
			return true
		}
	}
	return false
}

func fixedResources(r corev1.ResourceRequirements) corev1.ResourceRequirements {
	r.Limits, r.Requests = maps.Clone(r.Limits), maps.Clone(r.Requests)
	for _, list := range [...]corev1.ResourceList{r.Limits, r.Requests} {
		delete(list, corev1.ResourceCPU)
		delete(list, corev1.ResourceMemory)
	}
	return r
}
