// Package nodes runs real nodes for the suites: containerd and a kubelet, Kermo's or upstream's, in
// mount and PID namespaces and a cgroup subtree of their own. Nodes share the suite's network, so a
// test can dial their pods.
package nodes

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
)

// Demo is the image that every node has.
const Demo = "localhost/kermo/demo:" + version.Kermo

var count atomic.Int32

// A Node is a machine that can be powered on and off.
type Node struct {
	Name, IP string
	// Dir is the node's disk: lib is its /var/lib, log its /var/log, and manifests holds its static pods.
	Dir                 string
	Cgroup              string
	CgroupDirs          []string // Cgroup in each hierarchy
	Containerd, Kubelet *Service

	init *exec.Cmd
}

// New prepares a node of a cluster, with settings added to kubeadm's KubeletConfiguration. It is off.
func New(t testing.TB, c *harness.Cluster, impl harness.Impl, settings string) *Node {
	t.Helper()
	number := int(count.Add(1))
	// Not t.TempDir: a socket's path must be short.
	dir, err := os.MkdirTemp("", "n")
	harness.Must(t, err)
	n := &Node{Name: fmt.Sprintf("node%d", number), IP: fmt.Sprintf("192.0.2.%d", 100+number), Dir: dir}
	for _, folder := range []string{"lib", "log", "manifests", "conf.d"} {
		harness.Must(t, os.Mkdir(n.Path(folder), 0o755))
	}
	loopback, err := netlink.LinkByName("lo")
	harness.Must(t, err)
	harness.Must(t, netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(n.IP))}))
	n.Cgroup, n.CgroupDirs = harness.Cgroup(t, n.Name)
	t.Cleanup(func() {
		n.PowerOff()
		harness.Must(t, os.RemoveAll(dir))
	})

	bin := filepath.Dir(harness.Bin(t, "containerd"))
	harness.WriteFile(t, n.Path("containerd.toml"), fmt.Sprintf(containerdConfig, version.Kermo, n.Dir, bin))
	harness.WriteFile(t, n.Path("net.d", "10-test.conflist"), fmt.Sprintf(networkConfig, number))
	harness.WriteFile(t, n.Path("resolv.conf"), "nameserver 192.0.2.53\nsearch example.test\n")
	harness.WriteFile(t, n.Path("config.yaml"), fmt.Sprintf(kubeletConfig, n.Dir, c.PKI("ca.crt"), n.IP, n.Cgroup))
	harness.WriteFile(t, n.Path("conf.d", "test.conf"), "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"+settings)

	n.Containerd = n.service(t, filepath.Join(bin, "containerd"), "--config="+n.Path("containerd.toml"))
	n.Containerd.Env = []string{"PATH=" + bin + ":/usr/sbin:" + os.Getenv("PATH")}
	n.Containerd.Ready = func() error {
		return n.withRuntime(func(runtime runtimeapi.RuntimeServiceClient) error {
			_, err := runtime.Version(t.Context(), &runtimeapi.VersionRequest{})
			return err
		})
	}
	n.Kubelet = n.service(t, impl.Binary(t, "kubelet"),
		"--config="+n.Path("config.yaml"), "--config-dir="+n.Path("conf.d"), "--hostname-override="+n.Name, "--node-ip="+n.IP,
		"--kubeconfig="+harness.Kubeconfig(t, c.ConfigFor(t, "system:node:"+n.Name, "system:nodes")))
	if events := os.Getenv("KERMO_RUNTIME_EVENTS"); events != "" && impl.Resolve("kubelet") == harness.Kermo {
		n.Kubelet.SetFlags("--runtime-events=" + events)
	}
	n.Kubelet.Ready = func() error {
		resp, err := http.Get("http://" + n.IP + ":10248/healthz")
		if err == nil {
			resp.Body.Close()
		}
		return err
	}
	return n
}

// Start is New, PowerOn and the import of the images.
func Start(t testing.TB, c *harness.Cluster, impl harness.Impl, settings string, flags ...string) *Node {
	t.Helper()
	n := New(t, c, impl, settings)
	n.Kubelet.SetFlags(flags...)
	n.PowerOn(t)
	return n
}

// Path is a place on the node's disk.
func (n *Node) Path(below ...string) string { return filepath.Join(n.Dir, filepath.Join(below...)) }

// Inside is a path as the running node sees it, with its mounts.
func (n *Node) Inside(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", n.init.Process.Pid, path)
}

// Mounts returns the running node's mount table.
func (n *Node) Mounts(t testing.TB) string {
	t.Helper()
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", n.init.Process.Pid))
	harness.Must(t, err)
	return string(table)
}

