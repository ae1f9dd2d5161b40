# What prometheus.yml needs. It can read no Secret, and cannot reach into pods: that would take nodes/proxy.
apiVersion: v1
kind: Namespace
metadata:
  name: kermo-monitoring
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prometheus
  namespace: kermo-monitoring
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kermo:prometheus
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kermo:prometheus
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kermo:prometheus"}
subjects:
  - {kind: ServiceAccount, name: prometheus, namespace: kermo-monitoring}
