- apiVersion: v1
  kind: Namespace
  cluster: true
  parts: {status: status, finalize: spec}
  seeds:
  - spec: {finalizers: [example.com/a]}
- apiVersion: v1
  kind: Node
  cluster: true
  key: minions
  parts: &status {status: status}
  seeds:
  - {}
  - metadata: {labels: {node-role.kubernetes.io/control-plane: "", kubernetes.io/role: edge}}
    spec: {podCIDR: 10.244.0.0/24, podCIDRs: [10.244.0.0/24, "fd00::/64"], providerID: a, unschedulable: true, taints: [{key: a, value: b, effect: NoSchedule}]}
    status:
      capacity: {cpu: "2", pods: "110"}
      addresses: [{type: InternalIP, address: 10.0.0.1}]
      conditions: [{type: Ready, status: "True"}]
      nodeInfo: {kubeletVersion: v1.34.3, osImage: Debian}
- apiVersion: v1
  kind: ConfigMap
  seeds:
  - metadata: {ownerReferences: [{apiVersion: v1, kind: Pod, name: a, uid: a, controller: true}], finalizers: [example.com/a]}
    data: {a: b}
    binaryData: {other: YQ==}
  - {immutable: true, data: {a: b}}
- apiVersion: v1
  kind: Secret
  seeds:
  - {data: {a: YQ==}, stringData: {b: c}}
  - {immutable: true, type: kubernetes.io/tls, data: {tls.crt: YQ==, tls.key: YQ==}}
  - {type: kubernetes.io/dockerconfigjson, data: {.dockerconfigjson: e30=}}
  - {type: kubernetes.io/dockercfg, data: {.dockercfg: e30=}}
  - {type: kubernetes.io/basic-auth, data: {username: YQ==}}
  - {type: kubernetes.io/ssh-auth, data: {ssh-privatekey: YQ==}}
  - {type: kubernetes.io/service-account-token, metadata: {annotations: {kubernetes.io/service-account.name: a}}}
- apiVersion: v1
  kind: ServiceAccount
  seeds:
  - {secrets: [{name: a}], imagePullSecrets: [{name: a}]}
- apiVersion: v1
  kind: Event
  seeds:
  - {metadata: {name: old-style}, involvedObject: &pod {kind: Pod, namespace: parity, name: a}, reason: Started, message: " a ", type: Normal, count: 2,
     source: {component: kubelet, host: w1}, firstTimestamp: "2020-01-01T00:00:00Z"}
  - {metadata: {name: new-style}, involvedObject: *pod, reason: Started, action: Start, eventTime: "2020-01-01T00:00:00.000000Z",
     reportingComponent: kubelet, reportingInstance: w1}
- apiVersion: events.k8s.io/v1
  kind: Event
  seeds:
  - {regarding: *pod, reason: Started, action: Start, type: Normal, note: a, eventTime: "2020-01-01T00:00:00.000000Z",
     reportingController: kubelet, reportingInstance: w1, series: {count: 2, lastObservedTime: "2020-01-01T00:00:00.000000Z"}}
- apiVersion: v1
  kind: ResourceQuota
  parts: *status
  seeds:
  - spec: {hard: {pods: "5", limits.cpu: "1"}, scopes: [Terminating]}
    status: {hard: {pods: "5", limits.cpu: "1"}, used: {pods: "1"}}
  - spec:
      hard: {pods: "5"}
      scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [a]}, {scopeName: BestEffort, operator: Exists}]}
- apiVersion: v1
  kind: LimitRange
  seeds:
  - spec:
      limits:
      - {type: Container, min: {cpu: "1"}, max: {cpu: "4"}, default: {cpu: "3"}, defaultRequest: {cpu: "2"}, maxLimitRequestRatio: {cpu: "2"}}
      - {type: Pod, max: {cpu: "4"}}
      - {type: PersistentVolumeClaim, min: {storage: 1Gi}}
- apiVersion: coordination.k8s.io/v1
  kind: Lease
  seeds:
  - spec: {holderIdentity: a, leaseDurationSeconds: 15}
- apiVersion: scheduling.k8s.io/v1
  kind: PriorityClass
  cluster: true
  seeds:
  - value: 5
- apiVersion: node.k8s.io/v1
  kind: RuntimeClass
  cluster: true
  seeds:
  - {handler: runc, overhead: {podFixed: {cpu: 10m}}, scheduling: {nodeSelector: {a: b}, tolerations: [{key: a, operator: Exists}]}}