// PowerOn boots the node and waits until its kubelet is up.
func (n *Node) PowerOn(t testing.TB) {
	t.Helper()
	n.init = exec.Command("sh", "-ec", boot, "boot", n.Dir, harness.Bin(t, "pause"))
	n.init.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID}
	n.init.Stderr = os.Stderr
	booted, err := n.init.StdoutPipe()
	harness.Must(t, err)
	harness.Must(t, n.init.Start())
	if _, err := booted.Read(make([]byte, 1)); err != nil {
		t.Fatalf("the node did not boot: %v", err)
	}
	n.Containerd.Start(t)
	if _, err := os.Stat(n.Path("has-images")); err != nil {
		for _, image := range []string{"pause", "demo"} {
			n.Ctr(t, "images", "import", "--local", harness.Bin(t, "images/"+image+".tar"))
		}
		harness.WriteFile(t, n.Path("has-images"), "")
	}
	n.Kubelet.Start(t)
}

// PowerOff ends every process and mount of the node at once.
func (n *Node) PowerOff() {
	if n.init == nil {
		return
	}
	_ = n.init.Process.Kill() // it fails only if the node is off already
	// Process 1 ends only once the daemons are reaped, which a stopped nsenter would never do.
	n.Kubelet.Kill()
	n.Containerd.Kill()
	_ = n.init.Wait()
	n.init = nil
	harness.RemoveCgroups(n.Cgroup + "/*")
}

// Command prepares a program to run on the node.
func (n *Node) Command(program string, args ...string) *exec.Cmd {
	return exec.Command("nsenter", slices.Concat(n.enter(), []string{program}, args)...)
}

func (n *Node) enter() []string {
	return []string{"--target", strconv.Itoa(n.init.Process.Pid), "--mount", "--pid", "--"}
}

// Ctr runs containerd's own client on the node, and returns its standard output.
func (n *Node) Ctr(t testing.TB, args ...string) string {
	t.Helper()
	var complaints strings.Builder
	ctr := n.Command(harness.Bin(t, "ctr"), append([]string{"--namespace=k8s.io"}, args...)...)
	ctr.Stderr = &complaints
	out, err := ctr.Output()
	if err != nil {
		t.Fatalf("ctr %v: %v\n%s%s", args, err, out, &complaints)
	}
	return string(out)
}

func (n *Node) withRuntime(use func(runtimeapi.RuntimeServiceClient) error) error {
	conn, err := grpc.NewClient("unix://"+n.Inside("/run/containerd/containerd.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(runtimeapi.NewRuntimeServiceClient(conn))
}

// Sandboxes asks the runtime for its sandboxes.
func (n *Node) Sandboxes(t testing.TB) (all []*runtimeapi.PodSandbox) {
	t.Helper()
	harness.Must(t, n.withRuntime(func(runtime runtimeapi.RuntimeServiceClient) error {
		reply, err := runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
		all = reply.GetItems()
		return err
	}))
	return all
}

// Addresses lists the pod addresses that are taken.
func (n *Node) Addresses() []string {
	files, _ := filepath.Glob(n.Path("lib", "cni", "networks", "test", "10.*"))
	for i, file := range files {
		files[i] = filepath.Base(file)
	}
	return files
}

// A Service is a daemon on a node. Its Args are the program's own.
type Service struct {
	*harness.Process
	Program string
	node    *Node
}

func (n *Node) service(t testing.TB, program string, args ...string) *Service {
	return &Service{Process: harness.NewProcess(t, program, args...), Program: program, node: n}
}

// Start runs the daemon and waits until it is ready.
func (s *Service) Start(t testing.TB) {
	t.Helper()
	own := s.Args
	s.Path, s.Args = "nsenter", slices.Concat(s.node.enter(), []string{s.Program}, own)
	s.Launch(t)
	s.Path, s.Args = s.Program, own
	s.WaitReady(t)
}

// PID is the daemon's own process, the child of nsenter.
func (s *Service) PID(t testing.TB) int {
	t.Helper()
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", s.Process.PID()))
	harness.Must(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(children)))
	harness.Must(t, err)
	return pid
}

// End sends a signal and returns the exit code.
func (s *Service) End(t testing.TB, signal syscall.Signal) int {
	t.Helper()
	harness.Must(t, syscall.Kill(s.PID(t), signal))
	return s.Wait(t)
}

// Restart kills the daemon as a crash would, and starts it again.
func (s *Service) Restart(t testing.TB) {
	t.Helper()
	s.End(t, syscall.SIGKILL)
	s.Start(t)
}
