// Package runconfig translates a pod into what the runtime is asked to run: sandbox and container
// configurations, with their environment, mounts, security settings and resources.
package runconfig

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/cgroup"
	"kermo.dev/kubelet/internal/cri"
	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/layout"
	"kermo.dev/kubelet/internal/objects"
	"kermo.dev/kubelet/internal/volume"
	"kermo.dev/staging/podspec"
)

// Builder holds the node's side of the translation.
type Builder struct {
	Dirs    layout.Dirs
	Objects *objects.Store
	Volumes *volume.Host
	Cgroups *cgroup.Tree
	Health  *cri.Health
	Events  event.Sink

	Capacity, Allocatable corev1.ResourceList
	ClusterDNS            []string
	ClusterDomain         string
	ResolvConf            string
	SeccompDefault        bool
	CPUQuota              bool
	CPUPeriod             int64
	// GroupOOMKill makes the kernel end all of a container's processes when it ends one.
	GroupOOMKill bool
}

// Sandbox returns the configuration of a pod's sandbox.
func (b *Builder) Sandbox(pod *corev1.Pod, attempt uint32) (*runtimeapi.PodSandboxConfig, error) {
	dns, err := b.dns(pod)
	if err != nil {
		return nil, err
	}
	labels := map[string]string{}
	maps.Copy(labels, pod.Labels)
	maps.Copy(labels, identity(pod))
	annotations := map[string]string{cri.AnnotationSource: cri.SourceAPI}
	maps.Copy(annotations, pod.Annotations)
	limits := b.Cgroups.Limits(pod)
	config := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID), Attempt: attempt},
		LogDirectory: b.Dirs.Logs(pod), DnsConfig: dns, Labels: labels, Annotations: annotations,
		Linux: &runtimeapi.LinuxPodSandboxConfig{
			CgroupParent: b.Cgroups.Path(pod), SecurityContext: sandboxSecurity(pod), Sysctls: map[string]string{},
			Resources: &runtimeapi.LinuxContainerResources{
				CpuShares: limits.CPUShares, CpuPeriod: limits.CPUPeriod, CpuQuota: limits.CPUQuota, MemoryLimitInBytes: limits.Memory,
			},
		},
	}
	if len(pod.Spec.Overhead) > 0 {
		config.Linux.Overhead = b.Resources(pod, &corev1.Container{Resources: corev1.ResourceRequirements{Limits: pod.Spec.Overhead}})
	}
	if !pod.Spec.HostNetwork {
		host, full := b.hostnames(pod)
		if config.Hostname = host; ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) && full != "" {
			config.Hostname = full
		}
	}
	for _, sysctl := range podSecurity(pod).Sysctls {
		config.Linux.Sysctls[SysctlName(sysctl.Name)] = sysctl.Value
	}
	for _, port := range HostPorts(pod) {
		config.PortMappings = append(config.PortMappings, &runtimeapi.PortMapping{
			Protocol:      runtimeapi.Protocol(runtimeapi.Protocol_value[string(port.Protocol)]),
			ContainerPort: port.ContainerPort, HostPort: port.HostPort, HostIp: port.HostIP,
		})
	}
	return config, nil
}

// HostPorts lists the node's ports that a pod holds for as long as it runs.
func HostPorts(pod *corev1.Pod) []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for _, c := range pod.Spec.InitContainers {
		if podspec.IsSidecar(&c) {
			ports = append(ports, c.Ports...)
		}
	}
	for _, c := range pod.Spec.Containers {
		ports = append(ports, c.Ports...)
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
}

// SysctlName spells a sysctl with dots. Where the first separator is a slash, the two swap roles.
func SysctlName(name string) string {
	if i := strings.IndexAny(name, "./"); i >= 0 && name[i] == '/' {
		return strings.NewReplacer("/", ".", ".", "/").Replace(name)
	}
	return name
}

func identity(pod *corev1.Pod) map[string]string {
	return map[string]string{cri.LabelPodName: pod.Name, cri.LabelPodNamespace: pod.Namespace, cri.LabelPodUID: string(pod.UID)}
}

// hostnames returns a pod's host name and, if it has a subdomain, its full name.
func (b *Builder) hostnames(pod *corev1.Pod) (host, full string) {
	if host = pod.Spec.Hostname; host == "" {
		host = strings.TrimRight(pod.Name[:min(len(pod.Name), 63)], "-.")
	}
	if pod.Spec.Subdomain != "" {
		full = strings.Join([]string{host, pod.Spec.Subdomain, pod.Namespace, "svc", b.ClusterDomain}, ".")
	}
	return host, full
}
