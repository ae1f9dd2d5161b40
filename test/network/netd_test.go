package network

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kermo.dev/test/internal/harness"
)

func TestPodsExchangeFullSizePacketsAcrossSubnets(t *testing.T) {
	w := theWorld(t)
	pods := []*pod{w.a, w.b, w.c, w.d}
	for family, headers := range []int{28, 48} {
		for _, from := range pods {
			for _, to := range pods {
				seenAs(t, from.reaches(t, "tcp", at(to.addrs[family], serverPort), to)[to.name], from.addrs[family])
				from.node.reaches(t, "tcp", at(to.addrs[family], serverPort), to)
				conn, err := from.dial("udp", at(to.addrs[family], serverPort), likely)
				harness.Must(t, err)
				if _, err := exchange(conn, from.mtu(t)-headers, surely); err != nil {
					t.Errorf("a full packet from %s to %s: %v", from.name, to.name, err)
				}
				conn.Close()
			}
			a, err := from.ask("tcp", at(w.outside.addrs[family], serverPort), surely)
			harness.Must(t, err)
			seenAs(t, a, from.node.addrs[family])
		}
	}
	if mtu := w.a.mtu(t); mtu != 1450 {
		t.Errorf("the pod's MTU is %d, want 1450", mtu)
	}
	for to, link := range map[*pod]string{w.c: "dev eth0", w.d: "dev kermo-vxlan"} {
		if got := w.a.node.run(t, "ip", "route", "get", to.addrs[0].String()); !strings.Contains(got, link) {
			t.Errorf("the route to %s is %q, want %s", to.name, got, link)
		}
	}
}

func (h *host) mtu(t *testing.T) (mtu int) {
	harness.Must(t, h.inside(func() error {
		link, err := net.InterfaceByName("eth0")
		if err == nil {
			mtu = link.MTU
		}
		return err
	}))
	return mtu
}

func TestRoutesFollowNodes(t *testing.T) {
	w := theWorld(t)
	late := w.addNode(t, 4, 2)
	p := late.attach(t, "late")
	for family := range 2 {
		w.a.reaches(t, "tcp", at(p.addrs[family], serverPort), p)
		w.d.reaches(t, "tcp", at(p.addrs[family], serverPort), p)
	}
	harness.Must(t, w.api.CoreV1().Nodes().Delete(t.Context(), late.name, metav1.DeleteOptions{}))
	harness.Eventually(t, "nothing leads to the deleted node", func() error {
		n := w.a.node
		state := n.run(t, "ip", "route") + n.run(t, "ip", "-6", "route") + n.run(t, "ip", "neigh", "show", "dev", "kermo-vxlan") + n.run(t, "bridge", "fdb")
		for _, trace := range []string{"10.244.4.0", "fd00:244:0:4::", late.addrs[0].String()} {
			if strings.Contains(state, trace) {
				return fmt.Errorf("%s is still in:\n%s", trace, state)
			}
		}
		return nil
	})
	if said, err := w.a.node.command("ip", "route", "get", p.addrs[0].String()).CombinedOutput(); err == nil {
		t.Errorf("packets for a pod that is gone leave the node: %s", said)
	}
	route(t, "link del to-%s", late.name)
}

func TestAfterARebootNoPodStartsBeforeNetd(t *testing.T) {
	n := theWorld(t).nodes[1]
	n.netd.Kill()
	harness.Must(t, os.Remove(filepath.Join(n.dir, "ready"))) // as a reboot empties /run
	cmd, input := n.cni(t, "ADD", newHost(t, "early"))
	cmd.Stdin = strings.NewReader(input)
	if said, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(said), "ready") {
		t.Errorf("got %v and %s, want a failure that names the file", err, said)
	}
	n.netd.Start(t)
	n.attach(t, "timely")
}
