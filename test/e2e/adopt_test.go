//go:build peer

package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/systemdhost"
)

// What a distribution's packages and an operator would have put on a host.
var kubeadmHostFiles = map[string]string{
	"/etc/systemd/system/containerd.service": "[Service]\nType=notify\nExecStart=/usr/local/bin/containerd\nDelegate=yes\nKillMode=process\n",
	"/etc/systemd/system/kubelet.service": `[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
Environment="FILES=--kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml"
ExecStart=/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $FILES $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=2
`,
	"/etc/containerd/config.toml": `version = 3
[plugins.'io.containerd.cri.v1.images']
  pinned_images.sandbox = 'localhost/kermo/pause:` + version.Kermo + `'
[plugins.'io.containerd.cri.v1.runtime']
  restrict_oom_score_adj = true
  containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
  containerd.runtimes.runc.options.SystemdCgroup = true
`,
	"/etc/cni/net.d/10-pods.conflist": `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
		{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}`,
	"/root/kubeadm.yaml": `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {imagePullPolicy: Never, ignorePreflightErrors: [all]}
skipPhases: [addon/coredns]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: ` + version.Kubernetes + `
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: 10.244.0.0/16}
etcd: {local: {imageTag: 3.7.4}}
---` + sharedKernel,
}

func kubeadmCluster(t *testing.T) host {
	h := host{systemdhost.Start(t)}
	for path, text := range kubeadmHostFiles {
		harness.WriteFile(t, h.OnDisk(path), text)
	}
	h.Put(t, "/opt/cni/bin", harness.Bin(t, "cni"))
	for _, program := range []string{
		harness.PeerBin(t, "kubeadm"), harness.PeerBin(t, "kubelet"), harness.Bin(t, "kubectl"),
		harness.Bin(t, "containerd"), harness.Bin(t, "containerd-shim-runc-v2"), harness.Bin(t, "runc"), harness.Bin(t, "ctr"),
	} {
		h.Put(t, "/root/packaged/"+filepath.Base(program), program)
	}
	h.Run(t, "sh", "-ec", "ln -sf /root/packaged/* /usr/local/bin/; echo 1 >/proc/sys/net/ipv4/ip_forward; systemctl daemon-reload; systemctl start containerd")

	images := map[string][]string{"etcd:3.7.4": {harness.Bin(t, "etcd")}, "kube-proxy:" + version.Kubernetes: {"-tool", "nft", "-tool", "iptables", harness.PeerBin(t, "kube-proxy")}}
	for _, daemon := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		images[daemon+":"+version.Kubernetes] = []string{harness.PeerBin(t, daemon)}
	}
	for name, args := range images {
		_, err := localcluster.Run(exec.Command(harness.Bin(t, "mkimage"), append([]string{"-o", h.OnDisk("/root/images/" + name + ".tar"), "-name", "registry.k8s.io/" + name}, args...)...))
		harness.Must(t, err)
	}
	for _, name := range []string{"pause", "demo"} {
		h.Put(t, "/root/images/"+name+".tar", harness.Bin(t, "images/"+name+".tar"))
	}
	h.Run(t, "sh", "-ec", "for image in /root/images/*; do ctr -n k8s.io images import --local --no-unpack $image; done")
	h.Run(t, "kubeadm", "init", "--config=/root/kubeadm.yaml")
	return h
}

// whoRuns returns the program behind each daemon's process.
func (h host) whoRuns(t *testing.T) string {
	return h.Run(t, "sh", "-c", "readlink /proc/[0-9]*/exe | grep -o '[^/]*$' | grep -E '^(kube|kermo-)' | sort | xargs")
}

func TestAClusterOfKubeadmsIsAdoptedAndGivenBack(t *testing.T) {
	h := kubeadmCluster(t)
	daemons := []string{"scheduler", "controller-manager", "apiserver", "proxy", "kubelet"}
	for _, name := range []string{"kermoadm", "kermo-etcd-ops", "ctr"} {
		h.Put(t, "/opt/kermo/"+name, harness.Bin(t, name))
	}
	for _, name := range daemons {
		h.Put(t, "/opt/kermo/kermo-"+name, harness.Bin(t, "kermo-"+name))
		h.Put(t, "/opt/kermo/images/"+name+".tar", harness.Bin(t, "images/"+name+".tar"))
	}
	adopt := func(args ...string) error {
		out, err := h.Try(append([]string{"/opt/kermo/kermoadm", "adopt", "--settle=2s", "--timeout=2m"}, args...)...)
		t.Logf("adopt %v:\n%s", args, out)
		return err
	}
	manifests := func() string { return h.Run(t, "sh", "-c", "cat /etc/kubernetes/manifests/*") }
	url := h.deployExample(t)
	containers, original, upstream := h.awaitExample(t, url, 3), manifests(), h.whoRuns(t)
	load := startTraffic(t, "requests to the Service", 200*time.Millisecond, getter(h.transport(), url))

	h.Run(t, "kubectl", "run", "claimant", "--image", localcluster.DemoImage, `--overrides={"spec": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}}`)
	mustFail(t, adopt("--component=scheduler"), "the pod default/claimant: resourceClaims")
	h.Run(t, "kubectl", "delete", "pod", "claimant")
	_, err := h.Try("/opt/kermo/kermoadm", "init")
	mustFail(t, err, "[Service-Kubelet]", "kermoadm adopt")
	_, err = h.Try("/opt/kermo/kermoadm", "reset", "--force")
	mustFail(t, err, "kermoadm did not make it")

	for _, name := range daemons {
		harness.Must(t, adopt("--component="+name))
		mustContain(t, h.whoRuns(t), "kermo-"+name)
	}
	if now := h.whoRuns(t); strings.Contains(" "+now, " kube") {
		t.Errorf("these run: %s", now)
	}
	if mode, err := localcluster.Get(h.transport(), "http://127.0.0.1:10249/proxyMode"); mode != "iptables" {
		t.Errorf("the proxy left upstream's mode for %q (error %v)", mode, err)
	}
	works := func(replicas int) {
		harness.Eventually(t, "the example is scaled", func() error {
			_, err := h.Try("kubectl", "scale", "deployment", "web", fmt.Sprint("--replicas=", replicas))
			return err
		})
		now := h.awaitExample(t, url, replicas)
		if slices.ContainsFunc(containers, func(id string) bool { return !slices.Contains(now, id) }) {
			t.Errorf("the example's containers went from %v to %v", containers, now)
		}
	}
	works(4)

	harness.Must(t, adopt("--undo"))
	if now := h.whoRuns(t); now != upstream || manifests() != original {
		t.Errorf("these ran: %s\nthese run: %s\nand the manifests are:\n%s", upstream, now, manifests())
	}
	works(5)
	load.mustNeverFail(t)
}
