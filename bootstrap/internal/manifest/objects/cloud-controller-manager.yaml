apiVersion: v1
kind: ServiceAccount
metadata:
  name: cloud-controller-manager
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kermo:cloud-controller-manager
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status, services/status], verbs: [patch]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch, update]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kermo:cloud-controller-manager
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kermo:cloud-controller-manager"}
subjects:
  - {kind: ServiceAccount, name: cloud-controller-manager, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kermo:cloud-controller-manager
  namespace: kube-system
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [cloud-controller-manager], verbs: [get, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kermo:cloud-controller-manager
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kermo:cloud-controller-manager"}
subjects:
  - {kind: ServiceAccount, name: cloud-controller-manager, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: cloud-controller-manager
  namespace: kube-system
data:
  cloud.yaml: |
    addressPool:
{{- range .Pool}}
      - {{printf "%q" .}}
{{- end}}
  kubeconfig.conf: {{template "kubeconfig" .}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cloud-controller-manager
  namespace: kube-system
  labels: {k8s-app: cloud-controller-manager}
  annotations: {kermo.dev/restart-on-config-change: "true"}
spec:
  selector:
    matchLabels: {k8s-app: cloud-controller-manager}
  template:
    metadata:
      labels: {k8s-app: cloud-controller-manager}
    spec:
      serviceAccountName: cloud-controller-manager
      priorityClassName: system-cluster-critical
      hostNetwork: true
      nodeSelector: {node-role.kubernetes.io/control-plane: ""}
      tolerations:
        - operator: Exists
      containers:
        - name: cloud-controller-manager
          image: {{.Cluster.Image "cloud-controller-manager"}}
          imagePullPolicy: IfNotPresent
          command:
            - kermo-cloud-controller-manager
            - --cloud-provider=baremetal
            - --cloud-config=/etc/kermo/cloud.yaml
            - --kubeconfig=/etc/kermo/kubeconfig.conf
            - --authentication-kubeconfig=/etc/kermo/kubeconfig.conf
            - --authorization-kubeconfig=/etc/kermo/kubeconfig.conf
            - --bind-address=127.0.0.1
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 10258, path: /livez, scheme: HTTPS}
            timeoutSeconds: 15
            failureThreshold: 8
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/kermo}
      volumes:
        - name: config
          configMap: {name: cloud-controller-manager}
