package manifest

import (
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/layout"
)

// staticPod is what differs between the control plane's pods.
type staticPod struct {
	name, program, image string
	cpu, memory          string
	flags                map[string]string
	volumes              []config.Volume
	annotations          map[string]string
	health               health
	extra                config.Daemon
	failsOver            bool
}

// failOver makes a daemon turn to the other apiservers when its own is away. Upstream's daemons ignore it.
var failOver = corev1.EnvVar{Name: "KERMO_APISERVERS_FILE", Value: layout.APIServers + "/list"}

type health struct {
	scheme      corev1.URIScheme
	host        string
	port        int32
	live, ready string
}

// following moves the probes to where the operator's flags make the daemon listen.
func (h health) following(args []config.Arg) health {
	for _, arg := range args {
		host, port := "", ""
		switch arg.Name {
		case "bind-address":
			host = arg.Value
		case "secure-port":
			port = arg.Value
		case "listen-metrics-urls":
			if address, err := url.Parse(arg.Value); err == nil {
				host, port = address.Hostname(), address.Port()
			}
		}
		if address := net.ParseIP(host); address != nil && !address.IsUnspecified() {
			h.host = host
		}
		if number, err := strconv.ParseUint(port, 10, 16); err == nil {
			h.port = int32(number)
		}
	}
	return h
}

func (h health) probe(path string, period, failures int32) *corev1.Probe {
	if path == "" {
		return nil
	}
	return &corev1.Probe{
		ProbeHandler:  corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Scheme: h.scheme, Host: h.host, Port: intstr.FromInt32(h.port), Path: path}},
		PeriodSeconds: period, FailureThreshold: failures, TimeoutSeconds: 15,
	}
}

func (s staticPod) pod() *corev1.Pod {
	health := s.health.following(s.extra.ExtraArgs)
	if s.failsOver {
		remembered := folder("apiservers", layout.APIServers)
		remembered.ReadOnly = false
		s.volumes, s.extra.ExtraEnvs = append(s.volumes, remembered), append([]corev1.EnvVar{failOver}, s.extra.ExtraEnvs...)
	}
	container := corev1.Container{
		Name: s.name, Image: s.image, ImagePullPolicy: corev1.PullIfNotPresent,
		Command:   append(strings.Fields(s.program), config.Flags(s.flags, s.extra.ExtraArgs)...),
		Env:       s.extra.ExtraEnvs,
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(s.cpu)}},
		// Four minutes to start, as under kubeadm, but seen within a second.
		StartupProbe:   health.probe(health.live, 1, 240),
		LivenessProbe:  health.probe(health.live, 10, 8),
		ReadinessProbe: health.probe(health.ready, 1, 3),
	}
	if s.memory != "" {
		container.Resources.Requests[corev1.ResourceMemory] = resource.MustParse(s.memory)
	}
	replaced := func(ours config.Volume) bool {
		return slices.ContainsFunc(s.extra.ExtraVolumes, func(theirs config.Volume) bool {
			return theirs.Name == ours.Name || theirs.MountPath == ours.MountPath
		})
	}
	var volumes []corev1.Volume
	for _, volume := range append(slices.DeleteFunc(slices.Clone(s.volumes), replaced), s.extra.ExtraVolumes...) {
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume.Name, MountPath: volume.MountPath, ReadOnly: volume.ReadOnly})
		volumes = append(volumes, corev1.Volume{Name: volume.Name, VolumeSource: corev1.VolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: volume.HostPath, Type: &volume.PathType},
		}})
	}
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Name: s.name, Namespace: metav1.NamespaceSystem, Annotations: s.annotations,
			Labels: map[string]string{"component": s.name, "tier": "control-plane"},
		},
		Spec: corev1.PodSpec{
			Containers: []corev1.Container{container}, Volumes: volumes, HostNetwork: true,
			PriorityClassName: "system-node-critical", Priority: new(int32(2000001000)),
			SecurityContext: &corev1.PodSecurityContext{SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}},
		},
	}
}
