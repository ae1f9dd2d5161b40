// Package kubelet tests the kubelet with real containers. With KERMO_PEER=kubelet the same
// scenarios run on upstream's, all but those that go beyond it.
package kubelet

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/nodes"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more can run at once than there are processors. -parallel overrides this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	harness.Main(m)
}

func startCluster(t testing.TB) *harness.Cluster {
	c := harness.Start(t)
	_, err := c.Client(t).RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: "kubeadm:cluster-admins"},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "Group", Name: "kubeadm:cluster-admins"}},
	}, metav1.CreateOptions{})
	harness.Must(t, err)
	return c
}

var cluster = harness.Shared(startCluster)

var commonNode = harness.Shared(func(t testing.TB) *nodes.Node {
	return nodes.Start(t, cluster(t), harness.Default, "containerLogMaxSize: 64Ki\ncontainerLogMaxFiles: 3\ncontainerLogMonitorInterval: 3s\nvolumeStatsAggPeriod: 5s\n")
})

// onKermo reports whether the scenarios run on Kermo's kubelet.
func onKermo() bool { return harness.Default.Resolve("kubelet") == harness.Kermo }

// beyondUpstream leaves a test out on upstream's kubelet, and says what that does instead.
func beyondUpstream(t *testing.T, instead string) {
	t.Helper()
	if !onKermo() {
		t.Skip("upstream's kubelet " + instead)
	}
}

// A scene is one test's namespace, on one node.
type scene struct {
	*testing.T
	cluster   *harness.Cluster
	client    *kubernetes.Clientset
	node      *nodes.Node
	namespace string
}

var namespaces atomic.Int32

// onCommonNode sets a parallel test on the node that most tests share.
func onCommonNode(t *testing.T) *scene {
	t.Parallel()
	return newScene(t, cluster(t), commonNode(t))
}

// onOwnNode sets a parallel test on a new node of the shared cluster.
func onOwnNode(t *testing.T, impl harness.Impl, settings string, flags ...string) *scene {
	t.Parallel()
	return newScene(t, cluster(t), nodes.Start(t, cluster(t), impl, settings, flags...))
}

// newScene also does the controllers' part for a new namespace.
func newScene(t *testing.T, c *harness.Cluster, node *nodes.Node) *scene {
	s := &scene{t, c, c.Client(t), node, fmt.Sprintf("test%d", namespaces.Add(1))}
	core, create := s.client.CoreV1(), metav1.CreateOptions{}
	made(core.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: named(s.namespace)}, create))(t)
	made(core.ServiceAccounts(s.namespace).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: named("default")}, create))(t)
	rootCA := &corev1.ConfigMap{ObjectMeta: named("kube-root-ca.crt"), Data: map[string]string{"ca.crt": string(c.CA.Cert)}}
	made(core.ConfigMaps(s.namespace).Create(t.Context(), rootCA, create))(t)
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := harness.KubectlCommand(uncancelled{t}, c.AdminKubeconfig, "-n", s.namespace, "--request-timeout=5s", "get", "pods,events").CombinedOutput()
			t.Logf("%s", out)
		}
	})
	return s
}

// uncancelled is a test whose context is still good during clean-up.
type uncancelled struct{ testing.TB }

func (u uncancelled) Context() context.Context { return context.WithoutCancel(u.TB.Context()) }

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

// made turns a call's result and error into its result, or the test's end.
func made[T any](result T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		harness.Must(t, err)
		return result
	}
}

// pod reads a pod's spec from YAML. A container is named "main" and runs the demo unless it says otherwise.
func (s *scene) pod(name, spec string) *corev1.Pod {
	s.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: s.namespace, Labels: map[string]string{"app": name}}}
	harness.Must(s, yaml.UnmarshalStrict([]byte(spec), &pod.Spec))
	if len(pod.Spec.Containers) == 0 {
		pod.Spec.Containers = make([]corev1.Container, 1)
	}
	for _, list := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range list {
			list[i].Name, list[i].Image = cmp.Or(list[i].Name, "main"), cmp.Or(list[i].Image, nodes.Demo)
		}
	}
	pod.Spec.NodeName = s.node.Name
	return pod
}

func (s *scene) create(name, spec string) *corev1.Pod {
	s.Helper()
	return made(s.client.CoreV1().Pods(s.namespace).Create(s.Context(), s.pod(name, spec), metav1.CreateOptions{}))(s)
}

// run creates a pod and waits until it is ready.
func (s *scene) run(name, spec string) *corev1.Pod {
	s.Helper()
	s.create(name, spec)
	return s.await(name, "is ready", ready)
}

func (s *scene) get(name string) *corev1.Pod {
	s.Helper()
	return made(s.client.CoreV1().Pods(s.namespace).Get(s.Context(), name, metav1.GetOptions{}))(s)
}

func (s *scene) await(name, what string, holds func(*corev1.Pod) bool) (pod *corev1.Pod) {
	s.Helper()
	harness.Eventually(s, "pod "+name+" "+what, func() (err error) {
		if pod, err = s.client.CoreV1().Pods(s.namespace).Get(s.Context(), name, metav1.GetOptions{}); err == nil && !holds(pod) {
			status, _ := yaml.Marshal(pod.Status)
			err = fmt.Errorf("its status is\n%s", status)
		}
		return err
	})
	return pod
}

