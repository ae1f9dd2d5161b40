//go:build slow

package observe

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/transport"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// tool returns the path of prometheus or promtool.
func tool(t *testing.T, name string) string {
	t.Helper()
	path := filepath.Join(harness.Root(t), ".cache", "prometheus", "bin", name)
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: run `make prometheus`", err)
	}
	return path
}

func shipped(t *testing.T, name string) string {
	return filepath.Join(harness.Root(t), "manifests", "monitoring", name)
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	harness.Must(t, err)
	return string(data)
}

func TestEveryAlertIsTestedAndHasARunbook(t *testing.T) {
	_, err := localcluster.Run(exec.Command(tool(t, "promtool"), "test", "rules", shipped(t, "alerts_test.yml")))
	harness.Must(t, err)
	rules, tests, book := read(t, shipped(t, "alerts.yml")), read(t, shipped(t, "alerts_test.yml")), read(t, filepath.Join(harness.Root(t), "docs", "runbooks.md"))
	alerts := regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(rules, -1)
	if len(alerts) == 0 || len(alerts) != strings.Count(book, "\n## ") {
		t.Errorf("there are %d alerts, and another number of runbooks", len(alerts))
	}
	for _, match := range alerts {
		name := match[1]
		if !strings.Contains(tests, "- alertname: "+name+"\n") || !strings.Contains(tests, "{alertname: "+name+",") {
			t.Errorf("%s lacks a test in which it fires, or one in which it does not", name)
		}
		if !strings.Contains(rules, "docs/runbooks.md#"+strings.ToLower(name)+"\n") || !strings.Contains(book, "\n## "+name+"\n") {
			t.Errorf("%s has no runbook", name)
		}
	}
}

type prometheus struct {
	admin
	cluster *localcluster.Cluster
}

// startPrometheus installs the shipped manifests with only the image changed, and a workload that has a limit and a claim.
func startPrometheus(a admin, c *localcluster.Cluster) prometheus {
	t, overlay := a.t, a.t.TempDir()
	archive := c.OnDisk("w1", "/prometheus.tar")
	_, err := localcluster.Run(exec.Command(harness.Bin(t, "mkimage"), "-o", archive, "-name", "localhost/prometheus:test", tool(t, "prometheus")))
	harness.Must(t, err)
	c.Exec(t, "w1", "ctr", "-n", "k8s.io", "images", "import", "/prometheus.tar")
	harness.Must(t, os.CopyFS(filepath.Join(overlay, "base"), os.DirFS(shipped(t, ""))))
	harness.WriteFile(t, filepath.Join(overlay, "kustomization.yaml"),
		"resources: [base]\nimages: [{name: quay.io/prometheus/prometheus, newName: localhost/prometheus, newTag: test}]\n")
	c.Kubectl(t, "apply", "-k", overlay)
	c.Exec(t, "w1", "mkdir", "/var/lib/volume")
	const size = "accessModes: [ReadWriteOnce], storageClassName: local"
	a.apply("{apiVersion: v1, kind: PersistentVolume, metadata: {name: local}, spec: {" + size + ", capacity: {storage: 1Gi}, hostPath: {path: /var/lib/volume}}}\n---\n" +
		"{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {" + size + ", resources: {requests: {storage: 1Gi}}}}\n" + service("web", "web", "8080") +
		workload("Deployment", "web", "containers: [{name: main, image: DEMO, resources: {limits: {cpu: 500m}}, volumeMounts: [{name: data, mountPath: /data}]}],"+
			" volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"))
	c.Kubectl(t, "-n", "kermo-monitoring", "rollout", "status", "deployment/prometheus", "--timeout=3m")
	return prometheus{a, c}
}

// ask calls Prometheus's API, with parameters as name, value, name, value.
func ask[T any](p prometheus, path string, parameters ...string) (T, error) {
	request := p.client.CoreV1().RESTClient().Get().Namespace("kermo-monitoring").Resource("services").Name("prometheus:http").SubResource("proxy").Suffix("api/v1", path)
	for pair := range slices.Chunk(parameters, 2) {
		request.Param(pair[0], pair[1])
	}
	var answer struct{ Data T }
	body, err := request.DoRaw(p.t.Context())
	if err != nil {
		return answer.Data, fmt.Errorf("%w: %s", err, body)
	}
	err = json.Unmarshal(body, &answer)
	return answer.Data, err
}

