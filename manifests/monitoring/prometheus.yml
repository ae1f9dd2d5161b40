# For a Prometheus in the cluster, with the service account of rbac.yaml. The jobs have the names
# and labels that kube-prometheus's rules and dashboards expect.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # By pod and not by endpoint, so that an apiserver that fails stays a target.
  - job_name: apiserver
    scheme: https
    authorization: &token
      credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
    tls_config:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
      server_name: kubernetes
    kubernetes_sd_configs: &system-pods
      - role: pod
        namespaces: {names: [kube-system]}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_annotation_kubeadm_kubernetes_io_kube_apiserver_advertise_address_endpoint]
        regex: .+
        action: keep
      - source_labels: [__meta_kubernetes_pod_annotation_kubeadm_kubernetes_io_kube_apiserver_advertise_address_endpoint]
        target_label: __address__
      - &node-of-pod {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}

  # These listen on 127.0.0.1 only. Their node's kubelet relays them, and each becomes a job of its own name.
  - job_name: host
    scheme: https
    authorization: *token
    # A kubelet signs its own certificate unless it has serverTLSBootstrap. If yours do, give ca_file here instead.
    tls_config: &kubelet-tls
      insecure_skip_verify: true
    kubernetes_sd_configs: *system-pods
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_component, __meta_kubernetes_pod_label_k8s_app]
        separator: ""
        target_label: job
      - source_labels: [job, __meta_kubernetes_pod_container_init, __meta_kubernetes_pod_host_ip]
        regex: (etcd|kermo-etcd-ops|kube-controller-manager|kube-scheduler|kube-proxy|kermo-netd);false;.+
        action: keep
      - {source_labels: [job], target_label: __metrics_path__, replacement: /metrics/host/$1}
      - {source_labels: [__meta_kubernetes_pod_host_ip], target_label: __address__, replacement: "$1:10250"}
      - {source_labels: [__meta_kubernetes_pod_host_ip], regex: "(.*:.*)", target_label: __address__, replacement: "[$1]:10250"}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: instance}
      - *node-of-pod

  - job_name: kubelet
    scheme: https
    authorization: *token
    tls_config: *kubelet-tls
    kubernetes_sd_configs: [{role: node}]
    relabel_configs: &kubelet-labels
      - {target_label: job, replacement: kubelet}
      - {source_labels: [__metrics_path__], target_label: metrics_path}
      - {source_labels: [__meta_kubernetes_node_name], target_label: node}
    honor_labels: true

  - job_name: cadvisor
    scheme: https
    metrics_path: /metrics/cadvisor
    authorization: *token
    tls_config: *kubelet-tls
    kubernetes_sd_configs: [{role: node}]
    relabel_configs: *kubelet-labels

  - job_name: coredns
    kubernetes_sd_configs: *system-pods
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_k8s_app, __meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
        regex: kube-dns;metrics;Running
        action: keep
      - *node-of-pod
