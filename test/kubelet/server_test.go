package kubelet

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// ask calls the kubelet's own port with the credentials of config.
func (s *scene) ask(config *rest.Config, method, path string) (int, string) {
	s.Helper()
	config.CAData, config.Insecure = nil, true // the kubelet signs its own certificate
	request := made(http.NewRequest(method, "https://"+s.node.IP+":10250"+path, nil))(s)
	resp, err := made(rest.HTTPClientFor(config))(s).Do(request)
	harness.Must(s, err)
	defer resp.Body.Close()
	return resp.StatusCode, string(made(io.ReadAll(resp.Body))(s))
}

func TestServerAnswersOnlyThoseWithTheRight(t *testing.T) {
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	s.kubectl("create", "clusterrole", "scrape", "--verb=get", "--resource=nodes/metrics")
	s.kubectl("create", "clusterrolebinding", "scrape", "--clusterrole=scrape", "--serviceaccount="+s.namespace+":default")
	scraper := s.cluster.Anonymous()
	scraper.BearerToken = strings.TrimSpace(s.kubectl("create", "token", "default"))
	for _, c := range []struct {
		who    string
		config *rest.Config
		path   string
		want   int
	}{
		{"nobody", s.cluster.Anonymous(), "/pods", http.StatusUnauthorized},
		{"a stranger", s.cluster.ConfigWith(harness.NewCA(t, "other").Client(t, "admin", "system:masters")), "/pods", http.StatusUnauthorized},
		{"a user without a role", s.cluster.ConfigFor(t, "alice"), "/metrics", http.StatusForbidden},
		{"the scraper", scraper, "/metrics", http.StatusOK},
		{"the scraper", scraper, "/pods", http.StatusForbidden},
		{"the scraper", scraper, "/containerLogs/a/b/c", http.StatusForbidden},
		{"an administrator", s.cluster.Config(), "/pods", http.StatusOK},
		{"an administrator", s.cluster.Config(), "/containerLogs/a/b/c", http.StatusNotFound},
	} {
		code, _ := s.ask(c.config, http.MethodGet, c.path)
		equal(t, "the answer to "+c.who+" at "+c.path, code, c.want)
	}
}

// background starts kubectl, and returns its input and its output line by line.
func (s *scene) background(args ...string) (io.Writer, *bufio.Scanner) {
	s.Helper()
	cmd := harness.KubectlCommand(s, s.cluster.AdminKubeconfig, append([]string{"-n", s.namespace}, args...)...)
	in, out := made(cmd.StdinPipe())(s), made(cmd.StdoutPipe())(s)
	harness.Must(s, cmd.Start())
	s.Cleanup(func() { _ = cmd.Wait() }) // the end of the test kills it
	return in, bufio.NewScanner(out)
}

func nextLine(lines *bufio.Scanner) string {
	lines.Scan()
	return lines.Text()
}

