//go:build vm && peer

package kubelet

import (
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/vm"
)

// Of the scenarios that both kubelets pass, this one needs more than the host's kernel may have.
func TestVMUpstreamAppliesTheSameAppArmorProfile(t *testing.T) {
	upstream := harness.PeerBin(t, "kubelet")
	if !vm.Inside() {
		dir := filepath.Dir(upstream)
		hostGuest(t, vm.Options{Folders: []string{dir}, Env: []string{"KERMO_PEER_DIR=" + dir}})
		return
	}
	g := installGuest(t)
	g.sh(`ln -sfT "$1" /var/lib/kermo/bin/kermo-kubelet`, upstream)
	g.driver = "systemd"
	g.start()
	g.awaitNode("has upstream's kubelet", func(n *corev1.Node) bool { return !strings.Contains(n.Status.NodeInfo.KubeletVersion, "kermo") })
	g.appArmor()
}
