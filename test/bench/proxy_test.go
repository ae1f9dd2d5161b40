//go:build bench

package bench

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netns"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
)

// A proxyBench is an API with Services, and a server that stands for all their endpoints.
type proxyBench struct {
	api        *kubernetes.Clientset
	kubeconfig string
	services   []string // their addresses
	changes    int
}

func TestProxyNftables(t *testing.T) {
	compare(t, []figure{
		{"start to first packet", inSeconds, 4, 10},
		{"endpoint change to packet", inSeconds, 10, 100},
		{"peak memory", inBytes, 2, 4},
	}, proxyWorkload("nftables"))
}

func TestProxyIptables(t *testing.T) {
	compare(t, []figure{
		{"start to first packet", inSeconds, 2, 10},
		{"endpoint change to packet", inSeconds, 1, 3},
	}, proxyWorkload("iptables"))
}

func proxyWorkload(mode string) func(*testing.T, *run) {
	return func(t *testing.T, r *run) {
		b := newProxyBench(t, r.impl)
		b.growTo(t, scaled(t, 2000))
		node := b.startNode(t, r.impl, mode)
		node.await(t, b.services[len(b.services)-1], "")
		r.record("start to first packet", time.Since(node.proxy.Started).Seconds())
		r.record("endpoint change to packet", b.endpointChange(t, node))
		r.record("peak memory", peakMemory(t, node.proxy.PID())) // without the nft processes that both sides start
	}
}

// TestProxyFirstPacket shows how the time to connect depends on the number of Services, for Kermo alone.
func TestProxyFirstPacket(t *testing.T) {
	b := newProxyBench(t, harness.Kermo)
	node := b.startNode(t, harness.Kermo, "nftables")
	var medians []float64
	for _, count := range []int{scaled(t, 100), scaled(t, 1000), scaled(t, 10000)} {
		b.growTo(t, count)
		for _, address := range b.services {
			node.await(t, address, "")
		}
		var times []float64
		node.inside(t, func() {
			for i := range 2000 {
				began := time.Now()
				conn, err := net.DialTimeout("tcp", b.services[i*7919%count], 10*time.Second)
				harness.Must(t, err)
				times = append(times, time.Since(began).Seconds())
				conn.Close()
			}
		})
		fmt.Printf("%s, %d Services: median time to connect %s\n", t.Name(), count, inSeconds.format(median(times)))
		medians = append(medians, median(times))
	}
	// A search through a list would make this about a hundred.
	if growth := medians[2] / medians[0]; growth > 1.5 {
		t.Errorf("it grew %.1f times, and flat is 1.5 at most", growth)
	}
}

func newProxyBench(t *testing.T, impl harness.Impl) *proxyBench {
	c := harness.New(t)
	c.StartEtcd(t)
	server := c.StartAPIServer(t, impl)
	config := server.Config()
	config.Host = strings.Replace(config.Host, "127.0.0.1", harness.HostIP, 1)
	b := &proxyBench{api: protobufClient(t, server.Config()), kubeconfig: harness.Kubeconfig(t, config)}
	_, err := b.api.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "bench"},
		Status:     corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "10.0.0.2"}}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)

	// Every pod address is answered here, and a Service's address that no rule translates is refused at once.
	for _, local := range []string{harness.PodCIDR, "10.248.0.0/13", harness.ServiceCIDR} {
		proxyIP(t, "route add local "+local+" dev lo")
		t.Cleanup(func() { proxyIP(t, "route del local "+local+" dev lo") })
	}
	listener, err := net.Listen("tcp4", ":8080")
	harness.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			fmt.Fprint(conn, conn.LocalAddr().(*net.TCPAddr).IP)
			conn.Close()
		}
	}()
	return b
}

func proxyIP(t *testing.T, commands string, prefix ...string) {
	args := append(prefix, "ip", "-batch", "-")
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin = strings.NewReader(commands + "\n")
	if said, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", commands, err, said)
	}
}

func proxySlice(service int, addresses []string) *discoveryv1.EndpointSlice {
	name := fmt.Sprint("s", service)
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
	}
	for i, address := range addresses {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{address}, NodeName: new(fmt.Sprint("node", i)), Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
			TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: fmt.Sprint(name, "-", i)},
		})
	}
	return slice
}

func proxyAddresses(base string, first int) (addresses []string) {
	for n := first; n < first+10; n++ {
		a := netip.MustParseAddr(base).As4()
		addresses = append(addresses, netip.AddrFrom4([4]byte{a[0], a[1] + byte(n>>15), byte(n >> 7), byte(n&127 + 1)}).String())
	}
	return addresses
}

