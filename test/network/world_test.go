// Package network sends real packets between network namespaces whose rules kermo-proxy and kermo-netd write.
//
//	outside ─┬─ n1        the suite's own namespace is the router between the two subnets, and runs the API
//	         ├─ n2
//	      router ── n3
//
// Pods are attached by the real CNI plugins, from the configuration that netd wrote.
package network

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so more of them run at once than there are cores. -parallel still overrides it.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	harness.Main(m)
}

const (
	clusterCIDR = "10.244.0.0/16,fd00:244::/48"
	serverPort  = 8080
)

type world struct {
	cluster    *harness.Cluster
	api        *kubernetes.Clientset
	kubeconfig string
	outside    *host
	nodes      []*node
	a, b, c, d *pod // on n1, n1, n2 and n3
}

type node struct {
	*host
	dir          string
	netd, proxy  *harness.Process
	mode         string // of the running proxy
	ipvsSettings string // more fields for that section of its configuration
}

type pod struct {
	*host
	node *node
}

// apiVariable names the kubeconfig of an API that runs already, outside the virtual machine that the world is in.
const apiVariable = "KERMO_NETWORK_KUBECONFIG"

func startAPI(t testing.TB) (cluster *harness.Cluster, kubeconfig string) {
	cluster = harness.Start(t, "--service-cluster-ip-range="+harness.ServiceCIDR+",fd00:96::/112")
	config := cluster.Config()
	config.Host = strings.Replace(config.Host, "127.0.0.1", harness.HostIP, 1)
	return cluster, harness.Kubeconfig(t, config)
}

var theWorld = harness.Shared(func(t testing.TB) *world {
	w := &world{kubeconfig: os.Getenv(apiVariable)}
	if w.kubeconfig == "" {
		w.cluster, w.kubeconfig = startAPI(t)
	}
	config, err := clientcmd.BuildConfigFromFlags("", w.kubeconfig)
	harness.Must(t, err)
	config.QPS = -1
	w.api = harness.Clientset(t, config)

	for _, setting := range []string{"ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1", "ipv6/conf/default/accept_dad=0"} {
		name, value, _ := strings.Cut(setting, "=")
		harness.Must(t, os.WriteFile("/proc/sys/net/"+name, []byte(value), 0))
	}
	for subnet := 1; subnet <= 2; subnet++ {
		// Without an address of its own, a bridge takes its lowest port's, and each change cuts hosts off for half a minute.
		route(t, "link add lan%[1]d address 02:00:00:00:00:0%[1]d up type bridge mcast_snooping 0", subnet)
		route(t, "addr add 10.0.%[1]d.1/24 dev lan%[1]d\naddr add fd00:%[1]d::1/64 dev lan%[1]d", subnet)
	}
	// What no rule translates ends here in silence, so that it cannot pass for a refusal.
	route(t, "route add blackhole default\nroute add blackhole ::/0")
	w.outside = plug(t, "outside", 1, 100)
	w.outside.serve(t, serverPort)
	for i, subnet := range []int{1, 1, 2} {
		w.nodes = append(w.nodes, w.addNode(t, i+1, subnet))
	}
	w.a, w.b, w.c, w.d = w.nodes[0].attach(t, "a"), w.nodes[0].attach(t, "b"), w.nodes[1].attach(t, "c"), w.nodes[2].attach(t, "d")
	return w
})

func route(t testing.TB, format string, args ...any) {
	t.Helper()
	output(t, exec.Command("ip", "-batch", "-"), fmt.Sprintf(format+"\n", args...))
}

// plug connects a new host to a subnet.
func plug(t testing.TB, name string, subnet, number int) *host {
	h := newHost(t, name)
	h.addrs = [2]netip.Addr{netip.MustParseAddr(fmt.Sprintf("10.0.%d.%d", subnet, number)), netip.MustParseAddr(fmt.Sprintf("fd00:%d::%d", subnet, number))}
	route(t, "link add to-%s up master lan%d type veth peer name eth0 netns %s", name, subnet, h.path())
	h.ip(t, "link set eth0 up", fmt.Sprintf("addr add %s/24 dev eth0", h.addrs[0]), fmt.Sprintf("addr add %s/64 dev eth0", h.addrs[1]),
		fmt.Sprintf("route add default via 10.0.%d.1", subnet), fmt.Sprintf("route add ::/0 via fd00:%d::1", subnet))
	return h
}

func podRanges(number int) []string {
	return []string{fmt.Sprintf("10.244.%d.0/24", number), fmt.Sprintf("fd00:244:0:%d::/64", number)}
}

