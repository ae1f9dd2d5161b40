package e2e

import (
	"bufio"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

var nodeAddresses = map[string]string{"cp1": "10.199.0.11", "w1": "10.199.0.101", "w2": "10.199.0.102"}

func example(t *testing.T) string {
	return filepath.Join(harness.Root(t), "manifests/examples/web.yaml")
}

func (c cluster) awaitRollout(t *testing.T) {
	t.Helper()
	mustContain(t, c.Kubectl(t, "rollout", "status", "deployment/web", "--timeout=90s"), "successfully rolled out")
}

func (c cluster) exampleRuns(t *testing.T) {
	mustContain(t, c.Kubectl(t, "apply", "-f", example(t)), "deployment.apps/web created", "service/web created")
	c.awaitRollout(t)
	onNode := map[string]int{}
	for _, pod := range c.awaitWeb(t, 3) {
		onNode[pod.Spec.NodeName]++
	}
	if onNode["w1"] == 0 || onNode["w2"] == 0 || onNode["cp1"] != 0 {
		t.Errorf("the pods are on %v, want them on both workers and only there", onNode)
	}
	mustContain(t, c.Kubectl(t, "apply", "-f", example(t)), "deployment.apps/web unchanged", "service/web unchanged")
}

func (c cluster) kubectlWorks(t *testing.T) {
	pod := c.awaitWeb(t, 3)[0]
	mustContain(t, c.Kubectl(t, "get", "deployments,services,pods,nodes", "-o=wide"),
		"deployment.apps/web", "3/3", "80:30080/TCP", pod.Name, pod.Status.PodIP, "Running", "control-plane", nodeAddresses["w2"])
	mustContain(t, c.Kubectl(t, "describe", "pod", pod.Name), "Successfully assigned", "ReplicaSet/web-", localcluster.DemoImage)
	mustContain(t, c.Kubectl(t, "describe", "deployment", "web"), "3 desired", "ScalingReplicaSet")
	mustContain(t, c.Kubectl(t, "describe", "service", "web"), "30080/TCP")
	mustContain(t, c.Kubectl(t, "describe", "node", pod.Spec.NodeName), pod.Name, "PodCIDR")
	mustContain(t, c.Kubectl(t, "logs", pod.Name), pod.Name+" is listening")

	watch := c.KubectlCommand(t, "get", "deployment", "web", "-w")
	output, err := watch.StdoutPipe()
	harness.Must(t, err)
	harness.Must(t, watch.Start())
	giveUp := time.AfterFunc(harness.Patience, func() { _ = watch.Process.Kill() })
	defer func() {
		giveUp.Reset(0)
		_ = watch.Wait() // it ends only by being killed
	}()
	rows := bufio.NewScanner(output)
	awaitRow := func(readiness string) {
		for rows.Scan() {
			if strings.Contains(rows.Text(), readiness) {
				return
			}
		}
		t.Fatalf("`get -w` never showed %s", readiness)
	}
	awaitRow("3/3")
	c.Kubectl(t, "scale", "deployment", "web", "--replicas=5")
	awaitRow("5/5")
	c.awaitWeb(t, 5)
	c.Kubectl(t, "scale", "deployment", "web", "--replicas=3")
	c.awaitWeb(t, 3)
}

func (c cluster) clusterURL(t *testing.T) string {
	return "http://" + mustGet[corev1.Service](t, c, "service", "web").Spec.ClusterIP
}

func nodePortURL(node string) string { return "http://" + nodeAddresses[node] + ":30080" }

func (c cluster) awaitReach(t *testing.T, from, url string, pods []corev1.Pod) {
	t.Helper()
	transport := c.Transport(t, from)
	harness.Eventually(t, "every pod answers "+from, func() error { return reaches(transport, url, pods) })
}

func (c cluster) serviceReachesAll(t *testing.T) {
	pods, clusterURL := c.awaitWeb(t, 3), c.clusterURL(t)
	for from := range nodeAddresses {
		c.awaitReach(t, from, clusterURL, pods)
		for to := range nodeAddresses {
			c.awaitReach(t, from, nodePortURL(to), pods)
		}
	}
	harness.Must(t, reaches(&http.Transport{DisableKeepAlives: true}, c.Local(t, "url", "30080"), pods))
}

func (c cluster) podsResolveServices(t *testing.T) {
	answers := strings.Fields(c.runPod(t, "client", localcluster.DemoImage, "get", "-count=45", "http://web"))
	if got, want := slices.Compact(slices.Sorted(slices.Values(answers))), names(c.awaitWeb(t, 3)); !slices.Equal(got, want) {
		t.Errorf("the pod was answered by %v, want %v", got, want)
	}
}

func (c cluster) deletedPodIsReplaced(t *testing.T) {
	victim := c.awaitWeb(t, 3)[0]
	c.Kubectl(t, "delete", "pod", victim.Name, "--timeout=90s")
	pods := c.awaitWeb(t, 3, func(pod corev1.Pod) bool { return pod.UID != victim.UID })
	c.awaitReach(t, "cp1", c.clusterURL(t), pods)
}

func (c cluster) signalContainer(t *testing.T, pod corev1.Pod, signal string) {
	t.Helper()
	id := strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
	c.Exec(t, pod.Spec.NodeName, "ctr", "tasks", "kill", "--signal", signal, id)
}

// awaitRestart returns the exit code that the pod's container restarted after.
func (c cluster) awaitRestart(t *testing.T, before corev1.Pod) (exitCode int32) {
	t.Helper()
	harness.Eventually(t, before.Name+" restarts", func() error {
		pod, err := get[corev1.Pod](t, c, "pod", "-n", before.Namespace, before.Name)
		if err != nil {
			return err
		}
		status := pod.Status.ContainerStatuses[0]
		if pod.UID != before.UID || status.RestartCount <= before.Status.ContainerStatuses[0].RestartCount || !status.Ready || status.LastTerminationState.Terminated == nil {
			return fmt.Errorf("its container is %+v", status)
		}
		exitCode = status.LastTerminationState.Terminated.ExitCode
		return nil
	})
	return exitCode
}

func (c cluster) killedContainerRestarts(t *testing.T) {
	victim := c.awaitWeb(t, 3)[0]
	c.signalContainer(t, victim, "SIGKILL")
	if code := c.awaitRestart(t, victim); code != 137 {
		t.Errorf("the killed container's exit code is %d, want 137", code)
	}
	c.awaitReach(t, "cp1", c.clusterURL(t), c.awaitWeb(t, 3))
}

// The change is the short tolerations that the loss of a worker needs later.
func (c cluster) templateRollsOut(t *testing.T) {
	old := names(c.awaitWeb(t, 3))
	c.Kubectl(t, "patch", "deployment", "web", "-p", `{"spec": {"template": {"spec": {"tolerations": [
		{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 3},
		{"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 3}]}}}}`)
	c.awaitRollout(t)
	pods := c.awaitWeb(t, 3, func(pod corev1.Pod) bool { return !slices.Contains(old, pod.Name) })
	c.awaitReach(t, "w1", c.clusterURL(t), pods)
	mustContain(t, c.Kubectl(t, "rollout", "history", "deployment/web"), "\n1 ", "\n2 ")
}

func (c cluster) hugePodStaysPending(t *testing.T) {
	c.Apply(t, `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "huge"}, "spec": {"containers": [
		{"name": "huge", "image": "`+localcluster.DemoImage+`", "resources": {"requests": {"cpu": "100"}}}]}}`)
	harness.Eventually(t, "the scheduler says why", func() error {
		events := c.Kubectl(t, "get", "events", "--field-selector=involvedObject.name=huge,reason=FailedScheduling")
		if !strings.Contains(events, "2 Insufficient cpu") {
			return fmt.Errorf("the events are: %s", events)
		}
		return nil
	})
	if pod := mustGet[corev1.Pod](t, c, "pod", "huge"); pod.Status.Phase != corev1.PodPending || pod.Spec.NodeName != "" {
		t.Errorf("the pod is %s on %q", pod.Status.Phase, pod.Spec.NodeName)
	}
	mustContain(t, c.Kubectl(t, "describe", "pod", "huge"), "FailedScheduling")
	c.Kubectl(t, "delete", "pod", "huge")
}

func (c cluster) exampleIsDeleted(t *testing.T) {
	url := c.clusterURL(t)
	c.Kubectl(t, "delete", "-f", example(t))
	harness.Eventually(t, "all that the example owned is collected", func() error {
		if left := c.Kubectl(t, "get", "replicasets,pods,endpointslices", "-l", "app=web", "-o=name"); left != "" {
			return fmt.Errorf("left are %s", left)
		}
		return nil
	})
	if answer, err := localcluster.Get(c.Transport(t, "w1"), url); err == nil {
		t.Errorf("the deleted Service answers %q", answer)
	}
}
