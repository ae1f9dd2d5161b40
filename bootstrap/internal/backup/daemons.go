package backup

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/configfile"
)

func readPod(path string) (*corev1.Pod, error) {
	pod := &corev1.Pod{}
	if _, err := configfile.Load(path, pod); err != nil {
		return nil, err
	}
	if len(pod.Spec.Containers) == 0 {
		return nil, fmt.Errorf("%s has no container", path)
	}
	return pod, nil
}

func podsOf(settings *config.Settings, node string, endpoint config.Endpoint) []*corev1.Pod {
	plane := manifest.ControlPlane{
		Cluster: settings.Cluster, Node: node, Endpoint: endpoint, VerifyKubelets: manifest.KubeletConfig(settings)["serverTLSBootstrap"] == true,
	}
	if settings.Cluster.Etcd.Local == nil {
		return plane.Daemons()
	}
	return append(plane.Daemons(), plane.Etcd(""), plane.EtcdOps())
}

// hostSettings are those that this host's control plane was made with.
func hostSettings() (*config.Settings, error) {
	settings, err := config.LoadFile(layout.HostSettings)
	if err != nil {
		return nil, err
	}
	_, err = settings.Load(layout.KubeletConfig)
	return settings, err
}

func asUnits() bool {
	settings, err := config.LoadFile(layout.HostSettings)
	return err == nil && settings.Cluster.Kermo.RunAs == config.RunAsSystemd
}

// runs reports whether a daemon of the control plane is installed, in either form.
func runs(name string) bool {
	if files.Exists(layout.Manifest(name)) {
		return true
	}
	supervisor, err := service.Detect()
	return err == nil && supervisor.Has(name)
}

// installed returns a daemon's static pod, or the pod that its unit was made from.
func installed(name string) (*corev1.Pod, error) {
	if !asUnits() {
		return readPod(layout.Manifest(name))
	}
	settings, err := hostSettings()
	if err != nil {
		return nil, err
	}
	pods := podsOf(settings, settings.Init.Node.Name, settings.Init.LocalAPIEndpoint)
	if i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Name == name }); i >= 0 && runs(name) {
		return pods[i], nil
	}
	return nil, fmt.Errorf("the unit %s: %w", name, fs.ErrNotExist)
}

// unitEdits names the operator's changes to a daemon's unit, which the settings do not show.
func unitEdits(pod *corev1.Pod) (edits []string) {
	path := service.SystemdPath(pod.Name)
	if files.Exists(path + ".d") {
		edits = append(edits, path+".d")
	}
	unit, _ := os.ReadFile(path) // a static pod has none
	for word := range bytes.FieldsSeq(unit) {
		name, _, _ := bytes.Cut(bytes.Trim(word, `"`), []byte("="))
		if flag, is := bytes.CutPrefix(name, []byte("--")); is && !bytes.HasPrefix(flag, []byte("initial-")) && len(named(flagsOf(pod), string(flag))) == 0 {
			edits = append(edits, fmt.Sprintf("%s in %s", name, path))
		}
	}
	return edits
}
