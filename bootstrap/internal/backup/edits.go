package backup

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"kermo.dev/bootstrap/internal/config"
)

// flagsOf returns the flags of a static pod, however they are spelled.
func flagsOf(pod *corev1.Pod) (flags []config.Arg) {
	container := pod.Spec.Containers[0]
	words := slices.Concat(container.Command, container.Args)
	for i, word := range words {
		if !strings.HasPrefix(word, "-") {
			continue
		}
		name, value, joined := strings.Cut(strings.TrimLeft(word, "-"), "=")
		if !joined {
			if value = "true"; i+1 < len(words) && !strings.HasPrefix(words[i+1], "-") {
				value = words[i+1]
			}
		}
		flags = append(flags, config.Arg{Name: name, Value: value})
	}
	return flags
}

func named(flags []config.Arg, name string) []config.Arg {
	return slices.DeleteFunc(slices.Clone(flags), func(flag config.Arg) bool { return flag.Name != name })
}

// flagOf returns a flag's last value, which is the one that counts.
func flagOf(pod *corev1.Pod, name string) (value string) {
	for _, flag := range named(flagsOf(pod), name) {
		value = flag.Value
	}
	return value
}

func volumesOf(pod *corev1.Pod) (volumes []config.Volume) {
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		for _, volume := range pod.Spec.Volumes {
			if host := volume.HostPath; volume.Name == mount.Name && host != nil {
				volumes = append(volumes, config.Volume{
					Name: mount.Name, HostPath: filepath.Join(host.Path, mount.SubPath), MountPath: filepath.Clean(mount.MountPath),
					ReadOnly: mount.ReadOnly, PathType: ptr.Deref(host.Type, ""),
				})
			}
		}
	}
	return volumes
}

func within(path, folder string) bool { return path == folder || strings.HasPrefix(path, folder+"/") }

// onHost returns the host's path of a path in the pod, or nothing if it is not the host's.
func onHost(pod *corev1.Pod, path string) (found string) {
	deepest := ""
	for _, volume := range volumesOf(pod) {
		if within(path, volume.MountPath) && len(volume.MountPath) > len(deepest) {
			deepest, found = volume.MountPath, filepath.Join(volume.HostPath, path[len(volume.MountPath):])
		}
	}
	return found
}

// ofTheSystem reports whether a path is among the public CAs, of which a new host has its own.
func ofTheSystem(path string) bool {
	return slices.ContainsFunc([]string{"/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs", "/etc/ca-certificates", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates"},
		func(folder string) bool { return within(path, folder) })
}

// withEdits adds to a daemon's settings what was edited into its manifest, as encryption at rest often is.
// It leaves out what is true only of the host at address.
func withEdits(settings config.Daemon, live, generated *corev1.Pod, address string) config.Daemon {
	settings.ExtraArgs = slices.Clone(settings.ExtraArgs)
	ofThisHost := func(flag config.Arg) bool {
		words := strings.FieldsFunc(strings.NewReplacer("//", ",", "[", ",", "]", ",").Replace(flag.Value), func(r rune) bool { return r == ',' || r == '=' })
		return flag.Name == "name" || flag.Name == "hostname-override" || strings.HasPrefix(flag.Name, "initial-") ||
			slices.ContainsFunc(words, func(word string) bool { return word == address || strings.HasPrefix(word, address+":") })
	}
	flags := flagsOf(live)
	for _, flag := range flags {
		if values := named(flags, flag.Name); !slices.Equal(values, named(flagsOf(generated), flag.Name)) && !slices.ContainsFunc(values, ofThisHost) {
			settings.ExtraArgs = append(slices.DeleteFunc(settings.ExtraArgs, func(old config.Arg) bool { return old.Name == flag.Name }), values...)
		}
	}
	for _, volume := range volumesOf(live) {
		if !ofTheSystem(volume.HostPath) && !slices.ContainsFunc(volumesOf(generated), func(v config.Volume) bool { return v.MountPath == volume.MountPath }) {
			settings.ExtraVolumes = append(slices.Clip(settings.ExtraVolumes), volume)
		}
	}
	for _, variable := range live.Spec.Containers[0].Env {
		if !slices.ContainsFunc(generated.Spec.Containers[0].Env, func(v corev1.EnvVar) bool { return v.Name == variable.Name }) {
			settings.ExtraEnvs = append(slices.Clip(settings.ExtraEnvs), variable)
		}
	}
	return settings
}

var absolutePath = regexp.MustCompile(`(?:^|[\s"',:=])(/[^\s"',:}\]]+)`)

// filesNamed returns the host's files that the flags name, and those that these name in turn, as an admission
// configuration names a kubeconfig and that a key. Logs are no configuration.
func filesNamed(pod *corev1.Pod, flags []config.Arg) (paths []string) {
	var follow func(text string)
	follow = func(text string) {
		for _, match := range absolutePath.FindAllStringSubmatch(text, -1) {
			path := onHost(pod, filepath.Clean(match[1]))
			if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || ofTheSystem(path) || slices.Contains(paths, path) {
				continue
			}
			paths = append(paths, path)
			content, _ := os.ReadFile(path) // reading it for the backup says what is wrong
			follow(string(content))
		}
	}
	for _, flag := range flags {
		if !slices.Contains([]string{"audit-log-path", "log-file", "log-outputs"}, flag.Name) {
			follow(flag.Value)
		}
	}
	return paths
}
