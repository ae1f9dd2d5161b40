package podspec

import (
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func cpuAndMemory(cpu, memory string) corev1.ResourceList {
	return corev1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse(memory)}
}

func TestOnlyLatestImagesAreAlwaysPulled(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for image, always := range map[string]bool{
		"web": true, "web:latest": true, "host:5000/team/web": true, "web:latest" + digest: true,
		"web:1": false, "host:5000/web:1": false, "web" + digest: false, "": false, "Web": false, "a b": false,
	} {
		if got := pullPolicyFor(image); (got == corev1.PullAlways) != always {
			t.Errorf("image %q gets pull policy %s", image, got)
		}
	}
}

func TestPodsGetDefaultsThatTemplatesDoNot(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{HostNetwork: true, Containers: []corev1.Container{{
		Ports:     []corev1.ContainerPort{{ContainerPort: 80}},
		Resources: corev1.ResourceRequirements{Limits: cpuAndMemory("0.0001", "1Gi")},
	}}}}
	template := corev1.PodTemplateSpec{Spec: *pod.Spec.DeepCopy()}
	Default(pod)
	DefaultTemplate(&template)

	if c := pod.Spec.Containers[0]; c.Ports[0].HostPort != 80 || c.Resources.Requests.Cpu().String() != "1m" {
		t.Errorf("the pod has host port %d and requests %v, want 80 and 1m of CPU", c.Ports[0].HostPort, c.Resources.Requests)
	}
	if c := template.Spec.Containers[0]; c.Ports[0].HostPort != 0 || c.Resources.Requests != nil {
		t.Errorf("the template has host port %d and requests %v, want neither", c.Ports[0].HostPort, c.Resources.Requests)
	}
	again := pod.DeepCopy()
	Default(again)
	if !reflect.DeepEqual(pod, again) {
		t.Errorf("defaulting twice changed the pod from %v to %v", pod, again)
	}
}

func TestQOSClassFollowsRequestsAndLimits(t *testing.T) {
	for want, resources := range map[corev1.PodQOSClass]corev1.ResourceRequirements{
		corev1.PodQOSBestEffort: {Requests: cpuAndMemory("0", "0")},
		corev1.PodQOSBurstable:  {Requests: cpuAndMemory("1", "1Gi"), Limits: cpuAndMemory("2", "1Gi")},
		corev1.PodQOSGuaranteed: {Limits: cpuAndMemory("1", "1Gi")},
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Resources: resources}}}}
		Default(pod)
		if got := QOSClass(pod); got != want {
			t.Errorf("%v is %s, want %s", resources, got, want)
		}
	}
}
