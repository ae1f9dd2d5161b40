package controllers_test

import (
	"strings"
	"testing"
)

const (
	setImages = ".spec.template.spec.containers[0].image .spec.replicas"
	revision  = `.metadata.annotations.deployment\.kubernetes\.io/revision`
)

func TestDeploymentRollsOutAndBack(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "replicas: 3, revisionHistoryLimit: 1", ""))
	s.want("deployments/web", ".status.availableReplicas "+condition("Progressing", "reason")+" "+revision, "3 NewReplicaSetAvailable 1")
	s.setImage("deployments/web", "v2")
	s.kubectl("rollout", "status", "deployment/web", "--timeout=90s")
	s.is("replicasets", setImages, "v1 0 v2 3")
	s.kubectl("rollout", "undo", "deployment/web")
	s.want("pods", images, "v1 v1 v1")
	s.want("replicasets", setImages+" "+revision, "v1 3 3 v2 0 2")
	s.setImage("deployments/web", "v3")
	s.want("replicasets", setImages, "v1 0 v3 3")
	s.wantAmong("events", ".reason", "ScalingReplicaSet")
}

func TestDeploymentKeepsItsLimitsAndScalesInProportion(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "replicas: 10, strategy: {rollingUpdate: {maxSurge: 3, maxUnavailable: 2}}", ""))
	s.want("deployments/web", ".status.availableReplicas", "10")
	s.setImage("deployments/web", "unready")
	s.want("replicasets", setImages, "unready 5 v1 8")
	s.patch("deployments/web", `{spec: {replicas: 15}}`)
	s.want("replicasets", setImages, "unready 7 v1 11")
}

func TestDeploymentMissesItsDeadline(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "unready", "progressDeadlineSeconds: 2", ""))
	s.want("deployments/web", condition("Progressing", "reason")+" "+condition("Available", "status"), "ProgressDeadlineExceeded False")
	s.setImage("deployments/web", "v2")
	s.want("deployments/web", condition("Progressing", "reason"), "NewReplicaSetAvailable")
}

func TestPausedDeploymentScalesButDoesNotRoll(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "", ""))
	s.want("pods", images, "v1")
	s.patch("deployments/web", `{spec: {paused: true}}`)
	s.setImage("deployments/web", "v2")
	s.patch("deployments/web", `{spec: {replicas: 2}}`)
	s.want("deployments/web", ".status.readyReplicas "+condition("Progressing", "reason"), "2 DeploymentPaused")
	s.is("replicasets", setImages, "v1 2")
	s.patch("deployments/web", `{spec: {paused: false}}`)
	s.want("pods", images, "v2 v2")
}

func TestRecreateWaitsForTheOldPods(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "slow-stop", "strategy: {type: Recreate}", ""))
	s.want("deployments/web", ".status.readyReplicas", "1")
	s.setImage("deployments/web", "v2")
	s.want("deployments/web", ".status.observedGeneration .status.replicas", "2")
	s.is("replicasets", setImages, "slow-stop 0")
	s.kubectl("delete", "pod", s.get("pods", names), "--force")
	s.want("pods", images, "v2")
}

func TestReplicaSetAdoptsReleasesAndReplaces(t *testing.T) {
	s := start(t)
	s.create(pod("stray", "labels: {app: web}, annotations: {controller.kubernetes.io/pod-deletion-cost: '9'}", "old", ""))
	s.want("pods", ".status.phase", "Running")
	s.create(workload("ReplicaSet", "web", "v1", "replicas: 3", ""))
	s.want("replicasets/web", ".status.readyReplicas", "3")
	s.is("pods", images, "old v1 v1")
	s.patch("replicasets/web", `{spec: {replicas: 1}}`)
	s.want("pods", names, "stray")
	s.patch("pods/stray", `{metadata: {labels: {app: other}}}`)
	s.want("pods", images+" .metadata.ownerReferences[*].name", "old v1 web")
	first := s.get("pods?app=web", names)
	s.delete("pods/" + first)
	s.until("pods?app=web", names, "is one new pod", func(got string) bool { return got != first && len(strings.Fields(got)) == 1 })
}

func TestRefusedPodsAreReported(t *testing.T) {
	s := start(t)
	s.create(workload("Deployment", "web", "v1", "replicas: 2", "serviceAccountName: late"))
	s.want("deployments/web", condition("ReplicaFailure", "reason"), "FailedCreate")
	s.wantAmong("events", ".reason", "FailedCreate")
	s.create(`{apiVersion: v1, kind: ServiceAccount, metadata: {name: late}}`)
	s.want("deployments/web", ".status.readyReplicas "+condition("ReplicaFailure", "reason"), "2")
}

func TestReplicationController(t *testing.T) {
	s := start(t)
	s.create(`{apiVersion: v1, kind: ReplicationController, metadata: {name: web},
		spec: {replicas: 2, minReadySeconds: 1, template: {metadata: {labels: {app: web}}, spec: {containers: [{name: c, image: v1}]}}}}`)
	s.want("replicationcontrollers/web", ".status.availableReplicas", "2")
	s.delete("replicationcontrollers/web")
	s.wantGone("pods")
}

func TestDaemonSetFollowsNodesAndRolls(t *testing.T) {
	s := start(t)
	s.nodes.add(t, "daemon-1", s.ns, "a")
	s.nodes.add(t, "daemon-2", s.ns, "a")
	s.create(workload("DaemonSet", "agent", "v1", "", "nodeSelector: {pool: $NS}"))
	s.want("daemonsets/agent", ".status.desiredNumberScheduled .status.numberAvailable", "2 2")
	s.nodes.add(t, "daemon-3", s.ns, "a")
	s.want("pods", ".spec.nodeName .status.phase", "daemon-1 Running daemon-2 Running daemon-3 Running")

	s.setImage("daemonsets/agent", "unready")
	s.want("pods", images+" .status.phase", "unready Running v1 Running v1 Running")
	s.kubectl("rollout", "undo", "daemonset/agent")
	s.want("pods", images, "v1 v1 v1")

	s.patch("daemonsets/agent", `{spec: {updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}}}`)
	s.setImage("daemonsets/agent", "unready-too")
	s.want("pods", images, "unready-too v1 v1 v1")
	s.setImage("daemonsets/agent", "v2")
	s.want("pods", images, "v2 v2 v2")
	s.patch("nodes/daemon-2", `{metadata: {labels: {pool: none}}}`)
	s.want("pods", ".spec.nodeName", "daemon-1 daemon-3")
}
