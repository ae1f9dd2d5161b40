//go:build vm

package network

import (
	"errors"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	libipvs "github.com/moby/ipvs"
	networkingv1 "k8s.io/api/networking/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/vm"
)

// enterGuest is vm.Enter for a world in the guest. The API stays outside, where it is ten times faster.
func enterGuest(t *testing.T, options vm.Options) bool {
	if options.Link = true; !vm.Inside() {
		_, kubeconfig := startAPI(t)
		options.Folders = append(options.Folders, filepath.Dir(kubeconfig))
		options.Env = append(options.Env, apiVariable+"="+kubeconfig)
	}
	if !vm.Enter(t, options) {
		return false
	}
	// The guest is the world's router. Its link leads to the API alone, and gives up a subnet that the world has too.
	route(t, "addr flush dev eth0\naddr add %s/32 dev eth0\nroute add %s via 10.0.2.2 dev eth0 onlink", vm.IP, harness.HostIP)
	output(t, exec.Command("nft", "-f", "-"), "table ip api { chain out { type nat hook postrouting priority 100; oif eth0 masquerade; }; }\n")
	likely, silence = 4*likely, 4*silence
	return true
}

// TestVMIPVS holds the IPVS mode to the tests of the other modes, and to its own.
func TestVMIPVS(t *testing.T) {
	if !enterGuest(t, vm.Options{}) {
		return
	}
	const mode = "ipvs"
	t.Run("services", func(t *testing.T) { serviceSuite(t, mode) })
	t.Run("a former endpoint keeps its connections", gracefulRemoval)
	t.Run("policies hold", policiesHoldThroughIPVS)
	t.Run("one node answers for a load balancer", func(t *testing.T) { balancerAnswers(t, inMode(t, mode)) })
	t.Run("restarts lose no packet", func(t *testing.T) { restartsLoseNothing(t, mode) })
	t.Run("flushed rules come back", func(t *testing.T) {
		rulesComeBack(t, mode, "nft flush ruleset", "ip link del kube-ipvs0", "ip addr flush dev kube-ipvs0")
		flushedServersComeBack(t)
	})
	t.Run("incremental rules equal a rebuild", func(t *testing.T) { incrementalEqualsRebuild(t, mode) })
	t.Run("the scheduler is the operator's", schedulers)
	t.Run("a change of mode leaves only what is excluded", modeChanges)
}

func (n *node) withIPVS(t *testing.T, work func(*libipvs.Handle) error) {
	t.Helper()
	handle, err := libipvs.New(n.path())
	harness.Must(t, err)
	defer handle.Close()
	harness.Must(t, work(handle))
}

// virtualServer returns the kernel's line for a Service's IPv4 cluster IP and TCP port, and its targets.
func (n *node) virtualServer(t *testing.T, s *service) (server *libipvs.Service, targets []*libipvs.Destination) {
	t.Helper()
	n.withIPVS(t, func(h *libipvs.Handle) (err error) {
		if server, err = h.GetService(tcpServer(s.Spec.ClusterIPs[0])); err == nil {
			targets, err = h.GetDestinations(server)
		}
		return err
	})
	return server, targets
}

func tcpServer(addr string) *libipvs.Service {
	return &libipvs.Service{AddressFamily: 2, Protocol: 6, Address: net.ParseIP(addr), Port: 80, SchedName: "rr", Netmask: 0xffffffff}
}

func gracefulRemoval(t *testing.T) {
	w := inMode(t, "ipvs")
	n, p := w.nodes[0], w.c
	var listener net.Listener
	harness.Must(t, p.inside(func() (err error) { listener, err = net.Listen("tcp4", ":9000"); return err }))
	defer listener.Close()
	s := w.service(t, nil)
	s.targetPort = 9000
	s.setBackends(t, ready(p)...)
	w.settle(t, n)
	client, err := w.a.dial("tcp", s.clusterIP(0), surely)
	harness.Must(t, err)
	defer client.Close()
	server, err := listener.Accept()
	harness.Must(t, err)
	defer server.Close()

	s.targetPort = 0
	s.setBackends(t, ready(w.d)...)
	w.settle(t, n) // IPVS would remember another connection to the old target for minutes
	w.a.reaches(t, "tcp", s.clusterIP(0), w.d)
	n.proxy.Restart(t)
	time.Sleep(10 * time.Second) // a sync period, in which it must not be removed
	if _, targets := n.virtualServer(t, s); len(targets) != 2 || targets[0].Weight+targets[1].Weight != 1 {
		t.Errorf("there are %d targets, want the old one with weight 0 beside the new", len(targets))
	}
	fmt.Fprintln(server, "still here")
	if a, err := exchange(client, 1, surely); err != nil || a.server != "still" {
		t.Errorf("the old connection gives %v, %v", a, err)
	}

	harness.Must(t, errors.Join(client.(*net.TCPConn).SetLinger(0), client.Close())) // IPVS forgets a reset connection in 10 s
	harness.Eventually(t, "the drained target is removed", func() error {
		if _, targets := n.virtualServer(t, s); len(targets) != 1 {
			return fmt.Errorf("there are %d targets", len(targets))
		}
		return nil
	})
}

