package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/preflight"
	"kermo.dev/bootstrap/internal/probe"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/kube"
)

const apiPatience = time.Minute

// Options say what to change, and how carefully.
type Options struct {
	// From is the release's folder; by default that of this program.
	From string
	// Component, if set, leaves the others alone.
	Component string
	Gate      Gate
}

// Host is the node that this runs on.
type Host struct {
	out        io.Writer
	release    release
	only       string
	gate       Gate
	supervisor service.Supervisor
	lock       io.Closer

	node, socket, kubeletHealth string
	// settings are the host's own if Kermo made it a control-plane node, and else the cluster's as far as they can be had.
	settings     *config.Settings
	repository   string
	controlPlane bool
	// conn is the administrator's on a control-plane node, and else the kubelet's.
	conn       *kube.Conn
	kubeconfig string
	snapshot   string // once taken
	apiAway    bool   // as a rollback last found
}

// Open looks at this host. It needs no API, since a rollback may be what brings that back.
func Open(options Options, out io.Writer) (h *Host, err error) {
	if options.Gate.Timeout <= 0 || options.Gate.Settle < 0 {
		return nil, errors.New("--timeout must be positive, and --settle cannot be negative")
	}
	if err := preflight.Root().Run(); err != nil {
		return nil, err
	}
	own, err := layout.Programs()
	if err != nil {
		return nil, err
	}
	folder, err := filepath.Abs(cmp.Or(options.From, own))
	if err != nil {
		return nil, err
	}
	h = &Host{out: out, release: release(folder), only: shortName(options.Component), gate: options.Gate, settings: config.Default(), kubeconfig: layout.KubeletKubeconfig}
	if !files.Exists(h.release.path("images")) {
		return nil, fmt.Errorf("%s is no release of Kermo: it has no folder of images", folder)
	}
	if err := h.readKubelet(); err != nil {
		return nil, fmt.Errorf("this host is no node of a cluster: %w", err)
	}
	if h.supervisor, err = service.Detect(); err != nil {
		return nil, err
	}
	if files.Exists(layout.HostSettings) {
		if h.settings, err = config.LoadFile(layout.HostSettings); err != nil {
			return nil, err
		}
	}
	h.repository = h.settings.Cluster.ImageRepository
	if h.controlPlane = files.Exists(layout.Manifest(manifest.APIServer)) || h.supervisor.Has(manifest.APIServer); h.controlPlane {
		h.kubeconfig = layout.AdminKubeconfig
	}
	if h.conn, err = kube.Connect(h.kubeconfig, ""); err != nil {
		return nil, err
	}
	h.lock, err = files.Lock("/run/kermo/upgrade.lock")
	return h, err
}

// Close lets the next command in.
func (h *Host) Close() error { return h.lock.Close() }

func (h *Host) say(format string, args ...any) { fmt.Fprintf(h.out, format+"\n", args...) }

func shortName(name string) string {
	return strings.TrimPrefix(strings.TrimPrefix(name, "kube-"), "kermo-")
}

func (h *Host) readKubelet() error {
	identity, err := pki.KubeconfigPair(layout.KubeletKubeconfig)
	if err != nil {
		return err
	}
	h.node = strings.TrimPrefix(identity.Leaf.Subject.CommonName, "system:node:")
	kubelet := struct {
		Socket  string `json:"containerRuntimeEndpoint"`
		Address string `json:"healthzBindAddress"`
		Port    int    `json:"healthzPort"`
	}{Port: 10248}
	if _, err := configfile.Load(layout.KubeletConfig, &kubelet); err != nil {
		return err
	}
	h.socket = cmp.Or(kubelet.Socket, config.DefaultCRISocket)
	if kubelet.Port != 0 {
		h.kubeletHealth = "http://" + net.JoinHostPort(cmp.Or(kubelet.Address, "127.0.0.1"), strconv.Itoa(kubelet.Port)) + "/healthz"
	}
	return nil
}

