package podrules

import (
	"math"
	"regexp"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
)

func privileged(c *corev1.SecurityContext) bool { return c != nil && ptr.Deref(c.Privileged, false) }

func (p *pod) ownUsers() bool { return !ptr.Deref(p.HostUsers, true) }

func unixID(f check.Field, id *int64) { check.MaybeBetween(f, id, 0, math.MaxInt32) }

func (p *pod) checkSecurity(spec check.Field) {
	if c := p.SecurityContext; c != nil {
		f := spec.At("securityContext")
		unixID(f.At("fsGroup"), c.FSGroup)
		unixID(f.At("runAsUser"), c.RunAsUser)
		unixID(f.At("runAsGroup"), c.RunAsGroup)
		for f, group := range check.Each(f.At("supplementalGroups"), c.SupplementalGroups) {
			unixID(f, group)
		}
		if p.HostPID && ptr.Deref(p.ShareProcessNamespace, false) {
			f.At("shareProcessNamespace").Invalid(true, "cannot be set together with hostPID")
		}
		p.sysctls(f.At("sysctls"), c.Sysctls)
		check.MaybeOneOf(f.At("fsGroupChangePolicy"), c.FSGroupChangePolicy, "Always", "OnRootMismatch")
		check.MaybeOneOf(f.At("supplementalGroupsPolicy"), c.SupplementalGroupsPolicy, "Merge", "Strict")
		check.MaybeOneOf(f.At("seLinuxChangePolicy"), c.SELinuxChangePolicy, "Recursive")
		seccomp(f.At("seccompProfile"), c.SeccompProfile)
		appArmor(f.At("appArmorProfile"), c.AppArmorProfile)
		windowsOptions(f.At("windowsOptions"), c.WindowsOptions)
	}
	if p.ownUsers() {
		const why = "cannot be used in a user namespace (hostUsers: false)"
		spec.At("hostNetwork").ForbidIf(p.HostNetwork, why)
		spec.At("HostPID").ForbidIf(p.HostPID, why)
		spec.At("HostIPC").ForbidIf(p.HostIPC, why)
		eachContainer(spec, p.PodSpec, func(f check.Field, c *corev1.Container) {
			f.At("volumeDevices").ForbidIf(len(c.VolumeDevices) > 0, why)
		})
	}
	p.hostProcesses(spec)
	p.checkOS(spec)
}

func (p *pod) containerSecurity(f check.Field, c *corev1.SecurityContext) {
	if c == nil {
		return
	}
	f.At("privileged").ForbidIf(privileged(c) && !p.AllowPrivileged, "the apiserver runs without --allow-privileged")
	unixID(f.At("runAsUser"), c.RunAsUser)
	unixID(f.At("runAsGroup"), c.RunAsGroup)
	check.MaybeOneOf(f.At("procMount"), c.ProcMount, "Default", "Unmasked")
	if ptr.Deref(c.ProcMount, "") == corev1.UnmaskedProcMount && !p.ownUsers() {
		f.At("procMount").Invalid(*c.ProcMount, "Unmasked needs hostUsers: false")
	}
	if !ptr.Deref(c.AllowPrivilegeEscalation, true) &&
		(privileged(c) || c.Capabilities != nil && slices.Contains(c.Capabilities.Add, "CAP_SYS_ADMIN")) {
		f.Invalid(c, "allowPrivilegeEscalation cannot be false in a container that is privileged or has CAP_SYS_ADMIN")
	}
	seccomp(f.At("seccompProfile"), c.SeccompProfile)
	appArmor(f.At("appArmorProfile"), c.AppArmorProfile)
	windowsOptions(f.At("windowsOptions"), c.WindowsOptions)
}

var sysctlName = sync.OnceValue(func() *regexp.Regexp {
	const part = `[a-z0-9](?:[-_a-z0-9]*[a-z0-9])?`
	return regexp.MustCompile(`^` + part + `(?:[./]` + part + `)*$`)
})

var ipcSysctls = []string{"kernel.sem", "kernel.shmall", "kernel.shmmax", "kernel.shmmni", "kernel.shm_rmid_forced", "kernel.shm", "kernel.msgmax", "kernel.msgmnb", "kernel.msgmni", "kernel.msg"}

func (p *pod) sysctls(f check.Field, sysctls []corev1.Sysctl) {
	var names check.Seen[string]
	for f, s := range check.Each(f, sysctls) {
		f = f.At("name")
		switch {
		case !f.Need(s.Name):
		case len(s.Name) > 253 || !sysctlName().MatchString(s.Name):
			f.Invalid(s.Name, "must be lower-case words with dots or slashes between, of at most 253 characters")
		default:
			names.Unique(f, s.Name)
		}
		name := strings.ReplaceAll(s.Name, "/", ".")
		if p.HostNetwork && strings.HasPrefix(name, "net.") {
			f.Invalid(s.Name, "would change the host, because the pod has hostNetwork")
		}
		if p.HostIPC && (slices.Contains(ipcSysctls, name) || strings.HasPrefix(name, "fs.mqueue.")) {
			f.Invalid(s.Name, "would change the host, because the pod has hostIPC")
		}
	}
}

func seccomp(f check.Field, profile *corev1.SeccompProfile) {
	if profile == nil {
		return
	}
	check.NeedOneOf(f.At("type"), profile.Type, "Localhost", "RuntimeDefault", "Unconfined")
	switch f, file := f.At("localhostProfile"), profile.LocalhostProfile; {
	case profile.Type != corev1.SeccompProfileTypeLocalhost:
		if file != nil {
			f.Invalid(*file, "needs type Localhost")
		}
	case f.NeedIf(file == nil):
		f.Descending(*file)
	}
}

func appArmor(f check.Field, profile *corev1.AppArmorProfile) {
	if profile == nil || !check.NeedOneOf(f.At("type"), profile.Type, "Localhost", "RuntimeDefault", "Unconfined") {
		return
	}
	switch f, name := f.At("localhostProfile"), profile.LocalhostProfile; {
	case profile.Type != corev1.AppArmorProfileTypeLocalhost:
		if name != nil {
			f.Invalid(*name, "needs type Localhost")
		}
	case f.Need(ptr.Deref(name, "")):
		if *name != strings.TrimSpace(*name) {
			f.Invalid(*name, "must not start or end with white space")
		}
		f.MaxBytes(len(*name), 4095)
	}
}
