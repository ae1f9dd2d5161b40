//go:build peer

package observe

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
	"kermo.dev/test/internal/nodes"
)

// shapes maps each metric of a page to its type, labels and buckets.
func shapes(t *testing.T, page string) map[string]string {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(strings.TrimSpace(page) + "\n"))
	harness.Must(t, err)
	found := map[string]string{}
	for name, family := range families {
		labels := map[string]bool{}
		for _, series := range family.Metric {
			for _, label := range series.Label {
				labels[label.GetName()] = true
			}
		}
		var bounds []string
		for _, bucket := range family.Metric[0].GetHistogram().GetBucket() {
			bounds = append(bounds, fmt.Sprintf("%.6g", bucket.GetUpperBound()))
		}
		found[name] = fmt.Sprint(family.GetType(), slices.Sorted(maps.Keys(labels)), bounds)
	}
	return found
}

// pages runs one implementation's five daemons through the same few events, and returns their metrics.
func pages(t *testing.T, impl harness.Impl) map[string]map[string]string {
	c := harness.New(t)
	c.StartEtcd(t, harness.NoFsync)
	c.StartAPIServer(t, impl)
	daemons := map[string]*harness.Daemon{"apiserver": &c.Daemon, "scheduler": c.StartScheduler(t, impl), "controller-manager": c.StartControllerManager(t, impl)}
	a := admin{t, c.AdminKubeconfig, c.Client(t), "default"}
	a.kubectl("create", "clusterrolebinding", "kubelets", "--clusterrole=cluster-admin", "--user=kube-apiserver-kubelet-client")
	node := nodes.Start(t, c, impl, "")
	proxy := harness.NewProcess(t, impl.Binary(t, "proxy"), "--kubeconfig="+c.AdminKubeconfig, "--hostname-override="+node.Name, "--proxy-mode=nftables",
		"--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0", "--oom-score-adj=0")
	proxy.Ready = func() error {
		_, err := localcluster.Get(http.DefaultTransport, "http://127.0.0.1:10256/healthz")
		return err
	}
	proxy.Start(t)

	a.apply(service("web", "web", "8080") + workload("Deployment", "web", "containers: [{name: main, image: DEMO, resources: {limits: {cpu: 500m}}}]"))
	a.kubectl("rollout", "status", "deployment/web", "--timeout=2m")
	a.apply(deadAPI + "\n---\n" + webhook(a, "secrets", "{service: {namespace: default, name: gone}}"))
	a.kubectl("wait", "apiservice/v1.dead.example.com", "--for=condition=Available=false")
	for range 3 {
		_, _ = a.try("", "create", "secret", "generic", "probe", "--dry-run=server")
		_, _ = a.try("", "get", "--raw", "/api/v1/nodes/"+node.Name+"?timeout=1ns")
	}

	found := map[string]map[string]string{}
	for name, daemon := range daemons {
		config := c.Config()
		config.Host, config.Insecure, config.CAData = daemon.URL, true, nil
		page, err := harness.Clientset(t, config).RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(t.Context())
		harness.Must(t, err)
		found[name] = shapes(t, string(page))
	}
	for _, path := range []string{"/metrics", "/metrics/resource"} {
		found["kubelet"+path] = shapes(t, a.kubectl("get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy"+path))
	}
	page, err := localcluster.Get(http.DefaultTransport, "http://127.0.0.1:10249/metrics")
	harness.Must(t, err)
	found["proxy"] = shapes(t, page)
	return found
}

// notYet are upstream's metrics that it serves only after an event that does not happen here.
var notYet = []string{
	"aggregator_unavailable_apiservice_total", "kubelet_runtime_operations_errors_total",
	"kubeproxy_conntrack_reconciler_deleted_entries_total", "kubeproxy_sync_proxy_rules_nftables_sync_failures_total",
}

// essential are the metrics that most dashboards read. Comparing only what Kermo serves would miss their loss.
var essential = map[string][]string{
	"apiserver": {
		"apiserver_request_total", "apiserver_request_duration_seconds", "apiserver_current_inflight_requests",
		"apiserver_flowcontrol_dispatched_requests_total", "apiserver_flowcontrol_request_wait_duration_seconds",
		"apiserver_admission_controller_admission_duration_seconds", "apiserver_admission_webhook_admission_duration_seconds",
		"etcd_request_duration_seconds", "apiserver_storage_objects", "apiserver_client_certificate_expiration_seconds",
	},
	"controller-manager": {"workqueue_depth", "workqueue_adds_total", "workqueue_queue_duration_seconds", "rest_client_requests_total", "leader_election_master_status"},
	"scheduler":          {"scheduler_pending_pods", "scheduler_schedule_attempts_total", "scheduler_scheduling_attempt_duration_seconds", "leader_election_master_status"},
	"kubelet/metrics":    {"kubelet_running_pods", "kubelet_pod_start_duration_seconds", "kubelet_runtime_operations_total", "kubelet_runtime_operations_duration_seconds"},
	"proxy":              {"kubeproxy_sync_proxy_rules_duration_seconds", "kubeproxy_network_programming_duration_seconds"},
}

func TestMetricsHaveUpstreamsShape(t *testing.T) {
	var ours, theirs map[string]map[string]string
	if !t.Run("kermo", func(t *testing.T) { ours = pages(t, harness.Kermo) }) || !t.Run("upstream", func(t *testing.T) { theirs = pages(t, harness.Upstream) }) {
		return
	}
	for daemon, names := range essential {
		for _, name := range names {
			if ours[daemon][name] == "" {
				t.Errorf("%s: Kermo has no %s", daemon, name)
			}
		}
	}
	compared := 0
	for _, daemon := range slices.Sorted(maps.Keys(ours)) {
		for _, name := range slices.Sorted(maps.Keys(ours[daemon])) {
			want, served := theirs[daemon][name]
			switch {
			case strings.HasPrefix(name, "kermo_") || strings.HasPrefix(name, "go_") || !served && slices.Contains(notYet, name):
			case !served:
				t.Errorf("%s: upstream has no %s", daemon, name)
			case ours[daemon][name] != want:
				t.Errorf("%s: %s is\n%s, and upstream's\n%s", daemon, name, ours[daemon][name], want)
			default:
				compared++
			}
		}
	}
	t.Logf("%d metrics agree", compared)
	for _, name := range []string{"scheduler_e2e_scheduling_duration_seconds", "scheduler_binding_duration_seconds"} {
		if _, served := theirs["scheduler"][name]; served {
			t.Errorf("upstream serves %s, which the docs deny", name)
		}
	}
}
