# promtool test rules manifests/monitoring/alerts_test.yml
# Each alert has a case in which it fires, and a like one in which it must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="etcd",node="cp1"}', values: 0x60}
    alert_rule_test:
      - alertname: ComponentDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: etcd, node: cp1}
            exp_annotations: {summary: "etcd on cp1 does not answer.", runbook_url: "docs/runbooks.md#componentdown"}
  - interval: 1m
    input_series:
      - {series: 'up{job="etcd",node="cp1"}', values: 1x27 0x2 1x30}
    alert_rule_test:
      - {alertname: ComponentDown, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="kube-scheduler"}', values: 0x60}
      - {series: 'leader_election_master_status{job="kube-controller-manager"}', values: 1x60}
    alert_rule_test:
      - alertname: NoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: kube-scheduler}
            exp_annotations: {summary: "No kube-scheduler holds the leader lease.", runbook_url: "docs/runbooks.md#noleader"}
  - interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="kube-scheduler",node="cp1"}', values: 0x60}
      - {series: 'leader_election_master_status{job="kube-scheduler",node="cp2"}', values: 1x60}
      - {series: 'leader_election_master_status{job="kube-controller-manager"}', values: 1x60}
    alert_rule_test:
      - {alertname: NoLeader, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'etcd_server_has_leader{job="etcd",node="cp1"}', values: 0x60}
    alert_rule_test:
      - alertname: EtcdNoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: cp1}
            exp_annotations: {summary: "The etcd member on cp1 has no leader.", runbook_url: "docs/runbooks.md#etcdnoleader"}
  - interval: 1m
    input_series:
      - {series: 'etcd_server_has_leader{job="etcd",node="cp1"}', values: 1x60}
    alert_rule_test:
      - {alertname: EtcdNoLeader, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'etcd_server_leader_changes_seen_total{job="etcd",node="cp1"}', values: 0+1x60}
    alert_rule_test:
      - alertname: EtcdLeaderChanges
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "etcd keeps electing new leaders.", runbook_url: "docs/runbooks.md#etcdleaderchanges"}
  - interval: 1m
    input_series:
      - {series: 'etcd_server_leader_changes_seen_total{job="etcd",node="cp1"}', values: 1x20 2x40}
    alert_rule_test:
      - {alertname: EtcdLeaderChanges, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="0.008"}', values: 0x60}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="0.256"}', values: 0+60x60}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - alertname: EtcdSlowFsync
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: cp1}
            exp_annotations: {summary: "etcd's fsyncs on cp1 are slow.", runbook_url: "docs/runbooks.md#etcdslowfsync"}
  - interval: 1m
    input_series:
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="0.008"}', values: 0+60x60}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="0.256"}', values: 0+60x60}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd",node="cp1",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: EtcdSlowFsync, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="0.016"}', values: 0x60}
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="0.512"}', values: 0+60x60}
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - alertname: EtcdSlowCommits
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: cp1}
            exp_annotations: {summary: "etcd's commits on cp1 are slow.", runbook_url: "docs/runbooks.md#etcdslowcommits"}
  - interval: 1m
    input_series:
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="0.016"}', values: 0+60x60}
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="0.512"}', values: 0+60x60}
      - {series: 'etcd_disk_backend_commit_duration_seconds_bucket{job="etcd",node="cp1",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: EtcdSlowCommits, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'etcd_server_quota_backend_bytes{job="etcd",node="cp1"}', values: 1000x60}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="etcd",node="cp1"}', values: 900x60}
    alert_rule_test:
      - alertname: EtcdSpace
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: cp1}
            exp_annotations: {summary: "etcd on cp1 has used 90% of its quota.", runbook_url: "docs/runbooks.md#etcdspace"}
  - interval: 1m
    input_series:
      - {series: 'etcd_server_quota_backend_bytes{job="etcd",node="cp1"}', values: 1000x60}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="etcd",node="cp1"}', values: 700x60}
    alert_rule_test:
      - {alertname: EtcdSpace, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_distinct_hashes{node="cp1"}', values: 2x60}
    alert_rule_test:
      - alertname: EtcdDataDiffers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "etcd's members hold different data.", runbook_url: "docs/runbooks.md#etcddatadiffers"}
  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_distinct_hashes{node="cp1"}', values: 1x60}
    alert_rule_test:
      - {alertname: EtcdDataDiffers, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_last_snapshot_timestamp_seconds{node="cp1"}', values: 60x180}
    alert_rule_test:
      - alertname: EtcdBackupStale
        eval_time: 150m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "etcd has had no snapshot for two hours.", runbook_url: "docs/runbooks.md#etcdbackupstale"}
  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_last_snapshot_timestamp_seconds{node="cp1"}', values: 60x180}
      - {series: 'kermo_etcd_ops_last_snapshot_timestamp_seconds{node="cp2"}', values: 7200x180}
    alert_rule_test:
      - {alertname: EtcdBackupStale, eval_time: 150m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_task_failing{node="cp1",task="upload"}', values: 1x60}
    alert_rule_test:
      - alertname: EtcdTaskFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: cp1, task: upload}
            exp_annotations: {summary: "The upload task of kermo-etcd-ops on cp1 keeps failing.", runbook_url: "docs/runbooks.md#etcdtaskfailing"}
  - interval: 1m
    input_series:
      - {series: 'kermo_etcd_ops_task_failing{node="cp1",task="upload"}', values: 1x10 0x50}
    alert_rule_test:
      - {alertname: EtcdTaskFailing, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'apiserver_request_total{job="apiserver",node="cp1",code="200"}', values: 0+90x60}
      - {series: 'apiserver_request_total{job="apiserver",node="cp1",code="503"}', values: 0+10x60}
    alert_rule_test:
      - alertname: APIErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: cp1}
            exp_annotations: {summary: "The apiserver on cp1 fails 10% of its requests.", runbook_url: "docs/runbooks.md#apierrors"}
  - interval: 1m
    input_series:
      - {series: 'apiserver_request_total{job="apiserver",node="cp1",code="200"}', values: 0+99x60}
      - {series: 'apiserver_request_total{job="apiserver",node="cp1",code="404"}', values: 0+99x60}
      - {series: 'apiserver_request_total{job="apiserver",node="cp1",code="503"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: APIErrors, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="GET",scope="resource",le="0.1"}', values: 0x60}
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="GET",scope="resource",le="3"}', values: 0+60x60}
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="GET",scope="resource",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - alertname: APISlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, verb: GET}
            exp_annotations: {summary: "The API answers GET requests slowly.", runbook_url: "docs/runbooks.md#apislow"}
  - interval: 1m
    input_series:
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="LIST",scope="cluster",le="0.1"}', values: 0x60}
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="LIST",scope="cluster",le="3"}', values: 0+60x60}
      - {series: 'apiserver_request_sli_duration_seconds_bucket{job="apiserver",node="cp1",verb="LIST",scope="cluster",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: APISlow, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'apiserver_flowcontrol_rejected_requests_total{priority_level="workload-low"}', values: 0+60x60}
    alert_rule_test:
      - alertname: APIThrottling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, priority_level: workload-low}
            exp_annotations: {summary: "Flow control turns away requests at the level workload-low.", runbook_url: "docs/runbooks.md#apithrottling"}
  - interval: 1m
    input_series:
      - {series: 'apiserver_flowcontrol_rejected_requests_total{priority_level="workload-low"}', values: 500x60}
    alert_rule_test:
      - {alertname: APIThrottling, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_webhook_last_call_timestamp_seconds{name="hook",result="ok"}', values: 1x60}
      - {series: 'kermo_webhook_last_call_timestamp_seconds{name="hook",result="failed"}', values: 0+60x60}
    alert_rule_test:
      - alertname: WebhookFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, name: hook}
            exp_annotations: {summary: "Calls to the admission webhook hook fail.", runbook_url: "docs/runbooks.md#webhookfailing"}
  - interval: 1m
    input_series:
      - {series: 'kermo_webhook_last_call_timestamp_seconds{name="hook",result="ok"}', values: 0+60x60}
      - {series: 'kermo_webhook_last_call_timestamp_seconds{name="hook",result="failed"}', values: 1x60}
      - {series: 'kermo_webhook_last_call_timestamp_seconds{name="removed",result="failed"}', values: 1x60}
    alert_rule_test:
      - {alertname: WebhookFailing, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="0.1"}', values: 0x60}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="2.5"}', values: 0+60x60}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - alertname: WebhookSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, name: hook}
            exp_annotations: {summary: "The admission webhook hook is slow.", runbook_url: "docs/runbooks.md#webhookslow"}
  - interval: 1m
    input_series:
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="0.1"}', values: 0+60x60}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="2.5"}', values: 0+60x60}
      - {series: 'apiserver_admission_webhook_admission_duration_seconds_bucket{name="hook",le="+Inf"}', values: 0+60x60}
    alert_rule_test:
      - {alertname: WebhookSlow, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'aggregator_unavailable_apiservice{name="v1.example.com"}', values: 1x60}
    alert_rule_test:
      - alertname: AggregatedAPIDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, name: v1.example.com}
            exp_annotations: {summary: "The aggregated API v1.example.com does not answer.", runbook_url: "docs/runbooks.md#aggregatedapidown"}
  - interval: 1m
    input_series:
      - {series: 'aggregator_unavailable_apiservice{name="v1.example.com"}', values: 0x60}
    alert_rule_test:
      - {alertname: AggregatedAPIDown, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'scheduler_pending_pods{queue="unschedulable"}', values: 3x60}
    alert_rule_test:
      - alertname: PodsPending
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Pods have been waiting for a node for 15 minutes; now there are 3.", runbook_url: "docs/runbooks.md#podspending"}
  - interval: 1m
    input_series:
      - {series: 'scheduler_pending_pods{queue="unschedulable"}', values: 3x10 0x50}
      - {series: 'scheduler_pending_pods{queue="gated"}', values: 3x60}
    alert_rule_test:
      - {alertname: PodsPending, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'workqueue_depth{job="kube-controller-manager",name="job"}', values: 500x60}
    alert_rule_test:
      - alertname: QueueBackedUp
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, name: job}
            exp_annotations: {summary: "The controller-manager's queue job is backed up.", runbook_url: "docs/runbooks.md#queuebackedup"}
  - interval: 1m
    input_series:
      - {series: 'workqueue_depth{job="kube-controller-manager",name="job"}', values: 0x25 500x35}
    alert_rule_test:
      - {alertname: QueueBackedUp, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'node_collector_unhealthy_nodes_in_zone{node="cp1"}', values: 2x60}
    alert_rule_test:
      - alertname: NodesNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Nodes that are not ready: 2.", runbook_url: "docs/runbooks.md#nodesnotready"}
  - interval: 1m
    input_series:
      - {series: 'node_collector_unhealthy_nodes_in_zone{node="cp1"}', values: 0x60}
    alert_rule_test:
      - {alertname: NodesNotReady, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_proxy_conntrack_entries_limit{node="w1"}', values: 1000x60}
      - {series: 'kermo_proxy_conntrack_entries{node="w1"}', values: 800x60}
    alert_rule_test:
      - alertname: ConntrackFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: w1}
            exp_annotations: {summary: "The conntrack table of w1 is 80% full.", runbook_url: "docs/runbooks.md#conntrackfull"}
  - interval: 1m
    input_series:
      - {series: 'kermo_proxy_conntrack_entries_limit{node="w1"}', values: 1000x60}
      - {series: 'kermo_proxy_conntrack_entries{node="w1"}', values: 500x60}
    alert_rule_test:
      - {alertname: ConntrackFull, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kubeproxy_sync_proxy_rules_nftables_sync_failures_total{node="w1"}', values: 0+5x60}
    alert_rule_test:
      - alertname: ProxyRulesFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: w1}
            exp_annotations: {summary: "The proxy on w1 cannot write its rules.", runbook_url: "docs/runbooks.md#proxyrulesfailing"}
  - interval: 1m
    input_series:
      - {series: 'kubeproxy_sync_proxy_rules_nftables_sync_failures_total{node="w1"}', values: 4x60}
    alert_rule_test:
      - {alertname: ProxyRulesFailing, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kermo_certificate_expiration_timestamp_seconds{node="cp1",file="apiserver.crt"}', values: 864000x60}
      - {series: 'kermo_certificate_lifetime_seconds{node="cp1",file="apiserver.crt"}', values: 31536000x60}
    alert_rule_test:
      - alertname: CertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, node: cp1, file: apiserver.crt}
            exp_annotations: {summary: "The certificate apiserver.crt on cp1 expires soon.", runbook_url: "docs/runbooks.md#certificateexpiring"}
  - interval: 1m
    input_series:
      - {series: 'kermo_certificate_expiration_timestamp_seconds{node="cp1",file="apiserver.crt"}', values: 43200x60}
      - {series: 'kermo_certificate_lifetime_seconds{node="cp1",file="apiserver.crt"}', values: 86400x60}
    alert_rule_test:
      - {alertname: CertificateExpiring, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'apiserver_client_certificate_expiration_seconds_bucket{le="604800"}', values: 0+5x60}
    alert_rule_test:
      - alertname: ClientCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A client of the API has a certificate that expires within a week.", runbook_url: "docs/runbooks.md#clientcertificateexpiring"}
  - interval: 1m
    input_series:
      - {series: 'apiserver_client_certificate_expiration_seconds_bucket{le="604800"}', values: 9x60}
    alert_rule_test:
      - {alertname: ClientCertificateExpiring, eval_time: 30m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'kubelet_certificate_manager_client_ttl_seconds{node="w1"}', values: 86400x60}
    alert_rule_test:
      - alertname: KubeletCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: w1}
            exp_annotations: {summary: "The kubelet on w1 has not renewed a certificate that expires within a week.", runbook_url: "docs/runbooks.md#kubeletcertificateexpiring"}
  - interval: 1m
    input_series:
      - {series: 'kubelet_certificate_manager_client_ttl_seconds{node="w1"}', values: 8640000x60}
    alert_rule_test:
      - {alertname: KubeletCertificateExpiring, eval_time: 30m, exp_alerts: []}
