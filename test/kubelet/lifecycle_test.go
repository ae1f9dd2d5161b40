package kubelet

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func TestPodServesAndIsDeleted(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("web", `containers: [{readinessProbe: {httpGet: {path: /healthz, port: http}}, ports: [{name: http, containerPort: 8080}]}]`)
	equal(t, "the answer", made(fetch("http://"+pod.Status.PodIP+":8080"))(t), "web")
	equal(t, "the host's address", pod.Status.HostIP, s.node.IP)
	equal(t, "the phase", pod.Status.Phase, corev1.PodRunning)
	equal(t, "the log", s.logs("web", corev1.PodLogOptions{}), "web is listening on :8080\n")
	s.delete("web")
	s.awaitGone("web")
	if slices.Contains(s.node.Addresses(), pod.Status.PodIP) {
		t.Errorf("the pod is gone, and %s is still taken", pod.Status.PodIP)
	}
}

func TestCrashingContainerRestartsThenBacksOff(t *testing.T) {
	s := onCommonNode(t)
	s.create("crash", `containers: [{args: [exit, "3"], terminationMessagePolicy: FallbackToLogsOnError}]`)
	status := first(s.await("crash", "backs off", waiting("CrashLoopBackOff")))
	last := status.LastTerminationState.Terminated
	if status.RestartCount < 1 || last.ExitCode != 3 || last.Message != "exiting with 3\n" {
		t.Errorf("after %d restarts the last run is %+v", status.RestartCount, last)
	}
	equal(t, "the previous log", s.logs("crash", corev1.PodLogOptions{Previous: true}), "exiting with 3\n")
	s.awaitEvent("BackOff")
}

func TestPodsThatEnd(t *testing.T) {
	s := onCommonNode(t)
	s.create("good", `{restartPolicy: OnFailure, containers: [{args: [write, /dev/termination-log, done]}]}`)
	s.create("bad-init", `{restartPolicy: Never, initContainers: [{name: init, args: [exit, "1"]}]}`)
	s.create("late", `activeDeadlineSeconds: 1`)
	good := s.await("good", "succeeds", inPhase(corev1.PodSucceeded))
	equal(t, "the termination message", first(good).State.Terminated.Message, "done")
	equal(t, "the container after a failed init", first(s.await("bad-init", "fails", inPhase(corev1.PodFailed))).ContainerID, "")
	equal(t, "the reason", s.await("late", "fails", inPhase(corev1.PodFailed)).Status.Reason, "DeadlineExceeded")
}

// A journal is an HTTP server that remembers the paths that it was asked for.
type journal struct {
	port  int
	mu    sync.Mutex
	paths []string
}

func newJournal(t *testing.T) *journal {
	j := &journal{port: harness.Port()}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.paths = append(j.paths, r.URL.Path)
	}))
	server.Listener.Close()
	server.Listener = made(net.Listen("tcp", fmt.Sprintf("%s:%d", harness.HostIP, j.port)))(t)
	server.Start()
	t.Cleanup(server.Close)
	return j
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return fmt.Sprint(j.paths)
}

func TestInitSidecarsAndHooksRunInOrder(t *testing.T) {
	s := onCommonNode(t)
	j := newJournal(t)
	s.create("job", fmt.Sprintf(`
restartPolicy: Never
initContainers:
- name: sidecar
  restartPolicy: Always
  startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 60}
  lifecycle:
    postStart: {httpGet: {host: %[1]s, port: %[2]d, path: /sidecar-up}}
    preStop: {exec: {command: [demo, get, "http://%[1]s:%[2]d/sidecar-down"]}}
- {name: needs-sidecar, args: [get, "http://127.0.0.1:8080"]}
- {name: init, args: [get, "http://%[1]s:%[2]d/init"]}
containers: [{args: [get, "http://%[1]s:%[2]d/main"]}]`, harness.HostIP, j.port))
	pod := s.await("job", "succeeds", inPhase(corev1.PodSucceeded))
	equal(t, "the order", j.String(), "[/sidecar-up /init /main /sidecar-down]")
	if pod.Status.InitContainerStatuses[0].State.Terminated == nil {
		t.Errorf("the pod has succeeded while its sidecar is %+v", pod.Status.InitContainerStatuses[0].State)
	}
}

