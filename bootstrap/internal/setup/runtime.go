package setup

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/service"
)

const containerdConfig = "/etc/containerd/config.toml"

// prepareRuntime leaves a container runtime running, with the CNI plugins and Kermo's images.
func (h *host) prepareRuntime(ctx context.Context) error {
	if err := h.configureRegistries(); err != nil {
		return err
	}
	if h.DryRun {
		h.say("runtime", "would start containerd unless a runtime answers at %s, and load Kermo's images", h.Node.CRISocket)
		return nil
	}
	plugins, _ := filepath.Glob(h.programs + "/cni/*")
	for _, plugin := range plugins {
		if target := filepath.Join(layout.CNIPlugins, filepath.Base(plugin)); !files.Exists(target) {
			if err := files.Copy(target, plugin); err != nil {
				return err
			}
		}
	}
	name, err := cri.Name(ctx, h.Node.CRISocket)
	if err != nil {
		if h.Node.CRISocket != config.DefaultCRISocket || h.hasForeignContainerd() {
			return fmt.Errorf("no container runtime answers at %s; start it, with its CRI plugin enabled: %w", h.Node.CRISocket, err)
		}
		if name, err = h.startContainerd(ctx); err != nil {
			return err
		}
	}
	if len(h.settings.Cluster.Kermo.Registries) > 0 && !h.supervisor.Has(manifest.ContainerdService) {
		h.warn(fmt.Errorf("kermoadm did not install this %s: see to it that it reads the registries' settings in /etc/containerd/certs.d", name))
	}
	if name != "containerd" {
		h.warn(fmt.Errorf("kermoadm loads images only into containerd: load those of %s/images into %s, or serve them from --image-repository", h.programs, name))
		return nil
	}
	return h.loadImages(ctx)
}

func (h *host) configureRegistries() error {
	for _, registry := range h.settings.Cluster.Kermo.Registries {
		wanted := manifest.RegistryFiles(registry)
		for _, path := range slices.Sorted(maps.Keys(wanted)) {
			if err := h.create(path, wanted[path]); err != nil {
				return err
			}
		}
	}
	return nil
}

// hasForeignContainerd reports whether the host has a containerd that someone else installed.
func (h *host) hasForeignContainerd() bool {
	if !service.HasSystemd() {
		return false
	}
	if unit, err := os.ReadFile(service.SystemdPath(manifest.ContainerdService)); err == nil {
		return !bytes.Contains(unit, []byte(manifest.ContainerdUnit().Description))
	}
	return files.Exists("/lib/systemd/system/containerd.service") || files.Exists("/usr/local/lib/systemd/system/containerd.service")
}

func (h *host) startContainerd(ctx context.Context) (name string, err error) {
	h.say("runtime", "starting containerd")
	if !files.Exists(containerdConfig) {
		mayLowerOOM, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
		if err := files.Write(containerdConfig, manifest.ContainerdConfig(service.HasSystemd(), mayLowerOOM != 1), 0o644); err != nil {
			return "", err
		}
	}
	if proxy := manifest.ProxyEnvironment(os.Getenv, h.settings.Cluster.Networking); proxy != nil {
		h.say("runtime", "passing this shell's HTTP proxy on, in %s", manifest.ContainerdEnvironment)
		if err := h.create(manifest.ContainerdEnvironment, proxy); err != nil {
			return "", err
		}
	}
	if err := h.enable(ctx, manifest.ContainerdUnit(), manifest.RuntimePrograms...); err != nil {
		return "", err
	}
	err = retry.Until(ctx, h.Timeouts.API.Duration, func(ctx context.Context) (err error) {
		name, err = cri.Name(ctx, h.Node.CRISocket)
		return err
	})
	if err != nil {
		return "", fmt.Errorf("waiting for containerd (see %s): %w", h.supervisor.Logs(manifest.ContainerdService), err)
	}
	return name, nil
}

func (h *host) loadImages(ctx context.Context) error {
	archives, _ := filepath.Glob(h.programs + "/images/*.tar")
	h.say("runtime", "loading %d images", len(archives))
	for _, archive := range archives {
		if err := cri.Load(ctx, h.programs, h.Node.CRISocket, archive); err != nil {
			return err
		}
	}
	return nil
}