func (s *scene) delete(name string) {
	s.Helper()
	harness.Must(s, s.client.CoreV1().Pods(s.namespace).Delete(s.Context(), name, metav1.DeleteOptions{}))
}

func (s *scene) awaitGone(name string) {
	s.Helper()
	harness.Eventually(s, "pod "+name+" is gone", func() error {
		if _, err := s.client.CoreV1().Pods(s.namespace).Get(s.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return cmp.Or(err, errors.New("it is still there"))
		}
		return nil
	})
}

// awaitEvent waits for an event about any of the scene's pods, and returns its message.
func (s *scene) awaitEvent(reason string) (message string) {
	s.Helper()
	harness.Eventually(s, "there is an event "+reason, func() error {
		events, err := s.client.CoreV1().Events(s.namespace).List(s.Context(), metav1.ListOptions{FieldSelector: "reason=" + reason})
		if err != nil || len(events.Items) == 0 {
			return cmp.Or(err, errors.New("there is none"))
		}
		message = events.Items[0].Message
		return nil
	})
	return message
}

func (s *scene) awaitNode(what string, holds func(*corev1.Node) bool) (node *corev1.Node) {
	s.Helper()
	harness.Eventually(s, "the node "+what, func() (err error) {
		if node, err = s.client.CoreV1().Nodes().Get(s.Context(), s.node.Name, metav1.GetOptions{}); err == nil && !holds(node) {
			err = fmt.Errorf("its conditions are %v, and it offers %v", node.Status.Conditions, node.Status.Allocatable)
		}
		return err
	})
	return node
}

func nodeIs(kind corev1.NodeConditionType) func(*corev1.Node) bool {
	return func(n *corev1.Node) bool {
		return slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind && c.Status == corev1.ConditionTrue })
	}
}

func (s *scene) kubectl(args ...string) string {
	s.Helper()
	return s.cluster.Kubectl(s, append([]string{"-n", s.namespace}, args...)...)
}

func (s *scene) apply(manifests string) {
	s.Helper()
	s.cluster.KubectlWithInput(s, manifests, "-n", s.namespace, "apply", "--validate=false", "-f", "-")
}

func (s *scene) logs(name string, options corev1.PodLogOptions) string {
	s.Helper()
	return string(made(s.client.CoreV1().Pods(s.namespace).GetLogs(name, &options).DoRaw(s.Context()))(s))
}

// volume is where the node has one of a pod's volumes.
func (s *scene) volume(pod *corev1.Pod, plugin string, below ...string) string {
	return s.node.Inside(filepath.Join("/var/lib/kubelet/pods", string(pod.UID), "volumes", "kubernetes.io~"+plugin, filepath.Join(below...)))
}

func (s *scene) awaitFile(path, want string) {
	s.Helper()
	harness.Eventually(s, path+" holds "+want, func() error {
		data, err := os.ReadFile(path)
		if err == nil && string(data) != want {
			err = fmt.Errorf("it holds %q", data)
		}
		return err
	})
}

func (s *scene) contains(what, text string, wants ...string) {
	s.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			s.Errorf("%s lacks %q:\n%s", what, want, text)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

func ready(pod *corev1.Pod) bool {
	return condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

func inPhase(phase corev1.PodPhase) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Status.Phase == phase }
}

// first is the status of the pod's first container by name, or an empty one.
func first(pod *corev1.Pod) corev1.ContainerStatus {
	if len(pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return pod.Status.ContainerStatuses[0]
}

func waiting(reasons ...string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		state := first(pod).State.Waiting
		return state != nil && slices.Contains(reasons, state.Reason)
	}
}

func restarted(times int32) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return first(pod).RestartCount >= times && ready(pod) }
}

// fetch gets a URL on a new connection.
func fetch(url string) (string, error) {
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return strings.TrimSpace(string(body)), err
}

func (s *scene) awaitAnswer(url string) (answer string) {
	s.Helper()
	harness.Eventually(s, url+" answers", func() (err error) {
		answer, err = fetch(url)
		return err
	})
	return answer
}

// awaitClean waits until the node holds nothing of any pod.
func (s *scene) awaitClean() {
	s.Helper()
	harness.Eventually(s, "nothing of any pod is left", func() error {
		left := s.node.Addresses()
		for _, sandbox := range s.node.Sandboxes(s) {
			left = append(left, "sandbox of "+sandbox.Metadata.Name)
		}
		patterns := []string{s.node.Path("lib/kubelet/pods/*"), s.node.Path("log/pods/*"), s.node.Path("log/containers/*")}
		for _, dir := range s.node.CgroupDirs {
			patterns = append(patterns, dir+"/kubepods/pod*", dir+"/kubepods/*/pod*")
		}
		for _, pattern := range patterns {
			left = append(left, made(filepath.Glob(pattern))(s)...)
		}
		for line := range strings.Lines(s.node.Mounts(s)) {
			if strings.Contains(line, "/var/lib/kubelet/p") || strings.Contains(line, "/run/netns/") {
				left = append(left, line)
			}
		}
		if len(left) > 0 {
			return fmt.Errorf("there is still %q", left)
		}
		return nil
	})
}
