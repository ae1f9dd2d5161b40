package controllers_test

import (
	"fmt"
	"regexp"
	"testing"

	"kermo.dev/test/internal/harness"
)

const (
	noExecute = `.spec.taints[?(@.effect=="NoExecute")].key`
	notReady  = `{status: {conditions: [{type: Ready, status: "False"}]}}`
)

func TestLostNodeIsTaintedAndItsPodsMove(t *testing.T) {
	t.Parallel()
	c := startCluster(t, harness.Default, "--node-monitor-grace-period=10s")
	c.nodes.keepBeating(t)
	s := c.scenario(t)
	s.nodes.add(t, "lost-1", s.ns, s.ns)
	s.create(
		workload("Deployment", "web", "v1", "", "nodeSelector: {pool: $NS}, tolerations: [{operator: Exists, effect: NoExecute, tolerationSeconds: 1}]"),
		pod("patient", "", "v1", "nodeName: lost-1, tolerations: [{operator: Exists}]"))
	s.want("pods", ".spec.nodeName .status.phase", "lost-1 Running lost-1 Running")
	s.nodes.add(t, "lost-2", s.ns, s.ns)
	s.nodes.silence("lost-1")
	s.want("nodes/lost-1", condition("Ready", "status")+" "+noExecute, "Unknown node.kubernetes.io/unreachable")
	s.want("pods?app=web", ".spec.nodeName "+condition("DisruptionTarget", "reason"), "lost-1 DeletionByTaintManager lost-2")
	s.want("pods/patient", condition("Ready", "status")+" .metadata.deletionTimestamp", "False")

	s.kubectl("taint", "node", "lost-1", "node.kubernetes.io/out-of-service:NoExecute")
	s.want("pods?app=web", ".spec.nodeName", "lost-2")
}

func TestNoEvictionFromASmallZoneThatIsMostlyLost(t *testing.T) {
	s := start(t)
	for i := range 4 {
		s.nodes.add(t, fmt.Sprint("mass-", i), s.ns, s.ns)
	}
	for i := range 2 {
		s.patch(fmt.Sprint("nodes/mass-", i), notReady, "status")
		s.want(fmt.Sprint("nodes/mass-", i), noExecute, "node.kubernetes.io/not-ready")
	}
	s.patch("nodes/mass-2", notReady, "status")
	for i := range 2 { // nodes of other zones that are lost later show that the third has had its chance
		witness := fmt.Sprint("witness-", i)
		s.nodes.add(t, witness, witness, witness)
		s.patch("nodes/"+witness, notReady, "status")
		s.want("nodes/"+witness, noExecute, "node.kubernetes.io/not-ready")
	}
	s.is("nodes/mass-2", noExecute, "")
}

func TestConditionsBecomeTaints(t *testing.T) {
	s := start(t)
	s.nodes.add(t, "pressed", s.ns, s.ns)
	s.want("nodes/pressed", ".spec.taints", "")
	s.patch("nodes/pressed", `{status: {conditions: [{type: Ready, status: "True"}, {type: DiskPressure, status: "True"}]}}`, "status")
	s.want("nodes/pressed", ".spec.taints[*].key", "node.kubernetes.io/disk-pressure")
	s.patch("nodes/pressed", `{status: {conditions: [{type: Ready, status: "True"}]}}`, "status")
	s.patch("nodes/pressed", `{spec: {unschedulable: true}}`)
	s.want("nodes/pressed", ".spec.taints[*].key", "node.kubernetes.io/unschedulable")
}

func TestNodesGetPodRangesInBothFamilies(t *testing.T) {
	s := start(t)
	two := regexp.MustCompile(`^(10\.244\.\d+\.0/24) (fd00:10:244:\S+/64) (10\.244\.\d+\.0/24) (fd00:10:244:\S+/64)$`)
	s.until("nodes?pool=", ".spec.podCIDRs[*]", "are two distinct pairs", func(got string) bool {
		m := two.FindStringSubmatch(got)
		return m != nil && m[1] != m[3] && m[2] != m[4]
	})
}
