package e2e

import (
	"os/exec"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func (c cluster) cutAndHeal(t *testing.T) {
	const proxyHealth = ":10256/livez"
	fromPeer, fromItself := c.Transport(t, "w2"), c.Transport(t, "w1")
	reach := func() error {
		_, err := localcluster.Get(fromPeer, "http://"+nodeAddresses["w1"]+proxyHealth)
		return err
	}
	harness.Must(t, reach())
	c.Local(t, "cut", "w1")
	if reach() == nil {
		t.Error("w2 reaches w1 through a pulled cable")
	}
	if _, err := localcluster.Get(fromItself, "http://127.0.0.1"+proxyHealth); err != nil {
		t.Errorf("w1 should go on running: %v", err)
	}
	c.Local(t, "heal", "w1")
	harness.Eventually(t, "w2 reaches w1 again", reach)
	c.awaitReach(t, "w2", c.clusterURL(t), c.awaitWeb(t, 3))
}

func (c cluster) stoppedWorkerIsLeft(t *testing.T) {
	lost := c.awaitWeb(t, 3)[0].Spec.NodeName
	c.Local(t, "stop", lost)
	_, err := c.TryExec(t, lost, "true")
	mustFail(t, err, lost+" is stopped")
	c.awaitNode(t, lost, false)
	pods := c.awaitWeb(t, 3, func(pod corev1.Pod) bool { return pod.Spec.NodeName != lost })
	c.awaitReach(t, "cp1", c.clusterURL(t), pods)

	c.Local(t, "start", lost)
	c.awaitNode(t, lost, true)
	c.awaitReach(t, lost, c.clusterURL(t), pods)
	c.Kubectl(t, "wait", "pods", "-l", "app=web", "--field-selector=spec.nodeName="+lost, "--for=delete", "--timeout=90s")
}

func (c cluster) controlPlaneSurvivesPowerCut(t *testing.T) {
	pods, clusterURL, hostURL := c.awaitWeb(t, 3), c.clusterURL(t), c.Local(t, "url", "30080")
	for _, worker := range []string{"w1", "w2"} {
		c.awaitReach(t, worker, clusterURL, pods)
	}
	c.Kubectl(t, "create", "configmap", "last-words", "--from-literal=said=just before the cut")
	inventory := func() *exec.Cmd {
		return c.KubectlCommand(t, "get", "nodes,deployments,replicasets,services,configmaps,roles,pods", "--request-timeout=5s",
			"-o=custom-columns=:.kind,:.metadata.name,:.metadata.uid,:.data.said,:.status.containerStatuses[0].containerID")
	}
	before, err := localcluster.Run(inventory())
	harness.Must(t, err)

	c.Local(t, "stop", "cp1")
	if _, err := localcluster.Run(inventory()); err == nil {
		t.Fatal("the API answers with cp1 stopped")
	}
	for _, worker := range []string{"w1", "w2"} {
		harness.Must(t, reaches(c.Transport(t, worker), clusterURL, pods))
		harness.Must(t, reaches(c.Transport(t, worker), nodePortURL("w1"), pods))
	}
	if answer, err := localcluster.Get(nil, hostURL); err != nil || !slices.Contains(names(pods), answer) {
		t.Errorf("%s answers %q (error %v)", hostURL, answer, err)
	}

	c.Local(t, "start", "cp1")
	harness.Eventually(t, "the API is back", func() error {
		_, err := localcluster.Run(c.KubectlCommand(t, "get", "--raw=/readyz", "--request-timeout=5s"))
		return err
	})
	// A new pod takes every part of the control plane. Only then is it sure that none of them has done harm.
	c.Kubectl(t, "create", "deployment", "afterwards", "-n", "kube-public", "--image", localcluster.DemoImage)
	c.Kubectl(t, "rollout", "status", "deployment/afterwards", "-n", "kube-public", "--timeout=90s")
	if after, err := localcluster.Run(inventory()); err != nil || after != before {
		t.Errorf("before the cut:\n%s\nafter it (error %v):\n%s", before, err, after)
	}
	c.awaitReach(t, "cp1", clusterURL, pods)
}
