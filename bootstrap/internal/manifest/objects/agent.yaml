apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kermo:agent
  namespace: kube-system
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kermo-floating-address], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kermo:agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kermo:agent"}
subjects:
  - {kind: User, name: "kermo:agent"}
---
# Otherwise a flood of ordinary requests would cost the cluster its address.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: kermo-agent
spec:
  matchingPrecedence: 100
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: User, user: {name: "kermo:agent"}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], namespaces: [kube-system], verbs: [get, create, update]}