func (p prometheus) check(a admin) {
	p.admin = a
	for _, part := range []struct {
		name string
		run  func(prometheus)
	}{{"targets", prometheus.targets}, {"dashboard", prometheus.dashboard}, {"alerts", prometheus.alerts}, {"kube-prometheus", prometheus.kubePrometheus}} {
		a.t.Run(part.name, func(t *testing.T) {
			p.t = t
			part.run(p)
		})
	}
}

// styleOfUpstream are the names that promtool would have spelled otherwise, but that dashboards know.
var styleOfUpstream = []string{
	"authentication_attempts", "apiserver_admission_webhook_rejection_count", "apiserver_admission_webhook_fail_open_count", "kubelet_evictions",
	"kubelet_certificate_manager_client_expiration_renew_errors", "kubelet_server_expiration_renew_errors",
}

func (p prometheus) targets() {
	type target struct {
		Labels                       map[string]string
		ScrapeURL, Health, LastError string
	}
	var targets []target
	harness.Eventually(p.t, "every target is up", func() error {
		answer, err := ask[struct{ ActiveTargets []target }](p, "targets", "state", "active")
		targets = answer.ActiveTargets
		found := map[string]int{}
		for _, target := range targets {
			if found[target.Labels["job"]]++; target.Health != "up" {
				err = errors.Join(err, fmt.Errorf("%+v", target))
			}
		}
		want := map[string]int{"apiserver": 3, "etcd": 3, "kermo-etcd-ops": 3, "kube-controller-manager": 3, "kube-scheduler": 3, "kubelet": 8, "kube-proxy": 4, "kermo-netd": 4, "coredns": 2}
		if !maps.Equal(found, want) {
			err = errors.Join(err, fmt.Errorf("the targets are %v", found))
		}
		return err
	})
	inside := p.cluster.Transport(p.t, "w1")
	inside.TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
	token := p.cluster.Kubectl(p.t, "-n", "kermo-monitoring", "create", "token", "prometheus")
	stranger := transport.NewBearerAuthRoundTripper(p.cluster.Kubectl(p.t, "create", "token", "default"), inside)
	for _, target := range targets {
		job := target.Labels["job"]
		if job == "coredns" {
			continue
		}
		if _, err := localcluster.Get(stranger, target.ScrapeURL); err == nil || !strings.Contains(err.Error(), "403") {
			p.t.Errorf("%s answers a service account without rights: %v", target.ScrapeURL, err)
		}
		page, err := localcluster.Get(transport.NewBearerAuthRoundTripper(token, inside), target.ScrapeURL)
		harness.Must(p.t, err)
		lint := exec.Command(tool(p.t, "promtool"), "check", "metrics")
		lint.Stdin = strings.NewReader(page + "\n")
		complaints, _ := lint.CombinedOutput()
		if code := lint.ProcessState.ExitCode(); code != 0 && code != 3 { // 3 is for style
			p.t.Errorf("promtool refuses %s: %s", target.ScrapeURL, complaints)
		}
		for complaint := range strings.Lines(string(complaints)) {
			if name, _, _ := strings.Cut(complaint, " "); job != "etcd" && !slices.Contains(styleOfUpstream, name) {
				p.t.Errorf("%s: %s", target.ScrapeURL, complaint)
			}
		}
	}
}

func (p prometheus) dashboard() {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	harness.Must(p.t, json.Unmarshal([]byte(read(p.t, shipped(p.t, "dashboard.json"))), &dashboard))
	var queries []string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "10m"))
		}
	}
	if len(queries) < 30 {
		p.t.Fatalf("the dashboard has only %d queries", len(queries))
	}
	type result struct{ Value [2]json.RawMessage }
	harness.Eventually(p.t, "every query returns a number", func() (failures error) {
		queries = slices.DeleteFunc(queries, func(query string) bool {
			answer, err := ask[struct{ Result []result }](p, "query", "query", query)
			if slices.ContainsFunc(answer.Result, func(r result) bool { return string(r.Value[1]) != `"NaN"` }) {
				return true
			}
			failures = errors.Join(failures, fmt.Errorf("%s has no data", query), err)
			return false
		})
		return failures
	})
}

// series returns the label sets that have ever matched.
func (p prometheus) series(selector string) []map[string]string {
	found, err := ask[[]map[string]string](p, "series", "match[]", selector)
	harness.Must(p.t, err)
	return found
}

