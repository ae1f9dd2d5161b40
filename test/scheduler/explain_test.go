package scheduler

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kermo.dev/test/internal/harness"
)

func (w *world) why(kubeconfig string, args ...string) (string, error) {
	cmd := exec.CommandContext(w.t.Context(), harness.Bin(w.t, "kermoadm"), append([]string{"why", "-n", w.namespace}, args...)...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+kubeconfig)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (w *world) mustWhy(args ...string) string {
	w.t.Helper()
	out, err := w.why(w.AdminKubeconfig, args...)
	if err != nil {
		w.t.Fatalf("%v: %s", err, out)
	}
	return out
}

func TestWhyGivesEveryNodesReasonsWithNumbers(t *testing.T) {
	w := newWorld(t)
	w.node("w1", "4")
	w.node("w2", "1", tainted)
	w.node("w3", "8", func(n *corev1.Node) { n.Spec.Unschedulable = true })
	w.pod("tenant", "2800m", on("w1"))
	w.pod("web", "2")
	wantText(t, w.mustWhy("pod/web"),
		"fits on 0 of 3 nodes", "needs 2 CPU, 1.2 free of 4", "needs 2 CPU, 1 free of 1", "it has the taint dedicated=db:NoSchedule",
		"fit there:\n  w1\n    - request at most 1.2 CPU, or free 0.8 there\n  w3\n    - kubectl uncordon w3\n  w2\n")

	w.pod("urgent", "2", ranked("high"))
	wantText(t, w.mustWhy("pod/urgent"), "Preemption can make room on w1 by evicting "+w.namespace+"/tenant")

	w.pod("trimmed", "1200m") // the advice was enough
	var answer struct {
		Fits  bool
		Nodes []struct {
			Node   string
			Scores map[string]int
		}
	}
	harness.Must(t, json.Unmarshal([]byte(w.mustWhy("pod/trimmed", "-o", "json")), &answer))
	if !answer.Fits || len(answer.Nodes) != 3 || answer.Nodes[0].Node != "w1" || answer.Nodes[0].Scores["TaintToleration"] != 300 {
		t.Errorf("the answer is %+v", answer)
	}
	wantText(t, w.mustWhy("pod/tenant"), "is bound to w1", "NodeResourcesFit", "Total")
}

func TestWhyGroupsTheNodesOfALargeCluster(t *testing.T) {
	w := newWorld(t)
	for i := range 12 {
		w.node(fmt.Sprintf("small-%02d", i), "1")
	}
	w.node("reserved", "1", tainted)
	w.pod("web", "2")
	wantText(t, w.mustWhy("pod/web"), "13 nodes do not fit", "13 Insufficient cpu", " 1 node(s) had untolerated taint")
}

func TestWhySaysWhatItCouldNotDo(t *testing.T) {
	w := newWorld(t)
	w.pod("web", "2")
	stranger := harness.Kubeconfig(t, w.ConfigFor(t, "stranger"))
	for _, c := range [][3]string{
		{w.AdminKubeconfig, "pod/absent", `"absent" not found`},
		{w.AdminKubeconfig, "web", "not of the form KIND/NAME"},
		{stranger, "pod/web", "forbidden"},
		{"/nonexistent", "pod/web", "found no context in /nonexistent"},
	} {
		out, err := w.why(c[0], c[1])
		if err == nil {
			t.Errorf("%v succeeded", c)
		}
		wantText(t, out, c[2])
	}
}
