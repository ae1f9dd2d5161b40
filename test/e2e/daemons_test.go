package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"kermo.dev/staging/version"
	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// daemons are as cp1 runs them. The kubelet has no pod.
var daemons = []struct{ name, pods, health, metrics string }{
	{"proxy", "k8s-app=kube-proxy", "http://127.0.0.1:10256", "http://127.0.0.1:10249"},
	{"netd", "k8s-app=kermo-netd", "http://127.0.0.1:10247", "http://127.0.0.1:10247"},
	{"etcd-ops", "component=kermo-etcd-ops", "http://127.0.0.1:2383", "http://127.0.0.1:2383"},
	{"scheduler", "component=kube-scheduler", "https://127.0.0.1:10259", "https://127.0.0.1:10259"},
	{"controller-manager", "component=kube-controller-manager", "https://127.0.0.1:10257", "https://127.0.0.1:10257"},
	{"cloud-controller-manager", "k8s-app=cloud-controller-manager", "https://127.0.0.1:10258", "https://127.0.0.1:10258"},
	{"apiserver", "component=kube-apiserver", "https://127.0.0.1:6443", "https://127.0.0.1:6443"},
	{"kubelet", "", "http://127.0.0.1:10248", "https://127.0.0.1:10250"},
}

func fromUpstream(daemon string) bool {
	return harness.Default.Resolve(daemon) == harness.Upstream && daemon != "netd" && daemon != "etcd-ops" && daemon != "cloud-controller-manager"
}

func TestEveryProgramTellsItsVersionAndFlags(t *testing.T) {
	programs := []string{"kermoadm"}
	for _, daemon := range daemons {
		programs = append(programs, "kermo-"+daemon.name)
	}
	for _, program := range programs {
		for flag, want := range map[string]string{"--version": version.Full, "--help": "--version"} {
			out, err := localcluster.Run(exec.Command(harness.Bin(t, program), flag))
			harness.Must(t, err)
			mustContain(t, out, want)
		}
		_, err := localcluster.Run(exec.Command(harness.Bin(t, program), "--no-such-flag"))
		mustFail(t, err, "--no-such-flag")
	}
}

func (c cluster) daemonsServeHealth(t *testing.T) {
	admin, err := rest.TLSConfigFor(c.Config(t))
	harness.Must(t, err)
	admin.InsecureSkipVerify = true // most of them sign their own certificates
	transport := c.Transport(t, "cp1")
	transport.TLSClientConfig = admin
	for _, daemon := range daemons {
		paths := []string{"/livez", "/readyz"}
		if fromUpstream(daemon.name) {
			paths = []string{"/healthz"} // the only one that all of upstream's have
		}
		for _, path := range paths {
			if _, err := localcluster.Get(transport, daemon.health+path); err != nil {
				t.Errorf("%s: %v", daemon.name, err)
			}
		}
		if metrics, err := localcluster.Get(transport, daemon.metrics+"/metrics"); err != nil || !strings.Contains(metrics, "\nprocess_cpu_seconds_total ") {
			t.Errorf("%s has no process_cpu_seconds_total among its metrics (error %v)", daemon.name, err)
		}
	}
}

// Each daemon is stopped on a node where it has not restarted before, if there is one, to spare the test a back-off.
func (c cluster) daemonsStopCleanly(t *testing.T) {
	var stopped []corev1.Pod
	for _, daemon := range daemons {
		if daemon.pods == "" || fromUpstream(daemon.name) {
			continue
		}
		harness.Eventually(t, daemon.name+" runs", func() error {
			pods := mustGet[corev1.PodList](t, c, "pods", "-n", "kube-system", "-l", daemon.pods).Items
			if len(pods) == 0 {
				return fmt.Errorf("there is no pod with %s", daemon.pods)
			}
			calmest := pods[0]
			for _, pod := range pods {
				if !ready(pod) {
					return fmt.Errorf("%s is not Ready", pod.Name)
				}
				if pod.Status.ContainerStatuses[0].RestartCount < calmest.Status.ContainerStatuses[0].RestartCount {
					calmest = pod
				}
			}
			stopped = append(stopped, calmest)
			return nil
		})
	}
	for _, pod := range stopped {
		c.signalContainer(t, pod, "SIGTERM")
	}
	for _, pod := range stopped {
		if code := c.awaitRestart(t, pod); code != 0 {
			t.Errorf("%s ended with status %d", pod.Name, code)
		}
	}

	initLog := func() string {
		data, err := os.ReadFile(c.Log("w2", "init.log"))
		harness.Must(t, err)
		return string(data)
	}
	before := initLog()
	starts := regexp.MustCompile(`kermo-kubelet started as process (\d+)`).FindAllStringSubmatch(before, -1)
	c.Exec(t, "w2", "sh", "-c", "kill -TERM "+starts[len(starts)-1][1])
	harness.Eventually(t, "the kubelet ends and is started again", func() error {
		if news := strings.TrimPrefix(initLog(), before); !strings.Contains(news, "kermo-kubelet started") {
			return fmt.Errorf("init says %q", news)
		}
		return nil
	})
	mustContain(t, strings.TrimPrefix(initLog(), before), "kermo-kubelet ended with status 0")
}

// These ports cannot tell callers apart. So they listen on loopback, but for the proxy's health,
// which load balancers ask for and which must offer nothing else.
func (c cluster) plainPortsAreClosed(t *testing.T) {
	const proxyHealth = "http://127.0.0.1:10256"
	inside, outside := c.Transport(t, "cp1"), c.Transport(t, "w1")
	for _, daemon := range daemons {
		for _, base := range []string{daemon.health, daemon.metrics} {
			if !strings.HasPrefix(base, "http://") {
				continue
			}
			_, err := localcluster.Get(outside, strings.Replace(base, "127.0.0.1", nodeAddresses["cp1"], 1)+"/healthz")
			if open := err == nil; open != (base == proxyHealth) {
				t.Errorf("%s at %s, from another host: error %v", daemon.name, base, err)
			}
			closed := []string{"/debug/pprof/", "/debug/flags/v", "/configz", "/pods"}
			if base != daemon.metrics {
				closed = append(closed, "/metrics")
			}
			for _, path := range closed {
				_, err := localcluster.Get(inside, base+path)
				mustContain(t, fmt.Sprint(err), "404")
			}
		}
	}
}
