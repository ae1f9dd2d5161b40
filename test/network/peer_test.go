//go:build peer

package network

import (
	"fmt"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

// Each proxy must take over from the other without --cleanup. Rules that were left would go on leading to the
// endpoint of their time.
func TestSwappingWithUpstreamLosesNoPacketAndLeavesNoStaleRule(t *testing.T) {
	defer forgetUpstream(t, theWorld(t).nodes[0])
	for _, ours := range modes {
		for _, theirs := range modes {
			t.Run(fmt.Sprintf("our %s and their %s", ours, theirs), func(t *testing.T) {
				w := inMode(t, ours)
				n := w.nodes[0]
				steady, moving := w.service(t, nil, ready(w.c)...), w.service(t, nodePort, ready(w.c)...)
				w.settle(t)
				swap := func(impl harness.Impl, mode string, to *pod) {
					n.proxy.Stop(t)
					w.configureProxy(t, n, impl, mode)
					n.proxy.Start(t)
					moving.setBackends(t, ready(to)...)
					for family := range 2 {
						w.a.reaches(t, "tcp", moving.clusterIP(family), to)
						w.outside.reaches(t, "tcp", moving.on(n, family, "tcp"), to)
					}
				}
				swap(harness.Upstream, theirs, w.d) // upstream removes another mode's rules before it has its own
				steadily(t, func() { swap(harness.Kermo, ours, w.b) }, map[*host]string{w.a.host: steady.clusterIP(0)})
			})
		}
	}
}

// forgetUpstream removes the two chains of upstream's proxy that ours must leave: upstream's kubelet writes
// KUBE-FIREWALL too, and CNI plugins jump to KUBE-MARK-MASQ. The tests that follow expect a node without them.
func forgetUpstream(t *testing.T, n *node) {
	n.proxy.Kill()
	n.run(t, harness.Bin(t, "kermo-proxy"), "--cleanup")
	for _, tool := range []string{"iptables", "ip6tables"} {
		for line := range strings.Lines(n.run(t, tool+"-save")) {
			if strings.Contains(line, "KUBE-") && !strings.Contains(line, "KUBE-FIREWALL") && !strings.Contains(line, "KUBE-MARK-MASQ") {
				t.Errorf("%s still has %s", tool, line)
			}
		}
		output(t, n.command(tool+"-restore"), "*nat\nCOMMIT\n*filter\nCOMMIT\n")
	}
}

// This gives upstream's count for the rollouts of TestOnALocalCluster, and shows that they can lose connections.
func TestUpstreamLosesConnectionsInRollouts(t *testing.T) {
	s := newSite(t, "apiserver", "scheduler", "controller-manager", "kubelet", "proxy")
	if plain, paused := s.rollouts(t, false), s.rollouts(t, true); plain.lost()+paused.lost() == 0 {
		t.Error("upstream lost none: the test is too gentle, or upstream has caught up")
	}
}
