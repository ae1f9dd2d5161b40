package network

import (
	"context"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

// steadily sends datagrams, each on a new flow and none twice, while during runs. All must be answered.
func steadily(t *testing.T, during func(), probes map[*host]string) {
	t.Helper()
	ctx, stop := context.WithTimeout(t.Context(), 3*time.Minute)
	var senders sync.WaitGroup
	defer senders.Wait()
	defer stop()
	for client, address := range probes {
		senders.Go(func() {
			for sent := 1; ctx.Err() == nil; sent++ {
				if _, err := client.ask("udp", address, surely); err != nil {
					t.Errorf("datagram %d from %s: %v", sent, client.name, err)
					return
				}
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	during()
}

func TestRestartsLoseNoPacketAndNoAffinity(t *testing.T) {
	for _, mode := range slices.Backward(modes) {
		t.Run(mode, func(t *testing.T) { restartsLoseNothing(t, mode) })
	}
}

func restartsLoseNothing(t *testing.T, mode string) {
	w := inMode(t, mode)
	s, stuck := w.service(t, nodePort, ready(w.c, w.d)...), w.service(t, sticky(3600), ready(w.c)...)
	w.settle(t)
	w.b.staysWith(t, stuck.clusterIP(0), "c")
	stuck.setBackends(t, ready(w.a, w.c, w.d)...)
	n := w.nodes[0]
	steadily(t, func() {
		for _, daemon := range []*harness.Process{n.proxy, n.netd} {
			if code := daemon.Stop(t); code != 0 {
				t.Errorf("exit code %d after SIGTERM", code)
			}
			daemon.Start(t)
			daemon.Restart(t)
			w.b.staysWith(t, stuck.clusterIP(0), "c")
		}
	}, map[*host]string{w.a.host: s.clusterIP(0), w.b.host: s.clusterIP(1), w.outside: s.on(n, 0, "udp")})
}

func TestRulesServeWithoutTheAPI(t *testing.T) {
	w := inMode(t, "nftables")
	s := w.service(t, nil, ready(w.c, w.d)...)
	w.settle(t)
	n := w.nodes[0]
	steadily(t, func() {
		w.cluster.Kill()
		n.proxy.Kill()
		n.proxy.Launch(t)
		n.netd.Kill()
		n.netd.Launch(t)
		harness.Eventually(t, "the proxy is live", n.answersOK("127.0.0.1:10256", "/livez"))
		harness.Eventually(t, "netd is live", n.answersOK("127.0.0.1:10247", "/livez"))
		if n.proxy.Ready() == nil {
			t.Error("the proxy is healthy before it has seen the API")
		}
		w.cluster.Start(t)
		n.proxy.WaitReady(t)
		n.netd.WaitReady(t)
	}, map[*host]string{w.a.host: s.clusterIP(0)})
	s.setBackends(t, ready(w.b)...)
	for _, n := range w.nodes {
		n.reaches(t, "tcp", s.clusterIP(0), w.b)
	}
}

func TestFlushedRulesComeBack(t *testing.T) {
	for mode, harms := range map[string][]string{
		"nftables": {"nft flush ruleset", "nft flush chain ip kube-proxy nat-prerouting", "nft flush map ip kube-proxy address-any"},
		"iptables": {"iptables -t nat -F"},
	} {
		t.Run(mode, func(t *testing.T) { rulesComeBack(t, mode, harms...) })
	}
}

func rulesComeBack(t *testing.T, mode string, harms ...string) {
	w := inMode(t, mode)
	s := w.service(t, nil, ready(w.c)...)
	w.settle(t)
	for _, harm := range harms {
		w.a.node.run(t, strings.Fields(harm)...)
		w.a.reaches(t, "udp", s.clusterIP(0), w.c)
	}
	harness.Eventually(t, "netd masquerades again", func() error {
		_, err := w.a.ask("udp", at(w.outside.addrs[0], serverPort), silence)
		return err
	})
}

var (
	elementList    = regexp.MustCompile(`(?s)elements = \{.*?\}`)
	virtualAddress = regexp.MustCompile(`inet6? \S+`)
	counters       = regexp.MustCompile(`(?m)^#.*\n|\[\d+:\d+\]`)
)

// proxyRules lists the proxy's rules in a form that does not depend on the order in which they were made.
func (n *node) proxyRules(t *testing.T) []string {
	if n.mode == "iptables" {
		return sortedLines(counters.ReplaceAllString(n.run(t, "iptables-save")+n.run(t, "ip6tables-save"), ""))
	}
	var blocks []string
	for _, family := range []string{"ip", "ip6"} {
		listing := elementList.ReplaceAllStringFunc(n.run(t, "nft", "list", "table", family, "kube-proxy"), func(list string) string {
			elements := strings.Split(strings.Trim(strings.TrimPrefix(list, "elements = "), "{}"), ",")
			for i := range elements {
				elements[i] = strings.TrimSpace(elements[i])
			}
			slices.Sort(elements)
			return strings.Join(elements, "\n")
		})
		_, body, _ := strings.Cut(listing, "\n")
		for block := range strings.SplitSeq(body, "\t}\n") {
			if !strings.Contains(block, "set sticky-clients") {
				blocks = append(blocks, family+" "+strings.TrimSpace(block))
			}
		}
	}
	if n.mode == "ipvs" {
		blocks = slices.Concat(blocks, n.virtualServers(t), virtualAddress.FindAllString(n.run(t, "ip", "addr", "show", "dev", "kube-ipvs0"), -1))
	}
	slices.Sort(blocks)
	return blocks
}

// virtualServers lists those, and their targets but for the draining ones.
func (n *node) virtualServers(t *testing.T) (lines []string) {
	var server string
	for line := range strings.Lines(n.run(t, "cat", "/proc/net/ip_vs")) {
		if words := strings.Fields(line); words[0] != "->" {
			server = strings.Join(words, " ")
			lines = append(lines, server)
		} else if words[3] != "0" {
			lines = append(lines, fmt.Sprint(server, words[:4]))
		}
	}
	return lines
}

func TestIncrementalRulesEqualARebuild(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) { incrementalEqualsRebuild(t, mode) })
	}
}

func incrementalEqualsRebuild(t *testing.T, mode string) {
	w, random := inMode(t, mode), rand.New(rand.NewPCG(1, 2))
	n := w.nodes[0]
	n.proxy.Restart(t) // its counters start from zero
	var services []*service
	for step := range 40 {
		if step%5 == 0 {
			services = append(services, w.service(t, randomSpec(random)))
			if s := services[len(services)-1]; s.Spec.Type == corev1.ServiceTypeLoadBalancer {
				s.expose(t, n)
			}
		}
		var backends []backend
		for _, p := range []*pod{w.a, w.b, w.c, w.d} {
			backends = append(backends, []backend{{pod: p}, {pod: p}, draining(p), unready(p)}[random.IntN(4)])
		}
		s := services[random.IntN(len(services))]
		s.setBackends(t, backends[:random.IntN(5)]...)
		if random.IntN(15) == 0 {
			s.delete(t)
		}
		if step%4 == 0 { // or all would be coalesced into a few writes
			t.Run("settle", func(t *testing.T) { w.settle(t, n) })
		}
	}
	w.settle(t, n)
	incremental := n.proxyRules(t)
	_, metrics, err := n.get("127.0.0.1:10249", "/metrics")
	harness.Must(t, err)
	if rewritten := regexp.MustCompile(`(?m)^\w+_(failures|repairs)_total\S* [1-9].*`).FindString(metrics); rewritten != "" {
		t.Errorf("not every write was incremental: %s\n%s", rewritten, n.proxy.Log())
	}
	n.proxy.Restart(t)
	if diff := cmp.Diff(incremental, n.proxyRules(t)); diff != "" {
		t.Errorf("the rules differ (-incremental +rebuilt):\n%s", diff)
	}
	if mode != "iptables" {
		output(t, newHost(t, "copy").command("nft", "-f", "-"), n.run(t, "nft", "list", "table", "ip", "kube-proxy")+
			n.run(t, "nft", "list", "table", "ip6", "kube-proxy")+n.run(t, "nft", "list", "table", "inet", "kermo-netd"))
	}
}

func randomSpec(random *rand.Rand) func(*corev1.ServiceSpec) {
	return func(spec *corev1.ServiceSpec) {
		maybe := func() bool { return random.IntN(2) == 0 }
		if maybe() {
			sticky(60)(spec)
		}
		if maybe() {
			spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
		}
		if maybe() {
			spec.Type, spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, podRanges(1)
			spec.ExternalIPs = []string{fmt.Sprint("198.19.0.", random.IntN(2))} // Services will fight over these
		}
		if spec.Type != "" && maybe() {
			spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
		}
	}
}

func TestAnotherModeOrCleanupLeavesNoRule(t *testing.T) {
	w := inMode(t, "iptables")
	n := w.nodes[0]
	lacks := func(leftover string, list ...string) {
		t.Helper()
		harness.Eventually(t, "nothing is left of "+leftover, func() error {
			if listing := n.run(t, list...); strings.Contains(listing, leftover) {
				return fmt.Errorf("found:\n%s", listing)
			}
			return nil
		})
	}
	lacks("kube-proxy", "nft", "list", "tables")
	inMode(t, "nftables")
	lacks("KUBE-", "iptables-save")
	lacks("KUBE-", "ip6tables-save")
	if got := n.run(t, "cat", "/proc/sys/net/ipv4/conf/all/route_localnet"); got != "0\n" {
		t.Errorf("route_localnet is %q although the rule that guards it is gone", got)
	}
	n.proxy.Kill()
	n.run(t, harness.Bin(t, "kermo-proxy"), "--cleanup")
	lacks("kube-proxy", "nft", "list", "tables")
}

// A rule in the engine that the proxy does not write to would go on translating.
func TestRulesInTheLegacyEngineAreRemoved(t *testing.T) {
	for _, mode := range modes {
		t.Run(mode, func(t *testing.T) {
			w := inMode(t, mode)
			n := w.nodes[0]
			n.proxy.Kill()
			output(t, n.command("iptables-legacy-restore"),
				"*nat\n:KUBE-SERVICES - [0:0]\n:OTHERS - [0:0]\n-A PREROUTING -j KUBE-SERVICES\n-A PREROUTING -j OTHERS\nCOMMIT\n")
			defer n.run(t, "iptables-legacy", "-t", "nat", "-F")
			n.proxy.Start(t)
			harness.Eventually(t, "only the others' rules are left", func() error {
				if rules := n.run(t, "iptables-legacy-save"); strings.Contains(rules, "KUBE-") || !strings.Contains(rules, "-j OTHERS") {
					return fmt.Errorf("found:\n%s", rules)
				}
				return nil
			})
			w.settle(t, n)
		})
	}
}

func TestLoopbackClosesWithItsNodePorts(t *testing.T) {
	w := inMode(t, "iptables")
	n := w.nodes[0]
	routesLoopback := func() bool { return n.run(t, "cat", "/proc/sys/net/ipv4/conf/all/route_localnet") == "1\n" }
	if !routesLoopback() {
		t.Fatal("route_localnet is off although node ports are served on 127.0.0.1")
	}
	n.proxy.Kill()
	closed := n.process(t, harness.Bin(t, "kermo-proxy"), "--proxy-mode=iptables", "--iptables-localhost-nodeports=false",
		"--conntrack-max-per-core=0", "--kubeconfig="+w.kubeconfig, "--hostname-override="+n.name)
	closed.Ready = n.proxy.Ready
	closed.Start(t)
	if routesLoopback() {
		t.Error("route_localnet is on although the rule that guards it is gone")
	}
}

func TestAMissingProgramOrModuleIsNamed(t *testing.T) {
	w := theWorld(t)
	lacking := map[string]string{"nftables": "the nft program", "iptables": "the iptables-restore program", "ipvs": "load the ip_vs module"}
	if _, err := netlink.GenlFamilyGet("IPVS"); err == nil {
		lacking["ipvs"] = "the nft program"
	}
	for mode, want := range lacking {
		said, err := newHost(t, "bare").command("env", "PATH=/nonexistent", harness.Bin(t, "kermo-proxy"),
			"--proxy-mode="+mode, "--conntrack-max-per-core=0", "--kubeconfig="+w.kubeconfig).CombinedOutput()
		if err == nil || !strings.Contains(string(said), want) {
			t.Errorf("mode %s: got %v and %q, want a failure with %q", mode, err, said, want)
		}
	}
}