func TestKubectlReachesIntoAPod(t *testing.T) {
	s := onCommonNode(t)
	// kubectl cp needs tar in the container, and the node's will do.
	s.run("tools", `
volumes: [{name: bin, hostPath: {path: /usr/bin}}, {name: lib, hostPath: {path: /lib}}, {name: lib64, hostPath: {path: /usr/lib64}}]
containers:
- readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
  volumeMounts: [{name: bin, mountPath: /usr/bin, readOnly: true}, {name: lib, mountPath: /lib, readOnly: true}, {name: lib64, mountPath: /lib64, readOnly: true}]
- {name: parrot, args: [cat], stdin: true}`)

	equal(t, "exec's output", s.cluster.KubectlWithInput(t, "round trip", "-n", s.namespace, "exec", "-i", "tools", "-c", "main", "--", "demo", "cat"), "round trip")
	failing := harness.KubectlCommand(t, s.cluster.AdminKubeconfig, "-n", s.namespace, "exec", "tools", "-c", "main", "--", "demo", "exit", "7")
	_ = failing.Run() // the code below tells
	equal(t, "exec's exit code", failing.ProcessState.ExitCode(), 7)

	dir := t.TempDir()
	s.kubectl("cp", "-c", "main", harness.WriteFile(t, filepath.Join(dir, "out"), "there and back"), "tools:/copy")
	s.kubectl("cp", "-c", "main", "tools:/copy", filepath.Join(dir, "in"))
	s.awaitFile(filepath.Join(dir, "in"), "there and back")

	port := harness.Port()
	s.background("port-forward", "tools", fmt.Sprintf("%d:8080", port))
	equal(t, "the forwarded answer", s.awaitAnswer(fmt.Sprintf("http://127.0.0.1:%d", port)), "tools")

	_, followed := s.background("logs", "-f", "tools", "-c", "parrot")
	in, out := s.background("attach", "-i", "-q", "tools", "-c", "parrot")
	for _, word := range []string{"one", "two", "three"} {
		made(fmt.Fprintln(in, word))(t)
		equal(t, "attach's echo", nextLine(out), word)
		equal(t, "the followed log", nextLine(followed), word)
	}
	equal(t, "the log's tail", s.logs("tools", corev1.PodLogOptions{Container: "parrot", TailLines: ptr.To[int64](2), LimitBytes: ptr.To[int64](6)}), "two\nth")

	s.kubectl("debug", "tools", "--image="+nodes.Demo, "--target=parrot", "-c", "debugger", "--profile=general", "--", "demo", "cat", "/proc/1/cmdline")
	s.await("tools", "has run the debugger", func(p *corev1.Pod) bool {
		return len(p.Status.EphemeralContainerStatuses) == 1 && p.Status.EphemeralContainerStatuses[0].State.Terminated != nil
	})
	s.contains("what the debugger sees as process 1", s.logs("tools", corev1.PodLogOptions{Container: "debugger"}), "demo\x00cat\x00")
}

func TestUsageIsReported(t *testing.T) {
	s := onCommonNode(t)
	s.run("measured", `{}`)
	harness.Eventually(t, "the summary has the container's memory", func() error {
		_, body := s.ask(s.cluster.Config(), http.MethodGet, "/stats/summary")
		var summary statsapi.Summary
		if err := json.Unmarshal([]byte(body), &summary); err != nil {
			return fmt.Errorf("%w: %s", err, body)
		}
		for _, pod := range summary.Pods {
			if pod.PodRef.Name == "measured" && len(pod.Containers) == 1 && pod.Memory != nil && pod.Containers[0].Memory != nil {
				if own, all := *pod.Containers[0].Memory.WorkingSetBytes, *summary.Node.Memory.WorkingSetBytes; own > 100<<10 && own < all {
					return nil
				}
			}
		}
		return fmt.Errorf("it is %s", body)
	})
	_, resource := s.ask(s.cluster.Config(), http.MethodGet, "/metrics/resource")
	s.contains("/metrics/resource", resource, "\nnode_cpu_usage_seconds_total ",
		fmt.Sprintf(`container_memory_working_set_bytes{container="main",namespace=%q,pod="measured"} `, s.namespace))
	_, cadvisor := s.ask(s.cluster.Config(), http.MethodGet, "/metrics/cadvisor")
	s.contains("/metrics/cadvisor", cadvisor, "\nmachine_cpu_cores", "\ncontainer_cpu_usage_seconds_total{", "\ncontainer_network_receive_bytes_total{")
}

func TestLogsAreRotated(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("chatty", `containers: [{args: [cat], stdin: true}]`)
	in, out := s.background("attach", "-i", "-q", "chatty")
	for range 100 {
		made(fmt.Fprintln(in, strings.Repeat("x", 1000)))(t)
		nextLine(out)
	}
	harness.Eventually(t, "the log is rotated", func() error {
		if files, _ := filepath.Glob(s.node.Path("log/pods/*"+string(pod.UID), "main/0.log*")); len(files) != 2 {
			return fmt.Errorf("there is %v", files)
		}
		return nil
	})
	made(fmt.Fprintln(in, "after"))(t)
	harness.Eventually(t, "the new log is in use", func() error {
		if log := s.logs("chatty", corev1.PodLogOptions{}); len(log) > 64<<10 || !strings.HasSuffix(log, "after\n") {
			return fmt.Errorf("it has %d bytes", len(log))
		}
		return nil
	})
}
