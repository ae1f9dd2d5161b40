# What the cluster of a new fixture holds. IMAGE stands for the demo image.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: notes.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: notes, kind: Note}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {text: {type: string}}}}}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {password: sesame}
---
apiVersion: v1
kind: Service
metadata: {name: keeper}
spec:
  type: NodePort
  selector: {app: keeper}
  ports: [{port: 80, targetPort: 8080, nodePort: 30080}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: keeper}
spec:
  selector: {matchLabels: {app: keeper}}
  volumeClaimTemplates:
    - metadata: {name: claim}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
  template:
    metadata: {labels: {app: keeper}}
    spec:
      volumes: [{name: scratch, emptyDir: {}}, {name: login, secret: {secretName: login}}]
      containers:
        - name: keeper
          image: IMAGE
          volumeMounts: [{name: claim, mountPath: /claim}, {name: scratch, mountPath: /scratch}, {name: login, mountPath: /login}]
