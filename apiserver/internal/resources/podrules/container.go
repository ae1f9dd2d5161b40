package podrules

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/volumes"
	"kermo.dev/staging/podspec"
)

func (p *pod) checkContainers(f check.Field) {
	var names check.Seen[string]
	f.At("containers").NeedIf(len(p.Containers) == 0)
	for f, c := range check.Each(f.At("containers"), p.Containers) {
		p.container(f, c)
		names.Unique(f.At("name"), c.Name)
		p.hooksAndProbes(f, c)
	}
	hostPorts(f.At("containers"), p.Containers)

	for f, c := range check.Each(f.At("initContainers"), p.InitContainers) {
		p.container(f, c)
		if c.Name != "" {
			names.Unique(f.At("name"), c.Name)
		}
		if podspec.IsSidecar(c) {
			p.hooksAndProbes(f, c)
			continue
		}
		const why = "an init container can have this only with restartPolicy Always"
		f.At("lifecycle").ForbidIf(c.Lifecycle != nil, why)
		f.At("livenessProbe").ForbidIf(c.LivenessProbe != nil, why)
		f.At("readinessProbe").ForbidIf(c.ReadinessProbe != nil, why)
		f.At("startupProbe").ForbidIf(c.StartupProbe != nil, why)
	}
	for i := range p.InitContainers { // they run one at a time, so each has the host's ports to itself
		hostPorts(f.At("initContainers"), p.InitContainers[i:i+1])
	}

	targets := names
	targeted := func(name string) bool {
		return targets.Has(name) && !slices.ContainsFunc(p.EphemeralContainers, func(c corev1.EphemeralContainer) bool { return c.Name == name })
	}
	for f, c := range check.Each(f.At("ephemeralContainers"), p.EphemeralContainers) {
		p.container(f, (*corev1.Container)(&c.EphemeralContainerCommon))
		names.Unique(f.At("name"), c.Name)
		if c.TargetContainerName != "" && !targeted(c.TargetContainerName) {
			f.At("targetContainerName").NotFound(c.TargetContainerName)
		}
		ephemeralLimits(f, c)
	}
}

func ephemeralLimits(f check.Field, c *corev1.EphemeralContainer) {
	const why = "an ephemeral container cannot have this"
	r := c.Resources
	f.At("ports").ForbidIf(len(c.Ports) > 0, why)
	f.At("resources").ForbidIf(len(r.Limits)+len(r.Requests)+len(r.Claims) > 0, why)
	f.At("resizePolicy").ForbidIf(len(c.ResizePolicy) > 0, why)
	f.At("livenessProbe").ForbidIf(c.LivenessProbe != nil, why)
	f.At("readinessProbe").ForbidIf(c.ReadinessProbe != nil, why)
	f.At("startupProbe").ForbidIf(c.StartupProbe != nil, why)
	f.At("lifecycle").ForbidIf(c.Lifecycle != nil, why)
	for f, mount := range check.Each(f.At("volumeMounts"), c.VolumeMounts) {
		f.At("subPath").ForbidIf(mount.SubPath != "", why)
		f.At("subPathExpr").ForbidIf(mount.SubPathExpr != "", why)
	}
}

// container checks what all three kinds of container have in common.
func (p *pod) container(f check.Field, c *corev1.Container) {
	f.At("name").NeedIs(c.Name, check.Label)
	f.At("image").Need(c.Image)
	check.NeedOneOf(f.At("terminationMessagePolicy"), c.TerminationMessagePolicy, corev1.TerminationMessageReadFile, corev1.TerminationMessageFallbackToLogsOnError)
	check.NeedOneOf(f.At("imagePullPolicy"), c.ImagePullPolicy, corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever)
	ports(f.At("ports"), c.Ports)
	environment(f, c)
	p.mounts(f, c)
	p.requirements(f.At("resources"), &c.Resources, check.Field.ContainerResourceName)
	p.resizePolicy(f.At("resizePolicy"), c.ResizePolicy)
	p.containerSecurity(f.At("securityContext"), c.SecurityContext)
}

func ports(f check.Field, ports []corev1.ContainerPort) {
	var names check.Seen[string]
	for f, port := range check.Each(f, ports) {
		if port.Name != "" && f.At("name").Is(port.Name, validation.IsValidPortName) {
			names.Unique(f.At("name"), port.Name)
		}
		if f.At("containerPort").NeedIf(port.ContainerPort == 0) {
			f.At("containerPort").Port(port.ContainerPort)
		}
		if port.HostPort != 0 {
			f.At("hostPort").Port(port.HostPort)
		}
		f.At("protocol").Protocol(port.Protocol)
	}
}

func hostPorts(f check.Field, containers []corev1.Container) {
	var taken check.Seen[corev1.ContainerPort]
	for f, c := range check.Each(f, containers) {
		for i, port := range c.Ports {
			if port.HostPort != 0 && taken.Again(corev1.ContainerPort{HostIP: port.HostIP, HostPort: port.HostPort, Protocol: port.Protocol}) {
				f.At("ports").Index(i).At("hostPort").Duplicate(port.HostPort)
			}
		}
	}
}

