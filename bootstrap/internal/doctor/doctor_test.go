package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var now = time.Unix(2e9, 0)

// pages are what the daemons of a sound cluster of one node serve.
var pages = map[string]string{
	Etcd: `etcd_server_has_leader 1
etcd_mvcc_db_total_size_in_bytes 1e8
etcd_server_quota_backend_bytes 2e9`,
	APIServer:         `kubernetes_build_info{git_version="v1.34.3"} 1`,
	ControllerManager: `workqueue_depth{name="job"} 3`,
	Scheduler:         `scheduler_pending_pods{queue="active"} 2`,
	EtcdOps:           `kermo_etcd_ops_last_snapshot_timestamp_seconds 1999999000`,
	Kubelet:           `kubelet_certificate_manager_client_ttl_seconds 3e7`,
	Proxy: `kermo_proxy_conntrack_entries 10
kermo_proxy_conntrack_entries_limit 1000
kubeproxy_sync_proxy_rules_last_timestamp_seconds 1999999900`,
}

func parse(t *testing.T, page string) Metrics {
	t.Helper()
	m, err := ParseMetrics([]byte(page + "\n"))
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func sound(t *testing.T) *Snapshot {
	s := &Snapshot{Server: "https://api", Patience: time.Minute}
	s.Now = now
	s.Nodes = append(s.Nodes, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "n"},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	})
	for _, name := range []string{Scheduler, ControllerManager} {
		s.Leases = append(s.Leases, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: name},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: new("n_1"), RenewTime: &metav1.MicroTime{Time: now}},
		})
	}
	for kind, page := range pages {
		s.Components = append(s.Components, &Component{Kind: kind, Node: "n", Before: parse(t, page), After: parse(t, page), SnapshotInterval: time.Hour})
	}
	return s
}

// wantOnly takes a finding as "severity Reason: words of its text", or nothing for none.
func wantOnly(t *testing.T, s *Snapshot, want string) {
	t.Helper()
	r := Examine(s)
	head, words, _ := strings.Cut(want, ": ")
	var found []string
	for _, f := range r.Findings {
		found = append(found, fmt.Sprint(f.Severity, " ", f.Reason))
		if f.Next == "" || len(f.Evidence) == 0 {
			t.Errorf("%s lacks its evidence or its next step", f.Reason)
		}
	}
	if strings.Join(found, ", ") != head || !strings.Contains(r.Text(), words) || r.Healthy == strings.HasPrefix(head, "fault") {
		t.Errorf("want %q, got %v:\n%s", want, found, r.Text())
	}
}

func TestMetricsAreJudged(t *testing.T) {
	const fsync = "etcd_disk_wal_fsync_duration_seconds"
	for _, c := range []struct{ kind, before, after, want string }{
		{Etcd, "", "", ""},
		{Etcd, "", fsync + "_sum 3\n" + fsync + "_count 10", "warning EtcdDisk: an fsync took 300ms"},
		{Etcd, fsync + "_sum 3\n" + fsync + "_count 10", fsync + "_sum 3.01\n" + fsync + "_count 20", ""}, // it was slow once
		{Etcd, "", "etcd_mvcc_db_total_size_in_bytes 1.9e9", "warning EtcdSpace: 1.8 GiB"},
		{Etcd, "", "etcd_server_has_leader 0", "fault EtcdQuorum: the member on n has no leader"},
		{EtcdOps, "", "kermo_etcd_ops_alarms 1", "fault EtcdAlarm: raised an alarm"},
		{EtcdOps, "", "kermo_etcd_ops_distinct_hashes 2", "fault EtcdCorrupt: different data"},
		{EtcdOps, "", "kermo_etcd_ops_last_snapshot_timestamp_seconds 1999980000", "fault Backup: last snapshot 5h33m ago"},
		{EtcdOps, "", "kermo_etcd_ops_last_snapshot_timestamp_seconds 0\nprocess_start_time_seconds 1999999990", ""},
		{EtcdOps, "", "kermo_etcd_ops_last_snapshot_timestamp_seconds 0\nprocess_start_time_seconds 1999990000", "fault Backup: no snapshot yet"},
		{APIServer, "", `apiserver_request_total{code="503",resource="pods",verb="POST"} 40`, "warning APIErrors: most often POST pods, with 503"},
		{APIServer, "", "etcd_request_duration_seconds_sum 20\netcd_request_duration_seconds_count 10", "warning EtcdSlow: took 2s"},
		{ControllerManager, `workqueue_depth{name="job"} 500`, `workqueue_depth{name="job"} 520`, "warning Queue: queue job is backed up"},
		{ControllerManager, `workqueue_depth{name="job"} 500`, `workqueue_depth{name="job"} 200`, ""}, // it is draining
		{Scheduler, `scheduler_pending_pods{queue="active"} 300`, `scheduler_pending_pods{queue="active"} 300`, "warning Queue: the scheduler's queue"},
		{Scheduler, "", `kubernetes_build_info{git_version="v1.35.0"} 1`, "warning VersionSkew: kube-scheduler on n is v1.35.0"},
		{Kubelet, "", `kubernetes_build_info{git_version="v1.31.0"} 1`, ""},
		{Kubelet, "", "kubelet_certificate_manager_client_ttl_seconds 3600\nkubelet_certificate_manager_client_expiration_renew_errors 4", "warning Certificate: failed to renew"},
		{Proxy, "", "kermo_proxy_conntrack_entries 800", "warning Conntrack: 800 of 1000"},
		{Proxy, "", "kermo_proxy_conntrack_entries 990", "fault Conntrack: new connections are dropped"},
		{Proxy, "", "kubeproxy_sync_proxy_rules_nftables_sync_failures_total 2", "fault ProxyRules: last right 100s ago"},
	} {
		s := sound(t)
		daemon := s.all(c.kind)[0]
		for name, samples := range parse(t, c.before) {
			daemon.Before[name] = samples
		}
		for name, samples := range parse(t, c.after) {
			daemon.After[name] = samples
		}
		wantOnly(t, s, c.want)
	}
}

