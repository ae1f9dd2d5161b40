//go:build vm && peer

package network

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/vm"
)

// Upstream's IPVS mode needs the ipset program.
func TestVMTakingOverFromUpstreamsIPVSMode(t *testing.T) {
	peers := filepath.Dir(harness.PeerBin(t, "kube-proxy"))
	if !enterGuest(t, vm.Options{Folders: []string{peers}, Env: []string{"KERMO_PEER_DIR=" + peers}}) {
		return
	}
	w := theWorld(t)
	n := w.nodes[0]
	steady, moving := w.service(t, nil, ready(w.c)...), w.service(t, nodePort, ready(w.c)...)
	swap := func(impl harness.Impl, mode string, to *pod) {
		n.proxy.Kill()
		w.configureProxy(t, n, impl, mode)
		n.proxy.Start(t)
		moving.setBackends(t, ready(to)...)
		for family := range 2 {
			w.a.reaches(t, "tcp", moving.clusterIP(family), to)
			w.outside.reaches(t, "tcp", moving.on(n, family, "tcp"), to)
		}
	}
	leftNothing := func(mode string) {
		harness.Eventually(t, "nothing is left of upstream's rules", func() error {
			rules := n.run(t, "iptables-save") + n.run(t, "ip6tables-save") + n.run(t, "ip", "link")
			if strings.Contains(rules, "--match-set") || strings.Contains(rules, "kube-ipvs0") != (mode == "ipvs") {
				return fmt.Errorf("in %s mode there is:\n%s", mode, rules)
			}
			return nil
		})
	}
	swap(harness.Upstream, "ipvs", w.d)
	steadily(t, func() {
		swap(harness.Kermo, "ipvs", w.b)
		leftNothing("ipvs")
	}, map[*host]string{w.a.host: steady.clusterIP(0)})
	swap(harness.Upstream, "ipvs", w.d)
	swap(harness.Kermo, "nftables", w.b)
	leftNothing("nftables")
}