// alerts holds the rules against real series, which their own tests only imitate.
func (p prometheus) alerts() {
	type rule struct{ Name, Query, Health, State string }
	answer, err := ask[struct{ Groups []struct{ Rules []rule } }](p, "rules")
	harness.Must(p.t, err)
	// These appear with the first refusal, and in the proxy's other mode.
	later := []string{"apiserver_flowcontrol_rejected_requests_total", "kubeproxy_sync_proxy_rules_iptables_restore_failures_total"}
	var pending []string
	for _, group := range answer.Groups {
		for _, rule := range group.Rules {
			if rule.Health != "ok" {
				p.t.Errorf("%+v", rule)
			}
			if rule.State != "inactive" {
				pending = append(pending, rule.Name)
			}
			for _, name := range regexp.MustCompile(`\b(?:etcd|kermo|apiserver|aggregator|scheduler|workqueue|node|kubeproxy|leader)_\w+`).FindAllString(rule.Query, -1) {
				if !slices.Contains(later, name) && len(p.series(name)) == 0 {
					p.t.Errorf("%s reads %s, which nothing serves", rule.Name, name)
				}
			}
		}
	}
	if !slices.Contains(pending, "PodsPending") || slices.Contains(pending, "NoLeader") || slices.Contains(pending, "EtcdBackupStale") || slices.Contains(pending, "CertificateExpiring") {
		p.t.Errorf("with pods that fit nowhere on a sound cluster, these alerts are pending: %v", pending)
	}
}

// kubePrometheus wants each metric in that project's rules served with the labels that they select by, or its absence explained.
func (p prometheus) kubePrometheus() {
	// Two of them appear only with the first timeout, and the first outage of an API.
	p.apply(deadAPI)
	defer p.kubectl("delete", "apiservice", "v1.dead.example.com")
	rules := read(p.t, "testdata/kube-prometheus.txt")
	var files []string
	if corpus := os.Getenv("KERMO_CORPUS"); corpus != "" { // the rules themselves, too
		if files, _ = filepath.Glob(filepath.Join(corpus, "kube-prometheus", "*-prometheusRule.yaml")); len(files) == 0 {
			p.t.Fatalf("%s has no rules of kube-prometheus", corpus)
		}
	}
	for _, file := range files {
		rules += read(p.t, file)
	}
	documented := read(p.t, filepath.Join(harness.Root(p.t), "docs", "compatibility.md"))
	absent := documented[strings.Index(documented, "### Metrics that are not served"):]
	absent, _, _ = strings.Cut(absent, "\n## ")
	uses := regexp.MustCompile(`[\s(]((?:apiserver|aggregator|etcd|rest_client|scheduler|workqueue|kubelet|kubeproxy|kubernetes|container)_\w+)(\{[^}]*\}|[\s\[)])`).FindAllStringSubmatch(rules, -1)
	wanted := map[[2]string]bool{}
	for _, use := range uses {
		if !strings.Contains(absent, "`"+strings.TrimSuffix(use[1], "_bucket")+"`") {
			wanted[[2]string{use[1], use[2]}] = true
		}
	}
	if len(wanted) < 30 {
		p.t.Fatalf("only %d selectors were found in %v", len(wanted), files)
	}
	p.t.Logf("checking %d selectors, from the list and %d files of rules", len(wanted), len(files))
	matcher := regexp.MustCompile(`(\w+)(=~|!~|!=|=)"[^"]*"`)
	harness.Eventually(p.t, "every metric is there", func() (failures error) {
		_ = p.client.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes/w1").Param("timeout", "1ns").MaxRetries(0).Do(p.t.Context())
		maps.DeleteFunc(wanted, func(use [2]string, _ bool) bool {
			// Any verb or code will do, but the job, the path and a bucket's bound must be just so.
			var exact []string
			for _, m := range matcher.FindAllStringSubmatch(use[1], -1) {
				if slices.Contains([]string{"job", "metrics_path", "le"}, m[1]) {
					exact = append(exact, m[0])
				} else {
					exact = append(exact, m[1]+`!=""`)
				}
			}
			selector := use[0] + "{" + strings.Join(exact, ",") + "}"
			if len(p.series(selector)) == 0 {
				failures = errors.Join(failures, errors.New("nothing matches "+selector))
				return false
			}
			return true
		})
		return failures
	})
}
