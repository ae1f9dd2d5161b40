package kubelet

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

// statefulPod is ready only while its emptyDir holds what its init container wrote.
const statefulPod = `
volumes: [{name: state, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}]
initContainers: [{name: init, args: [write, /state/ready, kept], volumeMounts: [{name: state, mountPath: /state}]}]
containers:
- args: [serve, -ready-file, /state/ready]
  resources: {requests: {cpu: 15m, memory: 20Mi}, limits: {cpu: 750m, memory: 100Mi}}
  volumeMounts: [{name: state, mountPath: /state}, {name: memory, mountPath: /memory, subPath: part}]
  startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 60}
  readinessProbe: {exec: {command: [demo, cat, /state/ready]}, periodSeconds: 2, timeoutSeconds: 30}`

func (s *scene) writeManifest(file, name, spec string) (mirror string) {
	harness.WriteFile(s, s.node.Path("manifests", file),
		fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s, namespace: %s}\nspec: %s\n", name, s.namespace, spec))
	return name + "-" + s.node.Name
}

// hostServer is a static pod's spec that answers on a port of the node.
func (s *scene) hostServer(port int) string {
	return fmt.Sprintf(`{hostNetwork: true, containers: [{name: main, image: %q, args: [serve, -listen, "%s:%d"], readinessProbe: {httpGet: {port: %[3]d}, periodSeconds: 1, timeoutSeconds: 10}}]}`,
		nodes.Demo, s.node.IP, port)
}

// undisturbed returns a check that no version of the pods since now has another container or address,
// and that each satisfies steady.
func (s *scene) undisturbed(steady func(*corev1.Pod) bool, names ...string) (check func()) {
	before := map[string]*corev1.Pod{}
	list := made(s.client.CoreV1().Pods(s.namespace).List(s.Context(), metav1.ListOptions{}))(s)
	for _, name := range names {
		before[name] = s.get(name)
	}
	return func() {
		s.Helper()
		// A pod that starts after the disturbance shows that the kubelet is at work again.
		s.run("witness", `{}`)
		s.delete("witness")
		changes := made(s.client.CoreV1().Pods(s.namespace).Watch(s.Context(), metav1.ListOptions{ResourceVersion: list.ResourceVersion}))(s)
		defer changes.Stop()
		for change := range changes.ResultChan() {
			pod, ok := change.Object.(*corev1.Pod)
			if !ok {
				s.Fatalf("the watch broke: %v", change.Object)
			}
			if pod.Name == "witness" && change.Type == watch.Deleted {
				return
			}
			if was := before[pod.Name]; was != nil && (!steady(pod) || pod.UID != was.UID || pod.Status.PodIP != was.Status.PodIP ||
				first(pod).ContainerID != first(was).ContainerID || first(pod).RestartCount != first(was).RestartCount) {
				s.Fatalf("pod %s was disturbed: %+v", pod.Name, pod.Status)
			}
		}
		s.Fatal("the watch ended early")
	}
}

func TestCrashesDisturbNoPod(t *testing.T) {
	s := onOwnNode(t, harness.Kermo, "", "--node-labels=disk=ssd")
	static := s.writeManifest("static.yaml", "static", s.hostServer(harness.Port()))
	s.create("app", statefulPod+"\nnodeSelector: {disk: ssd}")
	s.run("forced", `{}`)
	s.await("app", "is ready", ready)
	s.await(static, "is ready", ready)
	check := s.undisturbed(ready, "app", static)

	s.node.Kubelet.End(t, syscall.SIGKILL)
	s.kubectl("label", "node", s.node.Name, "disk-")
	s.kubectl("delete", "pod", "forced", "--force")
	harness.WriteFile(t, s.node.Path("manifests", "static.yaml"), "kind: [Pod\n")
	s.node.Kubelet.Start(t)
	s.node.Containerd.Restart(t)
	check()
	s.contains("the kubelet's log", s.node.Kubelet.Log(), "static.yaml:", "last good pod keeps running")

	harness.Must(t, os.Remove(s.node.Path("manifests", "static.yaml")))
	s.delete("app")
	s.awaitGone(static)
	s.awaitClean()
	equal(t, "the exit code after SIGTERM", s.node.Kubelet.End(t, syscall.SIGTERM), 0)
}

func TestNodeComesBackFromPowerCutsWithoutTheAPI(t *testing.T) {
	t.Parallel()
	c := startCluster(t)
	s := newScene(t, c, nodes.Start(t, c, harness.Kermo, "", "--offline-restart", "--runtime-events=false"))
	port := harness.Port()
	s.writeManifest("static.yaml", "static", s.hostServer(port))
	s.apply(settings)
	pod := s.run("edge", `
volumes: [{name: login, secret: {secretName: login}}, {name: out, emptyDir: {}}]
initContainers: [{name: init, args: [write, /out/colour, $(COLOUR)], envFrom: [{configMapRef: {name: settings}}], volumeMounts: [{name: out, mountPath: /out}]}]
containers: [{volumeMounts: [{name: login, mountPath: /login}]}]`)

	s.node.PowerOff()
	s.node.PowerOn(t)
	pod = s.await(pod.Name, "is back", restarted(1))
	if taken := s.node.Addresses(); !slices.Equal(taken, []string{pod.Status.PodIP}) {
		t.Errorf("the pod has %s, and %v are taken", pod.Status.PodIP, taken)
	}

	harness.Must(t, os.Remove(s.volume(pod, "empty-dir", "out", "colour")))
	c.Kill()
	s.node.PowerOff()
	s.node.PowerOn(t)
	s.awaitAnswer(fmt.Sprintf("http://%s:%d", s.node.IP, port))
	s.awaitFile(s.volume(pod, "empty-dir", "out", "colour"), "blue")
	s.awaitFile(s.volume(pod, "secret", "login", "password"), "sesame")
	taken := s.node.Addresses()
	equal(t, "the number of addresses taken", len(taken), 1)
	equal(t, "the answer", s.awaitAnswer("http://"+taken[0]+":8080"), "edge")

	c.Start(t)
	equal(t, "the address", s.await(pod.Name, "is reported again", restarted(2)).Status.PodIP, taken[0])
}

func TestStaticPodFollowsItsFile(t *testing.T) {
	s := onCommonNode(t)
	port := harness.Port()
	mirror := s.writeManifest("server.yaml", "server", s.hostServer(port))
	old := s.await(mirror, "is ready", ready)
	equal(t, "the mirror's owner", old.OwnerReferences[0].Name, s.node.Name)
	s.contains("the log", s.logs(mirror, corev1.PodLogOptions{}), "is listening")

	s.delete(mirror)
	again := s.await(mirror, "is mirrored again", func(p *corev1.Pod) bool { return p.UID != old.UID && ready(p) })
	equal(t, "the container after its mirror was deleted", first(again).ContainerID, first(old).ContainerID)

	// The new version wants the same port, so it would crash if it did not wait for the old.
	s.writeManifest("server.yaml", "server", strings.Replace(s.hostServer(port), "{", "{priorityClassName: system-node-critical, ", 1))
	changed := s.await(mirror, "is replaced", func(p *corev1.Pod) bool { return p.Spec.PriorityClassName != "" && ready(p) })
	equal(t, "the restart count", first(changed).RestartCount, 0)

	harness.Must(t, os.Remove(s.node.Path("manifests", "server.yaml")))
	s.awaitGone(mirror)
	harness.Eventually(t, "the server has stopped", func() error {
		if _, err := fetch(fmt.Sprintf("http://%s:%d", s.node.IP, port)); err == nil {
			return errors.New("it answers")
		}
		return nil
	})
}
