package manifest

import (
	"path/filepath"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/service"
)

// Unit returns the unit that does the work of one of the control plane's static pods, and has its name.
func Unit(pod *corev1.Pod) service.Unit {
	container := pod.Spec.Containers[0]
	unit := service.Unit{
		Name: pod.Name, Description: pod.Name + " of Kermo's control plane", Path: searchPath, Notifies: true,
		Command:     append([]string{filepath.Join(layout.Bin, container.Command[0])}, container.Command[1:]...),
		Confinement: &service.Confinement{},
	}
	for _, variable := range container.Env {
		unit.Environment = append(unit.Environment, variable.Name+"="+variable.Value)
	}
	for i, mount := range container.VolumeMounts {
		unit.Confinement.Mounts = append(unit.Confinement.Mounts, service.Mount{
			Source: pod.Spec.Volumes[i].HostPath.Path, Target: mount.MountPath, Writable: !mount.ReadOnly,
		})
	}
	return unit
}
