//go:build peer

package controllers_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

// A template with what could be spelled in two ways: characters that JSON may escape, quantities, empty structs.
const oddPodSpec = `terminationGracePeriodSeconds: 3000000000, nodeSelector: {pool: ""}, initContainers: [{name: i, image: v1,
	args: ["<a & b>", "é"], resources: {limits: {cpu: 1000m, memory: 0.5Gi}}}], volumes: [{name: v, emptyDir: {}}]`

func TestSwapReplacesNoPod(t *testing.T) {
	for _, order := range [][2]harness.Impl{{harness.Upstream, harness.Kermo}, {harness.Kermo, harness.Upstream}} {
		t.Run(fmt.Sprintf("%s-to-%s", order[0], order[1]), func(t *testing.T) {
			t.Parallel()
			swapAndBack(t, order[0], order[1])
		})
	}
}

func swapAndBack(t *testing.T, first, second harness.Impl) {
	s := startCluster(t, first).scenario(t)
	workloads := []string{"deployments/web", "statefulsets/db", "daemonsets/agent"}
	s.create(workload("Deployment", "web", "v1", "replicas: 4", oddPodSpec), workload("StatefulSet", "db", "v1", "replicas: 2", oddPodSpec),
		workload("DaemonSet", "agent", "v1", "", oddPodSpec), service("web", "", "selector: {app: web}"),
		job("work", "v1", "completionMode: Indexed, completions: 3, parallelism: 2"))
	wantPods := func(web, db, agent string) {
		t.Helper()
		for app, want := range map[string]string{"web": web, "db": db, "agent": agent} {
			s.want("pods?app="+app, images+" .metadata.deletionTimestamp", want)
		}
		s.until("pods", ".status.phase", "has none pending", func(got string) bool { return !strings.Contains(got, "Pending") })
	}
	swaps := 0
	swap := func(to harness.Impl) {
		t.Helper()
		before := map[string]string{}
		for _, what := range []string{"pods", "replicasets", "controllerrevisions"} {
			before[what] = s.get(what, uids+" .metadata.deletionTimestamp")
		}
		s.manager.Kill()
		// A harmless change to each workload shows when the newcomer has been through it.
		swaps++
		for _, w := range workloads {
			s.patch(w, fmt.Sprintf(`{spec: {revisionHistoryLimit: %d}}`, 20+swaps))
		}
		s.patch("jobs/work", `{status: {ready: 0}}`, "status")
		s.manager = s.StartControllerManager(t, to, managerFlags...)
		for _, w := range workloads {
			s.want(w, ".status.observedGeneration", s.get(w, ".metadata.generation"))
		}
		s.want("jobs/work", ".status.ready", "2")
		for what, want := range before {
			s.is(what, uids+" .metadata.deletionTimestamp", want)
		}
	}
	setImages := func(image string) {
		for _, w := range workloads {
			s.setImage(w, image)
		}
	}
	undo := func() {
		for _, w := range workloads {
			s.kubectl("rollout", "undo", w)
		}
	}

	wantPods("v1 v1 v1 v1", "v1 v1", "v1 v1")
	s.want("jobs/work", ".status.ready", "2")
	swap(second)

	// In the middle of a rollout that the second began, which the first then undoes.
	setImages("unready")
	s.end("0", 0)
	wantPods("unready unready v1 v1 v1", "unready v1", "unready v1")
	s.want("jobs/work", ".status.ready .status.succeeded", "2 1")
	swap(first)
	undo()
	s.want("statefulsets/db", ".status.observedGeneration", s.get("statefulsets/db", ".metadata.generation"))
	s.delete("pods/db-1") // an ordered StatefulSet waits for its broken pod
	wantPods("v1 v1 v1 v1", "v1 v1", "v1 v1")

	// A rollout that the first finished, which the second then undoes.
	setImages("v2")
	wantPods("v2 v2 v2 v2", "v2 v2", "v2 v2")
	swap(second)
	undo()
	wantPods("v1 v1 v1 v1", "v1 v1", "v1 v1")
	s.is("replicasets", ".spec.template.spec.containers[0].image", "unready v1 v2")
	s.is("controllerrevisions", ".data.spec.template.spec.containers[0].image", "unready unready v1 v1 v2 v2")
	s.end("1", 0)
	s.end("2", 0)
	s.want("jobs/work", ".status.succeeded .status.failed "+condition("Complete", "status"), "3 True")
}

// Each stands by while the other holds the Lease, and takes over when the other dies.
func TestEitherWaitsForTheOthersLease(t *testing.T) {
	t.Parallel()
	const lease, holder = "leases/kube-controller-manager", ".spec.holderIdentity"
	election := []string{"--leader-elect=true", "--leader-elect-lease-duration=30s", "--leader-elect-renew-deadline=25s"}
	s := startCluster(t, harness.Upstream, election...).scenario(t)
	system := s.in("kube-system")
	for _, next := range []harness.Impl{harness.Kermo, harness.Upstream} {
		leader := system.get(lease, holder)
		standby := s.StartControllerManager(t, next, slices.Concat(managerFlags, election)...)
		for range 3 {
			renewed := system.get(lease, ".spec.renewTime")
			system.until(lease, ".spec.renewTime", "moves on", func(got string) bool { return got != renewed })
		}
		system.is(lease, holder, leader)
		s.manager.Kill()
		s.manager = standby
		s.create(workload("ReplicaSet", string(next), "v1", "", ""))
		s.want("replicasets/"+string(next), ".status.readyReplicas", "1")
		if system.get(lease, holder) == leader {
			t.Errorf("%s works without holding the Lease", next)
		}
	}
}
