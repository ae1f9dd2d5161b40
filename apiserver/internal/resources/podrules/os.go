package podrules

import (
	"regexp"
	"strings"
	"sync"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
)

// checkOS refuses the settings that the pod's declared system lacks.
func (p *pod) checkOS(spec check.Field) {
	if p.OS == nil {
		return
	}
	c, f := ptr.Deref(p.SecurityContext, corev1.PodSecurityContext{}), spec.At("securityContext")
	switch p.OS.Name {
	case "":
		spec.At("os.name").Required("")
	case corev1.Linux:
		const why = "a Linux pod cannot have this"
		f.At("windowsOptions").ForbidIf(c.WindowsOptions != nil, why)
		eachContainer(spec, p.PodSpec, func(f check.Field, c *corev1.Container) {
			f.At("securityContext.windowsOptions").ForbidIf(c.SecurityContext != nil && c.SecurityContext.WindowsOptions != nil, why)
		})
	case corev1.Windows:
		notOnWindows(spec, map[string]bool{"hostUsers": p.HostUsers != nil, "hostPID": p.HostPID, "hostIPC": p.HostIPC,
			"shareProcessNamespace": p.ShareProcessNamespace != nil})
		notOnWindows(f, map[string]bool{
			"appArmorProfile": c.AppArmorProfile != nil, "seLinuxOptions": c.SELinuxOptions != nil, "seccompProfile": c.SeccompProfile != nil,
			"fsGroup": c.FSGroup != nil, "fsGroupChangePolicy": c.FSGroupChangePolicy != nil, "sysctls": len(c.Sysctls) > 0,
			"runAsUser": c.RunAsUser != nil, "runAsGroup": c.RunAsGroup != nil, "supplementalGroups": c.SupplementalGroups != nil,
			"supplementalGroupsPolicy": c.SupplementalGroupsPolicy != nil, "seLinuxChangePolicy": c.SELinuxChangePolicy != nil,
		})
		eachContainer(spec, p.PodSpec, func(f check.Field, container *corev1.Container) {
			if c := container.SecurityContext; c != nil {
				notOnWindows(f.At("securityContext"), map[string]bool{
					"appArmorProfile": c.AppArmorProfile != nil, "seLinuxOptions": c.SELinuxOptions != nil, "seccompProfile": c.SeccompProfile != nil,
					"capabilities": c.Capabilities != nil, "readOnlyRootFilesystem": c.ReadOnlyRootFilesystem != nil,
					"privileged": c.Privileged != nil, "allowPrivilegeEscalation": c.AllowPrivilegeEscalation != nil,
					"procMount": c.ProcMount != nil, "runAsUser": c.RunAsUser != nil, "runAsGroup": c.RunAsGroup != nil,
				})
			}
		})
	default:
		check.Unsupported(spec.At("os"), p.OS.Name, "linux", "windows")
	}
}

func notOnWindows(f check.Field, fields map[string]bool) {
	for name, set := range fields {
		f.At(name).ForbidIf(set, "a Windows pod cannot have this")
	}
}

func windowsOptions(f check.Field, o *corev1.WindowsSecurityContextOptions) {
	if o == nil {
		return
	}
	f.At("gmsaCredentialSpecName").NilOr(o.GMSACredentialSpecName, check.Subdomain)
	if spec := o.GMSACredentialSpec; spec != nil && (*spec == "" || len(*spec) > 64<<10) {
		f.At("gmsaCredentialSpec").Invalid(len(*spec), "must have from 1 byte to 64 KiB")
	}
	f.At("runAsUserName").NilOr(o.RunAsUserName, isWindowsUser)
}

var windowsDomain = sync.OnceValue(func() *regexp.Regexp {
	const (
		netBIOS = `[^\\/:*?"<>|.][^\\/:*?"<>|]{0,14}`
		label   = `[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?`
	)
	return regexp.MustCompile(`^(?:` + netBIOS + `|` + label + `(?:\.` + label + `)*)$`)
})

func isWindowsUser(account string) []string {
	domain, user, qualified := strings.Cut(account, `\`)
	if !qualified {
		user = account
	}
	switch {
	case strings.ContainsFunc(account, unicode.IsControl):
		return []string{"must have no control characters"}
	case qualified && (len(domain) >= 256 || !windowsDomain().MatchString(domain)):
		return []string{"the domain must be a NetBIOS or DNS name"}
	case strings.Trim(user, ". ") == "" || len(user) > 104 || strings.ContainsAny(user, `"/\:;|=,+*?<>@[]`):
		return []string{`the user must have 1 to 104 characters, not only dots and spaces, and none of "/\:;|=,+*?<>@[]`}
	}
	return nil
}

// hostProcesses checks Windows' counterpart of privileged containers, which is all or nothing in a pod.
func (p *pod) hostProcesses(spec check.Field) {
	var whole *bool
	if c := p.SecurityContext; c != nil && c.WindowsOptions != nil {
		whole = c.WindowsOptions.HostProcess
	}
	var all, onHost int
	eachContainer(spec, p.PodSpec, func(f check.Field, c *corev1.Container) {
		own := whole
		if s := c.SecurityContext; s != nil && s.WindowsOptions != nil && s.WindowsOptions.HostProcess != nil {
			own = s.WindowsOptions.HostProcess
		}
		if whole != nil && *own != *whole {
			f.At("securityContext.windowsOptions.hostProcess").Invalid(*own, "must agree with the pod's hostProcess")
		}
		all++
		onHost += check.Count(ptr.Deref(own, false))
	})
	if onHost == 0 {
		return
	}
	if onHost != all {
		spec.Invalid("", "either all containers are host processes, or none")
	}
	if !p.HostNetwork {
		spec.At("hostNetwork").Invalid(false, "host processes need the host's network")
	}
	spec.ForbidIf(!p.AllowPrivileged, "host processes need an apiserver that runs with --allow-privileged")
}