// IPVS does not forward packets, so a filter in that one hook would let all of these through.
func policiesHoldThroughIPVS(t *testing.T) {
	w := inMode(t, "ipvs")
	toB, toC := w.service(t, nil, ready(w.b)...), w.service(t, nil, ready(w.c)...)
	w.settle(t)
	namespace := w.namespace(t, nil)
	for p, role := range map[*pod]string{w.a: "a", w.b: "b", w.c: "c"} {
		w.announce(t, p, namespace, map[string]string{"role": role}, serverPort)
	}
	w.setPolicies(t, namespace,
		networkingv1.NetworkPolicySpec{PodSelector: *selecting("role", "b"), PolicyTypes: []networkingv1.PolicyType{"Ingress", "Egress"},
			Ingress: []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: selecting("role", "c")}}}}})
	for family := range 2 {
		w.a.isDropped(t, "tcp", toB.clusterIP(family))
		w.b.isDropped(t, "tcp", toC.clusterIP(family))
		w.a.reaches(t, "tcp", toC.clusterIP(family), w.c)
		w.c.reaches(t, "tcp", toB.clusterIP(family), w.b)
		w.b.reaches(t, "tcp", toB.clusterIP(family), w.b)
		w.b.node.reaches(t, "tcp", toB.clusterIP(family), w.b)
	}
}

func flushedServersComeBack(t *testing.T) {
	w := inMode(t, "ipvs")
	s := w.service(t, nil, ready(w.c)...)
	w.settle(t, w.a.node)
	server, targets := w.a.node.virtualServer(t, s)
	w.a.node.withIPVS(t, func(h *libipvs.Handle) error { return h.DelDestination(server, targets[0]) })
	w.a.reaches(t, "tcp", s.clusterIP(0), w.c)
	w.a.node.withIPVS(t, (*libipvs.Handle).Flush)
	w.a.reaches(t, "tcp", s.clusterIP(0), w.c)
}

func (w *world) restartProxy(t *testing.T, n *node, mode, ipvsSettings string) {
	n.proxy.Kill()
	n.ipvsSettings = ipvsSettings
	w.configureProxy(t, n, harness.Kermo, mode)
	n.proxy.Start(t)
}

func schedulers(t *testing.T) {
	w := inMode(t, "ipvs")
	n, s := w.nodes[0], w.service(t, nil, ready(w.b, w.c, w.d)...)
	w.settle(t, n)
	w.restartProxy(t, n, "ipvs", "scheduler: sh, strictARP: true, udpTimeout: 77s")
	first := w.a.staysWith(t, s.clusterIP(0), "")
	// The client's hash still leads to that one, which lingers with weight 0.
	for _, p := range []*pod{w.b, w.c, w.d} {
		if p.name != first {
			s.setBackends(t, ready(p)...)
			w.a.reaches(t, "tcp", s.clusterIP(0), p)
			break
		}
	}
	n.withIPVS(t, func(h *libipvs.Handle) error {
		config, err := h.GetConfig()
		if err == nil && config.TimeoutUDP != 77*time.Second {
			t.Errorf("the timeouts are %+v", config)
		}
		return err
	})
	if got := n.run(t, "cat", "/proc/sys/net/ipv4/conf/all/arp_ignore"); got != "1\n" {
		t.Errorf("arp_ignore is %q with strictARP", got)
	}
	said, err := newHost(t, "bare").command(harness.Bin(t, "kermo-proxy"), "--proxy-mode=ipvs", "--ipvs-scheduler=best",
		"--conntrack-max-per-core=0", "--kubeconfig="+w.kubeconfig).CombinedOutput()
	if err == nil || !strings.Contains(string(said), "ip_vs_best") {
		t.Errorf("got %v and %q, want a failure that names the module", err, said)
	}
}

func modeChanges(t *testing.T) {
	const exclude = "excludeCIDRs: [198.19.1.0/24]"
	w := inMode(t, "ipvs")
	n, s := w.nodes[0], w.service(t, nil, ready(w.c)...)
	w.restartProxy(t, n, "ipvs", exclude)
	n.withIPVS(t, func(h *libipvs.Handle) error { return h.NewService(tcpServer("198.19.1.1")) })
	w.settle(t, n)
	onlyTheExcludedIsLeft := func() (err error) {
		n.withIPVS(t, func(h *libipvs.Handle) error {
			servers, failure := h.GetServices()
			if len(servers) != 1 || servers[0].Address.String() != "198.19.1.1" || strings.Contains(n.run(t, "ip", "link"), "kube-ipvs0") {
				err = fmt.Errorf("there are %d virtual servers, or their link", len(servers))
			}
			return failure
		})
		return err
	}
	w.restartProxy(t, n, "nftables", exclude)
	harness.Eventually(t, "nothing is left of IPVS", onlyTheExcludedIsLeft)
	w.a.reaches(t, "tcp", s.clusterIP(0), w.c)
	steadily(t, func() { w.restartProxy(t, n, "ipvs", exclude) }, map[*host]string{w.a.host: s.clusterIP(0)})
	w.a.reaches(t, "tcp", s.clusterIP(0), w.c)
	if server, _ := n.virtualServer(t, s); server.SchedName != "rr" || strings.Contains(n.run(t, "nft", "list", "table", "ip", "kube-proxy"), "dnat") {
		t.Errorf("the scheduler is %s, or nftables still translates", server.SchedName)
	}
	n.proxy.Kill()
	n.run(t, harness.Bin(t, "kermo-proxy"), "--cleanup", "--ipvs-exclude-cidrs=198.19.1.0/24")
	harness.Must(t, onlyTheExcludedIsLeft())
}
