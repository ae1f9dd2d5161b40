//go:build vm

package kubelet

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
	"kermo.dev/test/internal/vm"
)

const (
	guestContainerd = `version = 3
disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri']
[debug]
  level = 'warn'
[plugins.'io.containerd.cri.v1.images']
  pinned_images.sandbox = 'localhost/kermo/pause:%s'
[plugins.'io.containerd.cri.v1.runtime']
  cni.bin_dirs = ['/var/lib/kermo/bin/cni']
  containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'
  containerd.runtimes.runc.options.SystemdCgroup = %t
`
	guestKubelet = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: %q}}
cgroupDriver: %s
clusterDNS: [10.96.0.10]
podPidsLimit: 500
systemReserved: {memory: "%d"}
evictionHard: {memory.available: 150Mi}
evictionPressureTransitionPeriod: 1s
shutdownGracePeriod: 120s
shutdownGracePeriodCriticalPods: 40s
`
	guestNetwork = `{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}`

	roomForPods = 300 << 20
)

func TestVMNodeWithCgroupV2AndSystemd(t *testing.T) {
	if vm.Inside() {
		runGuest(t)
		return
	}
	s := hostGuest(t, vm.Options{})

	// The guest has powered off with these two running.
	ordinary, critical := s.wasShutDown("ordinary"), s.wasShutDown("critical")
	if critical.FinishedAt.Before(&ordinary.FinishedAt) {
		t.Errorf("the critical pod ended at %v, and the ordinary one only at %v", critical.FinishedAt, ordinary.FinishedAt)
	}
	s.awaitNode("is shutting down", shuttingDown)
}

func runGuest(t *testing.T) {
	g := installGuest(t)
	for _, g.driver = range []string{"cgroupfs", "systemd"} {
		g.start()
		t.Run(g.driver+" limits and resize", func(t *testing.T) { g.in(t).limitsAndResize() })
		t.Run(g.driver+" OOM", func(t *testing.T) { g.in(t).outOfMemory() })
	}
	t.Run("eviction", func(t *testing.T) { g.in(t).eviction() })
	t.Run("AppArmor", func(t *testing.T) { g.in(t).appArmor() })

	// The hook outlasts the 5 seconds that logind waits by default.
	g.create("ordinary", `{hostNetwork: true, containers: [{args: [sleep], lifecycle: {preStop: {sleep: {seconds: 8}}}}]}`)
	g.run("critical", `{hostNetwork: true, priorityClassName: system-node-critical, containers: [{args: [sleep]}]}`)
	g.await("ordinary", "is ready", ready)
}

var guestNode = &nodes.Node{Name: "guest", IP: vm.IP}

// hostGuest runs a control plane, and the calling test in a guest. It returns once that is off.
func hostGuest(t *testing.T, options vm.Options) *scene {
	c, shared := startCluster(t), t.TempDir()
	s := newScene(t, c, guestNode)
	for name, config := range map[string]*rest.Config{"admin.conf": c.Config(), "kubelet.conf": c.ConfigFor(t, "system:node:guest", "system:nodes")} {
		config.Host = strings.Replace(config.Host, "127.0.0.1", harness.HostIP, 1)
		harness.Must(t, os.Rename(harness.Kubeconfig(t, config), filepath.Join(shared, name)))
	}
	harness.WriteFile(t, filepath.Join(shared, "ca.crt"), c.CA.Cert)
	options.Systemd, options.Link, options.MemoryMiB = true, true, 3072
	options.Folders, options.Env = append(options.Folders, shared), append(options.Env, "SHARED="+shared, "NAMESPACE="+s.namespace)
	vm.Enter(t, options)
	return s
}

// A guest is a scene on the machine that the test itself runs on.
type guest struct {
	*scene
	admin  *rest.Config
	driver string
}

// installGuest makes this machine a node as kermoadm installs one, with its units.
func installGuest(t *testing.T) guest {
	shared := os.Getenv("SHARED")
	admin := made(clientcmd.BuildConfigFromFlags("", shared+"/admin.conf"))(t)
	g := guest{scene: &scene{T: t, client: harness.Clientset(t, admin), node: guestNode, namespace: os.Getenv("NAMESPACE")}, admin: admin}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(g.sh("journalctl -n 60 -o cat -u kermo-kubelet -u containerd -u systemd-logind"))
		}
	})
	harness.WriteFile(t, "/etc/cni/net.d/10-test.conflist", guestNetwork)
	harness.WriteFile(t, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--node-ip="+vm.IP+"\n")
	harness.WriteFile(t, "/etc/kubernetes/kubelet.conf", made(os.ReadFile(shared+"/kubelet.conf"))(t))
	g.sh(`mkdir -p /var/lib/kermo/bin; ln -s "$1"/bin/* /var/lib/kermo/bin/; cp "$1"/manifests/systemd/*.service /etc/systemd/system/`, harness.Root(t))
	return g
}

// in is the guest for a subtest.
func (g guest) in(t *testing.T) guest {
	s := *g.scene
	s.T = t
	return guest{&s, rest.CopyConfig(g.admin), g.driver}
}

// start runs the runtime and the kubelet anew, with the guest's cgroup driver.
func (g guest) start() {
	var host syscall.Sysinfo_t
	harness.Must(g, syscall.Sysinfo(&host))
	harness.WriteFile(g, "/etc/containerd/config.toml", fmt.Sprintf(guestContainerd, version.Kermo, g.driver == "systemd"))
	harness.WriteFile(g, "/var/lib/kubelet/config.yaml", fmt.Sprintf(guestKubelet, os.Getenv("SHARED")+"/ca.crt", g.driver, host.Totalram-roomForPods))
	g.sh("systemctl stop kermo-kubelet; systemctl restart containerd")
	g.sh(`test -e /run/has-images && exit; cd /var/lib/kermo/bin
for image in pause demo; do ./ctr --namespace=k8s.io images import --local images/$image.tar; done; touch /run/has-images`)
	g.sh("systemctl start kermo-kubelet")
	g.awaitNode("is ready", nodeIs(corev1.NodeReady))
}

func (g guest) sh(script string, args ...string) string {
	g.Helper()
	out, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...).CombinedOutput()
	if err != nil {
		g.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// cgroups returns the folders of all pods and of a burstable pod, under upstream's names.
func (g guest) cgroups(pod *corev1.Pod) (all, own string) {
	if g.driver == "cgroupfs" {
		return "/sys/fs/cgroup/kubepods", "/sys/fs/cgroup/kubepods/burstable/pod" + string(pod.UID)
	}
	all = "/sys/fs/cgroup/kubepods.slice"
	return all, all + "/kubepods-burstable.slice/kubepods-burstable-pod" + strings.ReplaceAll(string(pod.UID), "-", "_") + ".slice"
}

func (g guest) limitsAndResize() {
	name := "elastic-" + g.driver
	pod := g.run(name, `containers: [{resources: {requests: {cpu: 500m, memory: 32Mi}, limits: {cpu: 900m, memory: 64Mi}}}]`)
	equal(g, "the answer", g.awaitAnswer("http://"+pod.Status.PodIP+":8080"), name)
	all, own := g.cgroups(pod)
	container := made(filepath.Glob(own + "/*" + strings.TrimPrefix(first(pod).ContainerID, "containerd://") + "*"))(g)
	if len(container) != 1 {
		g.Fatalf("%s holds %v for the container", own, container)
	}
	holds := func(file string, want ...any) {
		g.Helper()
		text, err := os.ReadFile(file)
		if err != nil || string(text) != fmt.Sprintln(want...) {
			g.Errorf("%s holds %q (%v), want %v", file, text, err, want)
		}
	}
	holds(container[0]+"/memory.oom.group", 1)
	expect := func(quota, weight, memory int) {
		g.Helper()
		if g.driver == "systemd" { // which puts back what it knows, before it answers again
			g.sh("systemctl daemon-reload; systemctl is-active kubepods.slice")
		}
		for _, dir := range []string{own, container[0]} {
			holds(dir+"/cpu.max", quota, 100000)
			holds(dir+"/cpu.weight", weight)
			holds(dir+"/memory.max", memory)
		}
		holds(filepath.Dir(own)+"/cpu.weight", weight)
		holds(all+"/memory.max", roomForPods)
		holds(own+"/pids.max", 500)
		holds(container[0]+"/memory.swap.max", 0)
	}
	expect(90000, 59, 64<<20)

	if g.driver == "systemd" { // the slices are now ones that it finds, not ones that it makes
		g.sh("systemctl restart kermo-kubelet")
	}
	resize := `{"spec":{"containers":[{"name":"main","resources":{"requests":{"cpu":"250m"},"limits":{"cpu":"600m","memory":"96Mi"}}}]}}`
	made(g.client.CoreV1().Pods(g.namespace).Patch(g.Context(), name, types.StrategicMergePatchType, []byte(resize), metav1.PatchOptions{}, "resize"))(g)
	resized := g.await(name, "has grown", func(p *corev1.Pod) bool { return first(p).Resources.Limits.Memory().String() == "96Mi" })
	equal(g, "the container", first(resized).ContainerID, first(pod).ContainerID)
	expect(60000, 35, 96<<20)

	var summary statsapi.Summary
	_, body := g.ask(g.admin, http.MethodGet, "/stats/summary")
	harness.Must(g, json.Unmarshal([]byte(body), &summary))
	if pods := summary.Pods; len(pods) != 1 || len(pods[0].Containers) != 1 || pods[0].Memory == nil ||
		*pods[0].Memory.WorkingSetBytes < 100<<10 || *pods[0].CPU.UsageCoreNanoSeconds < *pods[0].Containers[0].CPU.UsageCoreNanoSeconds {
		g.Errorf("the summary is %s", body)
	}

	g.delete(name)
	g.awaitGone(name)
	if _, err := os.Stat(own); !os.IsNotExist(err) {
		g.Errorf("the pod is gone, and of its cgroup stat says %v", err)
	}
	equal(g, "the pods' units that are left", g.sh("systemctl list-units --all --no-legend 'kubepods*pod*' 'cri-containerd*'"), "")
}

// outOfMemory has several tries, since the runtime misses only some of the kills under systemd.
func (g guest) outOfMemory() {
	for i := range 4 {
		g.killHog(fmt.Sprint("hog-", g.driver, "-", i))
	}
}

func (g guest) killHog(name string) {
	g.create(name, `{hostNetwork: true, restartPolicy: Never, containers: [{args: [hold, -memory=100], resources: {limits: {memory: 48Mi}}}]}`)
	end := first(g.await(name, "fails", inPhase(corev1.PodFailed))).State.Terminated
	equal(g, "the end", fmt.Sprint(end.Reason, " ", end.ExitCode), "OOMKilled 137")
	harness.Eventually(g, "the pod has an event", func() error {
		events, err := g.client.CoreV1().Events(g.namespace).List(g.Context(), metav1.ListOptions{FieldSelector: "reason=OOMKilled,involvedObject.name=" + name})
		if err == nil && len(events.Items) == 0 {
			err = errors.New("there is none")
		}
		return err
	})
}

func (g guest) eviction() {
	g.run("modest", `{hostNetwork: true, containers: [{args: [sleep], resources: {requests: {memory: 50Mi}}}]}`)
	g.create("greedy", `{hostNetwork: true, containers: [{args: [hold, -memory=200]}]}`)
	pod := g.await("greedy", "is evicted", inPhase(corev1.PodFailed))
	equal(g, "the reason", pod.Status.Reason, "Evicted")
	g.contains("the message", pod.Status.Message, "memory")
	g.awaitNode("is relieved", func(n *corev1.Node) bool { return !nodeIs(corev1.NodeMemoryPressure)(n) })
	equal(g, "the modest pod's readiness", ready(g.get("modest")), true)
	g.delete("modest")
}

func (g guest) appArmor() {
	g.sh(`echo 'profile no-note flags=(attach_disconnected) { file, signal, unix, deny /note w, }' | apparmor_parser --replace --skip-cache`)
	g.create("confined", `
hostNetwork: true
restartPolicy: Never
containers:
- {args: [write, /note, text], terminationMessagePolicy: FallbackToLogsOnError, securityContext: {appArmorProfile: {type: Localhost, localhostProfile: no-note}}}`)
	pod := g.await("confined", "fails", inPhase(corev1.PodFailed))
	g.contains("the last words", first(pod).State.Terminated.Message, "/note: permission denied")
}
