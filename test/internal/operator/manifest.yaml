apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: timers.operator.example.com
spec:
  group: operator.example.com
  scope: Namespaced
  names: {plural: timers, kind: Timer}
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig:
        service: {namespace: default, name: operator, path: /convert}
  versions:
    - name: v1
      served: true
      storage: false
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, properties: {milliseconds: {type: integer}}}
            status: {type: object, properties: {ready: {type: boolean}}}
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, properties: {seconds: {type: integer}}}
            status: {type: object, properties: {ready: {type: boolean}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: operator
webhooks:
  - name: mutate.operator.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service: {namespace: default, name: operator, path: /mutate-operator-example-com-v2-timer}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [operator.example.com], apiVersions: [v2], resources: [timers]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: operator
webhooks:
  - name: validate.operator.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      service: {namespace: default, name: operator, path: /validate-operator-example-com-v2-timer}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [operator.example.com], apiVersions: [v2], resources: [timers]}