- apiVersion: certificates.k8s.io/v1
  kind: CertificateSigningRequest
  cluster: true
  parts: {status: status, approval: status}
  seeds:
  - spec: &request
      signerName: example.com/a
      usages: [client auth]
      expirationSeconds: 3600
      request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlHUU1FUUNBUUF3RVRFUE1BMEdBMVVFQXd3R2NHRnlhWFI1TUNvd0JRWURLMlZ3QXlFQUY5eS9Lb3JNMEtwTgphQm5oVXdwRXVNZVFpcFIvVVBTVG9qV0lMZmZuY1IyZ0FEQUZCZ01yWlhBRFFRQlMwMVJ4UmJCNHpscVhhdzFvCldGS25sRmNacmF2Vlg4OG03TEdodUszVUtxa1grYnN5SjQzRDJZSzF5SE4vaVVEbkRUZ05xWTZ5TlVFVmJDNysKMnNnSAotLS0tLUVORCBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0K
  - spec: *request
    status:
      conditions: [{type: Approved, status: "True", lastUpdateTime: "2020-01-01T00:00:00Z", lastTransitionTime: "2020-01-01T00:00:00Z"}]
      certificate: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS0tLS0tCk1JSUJOakNCNmFBREFnRUNBaFJjdS9pQ1N5U3lLOGkzM283cVZFNFcvMHFYNGpBRkJnTXJaWEF3RVRFUE1BMEcKQTFVRUF3d0djR0Z5YVhSNU1CNFhEVEkyTVRJeU5URXhNVGd3TmxvWERUSTNNREV5TkRFeE1UZ3dObG93RVRFUApNQTBHQTFVRUF3d0djR0Z5YVhSNU1Db3dCUVlESzJWd0F5RUFGOXkvS29yTTBLcE5hQm5oVXdwRXVNZVFpcFIvClVQU1RvaldJTGZmbmNSMmpVekJSTUIwR0ExVWREZ1FXQkJSbVl4Nk5UZlhQcW54RnRxZU9LVjRzMkFsTlVUQWYKQmdOVkhTTUVHREFXZ0JSbVl4Nk5UZlhQcW54RnRxZU9LVjRzMkFsTlVUQVBCZ05WSFJNQkFmOEVCVEFEQVFILwpNQVVHQXl0bGNBTkJBRlNoSU9GaXg5RTN6eGE4K2FpTStnbDkxbTRZZkQ0ZHdiMURacGxMT1FuRXgrTnF5bE4rCkNOc1ZFS0FMM01iSmdRcis2T3NjRjMwd1pGZ1E5cmhUU3dFPQotLS0tLUVORCBDRVJUSUZJQ0FURS0tLS0tCg==
- apiVersion: rbac.authorization.k8s.io/v1
  kind: Role
  seeds:
  - rules: [{apiGroups: [""], resources: [pods], verbs: [get]}]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRole
  cluster: true
  seeds:
  - rules: [{apiGroups: [""], resources: [pods], verbs: [get]}, {nonResourceURLs: [/a], verbs: [get]}]
    aggregationRule: {clusterRoleSelectors: [{matchLabels: {a: b}}]}
- apiVersion: rbac.authorization.k8s.io/v1
  kind: RoleBinding
  seeds:
  - roleRef: {kind: Role, name: a}
    subjects: &subjects [{kind: User, name: a}, {kind: Group, name: b}, {kind: ServiceAccount, name: c, namespace: d}]
- apiVersion: rbac.authorization.k8s.io/v1
  kind: ClusterRoleBinding
  cluster: true
  seeds:
  - {roleRef: {kind: ClusterRole, name: a}, subjects: *subjects}
- apiVersion: flowcontrol.apiserver.k8s.io/v1
  kind: FlowSchema
  cluster: true
  parts: *status
  seeds:
  - spec:
      priorityLevelConfiguration: {name: catch-all}
      distinguisherMethod: {type: ByUser}
      rules:
      - subjects: [{kind: User, user: {name: a}}, {kind: Group, group: {name: a}}, {kind: ServiceAccount, serviceAccount: {namespace: a, name: "*"}}]
        resourceRules: [{verbs: [get], apiGroups: ["*"], resources: [pods], namespaces: [a]}]
        nonResourceRules: [{verbs: ["*"], nonResourceURLs: [/a/*]}]
    status: {conditions: [{type: Dangling, status: "False", reason: Found, lastTransitionTime: "2020-01-01T00:00:00Z"}]}
- apiVersion: flowcontrol.apiserver.k8s.io/v1
  kind: PriorityLevelConfiguration
  cluster: true
  parts: *status
  seeds:
  - spec: {type: Limited, limited: {limitResponse: {type: Queue, queuing: {queues: 16}}}}
    status: {conditions: [{type: ConcurrencyShared, status: "True"}]}
  - spec: {type: Limited, limited: {limitResponse: {type: Reject}}}
