package upgrade

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/version"
)

const (
	kubeletProgram  = "kermo-kubelet"
	upstreamKubelet = "kubelet"
	kubeletDropIn   = "/etc/systemd/system/kubelet.service.d/99-kermo.conf"
)

// Adoptable are the daemons that have an upstream twin, in the order in which to adopt them.
var Adoptable = []string{"scheduler", "controller-manager", "apiserver", "proxy", "kubelet"}

func (h *Host) twin(name string) (component, error) {
	c := component{name: name, program: "kermo-" + name, journal: journalOf("adopt-" + name)}
	switch {
	case !slices.Contains(Adoptable, name):
		return c, fmt.Errorf("--component must be one of %s", strings.Join(Adoptable, ", "))
	case name == "kubelet":
		c.part = &adoptedKubelet{&unit{Host: h, name: upstreamKubelet, programs: []string{kubeletProgram}, healthy: h.kubeletWorks}}
	case name == "proxy":
		c.part = adoptedProxy{&addon{Host: h, name: "kube-proxy", image: name, daemonSet: true}}
	case !files.Exists(layout.Manifest("kube-" + name)):
		return c, fmt.Errorf("%s runs no %s: there is no %s", h.node, name, layout.Manifest("kube-"+name))
	default:
		c.part = &staticPod{Host: h, name: "kube-" + name, image: name}
	}
	return c, nil
}

// Adopt swaps one of upstream's daemons for Kermo's.
func (h *Host) Adopt(ctx context.Context) error {
	c, err := h.twin(h.only)
	if err != nil {
		return err
	}
	if files.Exists(layout.HostSettings) || h.supervisor.Has(kubeletProgram) {
		return errors.New("kermoadm made this node, so there is nothing to adopt: see `kermoadm upgrade`")
	}
	if files.Exists(c.journal.path(done)) {
		h.say("[%s] is Kermo's already", c.name)
		return nil
	}
	if err := h.awaitAPI(ctx); err != nil {
		return err
	}
	if c.name == "proxy" && !h.controlPlane {
		h.say("[proxy] its DaemonSet is changed from a control-plane node, once every node has the image")
		return h.loadImages(ctx)
	}
	if !files.Exists(c.journal.path(pending)) {
		if err := h.mayAdopt(ctx, c); err != nil {
			return fmt.Errorf("%s was left as it is: %w", c.name, err)
		}
	}
	return h.applyAll(ctx, []component{c})
}

func (h *Host) mayAdopt(ctx context.Context, c component) error {
	_, running, err := h.compare(ctx, c)
	if err != nil {
		return err
	}
	if err := running.sameMinor(); err != nil {
		return err
	}
	lacking, err := h.lacking(ctx, c.name)
	if err == nil && len(lacking) > 0 {
		err = fmt.Errorf("the cluster uses what Kermo's %s lacks:\n  %s", c.name, strings.Join(lacking, "\n  "))
	}
	return err
}

func (l levels) sameMinor() error {
	for address, level := range l.apiservers {
		if gap, err := minorsAhead(version.Kubernetes, level); err != nil || gap != 0 {
			return fmt.Errorf("the apiserver at %s runs %s, and Kermo implements %s.%s: bring the cluster to that first", address, level, version.Major, version.Minor)
		}
	}
	return nil
}

// Disown swaps back the chosen daemon, or all that were adopted here.
func (h *Host) Disown(ctx context.Context) error {
	names := slices.Clone(Adoptable)
	if slices.Reverse(names); h.only != "" {
		names = []string{h.only}
	}
	var adopted []component
	for _, name := range names {
		c, err := h.twin(name)
		if err != nil && h.only != "" {
			return err
		}
		if last, _, err := c.journal.last(); err != nil {
			return err
		} else if last != nil {
			adopted = append(adopted, c)
		}
	}
	if len(adopted) == 0 {
		return fmt.Errorf("%s knows of no adoption to undo", h.node)
	}
	err := h.undoAll(ctx, func(bool) ([]component, error) {
		return slices.DeleteFunc(slices.Clone(adopted), func(c component) bool {
			return !files.Exists(c.journal.path(pending)) && !files.Exists(c.journal.path(done))
		}), nil
	})
	if err != nil {
		return err
	}
	// An upgrade since then is no longer one to roll back.
	for _, c := range adopted {
		if err := files.Remove(journalOf(c.name).path(done)); err != nil {
			return err
		}
	}
	return nil
}

// adoptedProxy stays in upstream's mode. With none named, that is iptables and Kermo's is nftables, and on
// the way back upstream's proxy would remove our rules before it had written its own.
type adoptedProxy struct{ *addon }

// unnamedMode is the line as kubeadm writes it.
var unnamedMode = regexp.MustCompile(`(?m)^mode: *(""|'')? *$`)

func (p adoptedProxy) keep(ctx context.Context, installed, offered string) error {
	if err := p.addon.keep(ctx, installed, offered); err != nil {
		return err
	}
	const file = "config.conf"
	configMaps := kube.For[corev1.ConfigMap](p.conn).In(metav1.NamespaceSystem)
	settings, err := configMaps.Get(ctx, p.name)
	if apierrors.IsNotFound(err) || err == nil && !unnamedMode.MatchString(settings.Data[file]) {
		return nil
	} else if err != nil {
		return fmt.Errorf("reading the ConfigMap %s: %w", p.name, err)
	}
	p.say("[proxy] naming the mode that it has, iptables, in the ConfigMap %s", p.name)
	settings.Data[file] = unnamedMode.ReplaceAllString(settings.Data[file], "mode: iptables")
	if _, err := configMaps.Update(ctx, settings); err != nil {
		return fmt.Errorf("naming the mode in the ConfigMap %s: %w", p.name, err)
	}
	return nil
}

// adoptedKubelet leaves the package's program and unit as they are, and overrides the command in a
// drop-in. Its versions are the paths of the two programs.
type adoptedKubelet struct{ *unit }

var (
	kermosKubelet = filepath.Join(layout.Bin, kubeletProgram)
	// systemd shows a command as `{ path=... ; argv[]=WORDS ; ... }`, with its variables unexpanded.
	shownCommand = regexp.MustCompile(`argv\[\]=(\S+)(.*?) ; `)
)

func (k *adoptedKubelet) command(ctx context.Context) (program, arguments string, err error) {
	shown, err := service.SystemdProperty(ctx, k.name, "ExecStart")
	if err != nil {
		return "", "", err
	}
	match := shownCommand.FindStringSubmatch(shown)
	if match == nil {
		return "", "", errors.New("systemd has no kubelet.service")
	}
	return match[1], match[2], nil
}

func (k *adoptedKubelet) versions(ctx context.Context) (installed, offered string, err error) {
	installed, _, err = k.command(ctx)
	return installed, kermosKubelet, err
}

func (k *adoptedKubelet) keep(context.Context, string, string) error {
	return k.copy(layout.Bin, string(k.release))
}

func (k *adoptedKubelet) install(ctx context.Context, program string) error {
	_, arguments, err := k.command(ctx)
	if err != nil {
		return err
	}
	if program == kermosKubelet {
		err = files.Write(kubeletDropIn, fmt.Appendf(nil, "# `kermoadm adopt --undo` removes this.\n[Service]\nExecStart=\nExecStart=%s%s\n", program, arguments), 0o644)
	} else {
		err = files.Remove(kubeletDropIn)
	}
	if err != nil {
		return err
	}
	return k.restart(ctx)
}
