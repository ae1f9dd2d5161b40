// Package e2e drives whole local clusters through kermoadm and real kubectl, as a user would.
package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func TestMain(m *testing.M) { harness.Main(m) }

// quickToNotice shortens the wait for a lost node to turn NotReady.
const quickToNotice = `
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controllerManager:
  extraArgs:
    - {name: node-monitor-grace-period, value: 10s}
    - {name: node-monitor-period, value: 1s}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
nodeLeaseDurationSeconds: 8
`

type cluster struct{ *localcluster.Cluster }

type step struct {
	name string
	run  func(cluster, *testing.T)
}

// A cluster is costly, so the steps share one. Each leaves it whole, with the example running.
func TestCluster(t *testing.T) {
	c := cluster{localcluster.Up(t, localcluster.Options{Workers: 2, Config: quickToNotice})}
	c.runSteps(t, []step{
		{"the example runs on both workers", cluster.exampleRuns},
		{"kubectl gets, describes, logs, watches and scales", cluster.kubectlWorks},
		{"the Service reaches every pod from every node", cluster.serviceReachesAll},
		{"a pod reaches the Service by name", cluster.podsResolveServices},
		{"a deleted pod is replaced", cluster.deletedPodIsReplaced},
		{"a killed container restarts", cluster.killedContainerRestarts},
		{"a changed template rolls out", cluster.templateRollsOut},
		{"a pod that fits nowhere says why", cluster.hugePodStaysPending},
		{"callers without credentials or a role are refused", cluster.strangersAreRefused},
		{"every daemon serves metrics and health", cluster.daemonsServeHealth},
		{"ports that ask for no credentials are closed to other hosts", cluster.plainPortsAreClosed},
		{"a second up, init or join changes nothing", cluster.repeatsChangeNothing},
		{"tokens come and go, and a bad join changes nothing", cluster.tokensGuardJoining},
		{"a loaded image runs", cluster.loadedImageRuns},
		{"exec passes input and status", cluster.execIsTransparent},
		{"down spares the original of a copy, a moved cluster and mounted data", cluster.downSparesWhatIsNotItsOwn},
		{"a cut node is unreachable until healed", cluster.cutAndHeal},
		{"every daemon stops cleanly on SIGTERM", cluster.daemonsStopCleanly},
		{"a second cluster runs beside it, with an uplink", cluster.secondClusterHasUplink},
		{"a stopped worker's pods move", cluster.stoppedWorkerIsLeft},
		{"the Service outlives the control plane, which loses nothing", cluster.controlPlaneSurvivesPowerCut},
		{"kubectl deletes the example", cluster.exampleIsDeleted},
		{"down leaves nothing", cluster.downLeavesNothing},
	})
}

func (c cluster) runSteps(t *testing.T, steps []step) {
	for _, step := range steps {
		if !t.Run(step.name, func(t *testing.T) { step.run(c, t) }) {
			state, err := localcluster.Run(c.KubectlCommand(t, "get", "nodes,pods,endpointslices", "-A", "-o=wide", "--request-timeout=10s"))
			t.Fatalf("the later steps build on that one. The cluster now (error %v):\n%s", err, state)
		}
	}
}

// get decodes what `kubectl get` prints.
func get[T any](t *testing.T, c cluster, args ...string) (object T, err error) {
	out, err := localcluster.Run(c.KubectlCommand(t, append([]string{"get", "-o=json", "--request-timeout=10s"}, args...)...))
	if err == nil {
		err = json.Unmarshal([]byte(out), &object)
	}
	return object, err
}

func mustGet[T any](t *testing.T, c cluster, args ...string) T {
	t.Helper()
	object, err := get[T](t, c, args...)
	harness.Must(t, err)
	return object
}

func ready(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
		return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
	})
}

// awaitWeb waits until the example has just so many pods that are not being deleted, all Ready and all passing the checks.
func (c cluster) awaitWeb(t *testing.T, count int, checks ...func(corev1.Pod) bool) (pods []corev1.Pod) {
	t.Helper()
	harness.Eventually(t, fmt.Sprint(count, " Ready pods of the example"), func() error {
		list, err := get[corev1.PodList](t, c, "pods", "-l", "app=web")
		if err != nil {
			return err
		}
		pods = slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil })
		for _, pod := range pods {
			for i, check := range append(checks, ready) {
				if !check(pod) {
					return fmt.Errorf("%s on %q fails check %d of %d: %+v", pod.Name, pod.Spec.NodeName, i+1, len(checks)+1, pod.Status)
				}
			}
		}
		if len(pods) != count {
			return fmt.Errorf("there are %v", names(pods))
		}
		return nil
	})
	return pods
}

func (c cluster) awaitNode(t *testing.T, node string, wantReady bool) {
	t.Helper()
	want := map[bool]string{true: "Ready", false: "NotReady"}[wantReady]
	harness.Eventually(t, node+" is "+want, func() error {
		row, err := localcluster.Run(c.KubectlCommand(t, "get", "node", node, "--no-headers", "--request-timeout=10s"))
		if err == nil && strings.Fields(row)[1] != want {
			err = fmt.Errorf("kubectl shows %s", row)
		}
		return err
	})
}

// runPod runs the demo program to its end in a pod, and returns what it printed.
func (c cluster) runPod(t *testing.T, name, image string, args ...string) string {
	t.Helper()
	c.Kubectl(t, append([]string{"run", name, "--image", image, "--restart=Never", "--"}, args...)...)
	var phase corev1.PodPhase
	harness.Eventually(t, "the pod "+name+" ends", func() error {
		pod, err := get[corev1.Pod](t, c, "pod", name)
		if phase = pod.Status.Phase; err == nil && phase != corev1.PodSucceeded && phase != corev1.PodFailed {
			err = fmt.Errorf("its status is %+v", pod.Status)
		}
		return err
	})
	output := c.Kubectl(t, "logs", name)
	if phase != corev1.PodSucceeded {
		t.Fatalf("the pod %s failed: %s", name, output)
	}
	c.Kubectl(t, "delete", "pod", name)
	return output
}

func names(pods []corev1.Pod) (names []string) {
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return slices.Sorted(slices.Values(names))
}

// reaches makes enough requests that three equal backends all answer, short of a chance in ten million.
func reaches(transport http.RoundTripper, url string, pods []corev1.Pod) error {
	var answers []string
	for range 45 {
		answer, err := localcluster.Get(transport, url)
		if err != nil {
			return err
		}
		answers = append(answers, answer)
	}
	if answered := slices.Compact(slices.Sorted(slices.Values(answers))); !slices.Equal(answered, names(pods)) {
		return fmt.Errorf("%s was answered by %v, want %v", url, answered, names(pods))
	}
	return nil
}

func mustContain(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func mustFail(t *testing.T, err error, saying ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("it worked, and should have failed saying %q", saying)
	}
	// The first line is the command, whose own words prove nothing.
	_, output, _ := strings.Cut(err.Error(), "\n")
	mustContain(t, output, saying...)
}
