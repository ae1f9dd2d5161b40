package podrules

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/staging/podspec"
)

// Gates are the features of a pod's spec that are off.
var Gates = gate.Off[corev1.PodSpec]{
	{Name: "HostnameOverride", Fields: "hostnameOverride", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		gate.Value(s, &spec.HostnameOverride)
	}},
	{Name: "ContainerRestartRules", Fields: "a container's restartPolicyRules, and its restartPolicy unless it is a sidecar", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		inits := len(spec.InitContainers)
		for c := range podspec.Containers(spec) {
			gate.List(s, &c.RestartPolicyRules)
			if inits--; inits < 0 || !podspec.IsSidecar(c) {
				gate.Value(s, &c.RestartPolicy)
			}
		}
	}},
	{Name: "ContainerStopSignals", Fields: "lifecycle.stopSignal", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		for c := range podspec.Containers(spec) {
			if l := c.Lifecycle; l != nil && s.Found(l.StopSignal != nil) {
				if l.StopSignal = nil; *l == (corev1.Lifecycle{}) {
					c.Lifecycle = nil
				}
			}
		}
	}},
	{Name: "EnvFiles", Fields: "valueFrom.fileKeyRef", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		for c := range podspec.Containers(spec) {
			for i := range c.Env {
				if from := c.Env[i].ValueFrom; from != nil {
					gate.Value(s, &from.FileKeyRef)
				}
			}
		}
	}},
	{Name: "ClusterTrustBundleProjection", Fields: "projected.sources.clusterTrustBundle", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		eachProjection(spec, func(p *corev1.VolumeProjection) { gate.Value(s, &p.ClusterTrustBundle) })
	}},
	{Name: "PodCertificateRequest", Fields: "projected.sources.podCertificate", Sweep: func(s *gate.Sweep, spec *corev1.PodSpec) {
		eachProjection(spec, func(p *corev1.VolumeProjection) { gate.Value(s, &p.PodCertificate) })
	}},
	{Name: "ImageVolume", Fields: "image volumes and their mounts", Sweep: imageVolumes},
}

func eachProjection(spec *corev1.PodSpec, visit func(*corev1.VolumeProjection)) {
	for i := range spec.Volumes {
		if v := spec.Volumes[i].Projected; v != nil {
			for i := range v.Sources {
				visit(&v.Sources[i])
			}
		}
	}
}

func imageVolumes(s *gate.Sweep, spec *corev1.PodSpec) {
	isImage := func(v corev1.Volume) bool { return v.Image != nil }
	if !s.Found(slices.ContainsFunc(spec.Volumes, isImage)) {
		return
	}
	for c := range podspec.Containers(spec) {
		c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool {
			return slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return isImage(v) && v.Name == m.Name })
		})
	}
	spec.Volumes = slices.DeleteFunc(spec.Volumes, isImage)
}
