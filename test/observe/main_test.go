// Package observe tests metrics, the shipped Prometheus configuration, `kermoadm doctor` and `kermoadm why`.
package observe

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func TestMain(m *testing.M) { harness.Main(m) }

// An admin is the administrator of any cluster, working in one namespace.
type admin struct {
	t          *testing.T
	kubeconfig string
	client     *kubernetes.Clientset
	namespace  string
}

// in returns the administrator of a new namespace, which is named after a subtest.
func (a admin) in(t *testing.T) admin {
	a.t, a.namespace = t, strings.ToLower(strings.ReplaceAll(t.Name()[strings.LastIndex(t.Name(), "/")+1:], "_", "-"))
	a.apply("{apiVersion: v1, kind: Namespace, metadata: {name: " + a.namespace + "}}\n---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}")
	return a
}

func (a admin) try(input string, args ...string) (string, error) {
	command := harness.KubectlCommand(a.t, a.kubeconfig, append([]string{"--namespace=" + a.namespace}, args...)...)
	command.Stdin = strings.NewReader(input)
	return localcluster.Run(command)
}

func (a admin) kubectl(args ...string) string {
	a.t.Helper()
	out, err := a.try("", args...)
	harness.Must(a.t, err)
	return out
}

// apply puts the demo image in the place of DEMO.
func (a admin) apply(manifest string) {
	a.t.Helper()
	_, err := a.try(strings.ReplaceAll(manifest, "DEMO", localcluster.DemoImage), "apply", "--server-side", "--validate=false", "--field-manager=the-test", "-f", "-")
	harness.Must(a.t, err)
}

// workload is a Deployment, StatefulSet, DaemonSet or Job of that name and label, with the given fields in its pods' spec.
func workload(kind, name, podSpec string) string {
	if kind == "Job" {
		return fmt.Sprintf("---\n{apiVersion: batch/v1, kind: Job, metadata: {name: %s}, spec: {backoffLimit: 0, template: {spec: {restartPolicy: Never, %s}}}}\n", name, podSpec)
	}
	return fmt.Sprintf("---\n{apiVersion: apps/v1, kind: %s, metadata: {name: %[2]s}, spec: {selector: {matchLabels: {app: %[2]s}},"+
		" template: {metadata: {labels: {app: %[2]s}}, spec: {%[3]s}}}}\n", kind, name, podSpec)
}

const plain = "containers: [{name: main, image: DEMO}]"

func (a admin) kermoadm(args ...string) *exec.Cmd {
	return exec.CommandContext(a.t.Context(), harness.Bin(a.t, "kermoadm"), append(args, "--kubeconfig="+a.kubeconfig)...)
}

type cause struct {
	Severity, Reason, Summary, Next string
	Trail, Evidence                 []string
}

// names reports whether the cause has the reason, a next step, and all the words somewhere.
func (c cause) names(reason string, words []string) bool {
	text := strings.Join(slices.Concat([]string{c.Severity, c.Summary, c.Next}, c.Trail, c.Evidence), "\n")
	return c.Reason == reason && c.Next != "" && !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

// why waits until the first cause that `kermoadm why` gives is the one wanted.
func (a admin) why(target, reason string, words ...string) (found cause) {
	a.t.Helper()
	harness.Eventually(a.t, fmt.Sprintf("why %s says %s with %q", target, reason, words), func() error {
		out, err := localcluster.Run(a.kermoadm("why", "-n", a.namespace, target, "-o", "json"))
		var answer struct{ Causes []cause }
		if err = errors.Join(err, json.Unmarshal([]byte(out), &answer)); err != nil {
			return err
		}
		if len(answer.Causes) == 0 || !answer.Causes[0].names(reason, words) {
			return errors.New(out)
		}
		found = answer.Causes[0]
		return nil
	})
	a.t.Logf("why %s: %+v", target, found)
	return found
}

type report struct {
	Healthy    bool
	Components []struct {
		Kind, Leader string
		Up, Total    int
		Versions     []string
	}
	Overview []struct{ Subject, State string }
	Findings []cause
	Notes    []string
}

var doctorArgs = []string{"doctor", "-o", "json", "--patience=0s", "--window=500ms"}

// examine waits until the report of the doctor that command runs is as wanted. Its exit status must always agree with it.
func (a admin) examine(command func() *exec.Cmd, what string, wanted func(report) bool) (r report) {
	a.t.Helper()
	harness.Within(a.t, 2*harness.Patience, what, func() error {
		start := time.Now()
		out, failure := localcluster.Run(command())
		if took := time.Since(start); took > 5*time.Second {
			a.t.Logf("doctor took %s to say: %s", took.Round(time.Second), strings.Join(strings.Fields(out), " "))
		}
		r = report{}
		if err := json.Unmarshal([]byte(out), &r); err != nil {
			return errors.Join(failure, err)
		}
		if faulty := slices.ContainsFunc(r.Findings, func(c cause) bool { return c.Severity == "fault" }); faulty != (failure != nil) || faulty == r.Healthy {
			a.t.Fatalf("the exit (%v) disagrees with the report: %s", failure, out)
		}
		if !wanted(r) {
			return errors.New(out)
		}
		return nil
	})
	return r
}

func (a admin) doctorCommand() *exec.Cmd { return a.kermoadm(doctorArgs...) }

// doctor waits for a finding.
func (a admin) doctor(reason string, words ...string) {
	a.t.Helper()
	a.finds(a.doctorCommand, reason, words...)
}

func (a admin) finds(command func() *exec.Cmd, reason string, words ...string) {
	a.t.Helper()
	a.examine(command, fmt.Sprintf("doctor finds %s with %q", reason, words), func(r report) bool {
		i := slices.IndexFunc(r.Findings, func(c cause) bool { return c.names(reason, words) })
		if i >= 0 {
			a.t.Logf("doctor: %+v", r.Findings[i])
		}
		return i >= 0
	})
}

func (a admin) healthy() report {
	a.t.Helper()
	return a.examine(a.doctorCommand, "doctor finds nothing", func(r report) bool { return len(r.Findings) == 0 })
}
