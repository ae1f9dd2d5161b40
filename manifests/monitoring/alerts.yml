# Each alert has a test in alerts_test.yml, and a runbook. Put the address of your copy of the docs before each runbook_url.
groups:
  - name: kermo-components
    rules:
      - alert: ComponentDown
        expr: |
          max by (job, node) (up{job=~"apiserver|etcd|kermo-etcd-ops|kube-controller-manager|kube-scheduler|kubelet|kube-proxy|kermo-netd|coredns"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.node }} does not answer."
          runbook_url: docs/runbooks.md#componentdown
      - alert: NoLeader
        expr: |
          label_replace(absent(leader_election_master_status{job="kube-scheduler"} == 1), "job", "kube-scheduler", "", "")
          or label_replace(absent(leader_election_master_status{job="kube-controller-manager"} == 1), "job", "kube-controller-manager", "", "")
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.job }} holds the leader lease."
          runbook_url: docs/runbooks.md#noleader
  - name: kermo-etcd
    rules:
      - alert: EtcdNoLeader
        expr: |
          max by (node) (etcd_server_has_leader{job="etcd"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The etcd member on {{ $labels.node }} has no leader."
          runbook_url: docs/runbooks.md#etcdnoleader
      - alert: EtcdLeaderChanges
        expr: |
          max(increase(etcd_server_leader_changes_seen_total{job="etcd"}[15m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "etcd keeps electing new leaders."
          runbook_url: docs/runbooks.md#etcdleaderchanges
      - alert: EtcdSlowFsync
        expr: |
          histogram_quantile(0.99, sum by (node, le) (rate(etcd_disk_wal_fsync_duration_seconds_bucket{job="etcd"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "etcd's fsyncs on {{ $labels.node }} are slow."
          runbook_url: docs/runbooks.md#etcdslowfsync
      - alert: EtcdSlowCommits
        expr: |
          histogram_quantile(0.99, sum by (node, le) (rate(etcd_disk_backend_commit_duration_seconds_bucket{job="etcd"}[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "etcd's commits on {{ $labels.node }} are slow."
          runbook_url: docs/runbooks.md#etcdslowcommits
      - alert: EtcdSpace
        expr: |
          max by (node) (etcd_mvcc_db_total_size_in_bytes{job="etcd"} / etcd_server_quota_backend_bytes{job="etcd"}) > 0.8
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "etcd on {{ $labels.node }} has used {{ $value | humanizePercentage }} of its quota."
          runbook_url: docs/runbooks.md#etcdspace
      - alert: EtcdDataDiffers
        expr: |
          max(kermo_etcd_ops_distinct_hashes) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "etcd's members hold different data."
          runbook_url: docs/runbooks.md#etcddatadiffers
      - alert: EtcdBackupStale
        expr: |
          time() - max(kermo_etcd_ops_last_snapshot_timestamp_seconds) > 7200
          or absent(kermo_etcd_ops_last_snapshot_timestamp_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "etcd has had no snapshot for two hours."
          runbook_url: docs/runbooks.md#etcdbackupstale
      - alert: EtcdTaskFailing
        expr: |
          max by (node, task) (kermo_etcd_ops_task_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.task }} task of kermo-etcd-ops on {{ $labels.node }} keeps failing."
          runbook_url: docs/runbooks.md#etcdtaskfailing
  - name: kermo-api
    rules:
      - alert: APIErrors
        expr: |
          sum by (node) (rate(apiserver_request_total{job="apiserver", code=~"5.."}[5m]))
          / sum by (node) (rate(apiserver_request_total{job="apiserver"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The apiserver on {{ $labels.node }} fails {{ $value | humanizePercentage }} of its requests."
          runbook_url: docs/runbooks.md#apierrors
      - alert: APISlow
        expr: |
          histogram_quantile(0.99, sum by (verb, le) (rate(apiserver_request_sli_duration_seconds_bucket{job="apiserver", verb=~"GET|POST|PUT|PATCH|APPLY|DELETE", scope="resource"}[5m]))) > 1
          or histogram_quantile(0.99, sum by (verb, le) (rate(apiserver_request_sli_duration_seconds_bucket{job="apiserver", verb="LIST"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The API answers {{ $labels.verb }} requests slowly."
          runbook_url: docs/runbooks.md#apislow
      - alert: APIThrottling
        expr: |
          sum by (priority_level) (rate(apiserver_flowcontrol_rejected_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Flow control turns away requests at the level {{ $labels.priority_level }}."
          runbook_url: docs/runbooks.md#apithrottling
      - alert: WebhookFailing
        expr: |
          max by (name) (kermo_webhook_last_call_timestamp_seconds{result="failed"}) == max by (name) (kermo_webhook_last_call_timestamp_seconds)
          and time() - max by (name) (kermo_webhook_last_call_timestamp_seconds) < 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Calls to the admission webhook {{ $labels.name }} fail."
          runbook_url: docs/runbooks.md#webhookfailing
      - alert: WebhookSlow
        expr: |
          histogram_quantile(0.9, sum by (name, le) (rate(apiserver_admission_webhook_admission_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The admission webhook {{ $labels.name }} is slow."
          runbook_url: docs/runbooks.md#webhookslow
      - alert: AggregatedAPIDown
        expr: |
          max by (name) (aggregator_unavailable_apiservice) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The aggregated API {{ $labels.name }} does not answer."
          runbook_url: docs/runbooks.md#aggregatedapidown
  - name: kermo-workloads
    rules:
      - alert: PodsPending
        expr: |
          sum(scheduler_pending_pods{queue!="gated"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods have been waiting for a node for 15 minutes; now there are {{ $value }}."
          runbook_url: docs/runbooks.md#podspending
      - alert: QueueBackedUp
        expr: |
          max by (name) (workqueue_depth{job="kube-controller-manager"}) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The controller-manager's queue {{ $labels.name }} is backed up."
          runbook_url: docs/runbooks.md#queuebackedup
  - name: kermo-nodes
    rules:
      - alert: NodesNotReady
        expr: |
          sum(max by (zone) (node_collector_unhealthy_nodes_in_zone)) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that are not ready: {{ $value }}."
          runbook_url: docs/runbooks.md#nodesnotready
      - alert: ConntrackFull
        expr: |
          max by (node) (kermo_proxy_conntrack_entries / (kermo_proxy_conntrack_entries_limit > 0)) > 0.75
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The conntrack table of {{ $labels.node }} is {{ $value | humanizePercentage }} full."
          runbook_url: docs/runbooks.md#conntrackfull
      - alert: ProxyRulesFailing
        expr: |
          sum by (node) (rate(kubeproxy_sync_proxy_rules_nftables_sync_failures_total[5m])) > 0
          or sum by (node) (rate(kubeproxy_sync_proxy_rules_iptables_restore_failures_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The proxy on {{ $labels.node }} cannot write its rules."
          runbook_url: docs/runbooks.md#proxyrulesfailing
  - name: kermo-certificates
    rules:
      - alert: CertificateExpiring
        expr: |
          min by (node, file) (kermo_certificate_expiration_timestamp_seconds - time() < clamp_max(kermo_certificate_lifetime_seconds / 10, 30 * 86400))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The certificate {{ $labels.file }} on {{ $labels.node }} expires soon."
          runbook_url: docs/runbooks.md#certificateexpiring
      - alert: ClientCertificateExpiring
        expr: |
          sum(rate(apiserver_client_certificate_expiration_seconds_bucket{le=~"604800(.0)?"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A client of the API has a certificate that expires within a week."
          runbook_url: docs/runbooks.md#clientcertificateexpiring
      - alert: KubeletCertificateExpiring
        expr: |
          min by (node) ({__name__=~"kubelet_certificate_manager_(client|server)_ttl_seconds"}) < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The kubelet on {{ $labels.node }} has not renewed a certificate that expires within a week."
          runbook_url: docs/runbooks.md#kubeletcertificateexpiring