// kubeletWorks asks for a heartbeat too: a kubelet that cannot reach the API calls itself healthy.
// A rollback without the API cannot ask for that.
func (h *Host) kubeletWorks(ctx context.Context, restarted time.Time) error {
	if h.kubeletHealth != "" {
		if err := probe.Get(ctx, h.kubeletHealth); err != nil {
			return err
		}
	}
	if h.apiAway {
		return nil
	}
	lease, err := kube.For[coordinationv1.Lease](h.conn).In(corev1.NamespaceNodeLease).Get(ctx, h.node)
	if err == nil && (lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Time.Before(restarted)) {
		err = errors.New("it has not renewed its node's lease")
	}
	return err
}

func (h *Host) runtimeWorks(ctx context.Context, _ time.Time) error {
	return cri.Ready(ctx, h.socket)
}

func journalOf(name string) journal { return journal(filepath.Join(layout.Changes, name)) }

func (h *Host) unit(name, unitName string, healthy func(context.Context, time.Time) error, programs ...string) component {
	return component{
		name: name, program: programs[0], journal: journalOf(name),
		part: &unit{Host: h, name: unitName, programs: programs, journal: journalOf(name), healthy: healthy},
	}
}

// planePods are those that the settings give a control-plane node, whether or not this is one.
func (h *Host) planePods() []*corev1.Pod {
	plane := manifest.ControlPlane{Cluster: h.settings.Cluster, Node: h.node, Endpoint: h.settings.Init.LocalAPIEndpoint}
	pods := plane.Daemons()
	if plane.Cluster.Etcd.Local != nil {
		pods = append([]*corev1.Pod{plane.Etcd(""), plane.EtcdOps()}, pods...)
	}
	return pods
}

// components lists what Kermo runs on this host, each after those that it depends on.
func (h *Host) components() (all []component, err error) {
	for _, pod := range h.planePods() {
		name, program := shortName(pod.Name), pod.Spec.Containers[0].Command[0]
		if files.Exists(layout.Manifest(pod.Name)) {
			running, err := readManifest(pod.Name)
			if err != nil {
				return nil, err
			}
			if _, ours := kermosImage(running.Spec.Containers[0].Image, h.repository); ours {
				all = append(all, component{name: name, program: program, journal: journalOf(name), part: &staticPod{Host: h, name: pod.Name, image: name}})
			} else if h.only == "" || h.only == name {
				h.say("[%s] is left alone: its manifest names %s, which is not from %s", name, running.Spec.Containers[0].Image, h.repository)
			}
		} else if h.supervisor.Has(pod.Name) {
			url, err := probe.URL(pod)
			if err != nil {
				return nil, err
			}
			all = append(all, h.unit(name, pod.Name, func(ctx context.Context, _ time.Time) error { return probe.Get(ctx, url) }, program))
		}
	}
	if h.supervisor.Has(manifest.AgentService) {
		all = append(all, h.unit("agent", manifest.AgentService, func(context.Context, time.Time) error { return nil }, "kermoadm"))
	}
	if h.supervisor.Has(manifest.ContainerdService) {
		all = append(all, h.unit("containerd", manifest.ContainerdService, h.runtimeWorks, manifest.RuntimePrograms...))
	}
	if h.supervisor.Has(manifest.KubeletService) {
		all = append(all, h.unit("kubelet", manifest.KubeletService, h.kubeletWorks, kubeletProgram))
	} else if files.Exists(kubeletDropIn) {
		all = append(all, h.unit("kubelet", upstreamKubelet, h.kubeletWorks, kubeletProgram))
	}
	return all, nil
}

// addons lists the workloads that run Kermo's images. Only a control-plane node may see them.
func (h *Host) addons(ctx context.Context) (all []component, err error) {
	if !h.controlPlane {
		return nil, nil
	}
	workloads, err := h.workloads(ctx)
	for _, w := range workloads {
		if image, ours := kermosImage(w.pod.Containers[0].Image, h.repository); ours && files.Exists(h.release.path("images/"+image+".tar")) {
			c := component{name: shortName(w.name), journal: journalOf(shortName(w.name)), part: &addon{Host: h, name: w.name, image: image, daemonSet: w.daemonSet}}
			if c.name == "proxy" {
				c.program = "kermo-proxy"
			}
			all = append(all, c)
		}
	}
	return all, err
}
