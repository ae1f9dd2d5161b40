- apiVersion: v1
  kind: Service
  key: services/specs
  parts: &status {status: status}
  seeds:
  - spec: {selector: {app: web}, ports: [{port: 80}]}
  - spec: {clusterIP: 10.96.0.10, clusterIPs: [10.96.0.10], ipFamilies: [IPv4], ipFamilyPolicy: PreferDualStack, externalIPs: [198.51.100.1],
           sessionAffinity: ClientIP, ports: [{name: a, port: 53}, {name: b, port: 53, protocol: UDP}]}
  - spec: {type: NodePort, ports: [{port: 80, nodePort: 30080, targetPort: http}]}
  - spec: {type: LoadBalancer, externalTrafficPolicy: Local, loadBalancerClass: example.com/a, loadBalancerSourceRanges: [198.51.100.0/24], ports: [{port: 80}]}
    status: {loadBalancer: {ingress: [{ip: 198.51.100.1}, {hostname: a.example}]}}
  - spec: {clusterIP: None}
  - spec: {clusterIP: None, selector: {app: web}}
  - spec: {type: ExternalName, externalName: a.example}
- apiVersion: v1
  kind: Endpoints
  plural: endpoints
  key: services/endpoints
  seeds:
  - subsets: [{addresses: [{ip: 10.244.0.2}], notReadyAddresses: [{ip: 10.244.0.3}], ports: [{name: a, port: 80}, {name: b, port: 81}]}]
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  seeds:
  - addressType: IPv4
    ports: [{name: a, port: 80}]
    endpoints: [{addresses: [10.244.0.2], hints: {forZones: [{name: a}], forNodes: [{name: a}]}}]
  - {addressType: FQDN, endpoints: [{addresses: [a.example]}]}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  seeds:
  - spec:
      podSelector: {matchLabels: {app: web}}
      ingress: [{from: [{podSelector: {}}], ports: [{port: 80, endPort: 90}]}]
      egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}], ports: [{port: dns, protocol: UDP}]}]
  - spec: {policyTypes: [Ingress, Egress]}
- apiVersion: networking.k8s.io/v1
  kind: Ingress
  key: ingress
  parts: *status
  seeds:
  - spec:
      ingressClassName: a
      tls: [{hosts: ["*.example.com"], secretName: a}]
      rules: [{host: a.example.com, http: {paths: [{path: /a, pathType: Prefix, backend: {service: {name: a, port: {number: 80}}}}]}}]
    status: {loadBalancer: {ingress: [{ip: 198.51.100.1}]}}
  - metadata: {annotations: {kubernetes.io/ingress.class: a}}
    spec: {defaultBackend: {resource: {kind: Bucket, name: a}}}
- apiVersion: networking.k8s.io/v1
  kind: IngressClass
  cluster: true
  seeds:
  - spec: {controller: example.com/a, parameters: {apiGroup: example.com, kind: Settings, name: a, scope: Namespace, namespace: a}}
- apiVersion: networking.k8s.io/v1
  kind: IPAddress
  cluster: true
  seeds:
  - metadata: {name: 198.51.100.1}
    spec: {parentRef: {group: example.com, resource: gateways, namespace: a, name: a}}
- apiVersion: networking.k8s.io/v1
  kind: ServiceCIDR
  cluster: true
  parts: *status
  seeds:
  - spec: {cidrs: ["fd00:1::/112"]}
    status: {conditions: [{type: Ready, status: "True", reason: Made, message: "", lastTransitionTime: "2020-01-01T00:00:00Z"}]}
