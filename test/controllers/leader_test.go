package controllers_test

import (
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestLeadersHandOver(t *testing.T) {
	kermoOnly(t)
	t.Parallel()
	// The first lease outlasts the test, so only a release can pass it on.
	s := startCluster(t, harness.Kermo, "--leader-elect-lease-duration=1h", "--terminated-pod-gc-threshold=1").scenario(t)
	lease := s.in("kube-system")
	holder := func() string { return lease.get("leases/kube-controller-manager", ".spec.holderIdentity") }
	awaitSuccessor := func(of string) {
		lease.until("leases/kube-controller-manager", ".spec.holderIdentity", "has changed", func(got string) bool { return got != of && got != "" })
	}

	s.create(pod("older", "", "exit-0", ""), pod("younger", "", "exit-0", ""))
	s.want("pods", ".status.phase", "Succeeded")
	config := s.Config()
	config.CAData, config.Insecure = nil, true
	client, err := rest.HTTPClientFor(config)
	harness.Must(t, err)
	response, err := client.Get(s.manager.URL + "/metrics")
	harness.Must(t, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); !strings.Contains(string(body), `workqueue_adds_total{name="serviceaccount"}`) {
		t.Errorf("/metrics has no work queue metrics: %s", response.Status)
	}

	first := holder()
	second := s.StartControllerManager(t, harness.Kermo, "--leader-elect-lease-duration=5s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=500ms")
	if code := s.manager.Stop(t); code != 0 {
		t.Errorf("a clean stop ended with status %d", code)
	}
	awaitSuccessor(first)

	// A leader that hangs for longer than its lease must write nothing when it wakes.
	hung := holder()
	second.Signal(syscall.SIGSTOP)
	s.StartControllerManager(t, harness.Kermo, "--leader-elect-retry-period=500ms", "--controllers=serviceaccount")
	awaitSuccessor(hung)
	s.create(workload("ReplicaSet", "bait", "v1", "", ""))
	second.Signal(syscall.SIGCONT)
	if code := second.Wait(t); code == 0 {
		t.Error("a leader that lost its lease ended with status 0")
	}
	s.is("pods?app=bait", names, "")
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for flag, want := range map[string]string{
		"--controllers=*,deploymnet":                `"deploymnet" is not a controller`,
		"--allocate-node-cidrs":                     "needs --cluster-cidr",
		"--service-cluster-ip-range=10.96.0.0":      `"10.96.0.0" is not a range`,
		"--concurrent-job-syncs=0":                  "--concurrent-job-syncs must be at least 1",
		"--root-ca-file=/dev/null":                  "--root-ca-file: /dev/null",
		"--cluster-signing-cert-file=/no/such/file": "go together",
	} {
		out, err := exec.CommandContext(t.Context(), harness.Bin(t, "kermo-controller-manager"), "--master=https://127.0.0.1:1", flag).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: got %v, %q; want a refusal with %q", flag, err, out, want)
		}
	}
}
