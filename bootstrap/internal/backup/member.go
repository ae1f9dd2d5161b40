package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/cri"
	"kermo.dev/bootstrap/internal/etcdmember"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/service"
	"kermo.dev/staging/kube"
)

var errNotStopped = errors.New("this host's etcd is not stopped: first run `kermoadm restore stop` on every control-plane host")

func inProgress(mark string) bool {
	written, _ := os.ReadFile(layout.RestoreMark)
	return string(written) == mark
}

// Stop ends this host's etcd until a restore or a join. Its data stays, and so does every other pod.
func Stop(ctx context.Context, run config.Run, out io.Writer) error {
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	if err := files.Remove(layout.RestoreMark); err != nil {
		return err
	}
	m, stopped, err := ownMember()
	if err == nil && !stopped {
		err = m.stop(ctx)
	}
	if err == nil {
		err = awaitStop(ctx, run)
	}
	if err != nil {
		return err
	}
	w.say("etcd is stopped here. `kermoadm restore cancel` starts it again as it was.")
	return nil
}

// Cancel starts the etcd that Stop ended.
func Cancel(ctx context.Context, out io.Writer) error {
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	m, stopped, err := ownMember()
	switch {
	case err != nil:
		return err
	case !stopped:
		return errors.New("this host's etcd is not stopped")
	case files.Exists(layout.RestoreMark) || !files.Exists(filepath.Join(m.dataDir, "member")):
		return fmt.Errorf("%s no longer holds the data that etcd was stopped with: go on with `kermoadm restore` or `kermoadm restore join`", m.dataDir)
	}
	return m.start(ctx)
}

func (m member) stop(ctx context.Context) error {
	if !asUnits() {
		return rename(layout.Manifest(manifest.Etcd), layout.StoppedEtcd)
	}
	supervisor, err := service.Detect()
	if err == nil {
		err = m.save()
	}
	if err != nil {
		return err
	}
	return supervisor.Disable(ctx, manifest.Etcd)
}

func (m member) save() error {
	data, err := yaml.Marshal(m.pod)
	if err != nil {
		return err
	}
	return files.Write(layout.StoppedEtcd, data, 0o600)
}

func (m member) start(ctx context.Context) error {
	if !asUnits() {
		return rename(layout.StoppedEtcd, layout.Manifest(manifest.Etcd))
	}
	supervisor, err := service.Detect()
	if err == nil {
		err = supervisor.Enable(ctx, manifest.Unit(m.pod))
	}
	if err != nil {
		return err
	}
	return files.Remove(layout.StoppedEtcd)
}

func awaitStop(ctx context.Context, run config.Run) error {
	return retry.Until(ctx, run.Timeouts.Etcd.Duration, func(ctx context.Context) error {
		running, err := cri.HasReadyPod(ctx, run.Node.CRISocket, map[string]string{"component": manifest.Etcd, "tier": "control-plane"})
		if running {
			return errors.New("the kubelet has not stopped etcd's pod; is the kubelet running?")
		}
		return err
	})
}

// member is this host's etcd, as its manifest has it.
type member struct {
	name, peerURLs, dataDir string
	pod                     *corev1.Pod
}

// ownMember also reports whether it is stopped.
func ownMember() (m member, stopped bool, err error) {
	var pod *corev1.Pod
	if stopped = files.Exists(layout.StoppedEtcd) && !runs(manifest.Etcd); stopped {
		pod, err = readPod(layout.StoppedEtcd)
	} else {
		pod, err = installed(manifest.Etcd)
	}
	if err != nil {
		return m, false, fmt.Errorf("finding this host's etcd: %w", err)
	}
	m = member{flagOf(pod, "name"), flagOf(pod, "initial-advertise-peer-urls"), onHost(pod, filepath.Clean(flagOf(pod, "data-dir"))), pod}
	if m.name == "" || m.peerURLs == "" || m.dataDir == "" {
		return m, false, errors.New("etcd's manifest needs --name, --initial-advertise-peer-urls, and a --data-dir on the host")
	}
	return m, stopped, nil
}