func (w *world) addNode(t testing.TB, number, subnet int) *node {
	n := &node{host: plug(t, fmt.Sprint("n", number), subnet, 10+number), dir: t.TempDir()}
	_, err := w.api.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.name, Labels: map[string]string{corev1.LabelTopologyZone: fmt.Sprint("zone", subnet)}},
		Spec:       corev1.NodeSpec{PodCIDR: podRanges(number)[0], PodCIDRs: podRanges(number)},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: n.addrs[0].String()}, {Type: corev1.NodeInternalIP, Address: n.addrs[1].String()}}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	n.netd = n.process(t, harness.Bin(t, "kermo-netd"), "--kubeconfig="+w.kubeconfig, "--hostname-override="+n.name,
		"--cluster-cidr="+clusterCIDR, "--cni-conf-dir="+n.dir, "--ready-file="+filepath.Join(n.dir, "ready"))
	n.netd.Ready = n.answersOK("127.0.0.1:10247", "/readyz")
	n.netd.Start(t)
	n.proxy = n.process(t)
	n.proxy.Ready = n.answersOK("127.0.0.1:10256", "/healthz")
	return n
}

// configureProxy prepares the node's proxy for its next start.
func (w *world) configureProxy(t testing.TB, n *node, impl harness.Impl, mode string) {
	config := harness.WriteFile(t, filepath.Join(n.dir, "proxy.yaml"), fmt.Sprintf(`apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: %s
clusterCIDR: %s
clientConnection: {kubeconfig: %s}
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
iptables: {syncPeriod: 2s}
nftables: {syncPeriod: 2s}
ipvs: {syncPeriod: 8s, %s}
`, mode, clusterCIDR, w.kubeconfig, n.ipvsSettings))
	n.proxy.Args = n.command(impl.Binary(t, "proxy"), "--config="+config, "--hostname-override="+n.name).Args[1:]
	n.mode = mode
}

// inMode returns the world with all proxies in a mode.
func inMode(t *testing.T, mode string) *world {
	w := theWorld(t)
	for _, n := range w.nodes {
		if n.mode != mode || !n.proxy.Running() {
			n.proxy.Kill()
			w.configureProxy(t, n, harness.Default, mode)
			n.proxy.Launch(t)
		}
	}
	for _, n := range w.nodes {
		n.proxy.WaitReady(t)
	}
	return w
}

func (h *host) get(address, path string) (status int, body string, err error) {
	conn, err := h.dial("tcp", address, likely)
	if err != nil {
		return 0, "", err
	}
	defer conn.Close()
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}}
	response, err := client.Get("http://" + address + path)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

func (h *host) answersOK(address, path string) func() error {
	return func() error {
		status, body, err := h.get(address, path)
		if err == nil && status != http.StatusOK {
			err = fmt.Errorf("%s: %d %s", path, status, body)
		}
		return err
	}
}

// cni prepares a call of the first plugin of netd's configuration, as a container runtime makes it.
func (n *node) cni(t testing.TB, verb string, h *host) (cmd *exec.Cmd, input string) {
	t.Helper()
	var list struct {
		CNIVersion, Name string
		Plugins          []map[string]any
	}
	text, err := os.ReadFile(filepath.Join(n.dir, "10-kermo.conflist"))
	harness.Must(t, err)
	harness.Must(t, json.Unmarshal(text, &list))
	config := list.Plugins[0]
	config["cniVersion"], config["name"] = list.CNIVersion, list.Name
	config["ipam"].(map[string]any)["dataDir"] = n.dir // the nodes share one disk
	text, err = json.Marshal(config)
	harness.Must(t, err)
	cmd = n.command(harness.Bin(t, "cni/"+config["type"].(string)))
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+verb, "CNI_CONTAINERID="+h.name, "CNI_NETNS="+h.path(), "CNI_IFNAME=eth0", "CNI_PATH="+harness.Bin(t, "cni"))
	return cmd, string(text)
}

// attach makes a pod's network and starts its server. The API is not told.
func (n *node) attach(t testing.TB, name string) *pod {
	t.Helper()
	p := &pod{newHost(t, name), n}
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	cmd, input := n.cni(t, "ADD", p.host)
	harness.Must(t, json.Unmarshal([]byte(output(t, cmd, input)), &result))
	p.addrs = [2]netip.Addr{result.IPs[0].Address.Addr(), result.IPs[1].Address.Addr()}
	p.serve(t, serverPort)
	return p
}

// own returns the addresses that the node may masquerade with: those of its link, its pods' gateway and its tunnel.
func (n *node) own(family int) []netip.Addr {
	first := netip.MustParsePrefix(podRanges(int(n.name[1] - '0'))[family]).Addr()
	return []netip.Addr{n.addrs[family], first, first.Next()}
}

// sortedLines makes listings comparable whose lines come in no order.
func sortedLines(text string) []string {
	return slices.Sorted(strings.Lines(text))
}