func TestStubbornContainerIsKilledAfterItsGrace(t *testing.T) {
	s := onCommonNode(t)
	s.run("stubborn", `{terminationGracePeriodSeconds: 1, containers: [{args: [sleep, -ignore-term], readinessProbe: {exec: {command: [demo, echo]}}}]}`)
	s.kubectl("patch", "pod", "stubborn", "-p", `{"metadata":{"finalizers":["example.test/keep"]}}`)
	s.delete("stubborn")
	equal(t, "the exit code", first(s.await("stubborn", "fails", inPhase(corev1.PodFailed))).State.Terminated.ExitCode, 137)
}

func TestProbesDecideReadinessAndRestarts(t *testing.T) {
	s := onCommonNode(t)
	pod := s.run("probed", `
volumes: [{name: state, emptyDir: {}}]
initContainers: [{name: init, args: [write, /state/ready, ""], volumeMounts: [{name: state, mountPath: /state}]}]
containers:
- args: [serve, -ready-file, /state/ready]
  volumeMounts: [{name: state, mountPath: /state}]
  lifecycle: {postStart: {exec: {command: [demo, write, /state/alive, ""]}}}
  readinessProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 10}
  livenessProbe: {exec: {command: [demo, cat, /state/alive]}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 30}`)
	harness.Must(t, os.Remove(s.volume(pod, "empty-dir", "state", "ready")))
	unready := s.await("probed", "is not ready", func(p *corev1.Pod) bool { return !ready(p) })
	equal(t, "the restart count of an unready container", first(unready).RestartCount, 0)
	harness.WriteFile(t, s.volume(pod, "empty-dir", "state", "ready"), "")
	s.await("probed", "is ready again", ready)
	harness.Must(t, os.Remove(s.volume(pod, "empty-dir", "state", "alive")))
	equal(t, "the address after a restart", s.await("probed", "restarts", restarted(1)).Status.PodIP, pod.Status.PodIP)
}

func TestGRPCProbeAndReadinessGate(t *testing.T) {
	s := onCommonNode(t)
	port, checks, server := harness.Port(), health.NewServer(), grpc.NewServer()
	healthapi.RegisterHealthServer(server, checks)
	go server.Serve(made(net.Listen("tcp", fmt.Sprintf("%s:%d", s.node.IP, port)))(t)) //nolint:errcheck // it ends with Stop
	t.Cleanup(server.Stop)
	s.create("gated", fmt.Sprintf(`
hostNetwork: true
readinessGates: [{conditionType: example.test/open}]
containers: [{args: [sleep], readinessProbe: {grpc: {port: %d}, periodSeconds: 1, failureThreshold: 1, timeoutSeconds: 10}}]`, port))
	s.await("gated", "waits for its gate", func(p *corev1.Pod) bool { return condition(p, corev1.PodReady).Reason == "ReadinessGatesNotReady" })
	s.kubectl("patch", "pod", "gated", "--subresource=status", "-p", `{"status":{"conditions":[{"type":"example.test/open","status":"True"}]}}`)
	equal(t, "the address", s.await("gated", "is ready", ready).Status.PodIP, s.node.IP)
	checks.SetServingStatus("", healthapi.HealthCheckResponse_NOT_SERVING)
	s.await("gated", "is not ready", func(p *corev1.Pod) bool { return !ready(p) })
}

func TestPodsThatCannotRunHereAreRefusedByName(t *testing.T) {
	s := onCommonNode(t)
	s.awaitNode("is ready", nodeIs(corev1.NodeReady))
	for reason, spec := range map[string]string{
		"OutOfcpu":        `containers: [{resources: {requests: {cpu: "10000"}}}]`,
		"NodeAffinity":    `nodeSelector: {disk: ssd}`,
		"SysctlForbidden": `securityContext: {sysctls: [{name: net.core.somaxconn, value: "1"}]}`,
	} {
		name := strings.ToLower(reason)
		s.create(name, spec)
		equal(t, "the reason", s.await(name, "fails", inPhase(corev1.PodFailed)).Status.Reason, reason)
	}
}