// setDataAside keeps the old data inside the data folder, which may be a disk of its own.
func (w *workshop) setDataAside(m member) error {
	data := filepath.Join(m.dataDir, "member")
	if !files.Exists(data) {
		return nil
	}
	aside := data + "-before-" + time.Now().UTC().Format("20060102T150405.000Z")
	w.say("The old data is kept as %s; delete it once all is well.", aside)
	return rename(data, aside)
}

// startAmong keeps the manifest's other flags. With the state "existing", an etcd whose data has gone fails, instead of
// founding an empty cluster, which would make the kubelets end every pod.
func (m member) startAmong(ctx context.Context, initialCluster string) error {
	container := &m.pod.Spec.Containers[0]
	replaced := func(word string) bool {
		return strings.HasPrefix(word, "--initial-cluster=") || strings.HasPrefix(word, "--initial-cluster-state=")
	}
	container.Args = slices.DeleteFunc(container.Args, replaced)
	container.Command = slices.DeleteFunc(container.Command, replaced)
	last := &container.Command
	if len(container.Args) > 0 || len(container.Command) == 0 {
		last = &container.Args
	}
	*last = append(*last, "--initial-cluster="+initialCluster, "--initial-cluster-state=existing")
	if err := m.save(); err != nil {
		return err
	}
	return m.start(ctx)
}

// Join makes this host's stopped etcd a new member of the cluster at a client URL.
func Join(ctx context.Context, endpoint string, run config.Run, out io.Writer) error {
	w, err := openWorkshop(out)
	if err != nil {
		return err
	}
	defer w.close()
	const mark = "join"
	m, stopped, err := ownMember()
	if err != nil {
		return fmt.Errorf("%w; a new host joins with `kermoadm join --control-plane`", err)
	} else if !stopped && !inProgress(mark) {
		return errNotStopped
	}
	programs, err := layout.Programs()
	if err != nil {
		return err
	}
	certificates := filepath.Dir(filepath.Dir(onHost(m.pod, flagOf(m.pod, "trusted-ca-file"))))
	joining := etcdmember.Member{
		Programs: programs, Store: pki.Store{Cluster: config.Cluster{CertificatesDir: certificates}},
		Endpoints: []string{endpoint}, Name: m.name, PeerURL: m.peerURLs,
	}
	if stopped {
		if err := awaitStop(ctx, run); err != nil {
			return err
		}
		initialCluster, err := joining.Add(ctx)
		if err == nil {
			err = w.setDataAside(m)
		}
		if err == nil {
			err = files.Write(layout.RestoreMark, []byte(mark), 0o600)
		}
		if err == nil {
			err = m.startAmong(ctx, initialCluster)
		}
		if err != nil {
			return err
		}
	}
	w.say("Waiting for %s to catch up.", m.name)
	if err := joining.Promote(ctx, run.Timeouts.ControlPlane.Duration); err != nil {
		return err
	}
	if err := awaitAPI(ctx, run); err != nil {
		return err
	}
	w.say("%s is a voting member again.", m.name)
	return files.Remove(layout.RestoreMark)
}

func awaitAPI(ctx context.Context, run config.Run) error {
	apiserver, err := installed(manifest.APIServer)
	if err != nil {
		return err
	}
	conn, err := kube.Connect(layout.AdminKubeconfig, "https://"+endpointOf(apiserver).HostPort())
	if err != nil {
		return err
	}
	err = retry.Until(ctx, run.Timeouts.ControlPlane.Duration, func(ctx context.Context) error {
		_, err := conn.GetRaw(ctx, "/readyz")
		return err
	})
	if err != nil {
		return fmt.Errorf("the data is in place, but this host's apiserver is not ready (see %s; this command can be run again): %w", layout.PodLogs, err)
	}
	return nil
}
