//go:build slow

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/systemdhost"
)

func TestTheTarballAndMakeInstallWorkAwayFromTheClone(t *testing.T) {
	run := func(command ...string) string {
		t.Helper()
		process := exec.Command(command[0], command[1:]...)
		process.Dir = "/"
		out, err := localcluster.Run(process)
		harness.Must(t, err)
		return out
	}
	dist, tarball := filepath.Join(harness.Root(t), "dist"), fmt.Sprintf("kermo-%s-linux-%s.tar.gz", version.Kermo, runtime.GOARCH)
	mustContain(t, run("env", "-C", dist, "sha256sum", "--check", "SHA256SUMS"), tarball+": OK")
	for name, install := range map[string]func(prefix string){
		"the tarball": func(prefix string) {
			run("tar", "-xf", filepath.Join(dist, tarball), "-C", prefix, "--strip-components=1")
		},
		"make install": func(prefix string) { run("make", "-C", harness.Root(t), "install", "PREFIX="+prefix) },
	} {
		prefix, dir := t.TempDir(), filepath.Join(t.TempDir(), "cluster")
		install(prefix)
		if links := run("find", prefix, "-lname", "/*", "-o", "-xtype", "l"); links != "" {
			t.Errorf("%s has links that lead out of it, or nowhere:\n%s", name, links)
		}
		run("env", "-C", prefix, "sh", "-ec", "bin/etcdctl version; bin/etcdutl version; bin/crictl --version; test -s share/zsh/vendor-completions/_kermoadm")
		func() {
			defer run(prefix+"/bin/kermoadm", "local", "down", "--dir", dir)
			run(prefix+"/bin/kermoadm", "local", "up", "--dir", dir, "--workers=0", "--offline")
			mustContain(t, run(prefix+"/bin/kubectl", "--kubeconfig", dir+"/kubeconfig", "--cache-dir", t.TempDir(), "get", "nodes"), " Ready ")
		}()
	}
}

// The second form runs on the host that the first was reset on.
func TestThePackageOnAHostWithSystemd(t *testing.T) {
	deb := filepath.Join(harness.Root(t), "dist", fmt.Sprintf("kermo_%s_%s.deb", version.Kermo, runtime.GOARCH))
	if _, err := os.Stat(deb); err != nil {
		t.Fatalf("%v: run `make release`", err)
	}
	h := host{systemdhost.Start(t)}
	h.Put(t, "/root/kermo.deb", deb)
	h.Run(t, "dpkg", "--install", "/root/kermo.deb")
	h.Run(t, "sh", "-ec", "etcdctl version; etcdutl version; crictl --version; test -s /usr/share/bash-completion/completions/kermoadm")
	h.upstreamsKubeletIsInTheWay(t)
	for _, form := range []string{"static-pods", "systemd"} {
		if !t.Run(form, func(t *testing.T) { h.runsAs(t, form) }) {
			return
		}
	}
	h.Run(t, "dpkg", "--remove", "kermo")
	if left := h.Run(t, "find", "/usr/bin", "/usr/lib", "-maxdepth", "1", "(", "-name", "kermo*", "-o", "-lname", "*kermo*", ")"); left != "" {
		t.Errorf("the package left %s", left)
	}
}

// Upstream's package enables a unit that keeps failing until a node's files appear.
func (h host) upstreamsKubeletIsInTheWay(t *testing.T) {
	unit := harness.WriteFile(t, h.OnDisk("/etc/systemd/system/kubelet.service"), "[Service]\nExecStart=/bin/false\nRestart=always\nRestartSec=10\n[Install]\nWantedBy=multi-user.target\n")
	h.Run(t, "systemctl", "enable", "--now", "kubelet")
	_, err := h.Try("kermoadm", "init")
	mustFail(t, err, "[Service-Kubelet]", "systemctl disable --now kubelet")
	h.Run(t, "systemctl", "disable", "--now", "kubelet")
	harness.Must(t, os.Remove(unit))
}

func (h host) runsAs(t *testing.T, form string) {
	harness.WriteFile(t, h.OnDisk("/root/init.yaml"), `
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: 10.244.0.0/16}
---
apiVersion: kermoadm.kermo.dev/v1alpha1
kind: KermoConfiguration
floatingAddress: `+floatingAddress+`
runAs: `+form+"\n---"+sharedKernel)
	mustContain(t, h.Run(t, "kermoadm", "init", "--config=/root/init.yaml"), "kermoadm join "+floatingAddress+":6443")
	url := h.deployExample(t)
	h.awaitExample(t, url, 3)
	mustContain(t, h.Run(t, "kubectl", "logs", "deployment/web"), "is listening")

	units := []string{"containerd", "kermo-kubelet", "kermo-agent"}
	staticPods := h.Run(t, "find", "/etc/kubernetes/manifests", "-type", "f")
	if form == "systemd" {
		units = append(units, "etcd", "kermo-etcd-ops", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
		h.isConfined(t, "kube-apiserver")
	}
	if (staticPods == "") != (form == "systemd") {
		t.Errorf("the static pods are %q", staticPods)
	}

	h.PowerOff(t)
	h.PowerOn(t)
	harness.Eventually(t, "the units have told systemd that they are ready, and the API takes a write", func() error {
		states, err := h.Try(append([]string{"systemctl", "is-active"}, units...)...)
		if err != nil || states+"\n" != strings.Repeat("active\n", len(units)) {
			return fmt.Errorf("%v are %q", units, states)
		}
		_, err = h.Try("kubectl", "scale", "deployment", "web", "--replicas=2", "--request-timeout=5s")
		return err
	})
	h.awaitExample(t, url, 2)

	if form == "systemd" {
		h.Run(t, "sh", "-ec", "mkdir /srv; cp -R /usr/lib/kermo /srv/next; echo >>/srv/next/kermo-apiserver")
		running := func(program string) {
			h.Run(t, "cmp", program, "/proc/"+h.Run(t, "systemctl", "show", "--value", "-p", "MainPID", "kube-apiserver")+"/exe")
		}
		h.Run(t, "/srv/next/kermoadm", "upgrade", "apply", "--settle=1s")
		running("/srv/next/kermo-apiserver")
		h.Run(t, "kermoadm", "upgrade", "rollback", "--settle=1s")
		running("/usr/lib/kermo/kermo-apiserver")
	}
	h.Run(t, "kermoadm", "reset", "--force")
	if left := h.Run(t, "find", "/etc/kubernetes", "/var/lib/etcd", "/etc/systemd/system", "-type", "f", "-not", "-path", "*.d/*"); left != "/etc/systemd/system/containerd.service" {
		t.Errorf("reset left %s", left)
	}
	if _, err := localcluster.Get(h.transport(), "http://127.0.0.1:2381/livez"); err == nil {
		t.Error("etcd still answers")
	}
}

func (h host) isConfined(t *testing.T, unit string) {
	pid := h.Run(t, "systemctl", "show", "--value", "-p", "MainPID", unit)
	mustContain(t, h.Run(t, "cat", "/proc/"+pid+"/status"), "NoNewPrivs:\t1", "Seccomp:\t2", "CapEff:\t0000000000000400")
	_, err := h.Try("touch", "/proc/"+pid+"/root/etc/kubernetes/pki/ca.key")
	mustFail(t, err, "Read-only")
}
