package runconfig

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/staging/podspec"
)

// The parts of /proc and /sys that a container must not read, and must not write.
var (
	maskedPaths = []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/sched_debug",
		"/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware",
	}
	readOnlyPaths = []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
)

func podSecurity(pod *corev1.Pod) corev1.PodSecurityContext {
	return ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
}

func sandboxSecurity(pod *corev1.Pod) *runtimeapi.LinuxSandboxSecurityContext {
	p := podSecurity(pod)
	s := &runtimeapi.LinuxSandboxSecurityContext{
		NamespaceOptions: namespaces(pod), SelinuxOptions: seLinux(p.SELinuxOptions), RunAsUser: number(p.RunAsUser),
		Seccomp: &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault},
	}
	if p.RunAsUser != nil { // runtimes refuse a group without a user
		s.RunAsGroup = number(p.RunAsGroup)
	}
	s.SupplementalGroups, s.SupplementalGroupsPolicy = groups(p)
	for c := range podspec.Containers(&pod.Spec) {
		s.Privileged = s.Privileged || c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false)
	}
	return s
}

func (b *Builder) containerSecurity(pod *corev1.Pod, spec *corev1.Container, image *runtimeapi.Image) (*runtimeapi.LinuxContainerSecurityContext, error) {
	p, c := podSecurity(pod), ptr.Deref(spec.SecurityContext, corev1.SecurityContext{})
	s := &runtimeapi.LinuxContainerSecurityContext{
		NamespaceOptions: namespaces(pod),
		Privileged:       ptr.Deref(c.Privileged, false),
		ReadonlyRootfs:   ptr.Deref(c.ReadOnlyRootFilesystem, false),
		NoNewPrivs:       !ptr.Deref(c.AllowPrivilegeEscalation, true),
		SelinuxOptions:   seLinux(cmp.Or(c.SELinuxOptions, p.SELinuxOptions)),
		RunAsUser:        number(cmp.Or(c.RunAsUser, p.RunAsUser)),
		RunAsGroup:       number(cmp.Or(c.RunAsGroup, p.RunAsGroup)),
	}
	s.SupplementalGroups, s.SupplementalGroupsPolicy = groups(p)
	if s.RunAsUser == nil {
		if s.RunAsUser, s.RunAsUsername = image.Uid, image.Username; image.Uid == nil && image.Username == "" {
			s.RunAsUser = &runtimeapi.Int64Value{}
		}
	}
	if ptr.Deref(cmp.Or(c.RunAsNonRoot, p.RunAsNonRoot), false) {
		switch {
		case s.RunAsUser == nil:
			return nil, fmt.Errorf("runAsNonRoot is set, but the image's user %q is a name and may be root: set runAsUser", s.RunAsUsername)
		case s.RunAsUser.Value == 0:
			return nil, errors.New("runAsNonRoot is set, but the container would run as root: set runAsUser to another user")
		}
	}
	if c.Capabilities != nil {
		s.Capabilities = &runtimeapi.Capability{AddCapabilities: names(c.Capabilities.Add), DropCapabilities: names(c.Capabilities.Drop)}
	}
	if ptr.Deref(c.ProcMount, corev1.DefaultProcMount) == corev1.DefaultProcMount {
		s.MaskedPaths, s.ReadonlyPaths = maskedPaths, readOnlyPaths
	}

	seccomp := cmp.Or(c.SeccompProfile, p.SeccompProfile, &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeUnconfined})
	if b.SeccompDefault && c.SeccompProfile == nil && p.SeccompProfile == nil {
		seccomp.Type = corev1.SeccompProfileTypeRuntimeDefault
	}
	var err error
	if s.Seccomp, err = profile("seccompProfile", string(seccomp.Type), seccomp.LocalhostProfile); err != nil {
		return nil, err
	}
	if s.Seccomp.LocalhostRef != "" {
		s.Seccomp.LocalhostRef = filepath.Join(b.Dirs.Root, "seccomp", s.Seccomp.LocalhostRef)
	}
	if armor := AppArmor(pod, spec); armor != nil {
		s.Apparmor, err = profile("appArmorProfile", string(armor.Type), armor.LocalhostProfile)
	}
	return s, err
}

// AppArmor returns the profile that a container asks for, by field or by the older annotation.
func AppArmor(pod *corev1.Pod, c *corev1.Container) *corev1.AppArmorProfile {
	if c.SecurityContext != nil && c.SecurityContext.AppArmorProfile != nil {
		return c.SecurityContext.AppArmorProfile
	}
	annotation := pod.Annotations["container.apparmor.security.beta.kubernetes.io/"+c.Name]
	if name, ok := strings.CutPrefix(annotation, "localhost/"); ok {
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	}
	switch annotation {
	case "runtime/default":
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeRuntimeDefault}
	case "unconfined":
		return &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeUnconfined}
	}
	return podSecurity(pod).AppArmorProfile
}

func profile(field, kind string, local *string) (*runtimeapi.SecurityProfile, error) {
	value, known := runtimeapi.SecurityProfile_ProfileType_value[kind]
	if !known {
		return nil, fmt.Errorf("%s has the unknown type %q", field, kind)
	}
	p := &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_ProfileType(value)}
	if p.ProfileType == runtimeapi.SecurityProfile_Localhost {
		if p.LocalhostRef = ptr.Deref(local, ""); p.LocalhostRef == "" {
			return nil, fmt.Errorf("%s of type Localhost needs a localhostProfile", field)
		}
	}
	return p, nil
}

func namespaces(pod *corev1.Pod) *runtimeapi.NamespaceOption {
	n := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	if pod.Spec.HostNetwork {
		n.Network = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostIPC {
		n.Ipc = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostPID {
		n.Pid = runtimeapi.NamespaceMode_NODE
	} else if ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
		n.Pid = runtimeapi.NamespaceMode_POD
	}
	return n
}

func groups(p corev1.PodSecurityContext) (ids []int64, policy runtimeapi.SupplementalGroupsPolicy) {
	if p.FSGroup != nil {
		ids = append(ids, *p.FSGroup)
	}
	if ptr.Deref(p.SupplementalGroupsPolicy, "") == corev1.SupplementalGroupsPolicyStrict {
		policy = runtimeapi.SupplementalGroupsPolicy_Strict
	}
	return append(ids, p.SupplementalGroups...), policy
}

func seLinux(o *corev1.SELinuxOptions) *runtimeapi.SELinuxOption {
	if o == nil {
		return nil
	}
	return &runtimeapi.SELinuxOption{User: o.User, Role: o.Role, Type: o.Type, Level: o.Level}
}

func number(n *int64) *runtimeapi.Int64Value {
	if n == nil {
		return nil
	}
	return &runtimeapi.Int64Value{Value: *n}
}

func names(capabilities []corev1.Capability) []string {
	out := make([]string, len(capabilities))
	for i, c := range capabilities {
		out[i] = string(c)
	}
	return out
}
