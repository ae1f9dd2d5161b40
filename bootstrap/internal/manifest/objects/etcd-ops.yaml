# Events about a Node are kept in the namespace default.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kermo:etcd-ops
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kermo:etcd-ops
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kermo:etcd-ops"}
subjects:
  - {kind: User, name: "kermo:etcd-ops"}