func environment(f check.Field, c *corev1.Container) {
	for f, variable := range check.Each(f.At("env"), c.Env) {
		f.At("name").NeedIs(variable.Name, validation.IsRelaxedEnvVarName)
		if variable.ValueFrom != nil {
			valueFrom(f.At("valueFrom"), variable)
		}
	}
	list := f.At("envFrom")
	for f, from := range check.Each(list, c.EnvFrom) {
		f.At("prefix").EmptyOr(from.Prefix, validation.IsRelaxedEnvVarName)
		if from.ConfigMapRef != nil {
			f.At("configMapRef.name").NeedIs(from.ConfigMapRef.Name, subdomainPrefix)
		}
		if from.SecretRef != nil {
			f.At("secretRef.name").NeedIs(from.SecretRef.Name, subdomainPrefix)
		}
		if (from.ConfigMapRef == nil) == (from.SecretRef == nil) {
			list.Invalid("", "an entry needs exactly one of configMapRef and secretRef")
		}
	}
}

// subdomainPrefix lets a name end in a dash, as envFrom always has.
func subdomainPrefix(name string) []string {
	if n := len(name); n > 1 && name[n-1] == '-' {
		name = name[:n-2] + "a"
	}
	return check.Subdomain(name)
}

func valueFrom(f check.Field, variable *corev1.EnvVar) {
	from := variable.ValueFrom
	key := func(f check.Field, name, key string) {
		f.At("name").Is(name, check.Subdomain)
		f.At("key").NeedIs(key, validation.IsConfigMapKey)
	}
	if from.FieldRef != nil {
		volumes.FieldRef(f.At("fieldRef"), from.FieldRef, "metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName",
			"spec.serviceAccountName", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
	}
	if from.ResourceFieldRef != nil {
		volumes.ResourceRef(f.At("resourceFieldRef"), from.ResourceFieldRef)
	}
	if ref := from.ConfigMapKeyRef; ref != nil {
		key(f.At("configMapKeyRef"), ref.Name, ref.Key)
	}
	if ref := from.SecretKeyRef; ref != nil {
		key(f.At("secretKeyRef"), ref.Name, ref.Key)
	}
	switch n := check.Count(from.FieldRef != nil, from.ResourceFieldRef != nil, from.ConfigMapKeyRef != nil, from.SecretKeyRef != nil, from.FileKeyRef != nil); {
	case n != 1:
		f.Invalid("", "needs exactly one of fieldRef, resourceFieldRef, configMapKeyRef and secretKeyRef")
	case variable.Value != "":
		f.Invalid("", "cannot be set together with value")
	}
}

func (p *pod) mounts(f check.Field, c *corev1.Container) {
	var paths check.Seen[string]
	list := f.At("volumeMounts")
	for f, m := range check.Each(list, c.VolumeMounts) {
		f.At("name").Need(m.Name)
		if p.volumes[m.Name] == nil {
			f.At("name").NotFound(m.Name)
		}
		f.At("mountPath").Need(m.MountPath)
		if paths.Again(m.MountPath) {
			f.At("mountPath").Invalid(m.MountPath, "is mounted twice")
		}
		for _, device := range c.VolumeDevices {
			if device.Name == m.Name {
				f.At("name").Invalid(m.Name, "is also in volumeDevices")
			}
			if device.DevicePath == m.MountPath {
				f.At("mountPath").Invalid(m.MountPath, "is also a path in volumeDevices")
			}
		}
		list.At("subPath").Descending(m.SubPath)
		list.At("subPathExpr").Descending(m.SubPathExpr)
		if m.SubPath != "" && m.SubPathExpr != "" {
			f.At("subPathExpr").Invalid(m.SubPathExpr, "cannot be set together with subPath")
		}
		mountOptions(list, m, c)
	}
	p.devices(f.At("volumeDevices"), c)
}

func mountOptions(f check.Field, m *corev1.VolumeMount, c *corev1.Container) {
	propagates := m.MountPropagation != nil && *m.MountPropagation != corev1.MountPropagationNone
	if propagates {
		check.OneOf(f.At("mountPropagation"), *m.MountPropagation, "Bidirectional", "HostToContainer", "None")
		f.At("mountPropagation").ForbidIf(*m.MountPropagation == corev1.MountPropagationBidirectional && !privileged(c.SecurityContext),
			"only a privileged container can mount Bidirectional")
	}
	if mode := m.RecursiveReadOnly; mode != nil && *mode != corev1.RecursiveReadOnlyDisabled {
		if f := f.At("recursiveReadOnly"); check.OneOf(f, *mode, "Disabled", "IfPossible", "Enabled") {
			f.ForbidIf(!m.ReadOnly || propagates, "needs readOnly, and no mount propagation")
		}
	}
}

func (p *pod) devices(f check.Field, c *corev1.Container) {
	var names, paths check.Seen[string]
	for f, device := range check.Each(f, c.VolumeDevices) {
		name, path := f.At("name"), f.At("devicePath")
		name.Need(device.Name)
		if names.Again(device.Name) {
			name.Invalid(device.Name, "is listed twice")
		}
		if v := p.volumes[device.Name]; v == nil {
			name.NotFound(device.Name)
		} else if v.PersistentVolumeClaim == nil && v.Ephemeral == nil {
			name.Invalid(device.Name, "only a claim or an ephemeral volume can be a block device")
		}
		path.Need(device.DevicePath)
		path.NoBacksteps(device.DevicePath)
		if paths.Again(device.DevicePath) {
			path.Invalid(device.DevicePath, "is listed twice")
		}
		for _, m := range c.VolumeMounts {
			if m.Name == device.Name {
				name.Invalid(device.Name, "is also in volumeMounts")
			}
			if m.MountPath == device.DevicePath {
				path.Invalid(device.DevicePath, "is also a path in volumeMounts")
			}
		}
	}
}
