package controllers_test

import (
	"fmt"
	"regexp"
	"testing"
)

const noExecute = `.spec.taints[?(@.effect=="NoExecute")].key`

func TestLostNodeIsTaintedAndItsPodsMove(t *testing.T) {
	s := start(t)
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
	s.nodes.add(t, "mass-witness", "witness", "witness")
	for _, node := range []string{"mass-0", "mass-1", "mass-2"} { // they report it themselves, so that it is at once
		s.patch("nodes/"+node, `{status: {conditions: [{type: Ready, status: "False"}]}}`, "status")
	}
	s.patch("nodes/mass-witness", `{status: {conditions: [{type: Ready, status: "False"}]}}`, "status")
	s.want("nodes/mass-witness", noExecute, "node.kubernetes.io/not-ready")
	s.until("nodes?pool=$NS", noExecute, "has at most the taints given before the third was lost", func(got string) bool {
		return len(regexp.MustCompile("not-ready").FindAllString(got, -1)) < 3
	})
	s.nodes.silence("mass-witness") // a whole grace period in which the third could be tainted
	s.want("nodes/mass-witness", noExecute, "node.kubernetes.io/unreachable")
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
