//go:build slow

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func TestThreeControlPlanes(t *testing.T) {
	c := cluster{localcluster.Up(t, localcluster.Options{Workers: 2, ControlPlanes: 3})}
	c.exampleRuns(t)
	c.awaitWrite(t, "first")
	c.runSteps(t, []step{
		{"writes resume without any one of them", cluster.anyOneMayBeLost},
		{"the floating address leaves an apiserver that hangs", cluster.holdersAPIServerHangs},
		{"without two, writes fail and Services answer", cluster.twoAreLost},
		{"the holder of the floating address is upgraded", cluster.holderIsUpgraded},
		{"one that is reset leaves etcd, and can join again", cluster.resetAndRejoin},
		{"one that lost its disk replaces its member", cluster.rebuiltHostRejoins},
		{"certificates are renewed by hand", cluster.renewedCertificatesWork},
		{"a reset worker keeps what was mounted, and joins again", cluster.workerIsReset},
		{"up brings back a cluster whose host restarted", cluster.upAfterHostRestart},
		{"up adds a worker", cluster.upAddsWorker},
	})
}

// awaitWrite makes a ConfigMap, as soon as the cluster takes one.
func (c cluster) awaitWrite(t *testing.T, name string) {
	t.Helper()
	harness.Eventually(t, "a write succeeds", func() error {
		_, err := localcluster.Run(c.KubectlCommand(t, "create", "configmap", name, "--request-timeout=5s"))
		if err != nil && strings.Contains(err.Error(), "already exists") {
			return nil
		}
		return err
	})
}

func (c cluster) awaitAPIServer(t *testing.T, node string) {
	t.Helper()
	harness.Eventually(t, "the apiserver of "+node+" is ready", func() error {
		_, err := c.TryExec(t, node, "kubectl", "--kubeconfig=/etc/kubernetes/scheduler.conf", "get", "--raw=/readyz", "--request-timeout=5s")
		return err
	})
}

func (c cluster) joinsAsThirdMember(t *testing.T, node string) {
	uploaded := strings.Fields(c.Exec(t, "cp1", "kermoadm", "init", "phase", "upload-certs", "--upload-certs"))
	join := strings.Fields(c.Exec(t, "cp1", "kermoadm", "token", "create", "--print-join-command", "--certificate-key", uploaded[len(uploaded)-1]))
	c.Exec(t, node, join...)
	members := c.Exec(t, node, "kermo-etcd-ops", "member", "list")
	if strings.Count(members, ":2380") != 3 || strings.Contains(members, "learner") {
		t.Errorf("the members are:\n%s", members)
	}
	c.awaitAPIServer(t, node)
}

func (c cluster) resetAndRejoin(t *testing.T) {
	_, err := c.TryExec(t, "cp3", "kermoadm", "reset")
	mustFail(t, err, "nothing was changed")
	c.Exec(t, "cp3", "kermoadm", "reset", "--force")
	if left := c.Exec(t, "cp3", "find", "/etc/kubernetes", "/var/lib/etcd", "/var/lib/kubelet", "-type", "f"); left != "" {
		t.Errorf("files are left:\n%s", left)
	}
	if left := c.Exec(t, "cp3", "ctr", "containers", "list", "-q"); left != "" {
		t.Errorf("containers are left:\n%s", left)
	}
	if members := c.Exec(t, "cp1", "kermo-etcd-ops", "member", "list"); strings.Contains(members, "cp3") {
		t.Errorf("the members are:\n%s", members)
	}
	c.Kubectl(t, "delete", "node", "cp3")
	c.joinsAsThirdMember(t, "cp3")
}

func (c cluster) rebuiltHostRejoins(t *testing.T) {
	c.Local(t, "stop", "cp2")
	harness.Must(t, os.RemoveAll(c.OnDisk("cp2", "/")))
	c.Local(t, "start", "cp2")
	c.awaitWrite(t, "without-disk")
	c.Kubectl(t, "delete", "node", "cp2")
	c.joinsAsThirdMember(t, "cp2")
}

func (c cluster) renewedCertificatesWork(t *testing.T) {
	certificate := func() string { return c.Exec(t, "cp2", "cat", "/etc/kubernetes/pki/apiserver.crt") }
	before := certificate()
	mustContain(t, c.Exec(t, "cp2", "kermoadm", "certs", "check-expiration"), "apiserver ", "etcd-peer ", "admin.conf ", "364d")
	c.Exec(t, "cp2", "kermoadm", "certs", "renew", "all")
	if certificate() == before {
		t.Error("the apiserver's certificate is the same")
	}
	c.Local(t, "stop", "cp2")
	c.Local(t, "start", "cp2")
	c.awaitAPIServer(t, "cp2")
}

func (c cluster) workerIsReset(t *testing.T) {
	const volume = "/var/lib/kubelet/plugins/someones-volume"
	c.Exec(t, "w1", "sh", "-ec", fmt.Sprintf("mkdir -p /srv/data %[1]s; echo precious > /srv/data/file; mount --bind /srv/data %[1]s", volume))
	c.Exec(t, "w1", "kermoadm", "reset", "--force")
	mustContain(t, c.Exec(t, "w1", "cat", "/srv/data/file"), "precious")
	c.Kubectl(t, "delete", "node", "w1")
	c.Exec(t, "w1", strings.Fields(c.Exec(t, "cp1", "kermoadm", "token", "create", "--print-join-command"))...)
	c.awaitNode(t, "w1", true)
	mustContain(t, c.runPod(t, "again", localcluster.DemoImage, "echo", "it runs"), "it runs")
}

// The end of the hub takes the network with it, and up then restarts every node.
func (c cluster) upAfterHostRestart(t *testing.T) {
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); string(command) == c.Dir+"/programs/kermoadm\x00local\x00hub\x00" {
			pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			harness.Must(t, err)
			harness.Must(t, syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	harness.Eventually(t, "the network is gone", func() error {
		if _, err := localcluster.Run(c.LocalCommand(t, "url", "30080")); err == nil {
			return errors.New("a port can be published")
		}
		return nil
	})
	mustContain(t, c.Local(t, "up"), "starting cp1", "starting w1")
	c.Kubectl(t, "get", "configmap", "first")
}

func (c cluster) upAddsWorker(t *testing.T) {
	c.Local(t, "up", "--workers=3")
	if nodes := mustGet[corev1.NodeList](t, c, "nodes").Items; len(nodes) != 6 {
		t.Errorf("there are %d nodes, want 6", len(nodes))
	}
}
