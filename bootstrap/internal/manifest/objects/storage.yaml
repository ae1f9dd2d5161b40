apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: node-folder
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: kermo.dev/node-folder
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kermo:controller:node-folder-controller
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kermo:controller:node-folder-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kermo:controller:node-folder-controller"}
subjects:
  - {kind: ServiceAccount, name: node-folder-controller, namespace: kube-system}