func TestTheApiserversChecksOfEachOtherAreNoFlood(t *testing.T) {
	for _, c := range []struct {
		resource  string
		perServer int // in a minute
		want      string
	}{
		{"/livez", 780, ""},
		{"/livez", 6000, "warning NoisyClient: 700 requests a second"},
		{"/version", 780, "warning NoisyClient: 91 requests a second"},
	} {
		s := sound(t)
		for range 6 {
			s.Components = append(s.Components, new(*s.all(APIServer)[0]))
		}
		for _, server := range s.all(APIServer) {
			server.Clients = Clients{60, []Client{{User: "system:anonymous", Resource: c.resource, Requests: c.perServer}}}
		}
		wantOnly(t, s, c.want)
	}
}

func TestACertificateIsJudgedByItsLifetime(t *testing.T) {
	for _, c := range []struct {
		left, lifetime time.Duration
		want           string
	}{
		{100 * day, 365 * day, ""},
		{20 * day, 365 * day, "warning Certificate: expires in 20d"},
		{2 * day, 365 * day, "fault Certificate: kermoadm certs renew"},
		{12 * time.Hour, day, ""},
		{-time.Second, day, "fault Certificate: has expired"},
	} {
		s := sound(t)
		s.Certificates = []Certificate{{Name: "a.crt", Expires: now.Add(c.left), Lifetime: c.lifetime}}
		wantOnly(t, s, c.want)
	}
}

func TestWhatWasNotSeenIsNotCalledSound(t *testing.T) {
	s := sound(t)
	s.Unread = map[string]error{"pods": errors.New("forbidden")}
	wantOnly(t, s, "warning Unread: the pods could not be listed")

	s = sound(t)
	*s.all(Proxy)[0] = Component{Kind: Proxy, Node: "n", Unseen: "no tunnel"}
	wantOnly(t, s, "warning Unseen: kube-proxy on n: no tunnel")
}

func TestALostNodeIsOneFinding(t *testing.T) {
	s := sound(t)
	s.Nodes = append(s.Nodes, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "lost"}})
	s.Components = append(s.Components, &Component{Kind: Kubelet, Node: "lost"}, &Component{Kind: Proxy, Node: "lost"})
	for i, namespace := range slices.Repeat([]string{"default", metav1.NamespaceSystem}, 20) {
		s.Pods = append(s.Pods, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint(i)}, Spec: corev1.PodSpec{NodeName: "lost"}})
	}
	wantOnly(t, s, "fault NodeSilent: node lost has stopped reporting")
}

func TestALostNodeIsFoundBeforeItsStatusSaysSo(t *testing.T) {
	for _, c := range []struct {
		heartbeat    time.Duration
		unseen, want string
	}{
		{25 * time.Second, "i/o timeout", "fault NodeSilent, fault EtcdMembers: its last heartbeat was 25s ago"},
		{9 * time.Second, "i/o timeout", "warning Unseen: i/o timeout"},
		{25 * time.Second, "", ""}, // it is only late
	} {
		s := sound(t)
		s.Nodes = append(s.Nodes, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "lost"}, Status: s.Nodes[0].Status})
		s.Leases = append(s.Leases, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: corev1.NamespaceNodeLease, Name: "lost"},
			Spec:       coordinationv1.LeaseSpec{RenewTime: &metav1.MicroTime{Time: now.Add(-c.heartbeat)}},
		})
		s.Components = append(s.Components, &Component{Kind: Kubelet, Node: "lost", Unseen: c.unseen}, &Component{Kind: Etcd, Node: "lost", Unseen: c.unseen})
		wantOnly(t, s, c.want)
	}
}
