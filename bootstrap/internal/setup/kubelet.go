package setup

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/service"
)

const (
	controlPlaneRole = "node-role.kubernetes.io/control-plane"
	// With systemd-resolved, /etc/resolv.conf names a loopback address, which is useless in a pod.
	resolvedConfig = "/run/systemd/resolve/resolv.conf"
)

func swapChecks(kubelet config.Component) []preflight.Check {
	if kubelet["failSwapOn"] == false {
		return nil
	}
	return []preflight.Check{preflight.NoSwap()}
}

// startKubelet starts it on the cluster's shared configuration, fitted to this host.
func (h *host) startKubelet(ctx context.Context, shared config.Component, controlPlane bool) error {
	h.say("kubelet-start", "configuring and starting the kubelet")
	own := config.Component{"containerRuntimeEndpoint": h.Node.CRISocket}
	if shared["resolvConf"] == nil && files.Exists(resolvedConfig) {
		own["resolvConf"] = resolvedConfig
	}
	if !h.DryRun && !service.HasSystemd() {
		own["cgroupDriver"] = "cgroupfs"
	}
	data, err := yaml.Marshal(own.Over(shared))
	if err != nil {
		return err
	}
	if err := h.create(layout.KubeletConfig, data); err != nil {
		return err
	}

	// Registering with the taints leaves no moment in which an ordinary pod could land here.
	taints := h.Node.Taints
	if taints == nil && controlPlane && !h.Skips(config.PhaseMark) {
		taints = []corev1.Taint{{Key: controlPlaneRole, Effect: corev1.TaintEffectNoSchedule}}
	}
	var written []string
	for _, taint := range taints {
		written = append(written, taint.ToString())
	}
	flags := map[string]string{"register-with-taints": strings.Join(written, ",")}
	if h.Node.Name != hostname() {
		flags["hostname-override"] = h.Node.Name
	}
	if err := h.create(layout.KubeletFlags, manifest.KubeletFlags(flags, h.Node.KubeletExtraArgs)); err != nil || h.DryRun {
		return err
	}
	if err := errors.Join(os.MkdirAll(layout.Manifests, 0o755), os.MkdirAll(layout.APIServers, 0o755)); err != nil {
		return err
	}
	return h.enable(ctx, manifest.KubeletUnit(), "kermo-kubelet")
}

// nodeName is the name that the kubelet will register.
func nodeName(node config.Node) string {
	if i := slices.IndexFunc(node.KubeletExtraArgs, func(arg config.Arg) bool { return arg.Name == "hostname-override" }); i >= 0 {
		return node.KubeletExtraArgs[i].Value
	}
	if node.Name != "" {
		return node.Name
	}
	return hostname()
}
