apiVersion: v1
kind: ServiceAccount
metadata:
  name: kermo-netd
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kermo:netd
rules:
  - {apiGroups: [""], resources: [nodes, pods, namespaces, services], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kermo:netd
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kermo:netd"}
subjects:
  - {kind: ServiceAccount, name: kermo-netd, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kermo-netd
  namespace: kube-system
data:
  kubeconfig.conf: {{template "kubeconfig" .}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kermo-netd
  namespace: kube-system
  labels: {k8s-app: kermo-netd}
spec:
  selector:
    matchLabels: {k8s-app: kermo-netd}
  template:
    metadata:
      labels: {k8s-app: kermo-netd}
    spec:
      serviceAccountName: kermo-netd
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: kermo-netd
          image: {{.Cluster.Image "netd"}}
          imagePullPolicy: IfNotPresent
          command:
            - kermo-netd
            - --kubeconfig=/var/lib/kermo-netd/kubeconfig.conf
            - --hostname-override=$(NODE_NAME)
            - --cluster-cidr={{.Cluster.Networking.PodSubnet}}
            - --ready-file=/run/kermo-netd/ready
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: KERMO_APISERVERS_FILE, value: /var/lib/kermo/apiservers/list}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10247, path: /readyz}
            periodSeconds: 2
          securityContext: {privileged: true}
          volumeMounts:
            - {name: kermo-netd, mountPath: /var/lib/kermo-netd}
            - {name: cni-config, mountPath: /etc/cni/net.d}
            - {name: run, mountPath: /run/kermo-netd}
            - {name: apiservers, mountPath: /var/lib/kermo/apiservers}
      volumes:
        - name: kermo-netd
          configMap: {name: kermo-netd}
        - name: cni-config
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/kermo-netd, type: DirectoryOrCreate}
        - name: apiservers
          hostPath: {path: /var/lib/kermo/apiservers, type: DirectoryOrCreate}
