//go:build slow

package network

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

func TestAnAddressMovesOnlyWhenItsNodeIsLost(t *testing.T) {
	w := inMode(t, "nftables")
	w.startCloud(t, addressPool)
	for _, addr := range w.service(t, loadBalancer, ready(w.d)...).given(t) {
		holder := w.heldBy(t, addr, w.nodes[0], w.nodes[1])
		other := map[*node]*node{w.nodes[0]: w.nodes[1], w.nodes[1]: w.nodes[0]}[holder]
		takeOvers := func() int { return strings.Count(other.netd.Log(), "answering for a load balancer") }
		before := takeOvers()
		steadily(t, func() {
			holder.netd.Kill()
			time.Sleep(7 * time.Second) // longer than a fail-over takes
			w.outside.ip(t, "neigh flush all")
			holder.netd.Start(t)
		}, map[*host]string{w.outside: at(addr, 80)})
		if w.heldBy(t, addr, holder); takeOvers() != before {
			t.Errorf("%s took an address while the netd of %s was down", other.name, holder.name)
		}

		// The holder keeps its carrier, and so the address: there are two holders when it comes back.
		route(t, "link set to-%s nomaster", holder.name)
		harness.Within(t, 10*time.Second, fmt.Sprint(addr, " answers again"), func() error {
			_, err := w.outside.ask("tcp", at(addr, 80), silence)
			return err
		})
		route(t, "link set to-%s master lan1", holder.name)
		w.heldBy(t, addr, holder, other)
	}
}