func (b *proxyBench) growTo(t *testing.T, count int) {
	from := len(b.services)
	b.services = append(b.services, make([]string, count-from)...)
	inParallel(t, 8, count-from, func(n int) error {
		i := from + n
		slice := proxySlice(i, proxyAddresses("10.248.0.0", i*10))
		svc, err := b.api.CoreV1().Services("default").Create(t.Context(), &corev1.Service{
			ObjectMeta: metav1.ObjectMeta{Name: slice.Name}, Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}, metav1.CreateOptions{})
		if err == nil {
			b.services[i] = svc.Spec.ClusterIP + ":80"
			_, err = b.api.DiscoveryV1().EndpointSlices("default").Create(t.Context(), slice, metav1.CreateOptions{})
		}
		return err
	})
}

// endpointChange returns the median seconds from replacing a Service's endpoints to an answer from a new one.
// The changes are far enough apart that no proxy's rate limit applies.
func (b *proxyBench) endpointChange(t *testing.T, node *proxyNode) float64 {
	var times []float64
	for n := range 5 {
		i := n % len(b.services)
		time.Sleep(2 * time.Second)
		b.changes++
		base := fmt.Sprintf("10.244.%d.", b.changes%256)
		began := time.Now()
		_, err := b.api.DiscoveryV1().EndpointSlices("default").Update(t.Context(),
			proxySlice(i, proxyAddresses("10.244.0.0", b.changes%256<<7)), metav1.UpdateOptions{})
		harness.Must(t, err)
		node.await(t, b.services[i], base)
		times = append(times, time.Since(began).Seconds())
	}
	return median(times)
}

type proxyNode struct {
	ns    netns.NsHandle
	proxy *harness.Process
}

func (b *proxyBench) startNode(t *testing.T, impl harness.Impl, mode string) *proxyNode {
	n := &proxyNode{ns: netns.None()}
	n.inside(t, func() {
		var err error
		if n.ns, err = netns.New(); err != nil {
			t.Error(err)
		}
	})
	path := fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.ns)
	proxyIP(t, "link add node up type veth peer name eth0 netns "+path+"\naddr add 10.0.0.1/24 dev node")
	t.Cleanup(func() { proxyIP(t, "link del node"); n.ns.Close() })
	proxyIP(t, "link set lo up\nlink set eth0 up\naddr add 10.0.0.2/24 dev eth0\nroute add default via 10.0.0.1", "nsenter", "--net="+path)
	config := harness.WriteFile(t, filepath.Join(t.TempDir(), "proxy.yaml"), fmt.Sprintf(`apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: %s
clusterCIDR: 10.240.0.0/12
clientConnection: {kubeconfig: %s, qps: 1000, burst: 1000}
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
`, mode, b.kubeconfig))
	n.proxy = harness.NewProcess(t, "nsenter", "--net="+path, impl.Binary(t, "proxy"), "--config="+config, "--hostname-override=bench")
	n.proxy.Launch(t)
	return n
}

// inside runs f in the node's network namespace, and brings the thread back.
func (n *proxyNode) inside(t *testing.T, f func()) {
	runtime.LockOSThread()
	home, err := netns.Get()
	harness.Must(t, err)
	defer home.Close()
	if n.ns.IsOpen() {
		harness.Must(t, netns.Set(n.ns))
	}
	f()
	harness.Must(t, netns.Set(home))
	runtime.UnlockOSThread()
}

// await returns once a connection to address is answered by an endpoint whose address starts with prefix.
func (n *proxyNode) await(t *testing.T, address, prefix string) {
	answered, began := false, time.Now()
	n.inside(t, func() {
		for time.Since(began) < 10*time.Minute && n.proxy.Running() {
			if conn, err := net.DialTimeout("tcp", address, 100*time.Millisecond); err == nil {
				_ = conn.SetDeadline(time.Now().Add(time.Second)) // the read fails too
				said, _ := io.ReadAll(conn)
				conn.Close()
				if answered = len(said) > 0 && strings.HasPrefix(string(said), prefix); answered {
					return
				}
			}
			time.Sleep(time.Millisecond + time.Since(began)/200) // polling must not take the proxy's CPU
		}
	})
	if !answered {
		t.Fatalf("%s is not answered from %q", address, prefix)
	}
}
